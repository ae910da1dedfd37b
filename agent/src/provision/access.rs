//! Puts back what Howdah logs in with: the superuser's login, the database `postgres`, and the role that replicates.

use std::convert::Infallible;

use anyhow::Result;
use howdah_contract::pod::PEER_ROLE;
use howdah_proto::Phase;
use tokio::time::{sleep, timeout};
use tokio_postgres::Client;
use tokio_postgres::error::SqlState;
use tokio_postgres::types::ToSql;

use super::{Provisioner, SHORT_PERIOD};
use crate::postgres::DEADLINE;
use crate::postgres::sql::{self, REWIND_FUNCTIONS};
use crate::state::status::StatusWatch;

/// A drop that was interrupted leaves the limit -2. One that was closed stays closed to all without a grant.
const DATABASE: &str = "
    SELECT unnest(CASE
        WHEN oid IS NULL OR datconnlimit = -2
            THEN ARRAY['DROP DATABASE IF EXISTS postgres', 'CREATE DATABASE postgres TEMPLATE template0']
        WHEN NOT datallowconn OR datconnlimit = 0
            THEN ARRAY['REVOKE CONNECT ON DATABASE postgres FROM PUBLIC;
                        ALTER DATABASE postgres ALLOW_CONNECTIONS true CONNECTION LIMIT -1'] END)
    FROM (SELECT) one LEFT JOIN pg_database ON datname = 'postgres'";

/// For rewinds, backups and the copying of slots.
const PEER: &str = "
    WITH peer AS (SELECT * FROM pg_roles WHERE rolname = $1::text)
    SELECT format('CREATE ROLE %I', $1::text) WHERE NOT EXISTS (TABLE peer)
    UNION ALL
    SELECT format('ALTER ROLE %I LOGIN REPLICATION CONNECTION LIMIT -1', $1::text)
    WHERE NOT EXISTS (SELECT FROM peer WHERE rolcanlogin AND rolreplication AND rolconnlimit = -1)
    UNION ALL
    SELECT format('GRANT CONNECT ON DATABASE postgres TO %I', $1::text) WHERE NOT EXISTS (
        SELECT FROM peer, pg_database, aclexplode(datacl)
        WHERE datname = 'postgres' AND grantee = peer.oid AND privilege_type = 'CONNECT')
    UNION ALL
    SELECT format('GRANT EXECUTE ON FUNCTION %s TO %I', function, $1::text) FROM unnest($2::text[]) function
    WHERE NOT EXISTS (SELECT FROM peer WHERE has_function_privilege(oid, function, 'EXECUTE'))";

/// A role's settings win over the database's and the spec's. `pg_dumpall` would write an empty list of libraries as SQL
/// that does not load, so the list has one that every server has.
const SETTINGS: &str = "
    SELECT format('ALTER ROLE %I SET %I = %L', rolname, name, value) FROM pg_roles, (VALUES
        ('statement_timeout', '0'), ('lock_timeout', '0'), ('transaction_timeout', '0'), ('idle_session_timeout', '0'),
        ('idle_in_transaction_session_timeout', '0'), ('default_transaction_isolation', 'read committed'),
        ('search_path', 'pg_catalog'), ('lc_messages', 'C'), ('session_replication_role', 'replica'),
        ('session_preload_libraries', 'plpgsql')) wanted (name, value)
    WHERE rolname = $1::text AND current_setting(name, true) IS NOT NULL
      AND name || '=' || value <> ALL (coalesce(rolconfig, '{}'))";

pub(super) async fn keep(provisioner: &Provisioner) -> Result<()> {
    let layout = &provisioner.layout;
    let mut client = match sql::connect(layout).await {
        // The session that was open before is the only way in.
        Err(error) if error.code() == Some(&SqlState::INVALID_AUTHORIZATION_SPECIFICATION) => {
            run(&*provisioner.shared_session.or_connect(layout).await?, &["ALTER ROLE postgres LOGIN".to_owned()])
                .await?;
            sql::connect(layout).await?
        }
        client => client?,
    };
    let statements = sql::column(&client, DATABASE).await?;
    if !statements.is_empty() {
        run(&client, &statements).await?;
        client = sql::connect(layout).await?;
    }
    run_found(&client, PEER, &[&PEER_ROLE, &&REWIND_FUNCTIONS[..]]).await?;
    insulate(&client, PEER_ROLE).await
}

/// Keeps the users' timeouts, libraries and login triggers from one of Howdah's roles.
pub(super) async fn insulate(client: &Client, role: &str) -> Result<()> {
    run_found(client, SETTINGS, &[&role]).await
}

async fn run_found(client: &Client, query: &str, parameters: &[&(dyn ToSql + Sync)]) -> Result<()> {
    let rows = client.query(query, parameters).await?;
    run(client, &rows.iter().map(|row| row.try_get(0)).collect::<Result<Vec<_>, _>>()?).await
}

async fn run(client: &Client, statements: &[String]) -> Result<()> {
    for statement in statements {
        tracing::info!(statement, "setting up Howdah's own access");
        client.batch_execute(statement).await?;
    }
    Ok(())
}

/// A primary whose standbys cannot log in never comes to serve.
pub(super) async fn keep_while_waiting(provisioner: &Provisioner, statuses: StatusWatch) -> Infallible {
    loop {
        sleep(SHORT_PERIOD).await;
        let waits = (statuses.borrow().as_ref()).is_some_and(|agent| {
            matches!(agent.status.phase(), Phase::Opening | Phase::Blocked) && !agent.is_replica()
        });
        if waits && let Err(error) = timeout(DEADLINE, keep(provisioner)).await.map_err(Into::into).flatten() {
            tracing::debug!("cannot look after Howdah's own access: {error:#}");
        }
    }
}
