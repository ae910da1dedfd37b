//! Measures for how long WAL has waited for the repository, also while archiving cannot even begin.

use std::convert::Infallible;

use anyhow::Result;
use tokio::time::Instant;

use super::{Archiver, secured};
use crate::state::status::AgentStatus;

pub async fn keep(archiver: &Archiver) -> Result<Infallible> {
    let (mut statuses, handle) = (archiver.statuses.clone(), &archiver.handle);
    let lacking = |agent: &Option<AgentStatus>| {
        let is_wanted = archiver.configuration.borrow().latest.archive.is_some();
        secured(agent).filter(|secured| is_wanted && *secured > *handle.stored.borrow())
    };
    loop {
        let oldest = lacking(&*statuses.wait_for(|agent| lacking(agent).is_some()).await?);
        handle.waiting_since.send_replace(Some(Instant::now()));
        statuses.wait_for(|agent| lacking(agent).is_none() || Some(*handle.stored.borrow()) >= oldest).await?;
        handle.waiting_since.send_replace(None);
    }
}
