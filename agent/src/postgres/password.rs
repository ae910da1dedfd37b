//! Keeps the application's password equal to its Secret.

use std::sync::Arc;

use anyhow::Result;
use howdah_crds::pod::APP;
use howdah_proto::Phase;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tokio_postgres::error::SqlState;

use super::{AFTERMATH, DEADLINE, sql};
use crate::Layout;
use crate::net::server::{Outlook, Outlooks};
use crate::secrets::Secrets;

/// PostgreSQL is given only the SCRAM verifier, which has no quote in it.
pub fn clause(secrets: &Secrets) -> String {
    format!("PASSWORD '{}'", postgres_protocol::password::scram_sha_256(secrets.app_password()))
}

/// Sets the password whenever this instance begins to serve, and whenever the Secret changes while it does.
pub async fn keep(
    layout: Arc<Layout>,
    mut secrets: watch::Receiver<Arc<Secrets>>,
    mut outlooks: Outlooks,
) -> Result<()> {
    let serves = |outlook: &Option<Outlook>| outlook.as_ref().is_some_and(|it| it.status.phase() == Phase::Serving);
    loop {
        outlooks.wait_for(serves).await?;
        sleep(AFTERMATH).await;
        let current = secrets.borrow_and_update().clone();
        let clause = tokio::task::spawn_blocking(move || clause(&current)).await?;
        if let Err(error) = timeout(DEADLINE, set(&layout, &clause)).await.map_err(Into::into).flatten() {
            tracing::warn!("cannot set the password of role {APP}: {error}");
            sleep(DEADLINE).await;
            continue;
        }
        tokio::select! {
            changed = secrets.changed() => changed?,
            stopped = async { outlooks.wait_for(|outlook| !serves(outlook)).await.map(drop) } => stopped?,
        }
    }
}

async fn set(layout: &Layout, clause: &str) -> Result<()> {
    match sql::connect(layout).await?.batch_execute(&format!("ALTER ROLE {APP} {clause}")).await {
        // The user has dropped or renamed the role.
        Err(error) if error.code() == Some(&SqlState::UNDEFINED_OBJECT) => Ok(()),
        result => Ok(result?),
    }
}
