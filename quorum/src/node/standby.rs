//! Every member but the record's primary: following, and the ladder of repairs.

use std::time::Duration;

use super::{Moment, Node, Retry, Seen};
use crate::{
    Access, Action, Address, Call, Lsn, Position, Record, Repair, ReplicationMode, Server, Settings, Shutdown, Source,
    Standby, StartAs, Upstream,
};

/// How long a standby may fail to stream from a primary that it can reach, before it climbs a rung. It outlasts
/// the timeout that frees a slot from a lost connection.
const PATIENCE: Duration = Duration::from_secs(15);
const LONGEST_PATIENCE: Duration = Duration::from_secs(600);
/// A server that refuses connections for this long may need the primary's WAL to become consistent.
const INCONSISTENT: Duration = Duration::from_secs(10);
/// A receiver that is refused still shows as streaming for a moment.
const STEADY: Duration = Duration::from_secs(1);
/// How long a member lets others clone before it.
const LONGEST_QUEUE: Duration = Duration::from_secs(30);

#[derive(Clone, Debug)]
pub(super) struct Follow {
    /// Spaces the starts of a postgres that keeps exiting.
    pub restarts: Retry,
    /// When the primary's PostgreSQL last answered this member.
    pub reached_at: Option<Moment>,
    /// The repair that this member's data needs, until it takes a new identity to carry it out.
    pub need: Option<Repair>,
    /// The volume says that it needs a clone, and a rewind is tried first.
    pub rewinding: bool,
    /// The WAL that a forced election gave up has been copied aside.
    pub kept_wal: bool,
    clearance: Clearance,
    restart_wanted: bool,
    /// How many repairs have been tried since it last streamed.
    rung: u32,
    progress_at: Moment,
    streaming_since: Option<Moment>,
    starved_since: Option<Moment>,
    /// The oldest end of the primary's WAL that is not yet replayed here, and when it was reported.
    behind: Option<(Lsn, Moment)>,
}

/// Data may be discarded only if a read that began with postgres stopped shows that the member is no voter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Clearance {
    None,
    Asked,
    Given,
}

impl Follow {
    pub fn new(now: Moment) -> Self {
        Self {
            restarts: Retry::default(),
            reached_at: None,
            need: None,
            rewinding: false,
            kept_wal: false,
            clearance: Clearance::None,
            restart_wanted: false,
            rung: 0,
            progress_at: now,
            streaming_since: None,
            starved_since: None,
            behind: None,
        }
    }

    /// What was wrong under one primary may be right under the next, and an election needs the member running.
    pub fn note_new_reign(&mut self, now: Moment) {
        *self = Self { restarts: self.restarts, ..Self::new(now) };
    }

    pub fn note_progress(&mut self, now: Moment) {
        self.progress_at = now;
    }

    pub fn note_call(&mut self, call: Option<&Call>, stopped: bool) {
        if self.clearance != Clearance::Given {
            let asks = call == Some(&Call::Read) && stopped && self.need.is_some();
            self.clearance = if asks { Clearance::Asked } else { Clearance::None };
        }
    }

    pub fn note_read(&mut self, unlisted: bool) {
        if self.clearance == Clearance::Asked {
            self.clearance = if unlisted { Clearance::Given } else { Clearance::None };
        }
    }

    pub fn streams_steadily(&self, now: Moment) -> bool {
        self.streaming_since.is_some_and(|since| now.saturating_sub(since) >= STEADY)
    }

    pub fn is_within_lag_limit(&self, now: Moment, limit: Duration) -> bool {
        self.behind.is_none_or(|(_, since)| now.saturating_sub(since) <= limit)
    }
}

impl Node {
    pub(super) fn note_standby(&mut self, before: Option<&Seen>, standby: &Standby) {
        let now = self.now;
        let previous = match before.map(|seen| &seen.observation.server) {
            Some(Server::Standby(previous)) => Some(previous),
            _ => None,
        };
        let received_more = previous.is_some_and(|previous| standby.received > previous.received);
        if received_more && self.follows_now(standby) {
            // The WAL may have come at any time since the last look.
            self.primary_alive_at = self.primary_alive_at.max(before.map_or(now, |seen| seen.at));
        }
        let reported = self.source().map(|source| (source.flushed, now));
        let follow = &mut self.follow;
        follow.streaming_since =
            standby.streaming.then(|| follow.streaming_since.filter(|_| previous.is_some()).unwrap_or(now));
        follow.starved_since = (standby.starved && standby.end.is_none()).then(|| follow.starved_since.unwrap_or(now));
        let streamed = follow.streaming_since.map_or(Duration::ZERO, |since| now.saturating_sub(since));
        // A receiver that hangs still shows as streaming.
        let stuck = follow.behind.is_some_and(|(lsn, _)| lsn > standby.received) && !received_more;
        if (streamed >= STEADY && !stuck) || previous.is_none_or(|previous| standby.replayed > previous.replayed) {
            follow.progress_at = now;
        }
        if streamed >= PATIENCE {
            follow.rung = 0;
        }
        let unreplayed = |(lsn, _): &(Lsn, Moment)| *lsn > standby.replayed;
        follow.behind = follow.behind.filter(unreplayed).or(reported.filter(unreplayed));
    }

    pub(super) fn received(&self) -> Option<Lsn> {
        let Server::Standby(standby) = self.server()? else { return None };
        (self.durable.follows.is_some() && self.follow.need.is_none()).then_some(standby.received.max(standby.replayed))
    }

    /// Whether the server is set to follow this epoch's primary.
    pub(super) fn follows_now(&self, standby: &Standby) -> bool {
        matches!(&standby.settings, Some(Settings { replication_mode: ReplicationMode::Follow(upstream), .. }) if upstream.epoch == self.epoch())
    }

    /// What the record's primary says of itself.
    fn source(&self) -> Option<&Source> {
        self.word_of(self.record()?.primary.as_ref()?)?.source.as_ref()
    }

    /// The source, once it keeps WAL for this member.
    fn prepared_source(&self) -> Option<&Source> {
        self.source().filter(|source| self.durable.id.is_some_and(|id| source.slots.contains(&id)))
    }

    pub(super) fn primary_address(&self) -> Option<Address> {
        let primary = self.record()?.primary.as_ref()?;
        let reported = self.peers.get(&primary.instance).map(|peer| &peer.report.address);
        reported.or(self.set_upstream().map(|upstream| &upstream.address)).cloned()
    }

    /// The upstream that the server already has, if it is this epoch's.
    fn set_upstream(&self) -> Option<&Upstream> {
        match &self.written.as_ref().or(self.server()?.settings())?.replication_mode {
            ReplicationMode::Follow(upstream) if upstream.epoch == self.epoch() => Some(upstream),
            ReplicationMode::Follow(_)
            | ReplicationMode::Disconnected
            | ReplicationMode::Lead { .. }
            | ReplicationMode::StandbyLeader(_) => None,
        }
    }

    fn upstream(&self) -> Option<Upstream> {
        Some(Upstream { epoch: self.epoch(), address: self.primary_address()?, standby: self.me()? })
    }

    pub(super) fn follow_action(&mut self, record: &Record, server: &Server) -> Option<Action> {
        self.climb(server);
        if self.durable.repair == Some(Repair::Rewind) && (self.votes() || self.is_asked_to_force(record)) {
            // Only a forced election lists such a member, and its data may be the furthest.
            self.durable.repair = None;
        }
        if self.durable.repair.is_some() || self.follow.need.is_some() || self.follow.restart_wanted {
            return if server.is_stopped() { self.repair(record) } else { self.stop_for_repair(server) };
        }
        let known = self.durable.follows == Some(record.epoch);
        let hoping =
            *server == Server::Starting && self.server_age() >= INCONSISTENT && self.missed_branch(record).is_none();
        let welcome = self.set_upstream().is_some() || self.prepared_source().is_some();
        let replication_mode = self
            .upstream()
            .filter(|_| (known || hoping) && welcome)
            .map_or(ReplicationMode::Disconnected, ReplicationMode::Follow);
        let mut settings = Settings {
            access: Access::Closed,
            hasty: matches!(replication_mode, ReplicationMode::Follow(_)) && self.is_changing_hands(),
            replication_mode,
        };
        match server {
            Server::Stopped { .. } => {
                let due = self.follow.restarts.is_due(self.now) && !self.stands_aside(record);
                due.then_some(Action::Start(StartAs::Standby, settings))
            }
            Server::Standby(standby) => {
                // Readers come in once it streams: before that it may hold commits that a failover discarded.
                let was_open = standby.settings.as_ref().is_some_and(|settings| settings.access == Access::Open);
                if was_open || (known && standby.streaming) {
                    settings.access = Access::Open;
                }
                let loaded = standby.settings.as_ref() == Some(&settings);
                self.apply(settings, server)
                    .or_else(|| (!known && loaded).then(|| self.compare(record, standby)).flatten())
            }
            Server::Starting | Server::Silent | Server::Primary(_) => {
                let access = self.written.as_ref().map_or(Access::Closed, |written| written.access);
                // With no answer and no memory of what was written, a follower's settings cannot be told from a
                // disconnected standby's.
                let blind =
                    self.written.is_none() && known && settings.replication_mode == ReplicationMode::Disconnected;
                if blind { None } else { self.apply(Settings { access, ..settings }, server) }
            }
        }
    }

    /// While the others can elect a primary and commit, a stopped member waits out the failover. Clients still come to
    /// an old primary, and a closed port turns them away sooner than its postgres would.
    fn stands_aside(&self, record: &Record) -> bool {
        let others = record.voter_set.voters.iter().filter(|voter| self.is_up(voter)).count();
        self.is_changing_hands() && others >= record.voter_set.read_quorum().max(record.voter_set.copies)
    }

    /// Decides, for a disconnected standby, whether it can follow the new primary as it is.
    fn compare(&mut self, record: &Record, standby: &Standby) -> Option<Action> {
        let Some(end) = standby.end else { return self.unsettle(standby) };
        let extends = self.source()?.extends(record.timeline, Position { lsn: standby.replayed, ..end });
        // A timeline of the cluster's source may have the id of one of its own, and `pg_rewind` trusts ids.
        let is_namesake = self.missed_branch(record).is_some_and(|branched| end.timeline >= branched);
        if !extends || is_namesake {
            self.follow.need = Some(if is_namesake { Repair::Clone } else { Repair::Rewind });
            self.follow.rung = 2;
            return self.stop_for_repair(&Server::Standby(standby.clone()));
        }
        if standby.newest_history > end.timeline && standby.newest_history != record.timeline {
            // It was heading for a timeline that the cluster may have abandoned.
            return Some(Action::Forget(end.timeline));
        }
        self.durable.follows = Some(record.epoch);
        self.durable.followed_source_after = record.replica.map(|replica| replica.own);
        None
    }

    /// A disconnected server that has replayed everything and still cannot vouch for its position can after a restart.
    pub(super) fn unsettle(&self, standby: &Standby) -> Option<Action> {
        let stuck = standby.starved && self.follow.starved_since.is_some_and(|since| self.since(since) >= STEADY * 2);
        (stuck && self.since(self.reign_since) >= STEADY * 2).then_some(Action::Stop(Shutdown::Clean))
    }

    /// Whether the member has long failed to stream from a primary that is ready for it.
    pub(super) fn is_stalling(&self) -> bool {
        self.durable.repair.is_none()
            && self.follow.need.is_none()
            && self.since(self.follow.progress_at) >= PATIENCE / 2
    }

    fn climb(&mut self, server: &Server) {
        let barred = self.seen.as_ref().is_some_and(|seen| seen.observation.barred);
        if barred || self.source().is_none() || self.durable.repair.is_some() || self.follow.need.is_some() {
            return self.follow.note_progress(self.now);
        }
        let patience = match server {
            Server::Starting => LONGEST_PATIENCE,
            Server::Standby(standby) if !standby.starved => LONGEST_PATIENCE,
            Server::Standby(_) | Server::Stopped { .. } | Server::Silent | Server::Primary(_) => {
                (PATIENCE * (1 << self.follow.rung.saturating_sub(2).min(8))).min(LONGEST_PATIENCE)
            }
        };
        // No repair of the data fixes a network.
        let reachable = self.follow.reached_at.is_some_and(|at| self.since(at) < self.policy.after);
        if !reachable || self.prepared_source().is_none() || self.since(self.follow.progress_at) < patience {
            return;
        }
        // If the data has filled every volume, a copy would not fit, and the attempt would erase this one.
        let primary = self.record().and_then(|record| self.word_of(record.primary.as_ref()?));
        let room = self.has_room() || primary.is_some_and(|primary| primary.has_room);
        match self.follow.rung {
            _ if !room => {
                self.follow.restart_wanted = true;
                return self.follow.note_progress(self.now);
            }
            0 => self.follow.restart_wanted = true,
            1 => self.follow.need = Some(Repair::Rewind),
            _ => self.follow.need = Some(Repair::Clone),
        }
        self.follow.rung = self.follow.rung.saturating_add(1);
        self.follow.note_progress(self.now);
    }

    fn stop_for_repair(&self, server: &Server) -> Option<Action> {
        // `pg_rewind` needs a clean stop, and a server that does not answer would not make one.
        Some(Action::Stop(if *server == Server::Silent { Shutdown::Immediate } else { Shutdown::Clean }))
    }

    pub(super) fn awaits_clearance(&self) -> bool {
        self.follow.need.is_some() && self.follow.clearance != Clearance::Given && !self.votes() && self.is_at_rest()
    }

    fn repair(&mut self, record: &Record) -> Option<Action> {
        self.follow.restart_wanted = false;
        if self.follow.need.is_some() && self.follow.clearance == Clearance::Given && !self.votes() {
            self.follow.clearance = Clearance::None;
            let need = self.follow.need.take();
            self.renew_identity(need);
            return None;
        }
        let source = self.prepared_source()?;
        let repair = self.durable.repair?;
        if let Some(forced) = record.forced
            && !self.follow.kept_wal
            && self.has_data()
        {
            return Some(Action::KeepWal { forced, timeline: record.timeline, history: source.history.clone() });
        }
        match repair {
            Repair::Rewind if source.checkpointed => {
                (self.durable.repair, self.follow.rewinding) = (Some(Repair::Clone), true);
                None
            }
            Repair::Rewind => None,
            Repair::Clone if self.follow.rewinding => self.upstream().map(Action::Rewind),
            Repair::Clone => self.upstream().filter(|_| self.has_turn_to_clone()).map(Action::Clone),
        }
    }

    /// Each clone ends two WAL segments, so several at once can outrun the slots of a small volume.
    fn has_turn_to_clone(&self) -> bool {
        let mut earlier = self.peers.range(..self.instance.clone()).map(|(_, peer)| peer);
        self.server_age() >= LONGEST_QUEUE
            || !earlier.any(|peer| peer.report.need == Some(Repair::Clone) && self.since(peer.at) < self.policy.after)
    }
}
