//! Closes the idle connections to a database that someone is dropping, renaming or copying.
//!
//! Such a statement holds a lock on the database, and waits 5 s for its other sessions to end.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tokio::time::{sleep, timeout};
use tokio_postgres::Client;

use super::{Pool, back, bouncer};
use crate::postgres::sql;

const PERIOD: Duration = Duration::from_secs(1);
const DEADLINE: Duration = Duration::from_secs(3);
const WANTED: &str = "
    SELECT datname::text FROM pg_locks JOIN pg_database ON oid = objid
    WHERE locktype = 'object' AND classid = 'pg_database'::regclass AND mode IN ('ShareLock', 'AccessExclusiveLock')";

/// It keeps a session on the primary only while PgBouncer has one.
pub async fn keep(pool: Arc<Pool>) -> Infallible {
    let mut session = None;
    loop {
        sleep(PERIOD).await;
        let before = session.take();
        if !pool.servers.is_closed() {
            let looked = timeout(DEADLINE, look(&pool, before)).await.map_err(Into::into).flatten();
            session = looked.inspect_err(|error| tracing::debug!("cannot look for locked databases: {error:#}")).ok();
        }
    }
}

async fn look(pool: &Pool, session: Option<Client>) -> Result<Client> {
    let session = match session {
        Some(session) => session,
        None => back::own_session(&pool.layout).await?,
    };
    for alias in sql::column(&session, WANTED).await?.iter().flat_map(|name| pool.aliases.all_of(name.as_bytes())) {
        let _pgbouncer_may_have_forgotten_it = bouncer::reconnect(&pool.layout, &alias).await;
    }
    Ok(session)
}
