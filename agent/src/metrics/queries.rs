//! The metrics that come from PostgreSQL, under postgres_exporter's names. None has a sample for each table.

use anyhow::Result;
use futures::future::try_join_all;
use tokio_postgres::{Client, SimpleQueryMessage, SimpleQueryRow};

use super::text::{Kind, Page};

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

const QUICK: [Query; 13] = [
    gauges("pg", 2, "SELECT version(), substring(current_setting('server_version') FROM '^[0-9.]+') || '.0' AS short_version, 1 AS static"),
    gauges(
        "pg",
        0,
        "SELECT extract(epoch FROM pg_postmaster_start_time()) AS postmaster_start_time_seconds,
                pg_is_in_recovery()::int AS replication_is_replica,
                CASE WHEN NOT pg_is_in_recovery() OR pg_last_wal_receive_lsn() <= pg_last_wal_replay_lsn() THEN 0
                     ELSE greatest(0, extract(epoch FROM now() - pg_last_xact_replay_timestamp())) END AS replication_lag_seconds,
                count(*) AS wal_segments, sum(size) AS wal_size_bytes
         FROM pg_ls_waldir() WHERE name ~ '^[0-9A-F]{24}$'",
    ),
    gauges("pg_stat_database", 2, "SELECT datid, datname, numbackends FROM pg_stat_database WHERE datname IS NOT NULL"),
    counters(
        "pg_stat_database",
        2,
        "SELECT datid, datname, xact_commit, xact_rollback, blks_read, blks_hit, tup_returned, tup_fetched, tup_inserted,
                tup_updated, tup_deleted, conflicts, temp_files, temp_bytes, deadlocks, blk_read_time, blk_write_time,
                checksum_failures, active_time / 1000 AS active_time_seconds_total,
                coalesce(extract(epoch FROM stats_reset), 0) AS stats_reset
         FROM pg_stat_database WHERE datname IS NOT NULL",
    ),
    counters(
        "pg_stat_database_conflicts",
        2,
        "SELECT datid, datname, confl_tablespace, confl_lock, confl_snapshot, confl_bufferpin, confl_deadlock
         FROM pg_stat_database_conflicts",
    ),
    gauges(
        "pg_database",
        1,
        "SELECT datname, datconnlimit AS connection_limit, age(datfrozenxid) AS wraparound_age_datfrozenxid_seconds,
                mxid_age(datminmxid) AS wraparound_age_datminmxid_seconds
         FROM pg_database",
    ),
    gauges(
        "pg_stat_activity",
        2,
        "SELECT base.datname, states.state, count(pid), coalesce(max(extract(epoch FROM now() - xact_start)), 0) AS max_tx_duration
         FROM pg_database base
         CROSS JOIN unnest(ARRAY['active', 'idle', 'idle in transaction', 'idle in transaction (aborted)',
                                 'fastpath function call', 'disabled']) states (state)
         LEFT JOIN pg_stat_activity it ON (it.datid, it.state, backend_type) = (base.oid, states.state, 'client backend')
         GROUP BY 1, 2",
    ),
    gauges(
        "pg_locks",
        2,
        "SELECT datname, modes.mode, count(locks.mode) FROM pg_database base
         CROSS JOIN unnest(ARRAY['accesssharelock', 'rowsharelock', 'rowexclusivelock', 'shareupdateexclusivelock',
                                 'sharelock', 'sharerowexclusivelock', 'exclusivelock', 'accessexclusivelock',
                                 'sireadlock']) modes (mode)
         LEFT JOIN pg_locks locks ON (locks.database, lower(locks.mode)) = (base.oid, modes.mode) GROUP BY 1, 2",
    ),
    counters(
        "pg_stat_bgwriter",
        0,
        "SELECT buffers_clean AS buffers_clean_total, maxwritten_clean AS maxwritten_clean_total,
                buffers_alloc AS buffers_alloc_total FROM pg_stat_bgwriter",
    ),
    // Howdah's standbys add their id and the epoch to their name.
    gauges(
        "pg_stat_replication",
        3,
        "SELECT split_part(application_name, ':', 1) AS application_name, host(client_addr) AS client_addr, state,
                max(pg_current_wal_lsn() - replay_lsn) AS pg_wal_lsn_diff,
                max(pg_current_wal_lsn() - '0/0') AS pg_current_wal_lsn_bytes
         FROM pg_stat_replication WHERE NOT pg_is_in_recovery() GROUP BY 1, 2, 3",
    ),
    gauges(
        "pg_replication_slots",
        3,
        "SELECT slot_name, database, slot_type, active::int,
                CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() ELSE pg_current_wal_lsn() END - restart_lsn
                    AS pg_wal_lsn_diff
         FROM pg_replication_slots",
    ),
    gauges(
        "howdah",
        1,
        "SELECT split_part(application_name, ':', 1) AS standby, max(pg_current_wal_lsn() - replay_lsn) AS standby_lag_bytes,
                coalesce(max(extract(epoch FROM replay_lag)), 0) AS standby_lag_seconds
         FROM pg_stat_replication JOIN pg_replication_slots ON active_pid = pid
         WHERE starts_with(slot_name, 'howdah_') AND state <> 'backup' AND NOT pg_is_in_recovery() GROUP BY 1",
    ),
    // The age of the oldest finished segment that the repository lacks.
    gauges(
        "howdah_archive",
        0,
        "SELECT pg_current_wal_lsn() - restart_lsn AS backlog_bytes,
                (SELECT coalesce(extract(epoch FROM now() - min(modification)), 0) FROM pg_ls_waldir()
                 WHERE length(name) = 24 AND substr(name, 9) COLLATE \"C\" >= substr(pg_walfile_name(restart_lsn + 1), 9)
                   AND substr(name, 9) COLLATE \"C\" < substr(pg_walfile_name(pg_current_wal_lsn() + 1), 9)) AS delay_seconds
         FROM pg_replication_slots WHERE slot_name = 'howdah_archive' AND NOT pg_is_in_recovery()",
    ),
];

const CHECKPOINTS_BEFORE_17: Query = counters(
    "pg_stat_bgwriter",
    0,
    "SELECT checkpoints_timed AS checkpoints_timed_total, checkpoints_req AS checkpoints_req_total,
            checkpoint_write_time AS checkpoint_write_time_total, checkpoint_sync_time AS checkpoint_sync_time_total,
            buffers_checkpoint AS buffers_checkpoint_total, buffers_backend AS buffers_backend_total,
            buffers_backend_fsync AS buffers_backend_fsync_total
     FROM pg_stat_bgwriter",
);

/// They have moved to other views, and keep their names here.
const CHECKPOINTS: Query = counters(
    "pg_stat_bgwriter",
    0,
    "SELECT num_timed AS checkpoints_timed_total, num_requested AS checkpoints_req_total,
            write_time AS checkpoint_write_time_total, sync_time AS checkpoint_sync_time_total,
            buffers_written AS buffers_checkpoint_total, io.*
     FROM pg_stat_checkpointer,
          (SELECT sum(writes) AS buffers_backend_total, sum(fsyncs) AS buffers_backend_fsync_total FROM pg_stat_io
           WHERE object = 'relation' AND backend_type NOT IN ('checkpointer', 'background writer')) io",
);

/// The agent's session has its own values of some, which say nothing about the server.
const SETTINGS: &str = "
    SELECT 'pg_settings_' || replace(lower(name), '.', '_')
               || CASE WHEN unit ~ 'B$' THEN '_bytes' WHEN unit IS NOT NULL THEN '_seconds' ELSE '' END,
           CASE WHEN vartype = 'bool' THEN (setting = 'on')::int WHEN setting::float8 = -1 THEN -1
                ELSE setting::float8 * CASE unit WHEN 'kB' THEN 1024 WHEN '8kB' THEN 8192 WHEN 'MB' THEN 1048576
                                                 WHEN 'ms' THEN 0.001 WHEN 'min' THEN 60 ELSE 1 END END
    FROM pg_settings WHERE vartype IN ('bool', 'integer', 'real') AND source NOT IN ('client', 'session')";

const SIZES: Query = gauges("pg_database", 1, "SELECT datname, pg_database_size(oid) AS size_bytes FROM pg_database");

async fn rows(client: &Client, sql: &str) -> Result<Vec<SimpleQueryRow>> {
    let row = |message| if let SimpleQueryMessage::Row(row) = message { Some(row) } else { None };
    Ok(client.simple_query(sql).await?.into_iter().filter_map(row).collect())
}

fn add(query: &Query, rows: &[SimpleQueryRow], page: &mut Page) {
    let Some(columns) = rows.first().map(SimpleQueryRow::columns) else { return };
    for (index, column) in columns.iter().enumerate().skip(query.labels) {
        let name = format!("{}_{}", query.prefix, column.name());
        for row in rows {
            let text = |index| row.try_get(index).ok().flatten();
            let named = columns.iter().enumerate().take(query.labels);
            let labels: Vec<_> = named.map(|(index, label)| (label.name(), text(index).unwrap_or_default())).collect();
            text(index).inspect(|value| page.add(&name, query.kind, &labels, value));
        }
    }
}

pub async fn quick(client: &Client, major: u32, page: &mut Page) -> Result<()> {
    let queries: Vec<&Query> =
        QUICK.iter().chain([if major >= 17 { &CHECKPOINTS } else { &CHECKPOINTS_BEFORE_17 }]).collect();
    // A session whose client has given up must not go on waiting for a lock.
    client.batch_execute("SET statement_timeout = '3s'").await?;
    let (answers, settings) =
        tokio::try_join!(try_join_all(queries.iter().map(|it| rows(client, it.sql))), rows(client, SETTINGS))?;
    queries.iter().zip(answers).for_each(|(query, rows)| add(query, &rows, page));
    for row in settings {
        if let (Some(name), Some(value)) = (row.try_get(0)?, row.try_get(1)?) {
            page.gauge(name, value);
        }
    }
    Ok(())
}

pub async fn slow(client: &Client, page: &mut Page) -> Result<()> {
    client.batch_execute("SET statement_timeout = '25s'").await?;
    rows(client, SIZES.sql).await.map(|rows| add(&SIZES, &rows, page))
}
