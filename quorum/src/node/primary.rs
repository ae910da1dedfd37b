//! The record's primary: promotion, the door, the claim, and knowing when to give up.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::{Moment, Node, Retry};
use crate::claim::{self, Attendance, Change};
use crate::{
    Action, Claim, Condition, Door, Durability, Duty, Effect, Instance, Lsn, Member, MemberId, Observation, Outcome,
    Primary, Record, Repair, Sender, Server, Settings, Shutdown, Standby, StartAs, SyncSetting, Term, Verb,
};

/// A member this close to the end of WAL can vote without holding commits up.
const CAUGHT_UP_BYTES: u64 = 16 << 20;

/// What a node remembers of one epoch.
#[derive(Clone, Debug)]
pub(super) struct Lead {
    /// This node's own swap is the record's last write, and none of its swaps can still land.
    pub confirmed: bool,
    pub promoting: bool,
    /// Since when this primary has wanted a successor.
    pub abdicated_at: Option<Moment>,
    pub preferred: Option<Instance>,
    /// It cannot take the reserved timeline, so only a new election helps.
    unfit: bool,
    routing: bool,
    routed: bool,
    routes: Retry,
    run: Option<Run>,
    /// When it last could commit, or last had reason to start counting again.
    supported_at: Moment,
}

/// What it remembers of one run of postgres as the primary.
#[derive(Clone, Debug)]
struct Run {
    since: Moment,
    /// Each standby's last reply, and when it came.
    heard: BTreeMap<MemberId, (i64, Moment)>,
    door: Mark,
    barrier: Option<(SyncSetting, Barrier)>,
    checkpointed: bool,
    parting: Parting,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Mark {
    Unwritten,
    Written,
    At(Lsn),
}

/// The proof that a stronger claim has become true.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Barrier {
    /// The checkpointer is who tells sessions that commits wait at all.
    Checkpointer,
    /// A walsender that has sent WAL written after the reload has reloaded.
    Walsenders(Mark),
    /// No commit is acknowledged under an older setting from here on. The mark covers all that were.
    Voters(Mark),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Parting {
    No,
    Checkpointing,
    Checkpointed,
}

impl Mark {
    fn note(&mut self, flushed: Lsn) {
        if *self == Self::Written {
            *self = Self::At(flushed);
        }
    }

    fn passed_by(self, sender: &Sender) -> bool {
        matches!(self, Self::At(mark) if sender.flushed >= mark)
    }
}

impl Lead {
    pub fn new(now: Moment) -> Self {
        Self {
            confirmed: false,
            promoting: false,
            abdicated_at: None,
            preferred: None,
            unfit: false,
            routing: false,
            routed: false,
            routes: Retry::default(),
            run: None,
            supported_at: now,
        }
    }

    pub fn is_unfit(&self) -> bool {
        self.unfit
    }

    pub fn is_checkpointed(&self) -> bool {
        self.run.as_ref().is_some_and(|run| run.checkpointed)
    }

    /// Takes time in which the node did not run off every standby's silence.
    pub fn forgive(&mut self, gap: Duration) {
        self.supported_at += gap;
        if let Some(run) = &mut self.run {
            run.since += gap;
            run.heard.values_mut().for_each(|(_, at)| *at += gap);
        }
    }

    pub fn note_crash(&mut self, now: Moment) {
        if self.run.is_some() {
            self.abdicated_at = Some(now);
        }
    }

    pub fn note_stopped(&mut self) {
        self.run = None;
        self.promoting = false;
    }

    pub fn note_mark(&mut self) {
        let Some(run) = &mut self.run else { return };
        if run.door == Mark::Unwritten {
            run.door = Mark::Written;
        } else if let Some((_, Barrier::Walsenders(mark @ Mark::Unwritten))) = &mut run.barrier {
            *mark = Mark::Written;
        }
    }

    pub fn note_checkpoint(&mut self) {
        let Some(run) = &mut self.run else { return };
        run.checkpointed = true;
        if run.parting == Parting::Checkpointing {
            run.parting = Parting::Checkpointed;
        }
        if let Some((_, barrier @ Barrier::Checkpointer)) = &mut run.barrier {
            *barrier = Barrier::Walsenders(Mark::Unwritten);
        }
    }

    pub fn note_route(&mut self, outcome: Outcome, now: Moment) {
        // An answer to an earlier epoch's request finds `routing` unset.
        if std::mem::take(&mut self.routing) {
            self.routed = outcome == Outcome::Done;
            self.routes.failed(now, Duration::from_secs(1));
        }
    }

    fn wants_parting_checkpoint(&mut self) -> bool {
        let Some(run) = self.run.as_mut().filter(|run| run.parting != Parting::Checkpointed) else { return false };
        run.parting = Parting::Checkpointing;
        true
    }
}

impl Node {
    pub(super) fn note_primary(&mut self, primary: &Primary) {
        let (now, epoch) = (self.now, self.epoch());
        let run = self.lead.run.get_or_insert_with(|| Run {
            since: now,
            heard: BTreeMap::new(),
            door: Mark::Unwritten,
            barrier: None,
            checkpointed: false,
            parting: Parting::No,
        });
        for sender in primary.senders.iter().filter(|sender| sender.epoch == epoch) {
            if run.heard.get(&sender.id).is_none_or(|(reply, _)| *reply != sender.reply) {
                run.heard.insert(sender.id, (sender.reply, now));
            }
        }
        run.heard.retain(|id, _| primary.slots.contains(id));
        run.door.note(primary.flushed);
        if let Some((_, Barrier::Walsenders(mark) | Barrier::Voters(mark))) = &mut run.barrier {
            mark.note(primary.flushed);
        }
        if self.hears(Self::witnesses_needed) {
            self.lead.supported_at = now;
        }
    }

    pub(super) fn lead_action(&mut self, record: &Record, server: &Server) -> Option<Action> {
        let me = self.me()?;
        let term = self.durable.term.get_or_insert_with(|| Term {
            epoch: record.epoch,
            timeline: record.timeline,
            promoted: false,
            sync: claim::first_sync(&me, &record.claim, &self.policy),
        });
        term.promoted |= matches!(server, Server::Primary(_));
        let start_as = if term.promoted { StartAs::Primary } else { StartAs::Standby };
        let closed = Settings { door: Door::Closed, duty: Duty::Lead { epoch: term.epoch, sync: term.sync.clone() } };
        match server {
            Server::Stopped { .. } => self.may_resume(record).then_some(Action::Start(start_as, closed)),
            Server::Starting | Server::Silent => None,
            Server::Standby(standby) => {
                self.apply(closed.clone(), server).or_else(|| self.promote(record, standby, &closed))
            }
            Server::Primary(_)
                if self.request(Verb::Switchover).is_some_and(|heir| self.has_heir(record, Some(heir))) =>
            {
                Some(self.hand_over(true))
            }
            Server::Primary(primary) => self.serve(record, primary, closed, server),
        }
    }

    fn may_resume(&mut self, record: &Record) -> bool {
        let others = self.reachable_voters(record);
        if self.lead.abdicated_at.is_some() {
            // After a clean stop it can answer the election itself, at once.
            let own = usize::from(matches!(self.server(), Some(Server::Stopped { end: Some(_) })));
            let hopeful =
                others > 0 && own + others >= record.claim.read_quorum() && self.server_age() < self.policy.after;
            if hopeful || self.lead.unfit || self.call.is_some() {
                return false;
            }
            (self.lead.abdicated_at, self.lead.preferred) = (None, None);
        }
        // Resuming is safe in any case, but a deposed primary that does so must be rewound afterwards.
        let informed = self.api_reached_at.is_some_and(|at| self.since(at) < self.policy.after)
            || others >= self.witnesses_needed(record);
        let sound = self.seen.as_ref().is_some_and(|seen| !seen.observation.volume_failed);
        let resumes = informed && sound && self.follow.restarts.is_due(self.now);
        if resumes {
            self.lead.supported_at = self.now;
        }
        resumes
    }

    fn promote(&mut self, record: &Record, standby: &Standby, closed: &Settings) -> Option<Action> {
        if self.lead.promoting || standby.settings.as_ref() != Some(closed) {
            return None;
        }
        let Some(end) = standby.end else { return self.unsettle(standby) };
        if end.timeline >= record.timeline {
            // It was promoted, and restarted before it could store that.
            self.lead.unfit = true;
            self.lead.abdicated_at.get_or_insert(self.now);
            None
        } else if standby.newest_history > end.timeline {
            // PostgreSQL would take that timeline as the new one's parent.
            Some(Action::Forget(end.timeline))
        } else {
            Some(Action::Promote { from: end.timeline, onto: record.timeline })
        }
    }

    fn serve(&mut self, record: &Record, primary: &Primary, mut settings: Settings, server: &Server) -> Option<Action> {
        let door = self.lead.run.as_ref()?.door;
        let was_open =
            [self.written.as_ref(), primary.settings.as_ref()].into_iter().flatten().any(|it| it.door == Door::Open);
        if was_open || self.may_open(record, primary, door) {
            settings.door = Door::Open;
        }
        if let Some(apply) = self.apply(settings.clone(), server) {
            return Some(apply);
        }
        let slots = self.wanted_slots(record, primary);
        if slots != primary.slots {
            return Some(Action::Slots(slots));
        }
        if door == Mark::Unwritten {
            return Some(Action::Mark);
        }
        let step = match self.change(record) {
            Some(Change::Sync(sync)) if self.lead.confirmed && self.call.is_none() => {
                self.durable.term.as_mut()?.sync = sync;
                self.lead.run.as_mut()?.barrier = None;
                return None;
            }
            Some(Change::Strengthen(_)) if primary.settings.as_ref() == Some(&settings) => {
                self.raise_barrier(record, primary)
            }
            Some(Change::Sync(_) | Change::Strengthen(_) | Change::Weaken(_)) | None => None,
        };
        let awaited = self.peers.values().any(|peer| peer.report.need == Some(Repair::Rewind));
        step.or((awaited && !self.lead.is_checkpointed()).then_some(Action::Checkpoint))
    }

    /// Clients come in once WAL written since this start has the copies that a commit needs. All that they can read
    /// then survives a failover.
    fn may_open(&self, record: &Record, primary: &Primary, door: Mark) -> bool {
        let Some(Term { sync, .. }) = &self.stored.term else { return false };
        let passed = |members| self.senders_of(primary, members).filter(|sender| door.passed_by(sender)).count();
        matches!(door, Mark::At(_))
            && passed(&record.claim.voters) + 1 >= record.claim.copies
            && passed(&sync.standbys) >= sync.count
    }

    fn senders_of<'a>(&self, primary: &'a Primary, members: &'a BTreeSet<Member>) -> impl Iterator<Item = &'a Sender> {
        let epoch = self.epoch();
        let sender = move |member: &Member| primary.senders.iter().find(|it| it.id == member.id && it.epoch == epoch);
        members.iter().filter_map(sender)
    }

    /// A slot outlives its member's absence, and goes once every instance has shown that it is not its own.
    fn wanted_slots(&self, record: &Record, primary: &Primary) -> BTreeSet<MemberId> {
        let mut slots: BTreeSet<_> = self.peers.values().filter_map(|peer| peer.report.id).collect();
        slots.extend(record.claim.voters.iter().map(|voter| voter.id).filter(|id| Some(*id) != self.durable.id));
        if self.peers.len() + 1 < self.policy.instances.len() {
            slots.extend(&primary.slots);
        }
        slots
    }

    fn raise_barrier(&mut self, record: &Record, primary: &Primary) -> Option<Action> {
        let sync = self.stored.term.as_ref()?.sync.clone();
        let listed: Vec<&Sender> = self.senders_of(primary, &sync.standbys).collect();
        // `Strict` has made commits wait since postgres started.
        let may_have_been_empty = record.claim.copies == 1 && self.policy.durability == Durability::Available;
        let first = if may_have_been_empty { Barrier::Checkpointer } else { Barrier::Walsenders(Mark::Unwritten) };
        let (_, barrier) = self.lead.run.as_mut()?.barrier.get_or_insert((sync.clone(), first));
        match *barrier {
            Barrier::Checkpointer => return Some(Action::Checkpoint),
            Barrier::Walsenders(Mark::Unwritten) => return Some(Action::Mark),
            Barrier::Walsenders(mark @ Mark::At(_)) => {
                let reloaded = |sender| listed.contains(&sender) && mark.passed_by(sender);
                if primary.senders.iter().filter(|sender| sender.counted).all(reloaded) {
                    *barrier = Barrier::Voters(Mark::Written);
                }
            }
            Barrier::Walsenders(Mark::Written) | Barrier::Voters(_) => {}
        }
        None
    }

    fn is_proven(&self, claim: &Claim) -> bool {
        let (Some(Server::Primary(primary)), Some(run)) = (self.server(), &self.lead.run) else { return false };
        let Some((sync, Barrier::Voters(mark @ Mark::At(_)))) = &run.barrier else { return false };
        let passed = self.senders_of(primary, &claim.voters).filter(|sender| mark.passed_by(sender)).count();
        self.durable.term.as_ref().is_some_and(|term| term.sync == *sync) && passed + 1 >= claim.copies
    }

    /// The record that takes the claim a step towards the members that are present.
    pub(super) fn claiming(&self, record: &Record) -> Option<Record> {
        match self.change(record)? {
            Change::Weaken(claim) => Some(record.claiming(claim)),
            // A swap that was given up on could still land, and make a claim that the new setting breaks.
            Change::Sync(_) => (!self.lead.confirmed).then(|| record.claiming(record.claim.clone())),
            Change::Strengthen(claim) => self.is_proven(&claim).then(|| record.claiming(claim)),
        }
    }

    fn change(&self, record: &Record) -> Option<Change> {
        let Server::Primary(primary) = self.server()? else { return None };
        let term =
            self.durable.term.as_ref().filter(|term| term.promoted && self.leads() && self.stopping_since.is_none())?;
        let me = self.me()?;
        let mut present: BTreeSet<Member> =
            record.claim.voters.iter().filter(|voter| **voter == me || !self.is_away(voter)).cloned().collect();
        let known = self
            .peers
            .iter()
            .filter_map(|(instance, peer)| Some(Member { instance: instance.clone(), id: peer.report.id? }));
        let members: BTreeSet<Member> = known.filter(|member| self.was_heard(member, self.policy.after)).collect();
        for sender in self.senders_of(primary, &members) {
            if sender.streaming && sender.flushed.0.saturating_add(CAUGHT_UP_BYTES) >= primary.flushed.0 {
                present.extend(members.iter().find(|member| member.id == sender.id && !self.is_away(member)).cloned());
            }
        }
        let asks = |voter| self.report_of(voter).is_some_and(|report| report.need.is_some());
        let attendance = Attendance { present, release_asked: record.claim.voters.iter().any(asks) };
        claim::next_change(&me, &record.claim, &term.sync, &self.policy, &attendance)
    }

    fn was_heard(&self, member: &Member, within: Duration) -> bool {
        let reply = self.lead.run.as_ref().and_then(|run| run.heard.get(&member.id));
        // A standby replies once a second when idle, which is too rare to judge by alone under a short timer.
        reply.is_some_and(|(_, at)| self.since(*at) < within.max(Duration::from_secs(2)))
    }

    fn is_away(&self, member: &Member) -> bool {
        let Some(run) = &self.lead.run else { return false };
        let last = self.peers.get(&member.instance).map(|peer| &peer.report);
        let leaving =
            last.is_some_and(|report| report.id != Some(member.id) || report.need.is_some() || report.stopping);
        let up = self.report_of(member).is_some_and(|it| matches!(it.condition, Condition::Up | Condition::Streaming));
        let just_elected = self.lead.promoting && !self.is_serving() && self.policy.durability == Durability::Available;
        let expected = self.since(run.since) < self.policy.absence() && (up || !just_elected);
        leaving || !(expected || self.was_heard(member, self.policy.absence()))
    }

    fn standbys_needed(&self, record: &Record) -> usize {
        let enforced = self.durable.term.as_ref().map_or(0, |term| term.sync.count);
        enforced.max(record.claim.copies.saturating_sub(1))
    }

    /// How many voters must stay with this primary for it to know, without the API, that it has no successor.
    fn witnesses_needed(&self, record: &Record) -> usize {
        match self.policy.durability {
            Durability::Strict | Durability::Available => self.standbys_needed(record),
            Durability::Async { .. } => record.claim.voters.len().saturating_sub(1),
        }
    }

    /// Whether enough standbys answer for a commit to finish.
    pub(super) fn has_support(&self) -> bool {
        self.hears(Self::standbys_needed)
    }

    fn hears(&self, needed: fn(&Self, &Record) -> usize) -> bool {
        self.record().is_some_and(|record| {
            let heard = record.claim.voters.iter().filter(|voter| self.was_heard(voter, self.policy.after));
            heard.count() >= needed(self, record)
        })
    }

    /// A primary that hears too few standbys asks the API whether it still leads.
    pub(super) fn needs_witness(&self) -> bool {
        self.leads() && !self.hears(Self::witnesses_needed)
    }

    pub(super) fn must_give_up(&mut self, record: &Record, observation: &Observation) -> bool {
        if observation.volume_failed && self.reachable_voters(record) >= record.claim.read_quorum() {
            self.lead.unfit = true;
            self.lead.abdicated_at.get_or_insert(self.now);
            return true;
        }
        // There may be a successor by now. Stopping sends clients to it.
        let alone = |since: Moment| self.since(since) >= self.policy.absence();
        self.lead.run.as_ref().is_some_and(|run| alone(run.since))
            && alone(self.lead.supported_at)
            && self.api_reached_at.is_none_or(alone)
            && self.reachable_voters(record) < self.witnesses_needed(record)
    }

    /// Whether a switchover would find a standby to take over, and a read quorum to choose it.
    pub(super) fn has_heir(&self, record: &Record, named: Option<&Instance>) -> bool {
        let stays = |voter| self.word_of(voter).is_some_and(|it| it.condition == Condition::Streaming && !it.stopping);
        let mut heirs = record.claim.voters.iter().filter(|voter| named.is_none_or(|named| *named == voter.instance));
        heirs.any(stays) && self.can_elect(record)
    }

    /// Clients are served during the first checkpoint, and the one that shuts down then has little to write.
    pub(super) fn hand_over(&mut self, patient: bool) -> Action {
        if patient && self.lead.wants_parting_checkpoint() {
            return Action::Checkpoint;
        }
        self.lead.abdicated_at = Some(self.now);
        self.lead.preferred = self.request(Verb::Switchover).cloned();
        // If no election can be opened, the primary resumes and does not try again until the API repeats the request.
        self.requests.remove(&Verb::Switchover);
        Action::Stop(Shutdown::Clean)
    }

    /// A live primary refuses to be forced out, and to hand over to an instance that cannot take over.
    pub(super) fn dismiss(&mut self) -> Option<Effect> {
        let settled = self.lead.run.as_ref().is_some_and(|run| self.since(run.since) >= self.policy.after);
        let record = self.record().filter(|_| self.leads() && settled)?;
        let refused = |verb: &Verb| {
            self.request(*verb).is_some_and(|named| *verb == Verb::Promote || !self.has_heir(record, Some(named)))
        };
        let verb = Verb::ALL.into_iter().find(refused)?;
        self.requests.remove(&verb);
        Some(Effect::Dismiss(verb))
    }

    pub(super) fn is_serving(&self) -> bool {
        let open = |primary: &Primary| primary.settings.as_ref().is_some_and(|settings| settings.door == Door::Open);
        self.leads() && matches!(self.server(), Some(Server::Primary(primary)) if open(primary))
    }

    pub(super) fn route(&mut self) -> Option<Effect> {
        let due = !self.lead.routed && !self.lead.routing && self.lead.routes.is_due(self.now);
        (due && self.is_serving()).then(|| {
            self.lead.routing = true;
            Effect::Route(self.epoch())
        })
    }
}
