//! Which cluster gets a pass, and when. It has no I/O and no clock.
//!
//! Work waits in three lanes: people's edits, changes to a cluster's objects, and timers. The later lanes may not take
//! every place, and a cluster that fails gets only the last. So neither a failing cluster nor a sweep of the whole
//! fleet keeps an edit waiting.

pub mod backoff;
mod periods;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::{Duration, Instant};

use howdah_planner::status::left_alone::DEAD_LETTER_RETRY;
use howdah_planner::status::requeue::Requeue;

use self::backoff::jittered;

/// Changes come in bursts.
const DEBOUNCE: Duration = Duration::from_millis(20);
/// A cluster becomes a dead letter once so many passes have failed, over so long, and none has succeeded.
const MOST_FAILURES: u32 = 5;
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ClusterId {
    pub namespace: String,
    pub name: String,
}

/// Why a cluster may need a pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// The operator has just learnt of it.
    Listed,
    /// The same, and an earlier operator had given up on it.
    ListedAsDead,
    /// One of its objects has changed.
    Changed,
    /// Its leadership record has changed. Even a dead letter's Services and labels must follow a failover.
    RecordChanged,
    /// A person has created, edited, deleted, paused or resumed it, or has asked for a retry.
    Asked,
}

/// Each includes those before it, and turns into the next if it finds anything amiss.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Task {
    /// Asks the primary's agent whether it still says the same.
    Poll,
    /// Plans from the cache, and writes nothing.
    CachedCheck,
    Reconcile,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ticket {
    pub cluster: ClusterId,
    pub task: Task,
    /// If this fails, the cluster is a dead letter.
    pub is_last_chance: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// A poll has found nothing new.
    Unchanged,
    Done {
        requeue: Requeue,
        /// Another pass may get further with no help from a person.
        is_busy: bool,
    },
    Gone,
    /// Through no fault of the cluster's: a write lost a race, or the API server is away.
    Postponed,
    Failed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Lane {
    Edits,
    Changes,
    Timers,
}

#[derive(Clone, Copy)]
struct Slot {
    lane: Lane,
    at: Instant,
    task: Task,
}

#[derive(Default)]
struct Entry {
    /// While a pass runs, this is not in its lane yet.
    slot: Option<Slot>,
    running: Option<Lane>,
    requeue: Option<Requeue>,
    check_at: Option<Instant>,
    is_busy: bool,
    is_checked: bool,
    postponements: u32,
    failures: u32,
    failing_since: Option<Instant>,
    is_last_chance: bool,
    is_dead: bool,
}

/// What the metrics say of the queue.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Census {
    pub clusters: usize,
    pub unchecked: usize,
    pub paused: usize,
    pub failing: usize,
    pub due: usize,
    pub running: usize,
    pub dead_letters: Vec<ClusterId>,
}

pub struct WorkQueue {
    concurrency: usize,
    origin: Instant,
    entries: BTreeMap<ClusterId, Entry>,
    lanes: [BTreeSet<(Instant, ClusterId)>; 3],
    running: [usize; 3],
}

impl WorkQueue {
    pub fn new(concurrency: usize, now: Instant) -> Self {
        Self { concurrency, origin: now, entries: BTreeMap::new(), lanes: Default::default(), running: [0; 3] }
    }

    pub fn wake(&mut self, cluster: &ClusterId, cause: Cause, now: Instant) {
        let entry = self.entries.entry(cluster.clone()).or_default();
        match cause {
            Cause::Asked | Cause::RecordChanged => entry.forgive(),
            Cause::ListedAsDead if !entry.is_checked => entry.is_dead = true,
            Cause::Listed | Cause::ListedAsDead | Cause::Changed if entry.is_dead => return,
            Cause::Listed | Cause::ListedAsDead | Cause::Changed => {}
        }
        let (lane, task) = match cause {
            Cause::Asked => (Lane::Edits, Task::Reconcile),
            Cause::Changed | Cause::RecordChanged if entry.failures == 0 => (Lane::Changes, Task::Reconcile),
            Cause::Changed | Cause::RecordChanged | Cause::ListedAsDead => (Lane::Timers, Task::Reconcile),
            Cause::Listed => (Lane::Timers, Task::CachedCheck),
        };
        let new = Slot { lane, at: now + DEBOUNCE, task };
        let merged = |old: Slot| Slot { lane: lane.min(old.lane), at: new.at.min(old.at), task: task.max(old.task) };
        let slot = entry.slot.map_or(new, merged);
        self.place(cluster, Some(slot));
    }

    /// The next work that is due and has a place. A cluster has one ticket at a time.
    pub fn start(&mut self, now: Instant) -> Option<Ticket> {
        let starves = self.running[Lane::Timers as usize] == 0 && self.running[Lane::Changes as usize] > 0;
        let later = if starves { [Lane::Timers, Lane::Changes] } else { [Lane::Changes, Lane::Timers] };
        let mut heads = [Lane::Edits].into_iter().chain(later).filter_map(|lane| self.head(lane));
        let cluster = heads.find(|(at, _)| *at <= now)?.1.clone();
        let slot = self.place(&cluster, None)?;
        let entry = self.entries.get_mut(&cluster)?;
        let has_failed_long = entry.failing_since.is_some_and(|since| now - since >= PATIENCE);
        entry.is_last_chance = entry.is_dead || entry.failures + 1 >= MOST_FAILURES && has_failed_long;
        entry.running = Some(slot.lane);
        self.running[slot.lane as usize] += 1;
        Some(Ticket { cluster, task: slot.task, is_last_chance: entry.is_last_chance })
    }

    /// When `start` may next have work, unless a pass ends or a cluster is woken first.
    pub fn next_start(&self) -> Option<Instant> {
        [Lane::Edits, Lane::Changes, Lane::Timers].into_iter().filter_map(|lane| Some(self.head(lane)?.0)).min()
    }

    /// `chance` is a random number from 0 to 1.
    pub fn finish(&mut self, cluster: &ClusterId, outcome: Outcome, now: Instant, chance: f64) {
        let Some(entry) = self.entries.get_mut(cluster) else { return };
        let Some(lane) = entry.running.take() else { return };
        self.running[lane as usize] -= 1;
        let mut woken = entry.slot.take();
        entry.is_checked |= outcome != Outcome::Postponed;
        let retry = |wait| Some(Slot { lane: Lane::Timers, at: now + wait, task: Task::Reconcile });
        let timer = match outcome {
            Outcome::Unchanged => self.timer(cluster, Task::Poll, now),
            Outcome::Done { requeue, is_busy } => {
                entry.forgive();
                (entry.requeue, entry.is_busy, entry.check_at) = (Some(requeue), is_busy, None);
                self.timer(cluster, Task::Reconcile, now)
            }
            Outcome::Gone if woken.is_none() => {
                self.entries.remove(cluster);
                return;
            }
            Outcome::Gone => None,
            Outcome::Postponed => {
                entry.postponements = entry.postponements.saturating_add(1);
                retry(backoff::BRIEF.wait(entry.postponements, chance))
            }
            Outcome::Failed if entry.is_last_chance => {
                (entry.is_dead, entry.postponements, woken) = (true, 0, None);
                retry(jittered(DEAD_LETTER_RETRY, chance))
            }
            Outcome::Failed => {
                (entry.failures, entry.postponements) = (entry.failures.saturating_add(1), 0);
                entry.failing_since.get_or_insert(now);
                // A pass that fails half way wakes its own cluster.
                woken.iter_mut().filter(|wake| wake.lane == Lane::Changes).for_each(|wake| wake.lane = Lane::Timers);
                retry(backoff::PATIENT.wait(entry.failures, chance))
            }
        };
        self.place(cluster, woken.or(timer));
    }

    /// No pass could get any cluster further.
    pub fn is_done(&self) -> bool {
        self.unfinished().next().is_none()
    }

    pub fn unfinished(&self) -> impl Iterator<Item = &ClusterId> {
        let is_open = |entry: &Entry| {
            let is_woken = entry.slot.is_some_and(|slot| slot.lane != Lane::Timers);
            let goes_on = entry.is_busy || entry.failures > 0 || entry.postponements > 0 || is_woken;
            entry.running.is_some() || !entry.is_checked || goes_on && !entry.is_dead
        };
        self.entries.iter().filter(move |(_, entry)| is_open(entry)).map(|(cluster, _)| cluster)
    }

    pub fn census(&self, now: Instant) -> Census {
        let count = |test: fn(&Entry) -> bool| self.entries.values().filter(|entry| test(entry)).count();
        Census {
            clusters: self.entries.len(),
            unchecked: count(|entry| !entry.is_checked),
            paused: count(|entry| matches!(entry.requeue, Some(Requeue::Paused | Requeue::Held))),
            failing: count(|entry| entry.failures > 0 && !entry.is_dead),
            due: self.lanes.iter().map(|lane| lane.iter().take_while(|(at, _)| *at <= now).count()).sum(),
            running: self.running.iter().sum(),
            dead_letters: self.entries.iter().filter(|(_, it)| it.is_dead).map(|(id, _)| id.clone()).collect(),
        }
    }

    /// None also if the lane has no place left.
    fn head(&self, lane: Lane) -> Option<&(Instant, ClusterId)> {
        let total: usize = self.running.iter().sum();
        let shared = (self.concurrency - self.concurrency.div_ceil(8)).max(1);
        let has_place = match lane {
            Lane::Edits => total < self.concurrency,
            Lane::Changes => total < shared,
            Lane::Timers => total < shared && self.running[lane as usize] < self.concurrency.div_ceil(2),
        };
        if has_place { self.lanes[lane as usize].first() } else { None }
    }

    /// Returns the slot that the cluster had.
    fn place(&mut self, cluster: &ClusterId, slot: Option<Slot>) -> Option<Slot> {
        let entry = self.entries.get_mut(cluster)?;
        let old = std::mem::replace(&mut entry.slot, slot);
        if let Some(old) = old {
            self.lanes[old.lane as usize].remove(&(old.at, cluster.clone()));
        }
        if let Some(new) = slot
            && entry.running.is_none()
        {
            self.lanes[new.lane as usize].insert((new.at, cluster.clone()));
        }
        old
    }

    fn timer(&mut self, cluster: &ClusterId, after: Task, now: Instant) -> Option<Slot> {
        let (fleet, origin) = (self.entries.len(), self.origin);
        let beat = |period| now + until_beat(cluster, period, now - origin);
        let lingering = || self.entries.values().filter(|entry| entry.requeue.is_some_and(periods::lingers)).count();
        let (at, task) = match self.entries.get(cluster)?.requeue? {
            Requeue::Paused => return None,
            Requeue::Held => (now + periods::poll_period(fleet), Task::Reconcile),
            Requeue::Soon(wait) => (now + wait, Task::Reconcile),
            Requeue::Unsettled => (now + periods::unsettled_period(lingering()), Task::Reconcile),
            Requeue::Watchful => (now + periods::watchful_period(lingering()), Task::CachedCheck),
            Requeue::Polling { at_most } => (beat(periods::poll_period(fleet)).min(now + at_most), Task::CachedCheck),
            Requeue::Resting { at_most } => {
                let check_at = &mut self.entries.get_mut(cluster)?.check_at;
                let check_at = *check_at.get_or_insert(beat(periods::check_period(fleet).min(at_most)));
                // The beat shifts with every change in the fleet's size, and is then only half a period away on average.
                let period = periods::poll_period(fleet);
                let poll_at = if after == Task::Poll { now + period } else { beat(period) };
                if poll_at < check_at { (poll_at, Task::Poll) } else { (check_at, Task::CachedCheck) }
            }
        };
        Some(Slot { lane: Lane::Timers, at, task })
    }
}

impl Entry {
    fn forgive(&mut self) {
        (self.failures, self.failing_since, self.postponements) = (0, None, 0);
        (self.is_last_chance, self.is_dead) = (false, false);
    }
}

/// Each cluster has a moment of its own in every period, so those that came to rest together are not looked at together.
fn until_beat(cluster: &ClusterId, period: Duration, clock: Duration) -> Duration {
    let mut hasher = DefaultHasher::new();
    cluster.hash(&mut hasher);
    let nanos = period.as_nanos().max(1);
    let offset = (u128::from(hasher.finish() >> 32) * nanos) >> 32;
    period.saturating_sub(Duration::from_nanos(u64::try_from((clock.as_nanos() + offset) % nanos).unwrap_or(0)))
}
