//! A replica that is promoted while its source still takes writes is a copy beside that source.

use anyhow::{Context, Result};
use howdah_archive::Repository;

use super::{Detacher, has_work, held_file};
use crate::clients::remote::Remote;
use crate::storage::marker::Marker;

/// Who can say whether the source still takes writes.
pub enum Witness<'a> {
    Server(&'a Remote),
    /// With the source's name in it.
    Repository(&'a Repository, &'a str),
    /// Those of the subscriptions, which are asked after the promotion.
    Publishers,
}

/// On a standby leader that is to be promoted. Returns false while postgres restarts with its workers held. From the
/// promotion on, the marker is dealt with as that of copied volumes is.
pub async fn prepare(detacher: &Detacher, witness: Witness<'_>) -> Result<bool> {
    if detacher.copies.is_marked() && held_file(&detacher.layout).exists() {
        return Ok(true);
    }
    let pid = detacher.runner.postgres_pid();
    // Even one that is disabled would drop the source's slot with itself.
    if !has_work(detacher, "subslotname IS NOT NULL", "pg_cron|pglogical|timescaledb").await? {
        return Ok(true);
    }
    let own = detacher.configuration.borrow().latest.identity.clone();
    let has_stopped = match (&witness, &own) {
        (Witness::Server(source), _) => source.ask(&detacher.runner, "SELECT to_json(pg_is_in_recovery())").await?,
        (Witness::Repository(repository, name), Some(own)) => {
            detacher.copies.lookout.is_gone(repository, name, own).await?
        }
        (Witness::Repository(..) | Witness::Publishers, _) => false,
    };
    if has_stopped {
        return Ok(true);
    }
    let record = detacher.source.record.borrow().clone().context("there is no record")?;
    let name = if matches!(witness, Witness::Publishers) { own.map(|own| own.name) } else { None };
    detacher.volume.with(move |layout| Marker::beside_source(&record, name).save(layout)).await?;
    tracing::info!("restarting postgres with its workers held, since the source may still take writes");
    detacher.restarting.send_replace(pid);
    Ok(false)
}

/// On a standby leader that is not to be promoted after all. The source may be gone by the next time.
pub async fn call_off(detacher: &Detacher) -> Result<()> {
    if detacher.copies.marker.borrow().as_ref().is_some_and(|marker| marker.is_beside_source) {
        detacher.volume.with(Marker::remove).await?;
        detacher.copies.note_marker(None);
    }
    Ok(())
}
