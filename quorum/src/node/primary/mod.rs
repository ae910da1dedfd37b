//! The record's primary: promotion, client access, slots and the route.

mod backlog;
mod lead;
mod replay;
mod tenure;
mod voters;

use std::collections::{BTreeMap, BTreeSet};

use self::backlog::Replay;
pub use self::lead::Lead;
use self::lead::{Barrier, Mark, Run, StopCheckpoint};
use super::Node;
use crate::voter_set::{self, Change};
use crate::{
    Access, Action, Effect, Member, MemberId, Primary, Record, Repair, ReplicationMode, Sender, Server, Settings,
    Standby, StartAs, Term,
};

impl Node {
    pub(super) fn note_primary(&mut self, primary: &Primary) {
        let (now, epoch) = (self.now, self.epoch());
        let run = self.lead.run.get_or_insert_with(|| Run {
            since: now,
            heard: BTreeMap::new(),
            replays: BTreeMap::new(),
            access: Mark::Unwritten,
            barrier: None,
            checkpointed: false,
            stop_checkpoint: StopCheckpoint::No,
            handover_wanted_at: None,
        });
        for sender in primary.senders.iter().filter(|sender| sender.epoch == epoch) {
            if run.heard.get(&sender.id).is_none_or(|(reply, _)| *reply != sender.reply) {
                run.heard.insert(sender.id, (sender.reply, now));
            }
        }
        run.heard.retain(|id, _| primary.slots.contains(id));
        let replay = |sender: &Sender| (sender.id, Replay::after(run.replays.get(&sender.id).copied(), sender, now));
        run.replays = primary.senders.iter().filter(|sender| sender.epoch == epoch).map(replay).collect();
        run.access.note(primary.flushed);
        if let Some((_, Barrier::Walsenders(mark) | Barrier::Voters(mark))) = &mut run.barrier {
            mark.note(primary.flushed);
        }
        if self.hears(Self::witnesses_needed) {
            self.lead.supported_at = now;
        }
    }

    pub(super) fn lead_action(&mut self, record: &Record, server: &Server) -> Option<Action> {
        let (me, is_replica) = (self.me()?, record.replica.is_some());
        if let Some(action) = is_replica.then(|| self.resync(record, server)).flatten() {
            return Some(action);
        } else if server.is_standby_leader() && !is_replica {
            return self.apply(
                Settings { access: Access::Closed, replication_mode: ReplicationMode::Disconnected, hasty: false },
                server,
            );
        }
        self.durable.followed_source_after = record.replica.map(|replica| replica.own);
        if self.durable.term.is_none() {
            let mut voter_set = record.voter_set.clone();
            voter_set.uncounted.extend(voter_set::surplus(&me, &voter_set, &self.policy, |voter| {
                self.is_up(voter) && !self.is_ailing(voter)
            }));
            let sync = voter_set::first_sync(&me, &voter_set, &self.policy);
            self.durable.term = Some(Term { epoch: record.epoch, timeline: record.timeline, promoted: false, sync });
        }
        let term = self.durable.term.as_mut()?;
        term.promoted |= matches!(server, Server::Primary(_));
        let start_as = if term.promoted && !is_replica { StartAs::Primary } else { StartAs::Standby };
        let replication_mode = if is_replica {
            ReplicationMode::StandbyLeader(term.epoch)
        } else {
            ReplicationMode::Lead { epoch: term.epoch, sync: term.sync.clone() }
        };
        let closed = Settings { access: Access::Closed, replication_mode, hasty: false };
        match server {
            Server::Stopped { .. } => self.may_resume(record).then_some(Action::Start(start_as, closed)),
            // It may need the source's WAL to become consistent.
            Server::Starting | Server::Standby(_) if is_replica => self.apply(closed, server),
            Server::Starting | Server::Silent => None,
            Server::Standby(standby) => {
                self.apply(closed.clone(), server).or_else(|| self.promote(record, standby, &closed))
            }
            Server::Primary(primary) => {
                self.switch_over(record).or_else(|| self.serve(record, primary, closed, server))
            }
        }
    }

    fn promote(&mut self, record: &Record, standby: &Standby, closed: &Settings) -> Option<Action> {
        if self.lead.promoting || standby.settings.as_ref() != Some(closed) {
            return None;
        }
        let Some(end) = standby.end else { return self.unsettle(standby) };
        if end.timeline > record.timeline {
            // It was promoted onto a timeline that nobody reserved for it, and restarted before anyone saw that.
            self.durable.id = None;
            None
        } else if end.timeline == record.timeline {
            // It was promoted, and restarted before it could store that.
            self.lead.unfit = true;
            self.lead.abdicated = true;
            None
        } else if standby.newest_history > end.timeline {
            // PostgreSQL would take that timeline as the new one's parent.
            Some(Action::Forget(end.timeline))
        } else {
            Some(Action::Promote {
                from: end.timeline,
                onto: record.timeline,
                slots: self.wanted_slots(record, &[].into()),
            })
        }
    }

    fn serve(&mut self, record: &Record, primary: &Primary, mut settings: Settings, server: &Server) -> Option<Action> {
        let access = self.lead.run.as_ref()?.access;
        let was_open = [self.written.as_ref(), primary.settings.as_ref()]
            .into_iter()
            .flatten()
            .any(|settings| settings.access == Access::Open);
        if was_open || record.replica.is_some() || self.may_open(record, primary, access) {
            settings.access = Access::Open;
        }
        if let Some(apply) = self.apply(settings.clone(), server) {
            return Some(apply);
        }
        let slots = self.wanted_slots(record, &primary.slots);
        if slots != primary.slots {
            return Some(Action::Slots(slots));
        }
        if access == Mark::Unwritten {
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
    fn may_open(&self, record: &Record, primary: &Primary, access: Mark) -> bool {
        let Some(Term { sync, .. }) = &self.stored.term else { return false };
        let counted = record.voter_set.counted().cloned().collect();
        let passed = |members: &BTreeSet<Member>| {
            self.senders_of(primary, members).filter(|sender| access.passed_by(sender)).count()
        };
        matches!(access, Mark::At(_))
            && passed(&counted) + 1 >= record.voter_set.copies
            && passed(&sync.standbys) >= sync.count
    }

    /// A slot outlives its member's absence, and goes once every instance has shown that it is not its own.
    fn wanted_slots(&self, record: &Record, present: &BTreeSet<MemberId>) -> BTreeSet<MemberId> {
        let mut slots: BTreeSet<_> = self.peers.values().filter_map(|peer| peer.report.id).collect();
        slots.extend(record.voter_set.voters.iter().map(|voter| voter.id).filter(|id| Some(*id) != self.durable.id));
        if self.peers.len() + 1 < self.policy.instances.len() {
            slots.extend(present);
        }
        slots
    }

    pub(super) fn is_serving(&self) -> bool {
        let is_meant = |replication_mode: &ReplicationMode| !matches!(replication_mode, ReplicationMode::StandbyLeader(epoch) if *epoch != self.epoch());
        let open = |primary: &Primary| {
            primary
                .settings
                .as_ref()
                .is_some_and(|settings| settings.access == Access::Open && is_meant(&settings.replication_mode))
        };
        self.leads() && matches!(self.server(), Some(Server::Primary(primary)) if open(primary))
    }

    /// The reload that admits clients is far quicker than the route, so the route need not wait to see it.
    fn is_opening_access(&self) -> bool {
        let open = |settings: &Settings| {
            let is_now = matches!(settings.replication_mode, ReplicationMode::Lead { epoch, .. } | ReplicationMode::StandbyLeader(epoch) if epoch == self.epoch());
            settings.access == Access::Open && is_now
        };
        self.written.as_ref().is_some_and(open) && matches!(self.server(), Some(Server::Primary(_)))
    }

    pub(super) fn route(&mut self) -> Option<Effect> {
        let due = !self.lead.routed && !self.lead.routing && self.lead.routes.is_due(self.now);
        (due && (self.is_serving() || self.is_opening_access())).then(|| {
            self.lead.routing = true;
            Effect::Route(self.epoch())
        })
    }
}
