//! The metrics that come from PostgreSQL, under postgres_exporter's names. None has a sample for each table.

use std::time::Duration;

use anyhow::Result;
use futures::future::join_all;
use howdah_contract::config::AgentConfig;
use tokio_postgres::{Client, SimpleQueryMessage, SimpleQueryRow};

use super::page::{Kind, Page};
use crate::Layout;
use crate::postgres::sql;

/// Each of its columns after the labels is a metric, named by the prefix and the column.
struct Query {
    prefix: &'static str,
    labels: usize,
    kind: Kind,
    sql: &'static str,
}

const fn gauges(prefix: &'static str, labels: usize, sql: &'static str) -> Query {
    Query { prefix, labels, kind: Kind::Gauge, sql }
}

const fn counters(prefix: &'static str, labels: usize, sql: &'static str) -> Query {
    Query { prefix, labels, kind: Kind::Counter, sql }
}

const QUICK: &[Query] = &[
    gauges(
        "pg",
        2,
        "SELECT version(), substring(current_setting('server_version') FROM '^[0-9.]+') || '.0' AS short_version,
                1 AS static",
    ),
    gauges("pg_postmaster", 0, "SELECT extract(epoch FROM pg_postmaster_start_time()) AS start_time_seconds"),
    gauges(
        "pg_replication",
        0,
        "SELECT pg_is_in_recovery()::int AS is_replica, since AS last_replay_seconds,
                CASE WHEN NOT pg_is_in_recovery() OR pg_last_wal_receive_lsn() <= pg_last_wal_replay_lsn() THEN 0
                     ELSE since END AS lag_seconds
         FROM greatest(0, extract(epoch FROM now() - pg_last_xact_replay_timestamp())) since",
    ),
    gauges(
        "pg_wal",
        0,
        "SELECT count(*) AS segments, sum(size) AS size_bytes FROM pg_ls_waldir() WHERE name ~ '^[0-9A-F]{24}$'",
    ),
    gauges("pg_stat_database", 2, "SELECT datid, datname, numbackends FROM pg_stat_database WHERE datname IS NOT NULL"),
    counters(
        "pg_stat_database",
        2,
        "SELECT datid, datname, xact_commit, xact_rollback, blks_read, blks_hit, tup_returned, tup_fetched,
                tup_inserted, tup_updated, tup_deleted, conflicts, temp_files, temp_bytes, deadlocks, blk_read_time,
                blk_write_time, active_time / 1000 AS active_time_seconds_total,
                coalesce(extract(epoch FROM stats_reset), 0) AS stats_reset
         FROM pg_stat_database WHERE datname IS NOT NULL",
    ),
    counters(
        "pg_stat_database_conflicts",
        2,
        "SELECT datid, datname, confl_tablespace, confl_lock, confl_snapshot, confl_bufferpin, confl_deadlock
         FROM pg_stat_database_conflicts",
    ),
    // The ages count transactions, whatever postgres_exporter calls them.
    gauges(
        "pg_database",
        1,
        "SELECT datname, datconnlimit AS connection_limit, age(datfrozenxid) AS wraparound_age_datfrozenxid_seconds,
                mxid_age(datminmxid) AS wraparound_age_datminmxid_seconds
         FROM pg_database",
    ),
    gauges("pg_roles", 1, "SELECT rolname, rolconnlimit AS connection_limit FROM pg_roles"),
    gauges(
        "pg_stat_activity",
        7,
        "SELECT datname, states.state, pg_get_userbyid(usesysid) AS usename, application_name, backend_type,
                wait_event_type, wait_event, count(pid),
                coalesce(max(extract(epoch FROM now() - xact_start)), 0) AS max_tx_duration
         FROM pg_database base
         CROSS JOIN unnest(ARRAY['active', 'idle', 'idle in transaction', 'idle in transaction (aborted)',
                                 'fastpath function call', 'disabled']) states (state)
         LEFT JOIN pg_stat_get_activity(NULL) it
                ON (it.datid, it.state) = (base.oid, states.state) AND pid <> pg_backend_pid()
         GROUP BY 1, 2, 3, 4, 5, 6, 7",
    ),
    gauges(
        "pg_locks",
        2,
        "SELECT datname, modes.mode, coalesce(count, 0) AS count FROM pg_database base
         CROSS JOIN unnest(ARRAY['accesssharelock', 'rowsharelock', 'rowexclusivelock', 'shareupdateexclusivelock',
                                 'sharelock', 'sharerowexclusivelock', 'exclusivelock', 'accessexclusivelock',
                                 'sireadlock']) modes (mode)
         LEFT JOIN (SELECT database, mode, count(*) FROM pg_locks GROUP BY 1, 2) locks
                ON (locks.database, lower(locks.mode COLLATE \"C\")) = (base.oid, modes.mode)",
    ),
    counters(
        "pg_stat_bgwriter",
        0,
        "SELECT buffers_clean AS buffers_clean_total, maxwritten_clean AS maxwritten_clean_total,
                buffers_alloc AS buffers_alloc_total, coalesce(extract(epoch FROM stats_reset), 0) AS stats_reset_total
         FROM pg_stat_bgwriter",
    ),
    gauges(
        "pg_stat_replication",
        4,
        "SELECT application_name, client_addr::text, state, slot_name, max(here - replay_lsn) AS pg_wal_lsn_diff,
                max(here - '0/0') AS pg_current_wal_lsn_bytes
         FROM pg_stat_replication LEFT JOIN pg_replication_slots ON active_pid = pid, wal
         WHERE application_name NOT IN ('howdah-agent', 'howdah-probe') GROUP BY 1, 2, 3, 4",
    ),
    gauges(
        "pg_replication_slots",
        2,
        "SELECT slot_name, database, active::int, here - restart_lsn AS pg_wal_lsn_diff FROM pg_replication_slots, wal",
    ),
    gauges(
        "pg_replication_slots",
        2,
        "SELECT slot_name, slot_type, active::int AS slot_is_active, here - '0/0' AS slot_current_wal_lsn,
                coalesce(confirmed_flush_lsn - '0/0', 0) AS slot_confirmed_flush_lsn,
                safe_wal_size AS safe_wal_size_bytes
         FROM pg_replication_slots, wal",
    ),
    gauges(
        "pg_replication_slots_wal",
        3,
        "SELECT slot_name, slot_type, wal_status, 1 AS status FROM pg_replication_slots WHERE wal_status IS NOT NULL",
    ),
    counters("howdah", 0, "SELECT sum(checksum_failures) AS checksum_failures_total FROM pg_stat_database"),
    // A standby's application name has only the end of a long instance's name.
    gauges(
        "howdah_standby",
        1,
        "SELECT standby, max(here - replay_lsn) AS lag_bytes,
                coalesce(max(extract(epoch FROM replay_lag)), 0) AS lag_seconds
         FROM pg_stat_replication JOIN pg_replication_slots ON active_pid = pid, wal,
              string_to_table(current_setting('howdah.instances'), ',') standby
         WHERE starts_with(slot_name, 'howdah_') AND standby LIKE '%' || split_part(application_name, ':', 1)
         GROUP BY 1",
    ),
    // The agent knows how long the unfinished segment has waited. The age of finished ones outlasts its restarts.
    gauges(
        "howdah_archive",
        0,
        "SELECT here - restart_lsn AS backlog_bytes,
                (SELECT greatest(extract(epoch FROM now() - min(modification)), current_setting('howdah.delay')::int)
                 FROM pg_ls_waldir()
                 WHERE length(name) = 24
                   AND substr(name, 9) COLLATE \"C\" >= substr(pg_walfile_name(restart_lsn + 1), 9)
                   AND substr(name, 9) COLLATE \"C\" < substr(pg_walfile_name(here + 1), 9)) AS delay_seconds
         FROM pg_replication_slots, wal WHERE slot_name = 'howdah_archive' AND NOT pg_is_in_recovery()",
    ),
];

/// Any query may read the end of this instance's WAL from here.
const PRELUDE: &str = "WITH wal (here) AS (SELECT CASE WHEN NOT pg_is_in_recovery() THEN pg_current_wal_lsn()
                       ELSE greatest(pg_last_wal_receive_lsn(), pg_last_wal_replay_lsn()) END)";

const BEFORE_17: &[Query] = &[counters(
    "pg_stat_bgwriter",
    0,
    "SELECT checkpoints_timed AS checkpoints_timed_total, checkpoints_req AS checkpoints_req_total,
            checkpoint_write_time AS checkpoint_write_time_total, checkpoint_sync_time AS checkpoint_sync_time_total,
            buffers_checkpoint AS buffers_checkpoint_total, buffers_backend AS buffers_backend_total,
            buffers_backend_fsync AS buffers_backend_fsync_total
     FROM pg_stat_bgwriter",
)];

const FROM_17: &[Query] = &[
    // These have moved to other views, and dashboards still ask for them here.
    counters(
        "pg_stat_bgwriter",
        0,
        "SELECT num_timed AS checkpoints_timed_total, num_requested AS checkpoints_req_total,
                write_time AS checkpoint_write_time_total, sync_time AS checkpoint_sync_time_total,
                buffers_written AS buffers_checkpoint_total, io.*
         FROM pg_stat_checkpointer,
              (SELECT sum(writes) AS buffers_backend_total, sum(fsyncs) AS buffers_backend_fsync_total FROM pg_stat_io
               WHERE object = 'relation' AND backend_type NOT IN ('checkpointer', 'background writer')) io",
    ),
    counters(
        "pg_stat_checkpointer",
        0,
        "SELECT num_timed AS num_timed_total, num_requested AS num_requested_total,
                restartpoints_timed AS restartpoints_timed_total, restartpoints_req AS restartpoints_req_total,
                restartpoints_done AS restartpoints_done_total, write_time AS write_time_total,
                sync_time AS sync_time_total, buffers_written AS buffers_written_total,
                coalesce(extract(epoch FROM stats_reset), 0) AS stats_reset_total
         FROM pg_stat_checkpointer",
    ),
];

/// The agent's session has its own values of some, which say nothing about the server.
const SETTINGS: &str = "
    SELECT name, CASE WHEN unit LIKE '%B' THEN '_bytes' WHEN unit IS NOT NULL THEN '_seconds' ELSE '' END,
           CASE WHEN vartype = 'bool' THEN (setting = 'on')::int WHEN setting::float8 = -1 THEN -1
                ELSE setting::float8 * CASE unit WHEN 'kB' THEN 1024 WHEN '8kB' THEN 8192 WHEN 'MB' THEN 1048576
                                                 WHEN 'ms' THEN 0.001 WHEN 'min' THEN 60 ELSE 1 END END
    FROM pg_settings WHERE vartype IN ('bool', 'integer', 'real') AND source <> 'client'";

/// PostgreSQL looks at every file for these.
const SIZES: Query = gauges("pg_database", 1, "SELECT datname, pg_database_size(oid) AS size_bytes FROM pg_database");

#[derive(Default)]
pub struct Answer {
    pub page: Page,
    /// No query has failed.
    pub is_whole: bool,
}

/// A scrape must not stand in a queue for a lock, nor hold up a standby's replay.
pub async fn connect(layout: &Layout, config: &AgentConfig, archive_delay: Duration) -> Result<Client> {
    let instances = config.instances.keys().map(String::as_str).collect::<Vec<_>>().join(",");
    let delay = archive_delay.as_secs().to_string();
    let parameters = [
        ("lock_timeout", "200ms"),
        ("statement_timeout", "3s"),
        ("howdah.instances", &instances),
        ("howdah.delay", &delay),
    ];
    Ok(sql::connect_with(layout, "postgres", &parameters).await?)
}

pub async fn quick(client: &Client) -> Result<Answer> {
    let is_new = client.query_typed("SELECT WHERE current_setting('server_version_num')::int >= 170000", &[]).await?;
    let queries = || QUICK.iter().chain(if is_new.is_empty() { BEFORE_17 } else { FROM_17 });
    let (answers, settings) =
        tokio::join!(join_all(queries().map(|query| rows(client, query.sql))), rows(client, SETTINGS));
    let (mut page, mut is_whole) = (Page::default(), true);
    let mut or_none = |rows: Result<Vec<_>>| {
        is_whole &= rows.is_ok();
        rows.map_err(|error| tracing::debug!("a query for metrics failed: {error:#}")).unwrap_or_default()
    };
    queries().zip(answers).for_each(|(query, rows)| add(query, &or_none(rows), &mut page));
    for row in or_none(settings) {
        if let [Ok(Some(name)), Ok(Some(unit)), Ok(Some(value))] = [0, 1, 2].map(|index| row.try_get(index))
            && let Ok(value) = value.parse::<f64>()
        {
            let name = name.replace(|c: char| !c.is_ascii_alphanumeric(), "_");
            page.gauge(&format!("pg_settings_{name}{unit}"), value);
        }
    }
    Ok(Answer { page, is_whole })
}

pub async fn sizes(client: &Client) -> Result<Page> {
    let mut page = Page::default();
    add(&SIZES, &rows(client, SIZES.sql).await?, &mut page);
    Ok(page)
}

async fn rows(client: &Client, sql: &str) -> Result<Vec<SimpleQueryRow>> {
    let row = |message| {
        if let SimpleQueryMessage::Row(row) = message { Some(row) } else { None }
    };
    Ok(client.simple_query(&format!("{PRELUDE} {sql}")).await?.into_iter().filter_map(row).collect())
}

/// Leaves out a row with a name that is not UTF-8, as one made from a database of another encoding may be.
fn add(query: &Query, rows: &[SimpleQueryRow], page: &mut Page) {
    let Some(columns) = rows.first().map(SimpleQueryRow::columns) else {
        return;
    };
    for (index, column) in columns.iter().enumerate().skip(query.labels) {
        let name = format!("{}_{}", query.prefix, column.name());
        for row in rows {
            let named = columns.iter().enumerate().take(query.labels);
            let labels = named.map(|(index, label)| Some((label.name(), row.try_get(index).ok()?.unwrap_or_default())));
            if let (Some(labels), Ok(Some(value))) = (labels.collect::<Option<Vec<_>>>(), row.try_get(index))
                && let Ok(value) = value.parse()
            {
                page.add(&name, query.kind, &labels, value);
            }
        }
    }
}
