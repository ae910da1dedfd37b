//! Keeps a primary out of another cluster's repository, and tells others that this one is in use.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Result, ensure};
use howdah_archive::{Line, Origin, Repository, Writer, WriterState};
use howdah_contract::config::Identity;
use howdah_quorum::Record;
use jiff::Timestamp;
use tokio::time::timeout;

use super::Archiver;
use crate::copies::presence::HEARTBEAT;

const RETRY: Duration = Duration::from_secs(5);

/// Comes before any write. A cluster that is in the repository already stays, whoever else is.
pub async fn admit(archiver: &Archiver, repository: &Repository, record: &Record, origin: &Origin) -> Result<()> {
    ensure!(
        !archiver.copies.is_marked(),
        "the volumes are copies, and it is not known yet whether their original is gone. See the condition Detached"
    );
    let Some(own) = archiver.configuration.borrow().latest.identity.clone() else { return Ok(()) };
    let lookout = &archiver.copies.lookout;
    let predecessor = if origin.presumed { None } else { origin.succeeds.clone() };
    for id in [record.archived_as().0.parse()?].into_iter().chain(predecessor) {
        if lookout.note(repository.line(&id).exists().await)? {
            return Ok(());
        }
    }
    lookout.admit(repository, &own).await
}

/// A heartbeat that fails holds up no WAL.
pub async fn announce(archiver: &Archiver, line: &Line) -> Infallible {
    let (mut is_stopping, mut may_stop) = (archiver.handle.is_stopping.subscribe(), false);
    loop {
        let Some(own) = archiver.configuration.borrow().latest.identity.clone() else {
            tokio::time::sleep(RETRY).await;
            continue;
        };
        let state = match (may_stop, own.hibernates) {
            (false, _) => WriterState::Running,
            (true, false) => WriterState::Stopped,
            (true, true) => WriterState::Hibernating,
        };
        let pause = say(line, own, state).await;
        let parts = async { is_stopping.wait_for(|is_stopping| *is_stopping && !may_stop).await.is_ok() };
        may_stop |= timeout(pause, parts).await == Ok(true);
    }
}

/// Returns the time until the next word is due.
pub async fn say(line: &Line, own: Identity, state: WriterState) -> Duration {
    let put = async {
        let since = line.incarnation().await?.created;
        line.put_writer(&Writer { cluster: own.name, uid: own.uid, state, since, at: Timestamp::now() }).await
    };
    let put = put.await.inspect_err(|error| tracing::warn!("cannot tell the repository that it is in use: {error}"));
    put.map_or(RETRY, |()| HEARTBEAT.unsigned_abs())
}
