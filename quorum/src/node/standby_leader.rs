//! The leader of a cluster that follows another, and how the cluster becomes one and ceases to be.

use super::Node;
use crate::{
    Action, DesiredRole, Feed, Member, Position, Primary, Record, Repair, Replica, Server, Shutdown, Timeline, VoterSet,
};

impl Node {
    /// Whether this primary is to stop for good. It serves on while no election could follow.
    pub(super) fn is_demoting(&self, record: &Record) -> bool {
        self.policy.desired_role == DesiredRole::Follow
            && record.replica.is_none()
            && self.leads()
            && self.can_elect(record)
    }

    /// The record that a leader writes about how the cluster follows its source.
    pub(super) fn leading_replica(&self, record: &Record) -> Option<Record> {
        let Some(replica) = record.replica.filter(|_| self.leads()) else {
            return (self.is_demoting(record) && self.is_at_rest()).then(|| record.demoted());
        };
        let Some(Server::Primary(leader @ Primary { feed: Some(feed), .. })) = self.settled_server() else {
            return None;
        };
        let alone = VoterSet::alone(self.me()?);
        match feed {
            // The others hold the same WAL, and must not be elected while the leader's is replaced.
            _ if self.loss(leader).is_some() => (record.voter_set != alone).then(|| record.with_voter_set(alone)),
            _ if leader.timeline != record.timeline => Some(record.on_timeline(leader.timeline)),
            Feed::Drained(end) if self.policy.desired_role == DesiredRole::Lead => {
                let holders = self.senders_of(leader, &record.voter_set.voters).filter(|sender| sender.flushed >= *end);
                let replica = Some(Replica { ending: true, ..replica });
                let election = Record { replica, ..record.opened_for(Some(self.instance.clone())) };
                (holders.count() + 1 >= record.voter_set.voters.len()).then_some(election)
            }
            Feed::Open | Feed::Lost(_) | Feed::Drained(_) => None,
        }
    }

    pub(super) fn loss(&self, leader: &Primary) -> Option<Repair> {
        let Some(Feed::Lost(repair)) = leader.feed else { return None };
        (self.policy.desired_role == DesiredRole::Follow).then_some(repair)
    }

    /// A standby leader keeps its identity through a repair, since it is the only voter.
    pub(super) fn resync(&mut self, record: &Record, server: &Server) -> Option<Action> {
        if let Server::Primary(leader) = server
            && let Some(repair) = self.loss(leader)
            && record.voter_set.voters.len() == 1
            && self.durable.repair.is_none()
        {
            (self.durable.repair, self.follow.rewinding) = (Some(Repair::Clone), repair == Repair::Rewind);
        }
        self.durable.repair?;
        let repair = if self.follow.rewinding { Repair::Rewind } else { Repair::Clone };
        let system_id = record.system_id.clone()?;
        Some(if server.is_stopped() { Action::Resync(repair, system_id) } else { Action::Stop(Shutdown::Clean) })
    }

    /// A voter that has not answered may be on any of the source's timelines, and would outrank the primary's own in a
    /// later election. So a promotion takes every voter's answer, and without them is put off.
    pub(super) fn outcome(&self, record: &Record, winner: Member, end: Position, answers: usize) -> Option<Record> {
        let Some(replica) = record.replica else { return Some(record.won_by(winner)) };
        if replica.ending && answers == record.voter_set.voters.len() {
            Some(record.branched_by(replica, winner, end.timeline))
        } else {
            let waits = replica.ending && self.since(self.reign_since) < self.policy.courtesy() * 3;
            (!waits).then(|| record.led_as_replica_by(replica, winner, end.timeline))
        }
    }

    /// Whether the cluster has taken timelines of its own since this member last followed its source.
    pub(super) fn missed_branch(&self, record: &Record) -> Option<Timeline> {
        record.branched.filter(|branched| self.durable.followed_source_after.is_some_and(|own| own < *branched))
    }
}
