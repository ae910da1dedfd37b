//! Lets the poolers that are connected into `pg_hba.conf`, and takes out those that have gone.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use rustix::process::Signal;
use tokio::time::{Instant, timeout};

use crate::files;
use crate::local::Postgres;
use crate::postgres::{datadir, pooled};
use crate::state::poolers::{Admission, Poolers};

/// How long a pooler keeps its line when its stream to this agent has ended. Its address may then be another pod's.
const GRACE: Duration = Duration::from_secs(10);
pub async fn keep(postgres: Arc<Postgres>, poolers: Poolers) -> Result<Infallible> {
    let mut connected = poolers.connected.subscribe();
    let earlier = pooled::listed(&pooled::read(&postgres.layout).unwrap_or_default());
    let mut seen: BTreeMap<_, _> = earlier.into_iter().map(|ip| (ip, Instant::now())).collect();
    loop {
        seen.extend(
            connected.borrow_and_update().values().filter_map(|pooler| Some((pooler.address?, Instant::now()))),
        );
        seen.retain(|_, at| at.elapsed() < GRACE);
        if let Err(error) = admit(&postgres, &poolers, seen.keys().copied().collect()).await {
            tracing::debug!("cannot admit the poolers yet: {error:#}");
        }
        let pause = if seen.is_empty() { GRACE } else { Duration::from_secs(1) };
        let _a_second_has_passed = timeout(pause, connected.changed()).await;
    }
}

async fn admit(postgres: &Postgres, poolers: &Poolers, addresses: BTreeSet<IpAddr>) -> Result<()> {
    let admission = &poolers.admission;
    if admission.borrow().as_ref().is_some_and(|admission| admission.addresses == addresses) {
        return Ok(());
    }
    let before = pooled::read(&postgres.layout)?;
    let after = pooled::renewed(&before, &addresses);
    // After a restart of the agent, the rules in force are those that it starts with.
    let rules = match &*admission.borrow() {
        Some(known) => known.rules.clone(),
        None => postgres.config()?.0.tuning.hba.clone(),
    };
    if after != before {
        files::replace(&postgres.layout.hba_conf(), &after)?;
    }
    // Nothing may come between the file and this, or the next to write the file would use the old addresses.
    admission.send_replace(Some(Admission { addresses, rules }));
    // A server that is still starting reloads before it serves as the primary.
    let reloads = after != before && datadir::is_accepting(&postgres.layout);
    if reloads { postgres.runner.signal(Signal::HUP).await } else { Ok(()) }
}
