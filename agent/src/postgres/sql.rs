//! The agent's superuser sessions, and the actions that are a few statements.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Duration;

use anyhow::Result;
use howdah_contract::pod::{PEER_ROLE, POSTGRES_PORT};
use howdah_quorum::{Lsn, MemberId};
use tokio_postgres::error::{DbError, SqlState};
use tokio_postgres::types::Type;
use tokio_postgres::{Client, NoTls};

use super::{conf, names};
use crate::Layout;
use crate::problem::BadSpec;

/// Whatever the user's parameters say, the agent's sessions start, and their statements neither wait for standbys, nor
/// time out, nor are logged.
pub const OPTIONS: &str = "-c search_path=pg_catalog -c role=none -c synchronous_commit=local -c jit=off \
    -c default_transaction_read_only=off -c default_transaction_isolation=read\\ committed \
    -c statement_timeout=0 -c lock_timeout=0 -c idle_session_timeout=0 -c idle_in_transaction_session_timeout=0 \
    -c lc_messages=C -c exit_on_error=off \
    -c session_preload_libraries= -c local_preload_libraries= \
    -c log_statement=none -c log_duration=off -c log_min_duration_statement=-1 -c log_min_duration_sample=-1 \
    -c log_transaction_sample_rate=0 -c log_min_error_statement=panic -c pg_stat_statements.track=none -c pgaudit.log=none";

/// Those that can keep a session from starting.
pub const SESSION_PARAMETERS: [&str; 3] =
    ["dynamic_library_path", "local_preload_libraries", "session_preload_libraries"];

/// To the database `postgres`, or to `template1` until one that was dropped or closed is back. It fires no event
/// trigger, such as one on login.
pub async fn connect(layout: &Layout) -> Result<Client, tokio_postgres::Error> {
    const PARAMETERS: [(&str, &str); 2] =
        [("session_replication_role", "replica"), ("max_parallel_workers_per_gather", "0")];
    let gone = [SqlState::UNDEFINED_DATABASE, SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE];
    match connect_with(layout, "postgres", &PARAMETERS).await {
        Err(error) if error.code().is_some_and(|code| gone.contains(code)) => {
            connect_with(layout, "template1", &PARAMETERS).await
        }
        client => client,
    }
}

/// Whether the server refused for a reason that a user can cause, and not because it is damaged, starting or stopping.
pub fn is_sound_refusal(code: &SqlState) -> bool {
    !["XX", "58", "57P"].iter().any(|class| code.code().starts_with(class))
}

pub async fn connect_with(
    layout: &Layout,
    database: &str,
    parameters: &[(&str, &str)],
) -> Result<Client, tokio_postgres::Error> {
    let mut options = OPTIONS.to_owned();
    for (name, value) in parameters {
        options += &format!(" -c {name}=");
        options.extend(value.chars().flat_map(|c| ['\\', c]));
    }
    let mut config = tokio_postgres::Config::new();
    config.host_path(&layout.run).port(POSTGRES_PORT).user("postgres").dbname(database);
    let (client, connection) = config.application_name("howdah-agent").options(options).connect(NoTls).await?;
    let major = connection.parameter("server_version").and_then(|text| text.get(..2)?.parse::<u32>().ok());
    // Its error reaches whoever uses the client next.
    tokio::spawn(connection);
    // Earlier versions would refuse it among the options.
    if major >= Some(17) {
        client.batch_execute("SET transaction_timeout = 0").await?;
    }
    Ok(client)
}

/// Those that take connections, the newest first.
pub async fn databases(layout: &Layout) -> Result<Vec<String>> {
    let query = "SELECT datname::text FROM pg_database WHERE datallowconn AND datconnlimit <> -2 ORDER BY oid DESC";
    column(&connect(layout).await?, query).await
}

pub async fn column(client: &Client, query: &str) -> Result<Vec<String>> {
    client.query_typed(query, &[]).await?.iter().map(|row| Ok(row.try_get(0)?)).collect()
}

/// The observer's session, lent to brief statements on the failover path, where a new one would cost a fork.
#[derive(Default)]
pub struct SharedSession(Mutex<Weak<Client>>);

impl SharedSession {
    pub fn offer(&self, client: &Arc<Client>) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = Arc::downgrade(client);
    }

    fn open(&self) -> Option<Arc<Client>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).upgrade().filter(|client| !client.is_closed())
    }

    /// For what could hold the observer up, and must be done even if superusers have taken every connection.
    pub async fn unless_new(&self, layout: &Layout) -> Result<Arc<Client>> {
        Ok(connect(layout).await.map(Arc::new).or_else(|error| self.open().ok_or(error))?)
    }

    pub async fn or_connect(&self, layout: &Layout) -> Result<Arc<Client>> {
        match self.open() {
            Some(client) => Ok(client),
            None => Ok(connect(layout).await?.into()),
        }
    }
}

/// A slot that has outrun `max_slot_wal_keep_size` can never be used again, so it is replaced.
pub async fn keep_slots(client: &Client, wanted: &BTreeSet<MemberId>) -> Result<()> {
    let mut missing = wanted.clone();
    let slots = "SELECT slot_name::text, wal_status IS DISTINCT FROM 'lost' FROM pg_get_replication_slots()";
    for row in client.query_typed(slots, &[]).await? {
        let (name, usable): (&str, bool) = (row.try_get(0)?, row.try_get(1)?);
        if names::parse_slot(name).is_some_and(|id| !(usable && missing.remove(&id))) {
            let evict =
                "SELECT pg_terminate_backend(active_pid, 1000) FROM pg_get_replication_slots() WHERE slot_name = $1";
            client.execute(evict, &[&name]).await?;
            client.execute("SELECT pg_drop_replication_slot($1)", &[&name]).await?;
        }
    }
    for id in missing {
        client.execute("SELECT pg_create_physical_replication_slot($1, true)", &[&names::slot(id)]).await?;
    }
    Ok(())
}

pub async fn mark(client: &Client) -> Result<()> {
    let mark = "SELECT pg_logical_emit_message(true, 'howdah', '') WHERE NOT pg_is_in_recovery()";
    Ok(client.batch_execute(mark).await?)
}

/// The checkpointer looks for new settings between two checkpoints, so the second began after it had.
pub async fn checkpoint(layout: &Layout) -> Result<()> {
    let client = connect(layout).await?;
    client.batch_execute("CHECKPOINT").await?;
    Ok(client.batch_execute("CHECKPOINT").await?)
}

/// Returns a position that lies in the checkpoint's record. A standby refuses.
pub async fn checkpoint_for_backup(layout: &Layout) -> Result<Lsn> {
    let client = connect(layout).await?;
    client.batch_execute("SELECT pg_current_wal_lsn(); CHECKPOINT").await?;
    let row = client.query_one("SELECT (checkpoint_lsn + 1)::text FROM pg_control_checkpoint()", &[]).await?;
    Ok(row.try_get::<_, &str>(0)?.parse()?)
}

/// Promotion waits for the worker that copies logical slots, which may itself be waiting for the dead primary.
pub async fn promote(client: &Client) -> Result<()> {
    let promote = "SELECT pg_terminate_backend(pid) FROM pg_stat_get_activity(NULL) WHERE backend_type = 'slotsync worker'; \
                   SELECT pg_promote(false) WHERE pg_is_in_recovery()";
    Ok(client.batch_execute(promote).await?)
}

/// A clean stop waits until every walsender's client has confirmed the end of WAL, which a user's may never do.
pub async fn end_consumers(layout: &Layout) -> Result<()> {
    let end = "SELECT pg_terminate_backend(pid) FROM pg_stat_get_wal_senders() WHERE NOT EXISTS \
               (SELECT FROM pg_replication_slots WHERE active_pid = pid AND starts_with(slot_name, $1))";
    connect(layout).await?.query_typed(end, &[(&names::SLOT_PREFIX, Type::TEXT)]).await?;
    Ok(())
}

/// Ends every session that could write, but for Howdah's own. It returns once none is left.
pub async fn end_writers(client: &Client) -> Result<()> {
    let end = "SELECT count(pg_terminate_backend(pid)) FROM pg_stat_get_activity(NULL)
               WHERE (backend_type = 'client backend' OR backend_type LIKE 'logical replication%worker'
                      OR backend_xid IS NOT NULL AND backend_type <> 'autovacuum worker')
                 AND pg_get_userbyid(usesysid) IS DISTINCT FROM $1
                 AND (pg_get_userbyid(usesysid), application_name, client_port) IS DISTINCT FROM ('postgres', 'howdah-agent', -1)";
    while client.query_one(end, &[&PEER_ROLE]).await?.try_get::<_, i64>(0)? > 0 {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    Ok(())
}

/// A standby that someone has paused would never reach the end of its WAL.
pub async fn resume_replay(client: &Client) -> Result<()> {
    let resume = "SELECT CASE WHEN NOT pg_is_in_recovery() THEN NULL \
                  WHEN pg_is_wal_replay_paused() THEN pg_wal_replay_resume()::text END";
    Ok(client.batch_execute(resume).await?)
}

/// The first rule that PostgreSQL cannot read in `pg_hba.conf` as it is on disk.
pub async fn bad_hba_rule(layout: &Layout) -> Result<Option<BadSpec>> {
    let query = "SELECT line_number, coalesce(error, 'the rule is not valid') FROM pg_hba_file_rules \
                 WHERE error IS NOT NULL OR type IS NULL ORDER BY 1 LIMIT 1";
    let Some(row) = connect(layout).await?.query_opt(query, &[]).await? else { return Ok(None) };
    let index = usize::try_from(row.try_get::<_, i32>(0)?)?
        .saturating_sub(conf::FIRST_USER_RULE + super::pooled::shift(layout)?);
    let error: &str = row.try_get(1)?;
    Ok(Some(BadSpec(format!("spec.postgres.hba[{index}]: {error}. Correct or remove the rule"))))
}

/// None for an error that is of a lock, or of a server that is short of something or stopping.
pub fn lasting(error: &tokio_postgres::Error) -> Option<&DbError> {
    error
        .as_db_error()
        .filter(|error| !["40", "53", "55", "57"].iter().any(|class| error.code().code().starts_with(class)))
}

/// All that `pg_rewind` needs of its source.
pub const REWIND_FUNCTIONS: [&str; 4] = [
    "pg_ls_dir(text, boolean, boolean)",
    "pg_stat_file(text, boolean)",
    "pg_read_binary_file(text)",
    "pg_read_binary_file(text, bigint, bigint, boolean)",
];
