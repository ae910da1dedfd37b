//! Judges from a repository's writers whether another cluster is alive. It does no I/O.

use std::collections::{BTreeMap, BTreeSet};

use howdah_archive::{Writer, WriterState};
use howdah_contract::config::Identity;
use jiff::{SignedDuration, Timestamp};

/// How often a primary says that it runs.
pub const HEARTBEAT: SignedDuration = SignedDuration::from_secs(30);
/// Enough for a failover, a lost heartbeat, and clocks that differ by a minute.
const SILENCE: SignedDuration = SignedDuration::from_mins(2);
/// A cluster that is made again under its name waits only as long as a switchover of the old one would take.
const HANDOVER: SignedDuration = SignedDuration::from_secs(10);
/// One that has been seen alive may be watched for months, and its restarts and outages must not pass for its end.
const AFTER_A_STOP: SignedDuration = SignedDuration::from_mins(5);
const AFTER_AN_OUTAGE: SignedDuration = SignedDuration::from_hours(1);
/// A repository that was away for this agent was away for the writer too, which needs a moment to notice its return.
const RETURN: SignedDuration = SignedDuration::from_mins(1);

/// The most alive comes last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Presence {
    Gone,
    /// It is gone, and ran beside this cluster for a time.
    Outlived,
    Hibernating,
    /// It wrote a moment ago, and has yet to write again.
    Unsure,
    Alive,
}

/// What this agent has seen of other clusters, by their names.
#[derive(Default)]
pub struct Sightings {
    first: BTreeMap<String, Timestamp>,
    alive: BTreeSet<String>,
    unreachable_at: Option<Timestamp>,
}

impl Sightings {
    pub fn note_unreachable(&mut self, now: Timestamp) {
        self.unreachable_at = Some(now);
    }

    /// `own` is the cluster that asks.
    pub fn judge(&mut self, writer: &Writer, own: &Identity, now: Timestamp) -> Presence {
        let first = *self.first.entry(writer.cluster.clone()).or_insert(writer.at);
        if writer.at > first && writer.state == WriterState::Running {
            self.alive.insert(writer.cluster.clone());
        }
        let was_alive = self.alive.contains(&writer.cluster);
        let patience = match (writer.state, was_alive) {
            (WriterState::Hibernating, _) if writer.uid == own.uid => SignedDuration::MIN,
            (WriterState::Hibernating, _) => return Presence::Hibernating,
            (WriterState::Running, true) => AFTER_AN_OUTAGE,
            (WriterState::Stopped, true) => AFTER_A_STOP,
            (WriterState::Stopped, false) if writer.cluster == own.name => HANDOVER,
            (WriterState::Running | WriterState::Stopped, false) => SILENCE,
        };
        let was_cut_off = writer.state == WriterState::Running
            && self.unreachable_at.is_some_and(|at| now.duration_since(at) < RETURN);
        match (now.duration_since(writer.at) >= patience && !was_cut_off, was_alive) {
            (true, false) => Presence::Gone,
            (true, true) => Presence::Outlived,
            (false, false) => Presence::Unsure,
            (false, true) => Presence::Alive,
        }
    }
}

/// Those that may be the cluster `name`, or have taken its place. One that shared the repository with it is neither.
pub fn concerning<'a>(writers: &'a [Writer], name: &'a str) -> impl Iterator<Item = &'a Writer> {
    let last = writers.iter().find(|writer| writer.cluster == name).map(|writer| writer.at);
    writers.iter().filter(move |writer| writer.cluster == name || Some(writer.since) > last)
}

#[cfg(test)]
mod tests {
    use WriterState::{Hibernating, Running, Stopped};

    use super::*;

    fn time(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    fn own(name: &str, uid: &str) -> Identity {
        Identity { name: name.to_owned(), uid: uid.to_owned(), hibernates: false }
    }

    fn writer(cluster: &str, state: WriterState, since: i64, at: i64) -> Writer {
        Writer { cluster: cluster.to_owned(), uid: "old".to_owned(), state, since: time(since), at: time(at) }
    }

    #[test]
    fn a_cluster_is_gone_only_after_a_silence_that_nothing_else_explains() {
        // Who asks, what it has read so far, and the time.
        for (asker, read, now, expected) in [
            ("other", &[(Running, 0)][..], 119, Presence::Unsure),
            ("other", &[(Running, 0)], 120, Presence::Gone),
            ("shop", &[(Running, 0)], 119, Presence::Unsure),
            ("shop", &[(Stopped, 0)], 9, Presence::Unsure),
            ("shop", &[(Running, 0), (Stopped, 5)], 15, Presence::Gone),
            ("other", &[(Stopped, 0)], 119, Presence::Unsure),
            ("other", &[(Stopped, 0), (Running, 3)], 4, Presence::Alive),
            ("other", &[(Running, 0), (Running, 30)], 3629, Presence::Alive),
            ("other", &[(Running, 0), (Running, 30)], 3630, Presence::Outlived),
            ("shop", &[(Running, 0), (Running, 30), (Stopped, 40)], 339, Presence::Alive),
            ("shop", &[(Running, 0), (Running, 30), (Stopped, 40)], 340, Presence::Outlived),
            ("shop", &[(Hibernating, 0)], 1 << 30, Presence::Hibernating),
        ] {
            let mut sightings = Sightings::default();
            let judged = read
                .iter()
                .map(|(state, at)| sightings.judge(&writer("shop", *state, 0, *at), &own(asker, "new"), time(now)));
            assert_eq!(judged.collect::<Vec<_>>().pop(), Some(expected), "{read:?} at {now} for {asker}");
        }
    }

    #[test]
    fn a_cluster_that_wakes_on_other_volumes_does_not_wait_for_itself() {
        let asleep = writer("shop", Hibernating, 0, 0);
        assert_eq!(Sightings::default().judge(&asleep, &own("shop", "old"), time(1)), Presence::Gone);
    }

    #[test]
    fn an_outage_of_the_repository_is_no_silence() {
        let (mut sightings, old) = (Sightings::default(), writer("shop", Running, 0, 0));
        sightings.note_unreachable(time(1000));
        assert_eq!(
            [1059, 1060].map(|now| sightings.judge(&old, &own("other", "new"), time(now))),
            [Presence::Unsure, Presence::Gone]
        );
    }

    #[test]
    fn a_successor_under_another_name_counts_and_a_neighbour_does_not() {
        let all = [writer("shop", Running, 0, 50), writer("blog", Running, 10, 99), writer("new", Running, 60, 99)];
        let names = |name| concerning(&all, name).map(|writer| writer.cluster.as_str()).collect::<Vec<_>>().join(" ");
        assert_eq!([names("shop"), names("blog"), names("staging")], ["shop new", "blog", "shop blog new"]);
    }
}
