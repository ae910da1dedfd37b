//! What a node says of itself.

use super::Node;
use crate::{Access, Action, Condition, Data, Disk, Health, Phase, Repair, Report, Server, Source};

impl Node {
    pub fn report(&self) -> Report {
        Report {
            instance: self.instance.clone(),
            address: self.address.clone(),
            id: self.stored.id,
            record: self.durable.record.clone(),
            condition: self.condition(),
            need: self.follow.need.or(self.durable.repair),
            stopping: self.stopping_since.is_some(),
            has_room: self.has_room(),
            latency: self.seen.as_ref().map(|seen| seen.observation.latency),
            slot_copies: self.slot_copies(),
            sees_primary: self.sees_primary(),
            received: self.received(),
            disconnected_at: self.disconnected_at(),
            source: self.as_source(),
            returned: self.durable.returned,
        }
    }

    pub(super) fn has_room(&self) -> bool {
        self.disk() == Some(Disk::Roomy)
    }

    pub fn health(&self) -> Health {
        let phase = self.phase();
        let open = self.server().and_then(Server::settings).is_some_and(|settings| settings.access == Access::Open);
        let ready = match phase {
            Phase::Serving | Phase::Blocked => true,
            Phase::Streaming => open && self.follow.is_within_lag_limit(self.now, self.policy.max_lag),
            _ => false,
        };
        // Until it has looked, a node must not let anyone conclude that its volume is empty.
        let has_data = self.seen.as_ref().is_none_or(|seen| seen.observation.data != Data::Absent);
        Health { phase, ready, foreign: self.is_foreign(), has_data }
    }

    /// Whether the node has seen its volume, so that [`Node::health`] is no guess.
    pub fn has_looked(&self) -> bool {
        self.seen.is_some()
    }

    fn phase(&self) -> Phase {
        match (self.durable.repair, self.server()) {
            _ if self.stopping_since.is_some() => Phase::Stopping,
            _ if self.action == Some(Action::Initdb) => Phase::Initializing,
            _ if self.is_serving() && self.has_support() => Phase::Serving,
            _ if self.is_serving() => Phase::Blocked,
            (_, Some(Server::Primary(_) | Server::Standby(_))) if self.leads() => Phase::Opening,
            (Some(Repair::Clone), _) if self.follow.rewinding => Phase::Rewinding,
            (Some(Repair::Clone), _) => Phase::Cloning,
            (Some(Repair::Rewind), _) => Phase::Rewinding,
            (None, Some(Server::Standby(_))) if self.condition() == Condition::Streaming => Phase::Streaming,
            (None, Some(Server::Standby(_))) => Phase::Detached,
            (None, _) => Phase::Waiting,
        }
    }

    fn condition(&self) -> Condition {
        let Some(seen) = &self.seen else { return Condition::Down };
        match &seen.observation.server {
            _ if seen.observation.disk == Disk::Failed => Condition::Failed,
            Server::Stopped { .. } | Server::Starting => Condition::Down,
            Server::Silent => Condition::Hung,
            Server::Standby(standby) if standby.streaming && self.follows_now(standby) && !self.suspects() => {
                Condition::Streaming
            }
            Server::Standby(_) | Server::Primary(_) => Condition::Up,
        }
    }

    fn sees_primary(&self) -> bool {
        let Some(seen) = self.seen.as_ref().filter(|_| self.leads()) else {
            return !self.leads() && self.record().is_some_and(|record| record.primary.is_some()) && !self.suspects();
        };
        let lately = |moment| self.since(moment) < self.policy.after / 2;
        let recent =
            lately(seen.at) || (self.busy_at.is_some_and(lately) && self.since(seen.at) < self.policy.strain());
        let promoted = self.stored.term.as_ref().is_some_and(|term| term.promoted);
        let alive = match seen.observation.server {
            Server::Primary(_) => true,
            Server::Silent => false,
            Server::Stopped { .. } | Server::Starting | Server::Standby(_) => {
                !promoted && self.stopping_since.is_none() && self.since(self.reign_since) < self.policy.promotion()
            }
        };
        recent && alive && seen.observation.disk != Disk::Failed
    }

    fn as_source(&self) -> Option<Source> {
        let Server::Primary(primary) = self.server()? else { return None };
        self.stored.term.as_ref().filter(|term| term.promoted && term.epoch == self.epoch() && self.leads())?;
        self.record().filter(|record| primary.feed.is_none() || record.timeline == primary.timeline)?;
        Some(Source {
            history: primary.history.clone(),
            flushed: primary.flushed,
            slots: primary.slots.clone(),
            checkpointed: self.lead.is_checkpointed(),
        })
    }
}
