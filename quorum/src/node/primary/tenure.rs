//! When a primary resumes, hands over, or gives up.

use crate::{
    Action, Condition, Disk, Durability, Effect, Instance, Latency, Member, Moment, Node, Observation, Record, Refusal,
    Request, Server, Shutdown, Verb,
};

impl Node {
    pub(super) fn may_resume(&mut self, record: &Record) -> bool {
        let others = self.reachable_voters(record);
        if self.is_demoting(record) {
            return false;
        } else if self.lead.abdicated {
            // After a clean stop it can answer the election itself, at once. A standby leader can as soon as it has
            // started.
            let own = usize::from(
                record.replica.is_some() || matches!(self.server(), Some(Server::Stopped { end: Some(_) })),
            );
            let hopeful =
                others > 0 && own + others >= record.voter_set.read_quorum() && self.server_age() < self.policy.after;
            if hopeful || self.lead.unfit || self.call.is_some() {
                return false;
            }
            (self.lead.abdicated, self.lead.preferred) = (false, None);
        }
        // Resuming is safe in any case, but a deposed primary that does so must be rewound afterwards.
        let informed = self.reaches_api() || self.reaches_witnesses(record);
        let sound = self.disk().is_some_and(|disk| disk != Disk::Failed);
        let resumes = informed && sound && self.follow.restarts.is_due(self.now);
        if resumes {
            self.lead.supported_at = self.now;
        }
        resumes
    }

    fn standbys_needed(&self, record: &Record) -> usize {
        let enforced = self.durable.term.as_ref().map_or(0, |term| term.sync.count);
        enforced.max(record.voter_set.copies.saturating_sub(1))
    }

    /// How many voters must stay with this primary for it to know, without the API, that it has no successor.
    pub(super) fn witnesses_needed(&self, record: &Record) -> usize {
        match self.policy.durability {
            Durability::Strict | Durability::Available => self.standbys_needed(record),
            Durability::Async { .. } => record.voter_set.voters.len().saturating_sub(1),
        }
    }

    /// Whether enough standbys answer for a commit to finish.
    pub(in crate::node) fn has_support(&self) -> bool {
        self.hears(Self::standbys_needed) || self.server().is_some_and(Server::is_standby_leader)
    }

    pub(super) fn hears(&self, needed: fn(&Self, &Record) -> usize) -> bool {
        self.record().is_some_and(|record| {
            let heard = record.voter_set.counted().filter(|voter| self.was_heard(voter, self.policy.after));
            heard.count() >= needed(self, record)
        })
    }

    /// A primary that hears too few standbys asks the API whether it still leads.
    pub(in crate::node) fn needs_witness(&self) -> bool {
        self.leads() && !self.hears(Self::witnesses_needed)
    }

    pub(in crate::node) fn must_give_up(&mut self, record: &Record, observation: &Observation) -> bool {
        // In `Async` one standby can force an election, once the primary has fallen silent.
        let is_async = matches!(self.policy.durability, Durability::Async { .. });
        let successors = if is_async { 1 } else { record.voter_set.read_quorum() };
        let has_failed = observation.disk == Disk::Failed && self.reachable_voters(record) >= successors;
        // Where the standbys' volumes are slow too, a failover would gain nothing.
        let is_prompt = |voter: &Member| self.is_up(voter) && self.latency_of(voter) == Some(Latency::Low);
        // With no API there would be no election, and a stall may pass.
        let lags_alone = self.is_stalled() && self.reaches_api() && self.suffice(record, is_prompt);
        if has_failed || lags_alone {
            self.lead.unfit = true;
            self.lead.abdicated = true;
            return true;
        }
        // There may be a successor by now. Stopping sends clients to it.
        let alone = |since: Moment| self.since(since) >= self.policy.absence();
        self.lead.run.as_ref().is_some_and(|run| alone(run.since))
            && alone(self.lead.supported_at)
            && self.api_reached_at.is_none_or(alone)
            && !self.reaches_witnesses(record)
    }

    fn reaches_witnesses(&self, record: &Record) -> bool {
        record.voter_set.counted().filter(|voter| self.is_reachable(record, voter)).count()
            >= self.witnesses_needed(record)
    }

    /// Whether this is a primary whose volume has stalled.
    pub(in crate::node) fn is_stalled(&self) -> bool {
        self.lead.run.is_some() && self.seen.as_ref().is_some_and(|seen| seen.observation.latency == Latency::Stalled)
    }

    pub(super) fn latency_of(&self, member: &Member) -> Option<Latency> {
        self.word_of(member)?.latency
    }

    /// Whether these standbys could elect one of them, and commit without this primary.
    fn suffice(&self, record: &Record, is_one: impl Fn(&Member) -> bool) -> bool {
        let to_commit = if self.policy.durability == Durability::Strict { self.policy.copies() } else { 1 };
        record.voter_set.has_read_quorum(&is_one)
            && record.voter_set.voters.iter().filter(|voter| is_one(voter)).count() >= to_commit
    }

    /// Whether a switchover would find a standby to take over, and a read quorum to choose it.
    pub(in crate::node) fn has_candidate(&self, record: &Record, named: Option<&Instance>) -> bool {
        let stays = |voter| {
            self.word_of(voter).is_some_and(|report| report.condition == Condition::Streaming && !report.stopping)
        };
        let mut candidates =
            record.voter_set.voters.iter().filter(|voter| named.is_none_or(|named| *named == voter.instance));
        candidates.any(stays) && self.can_elect(record)
    }

    /// The standby that can take over from a primary whose volume is full. On a full volume postgres can neither stop
    /// cleanly nor start, so those with room must be enough to elect and to commit. If they are not, the primary goes
    /// on serving what it can.
    pub(in crate::node) fn relief(&self) -> Option<&Instance> {
        let record = self.record().filter(|_| self.leads() && self.disk() == Some(Disk::Full))?;
        let candidate = |voter: &Member| {
            self.word_of(voter).filter(|report| report.has_room && self.has_candidate(record, Some(&report.instance)))
        };
        let best = record.voter_set.voters.iter().filter_map(candidate).max_by_key(|report| report.slot_copies);
        best.filter(|_| self.suffice(record, |voter| candidate(voter).is_some())).map(|report| &report.instance)
    }

    /// Begins or carries on a demotion, or a switchover that was requested or that a full volume calls for.
    pub(super) fn switch_over(&mut self, record: &Record) -> Option<Action> {
        if self.is_demoting(record) {
            return Some(self.hand_over(None, true));
        }
        if let Some(candidate) =
            self.request(Verb::Switchover).filter(|candidate| self.has_candidate(record, Some(candidate)))
        {
            let candidate = candidate.clone();
            return (!self.awaits_replay(record, &candidate)).then(|| self.hand_over(Some(candidate), true));
        }
        self.lead.run.as_mut()?.handover_wanted_at = None;
        // With no API there would be no election, and postgres might not start again on a full volume.
        let candidate = self.relief().filter(|_| self.reaches_api())?.clone();
        Some(self.hand_over(Some(candidate), false))
    }

    /// Clients are served during the first checkpoint, and the one that shuts down then has little to write.
    pub(in crate::node) fn hand_over(&mut self, candidate: Option<Instance>, patient: bool) -> Action {
        if patient && self.lead.wants_stop_checkpoint() {
            return Action::Checkpoint;
        }
        self.lead.abdicated = true;
        self.lead.preferred = candidate;
        // If no election can be opened, the primary resumes and does not try again until the API repeats the request.
        self.requests.remove(&Verb::Switchover);
        Action::Stop(Shutdown::Clean)
    }

    /// A live primary refuses to be forced out, and to hand over to an instance that cannot take over.
    pub(in crate::node) fn dismiss(&mut self) -> Option<Effect> {
        let settled = self.lead.run.as_ref().is_some_and(|run| self.since(run.since) >= self.policy.after);
        let record = self.record().filter(|_| self.leads() && settled)?;
        let refusal = |verb: Verb, request: &Request| match verb {
            _ if request.epoch < record.epoch => None,
            _ if request.epoch > record.epoch => Some(Refusal::FutureEpoch),
            Verb::Force => Some(Refusal::PrimaryIsAlive),
            Verb::Switchover if request.instance == self.instance => Some(Refusal::IsThePrimary),
            Verb::Switchover => (!self.has_candidate(record, Some(&request.instance))).then_some(Refusal::NoCandidate),
        };
        let (verb, refusal) = self.requests.iter().find_map(|(verb, it)| Some((*verb, refusal(*verb, it)?)))?;
        Some(Effect::Dismiss(verb, self.requests.remove(&verb)?, refusal))
    }
}
