//! Keeps the pod's label `howdah.dev/role`, by which `NAME-ro` selects it, true while no operator runs.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use howdah_crds::status::Role;
use howdah_proto::Phase;
use tokio::time::sleep;

use crate::ControlPlane;
use crate::control::within_deadline;
use crate::state::status::{AgentStatus, StatusWatch};

/// A new label changes `NAME-ro`, and kube-proxy would make a move of `NAME-rw` that came just after wait a second.
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(16);

/// In any other phase the pod is not ready, and no Service goes by its label.
fn role(agent: &Option<AgentStatus>) -> Option<Role> {
    match agent.as_ref()?.status.phase() {
        Phase::Serving | Phase::Blocked => Some(Role::Primary),
        Phase::Streaming => Some(Role::Standby),
        _ => None,
    }
}

pub async fn keep(control: Arc<dyn ControlPlane>, mut statuses: StatusWatch) -> Result<()> {
    loop {
        let now = role(&statuses.borrow());
        let label = async {
            let mut pause = FIRST_PAUSE;
            while let Some(role) = now {
                sleep(pause).await;
                if within_deadline("label the pod with its role", control.label(role)).await.is_some() {
                    break;
                }
                pause = (pause * 2).min(LONGEST_PAUSE);
            }
            std::future::pending::<()>().await;
        };
        tokio::select! {
            () = label => {}
            changed = async { statuses.wait_for(|agent| role(agent) != now).await.map(drop) } => changed?,
        }
    }
}
