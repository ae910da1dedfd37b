//! All that the agent says of itself. The driver writes it.

use std::time::Duration;

use howdah_proto::{Phase, StatusResponse};
use howdah_quorum::{Epoch, Lsn, Position, Report};
use tokio::sync::watch;

/// All that the agent says of itself.
#[derive(Clone, Debug, PartialEq)]
pub struct AgentStatus {
    pub report: Report,
    pub status: StatusResponse,
    /// See [`howdah_quorum::Node::secured`].
    pub secured: Option<Position>,
    /// See [`howdah_quorum::Node::starving_at`].
    pub starving_at: Option<Position>,
    /// See [`howdah_quorum::Node::replay_backlog`].
    pub replay_backlog: Option<Duration>,
    /// How far this primary has archived.
    pub archived: Option<Lsn>,
}

impl AgentStatus {
    /// Whether it is the primary, and lets clients in.
    pub fn admits_clients(&self) -> bool {
        matches!(self.status.phase(), Phase::Serving | Phase::Blocked)
    }

    pub fn is_replica(&self) -> bool {
        self.report.record.as_ref().is_some_and(|record| record.replica.is_some())
    }
}

/// None until the agent has looked at its volume.
pub type StatusWatch = watch::Receiver<Option<AgentStatus>>;

/// The epoch in which this instance is the primary, and admits clients.
pub fn admits(agent: &Option<AgentStatus>) -> Option<Epoch> {
    let agent = agent.as_ref().filter(|agent| agent.admits_clients())?;
    Some(agent.report.record.as_ref()?.epoch)
}
