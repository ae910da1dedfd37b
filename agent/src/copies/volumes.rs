//! Finds out what a cluster on copied volumes is: a copy beside its original, or the original's successor.
//!
//! Either way it goes on as a new incarnation. The old one's archive may reach further than the volumes do, and may
//! still be written to.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use howdah_contract::config::AgentConfig;
use howdah_contract::pod::POSTGRES_PORT;
use howdah_contract::repository::Location;
use howdah_quorum::{Address, Fork, Record};
use postgres_protocol::escape::escape_literal as literal;
use tokio::time::{Instant, timeout};

use super::Detacher;
use super::detach::{Ledger, Subscription};
use crate::clients::repository;
use crate::postgres::{DEADLINE, args, probe, sql};
use crate::storage::marker::{self, Marker};

/// A publisher notices within `wal_sender_timeout`, by default a minute, that a subscriber has died.
const SLOT_PATIENCE: Duration = Duration::from_secs(90);

/// On the primary. It ends once the record has the fork, and fails while it is too early to say. `began` is when it was
/// first tried.
pub async fn settle(detacher: &Detacher, marker: &Marker, record: &Record, began: Instant) -> Result<()> {
    let mut ledger = Ledger::open(&detacher.layout).await?;
    ledger.detach(Some(&marker.incarnation)).await?;
    let config = detacher.configuration.borrow().latest.clone();
    let succeeds = takes_place(detacher, &config, marker, &mut ledger, began).await?;
    if succeeds {
        ledger.reattach(&marker.incarnation).await?;
    }
    let succeeds = succeeds.then(|| marker.incarnation.clone());
    tracing::info!(original = %marker.incarnation, is_gone = succeeds.is_some(), "the volumes are copies");
    let fork = Fork { incarnation: detacher.copies.fork(), succeeds };
    let swap = async {
        let stored = detacher.control.read().await?;
        ensure!(stored.epoch == record.epoch, "there has been an election");
        let refusal = detacher.control.swap(stored.serial, &stored.forked(fork)).await?;
        refusal.is_none().then_some(()).context("the record has changed")
    };
    timeout(DEADLINE, swap).await.context("the Kubernetes API does not answer")?
}

async fn takes_place(
    detacher: &Detacher,
    config: &AgentConfig,
    marker: &Marker,
    ledger: &mut Ledger<'_>,
    began: Instant,
) -> Result<bool> {
    let Some(own) = &config.identity else { return Ok(false) };
    let is_namesake = marker.cluster.as_ref() == Some(&own.name);
    if let Some(former) = &marker.repository {
        // Whoever gives a copy another repository, or none, means it to be a cluster of its own.
        let Some(archive) = config.archive.as_ref().filter(|archive| archive.repository.is_same_place(former)) else {
            return Ok(false);
        };
        // A claim may have been copied with the volumes, and then says nothing of the original.
        let is_shared = matches!(former.location, Location::Url(_));
        if !is_shared && !is_namesake {
            return Ok(false);
        }
        let repository = repository::open(&archive.repository, &detacher.layout, &*detacher.control).await?;
        let lookout = &detacher.copies.lookout;
        if let Some(original) = lookout.note(repository.line(&marker.incarnation.0.parse()?).last_writer().await)? {
            let is_gone = lookout.is_gone(&repository, &original.cluster, own).await?;
            if is_shared || !is_gone {
                return Ok(is_gone);
            }
        }
    }
    if !is_namesake {
        return Ok(false);
    }
    for subscription in ledger
        .detached
        .subscriptions
        .iter_mut()
        .filter(|subscription| subscription.from.as_ref() == Some(&marker.incarnation))
    {
        match is_in_use(detacher, subscription).await {
            Some(false) => {}
            // Its publisher may be long gone. It alone stays detached.
            None if !subscription.was_enabled => subscription.from = None,
            _ if began.elapsed() >= SLOT_PATIENCE => return Ok(false),
            Some(true) => bail!("the slot {} is in use on its publisher", subscription.slot),
            None => bail!("the publisher cannot be asked whether the slot {} is in use", subscription.slot),
        }
    }
    Ok(true)
}

/// Whether someone streams from the slot, if the publisher says. The connection string, which may hold a password,
/// never leaves psql. One that a superuser did not write is not followed.
async fn is_in_use(detacher: &Detacher, Subscription { oid, slot, .. }: &Subscription) -> Option<bool> {
    let script = format!(
        "SELECT subconninfo FROM pg_catalog.pg_subscription it JOIN pg_catalog.pg_roles ON pg_roles.oid = subowner
         WHERE it.oid = {oid} AND rolsuper \\gset
         \\connect -reuse-previous=off :subconninfo
         SELECT active FROM pg_catalog.pg_replication_slots WHERE slot_name = {};\n",
        literal(slot)
    );
    let mut options = args!["--no-password", "-XAtq", "-v", "ON_ERROR_STOP=1", "-U", "postgres", "-d", "postgres"];
    options.extend(args!["-h", detacher.layout.run.display(), "-p", POSTGRES_PORT]);
    let asked = detacher.runner.run_with("psql", options, &script, &[("PGCONNECT_TIMEOUT", "5")]);
    timeout(DEADLINE, asked).await.ok()?.ok().filter(|output| output.success).map(|output| output.stdout.trim() == "t")
}

/// On a standby that streams: whether its primary's volume has no marker, because that has been dealt with, or because
/// only this one came from a snapshot.
pub async fn follows_an_original(detacher: &Detacher) -> Result<bool> {
    let senders = "SELECT sender_host FROM pg_stat_wal_receiver WHERE sender_host IS NOT NULL";
    let Some(host) = sql::column(&sql::connect(&detacher.layout).await?, senders).await?.pop() else {
        return Ok(false);
    };
    let secrets = detacher.secrets.borrow().clone();
    let query = format!("SELECT pg_catalog.pg_stat_file('{}', true) IS NULL", marker::FILE);
    probe::holds(&secrets, &Address(host), &query).await
}
