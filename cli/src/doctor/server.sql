-- What one server knows of itself.
SELECT json_build_object(
    'isStandby', pg_is_in_recovery(),
    'freezeAge', current_setting('autovacuum_freeze_max_age')::bigint,
    'multixactFreezeAge', current_setting('autovacuum_multixact_freeze_max_age')::bigint,
    'databases', (SELECT json_agg(it ORDER BY name) FROM (
        SELECT datname AS name, datallowconn AND datconnlimit <> -2 AND datname <> 'template1' AS "isUsed",
               age(datfrozenxid) AS age, mxid_age(datminmxid) AS "multixactAge"
        FROM pg_database) it),
    'connections', (SELECT count(*) FROM pg_stat_activity WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()),
    'idleConnections', (SELECT count(*) FROM pg_stat_activity WHERE backend_type = 'client backend' AND state = 'idle'),
    'mostConnections', current_setting('max_connections')::int - current_setting('superuser_reserved_connections')::int
        - coalesce(current_setting('reserved_connections', true)::int, 0),
    'sessions', (SELECT coalesce(json_agg(it ORDER BY seconds DESC), '[]') FROM (
        WITH waiting AS (
            SELECT pid, min(waitstart) AS since, pg_blocking_pids(pid) AS blockers FROM pg_locks WHERE NOT granted GROUP BY pid)
        SELECT a.pid, coalesce(usename, '') AS role, coalesce(datname, '') AS database, coalesce(state, '') AS state,
               coalesce(application_name, '') AS application, backend_type AS kind, coalesce(query, '') AS query,
               xact_start IS NOT NULL AS "hasTransaction",
               extract(epoch FROM clock_timestamp() - coalesce(xact_start, state_change, backend_start)) AS seconds,
               extract(epoch FROM clock_timestamp() - waiting.since) AS waited, coalesce(blockers, '{}') AS blockers
        FROM pg_stat_activity a LEFT JOIN waiting USING (pid)
        WHERE backend_type = 'client backend' AND xact_start IS NOT NULL AND a.pid <> pg_backend_pid()
           OR a.pid IN (SELECT unnest(blockers) FROM waiting)) it),
    'prepared', (SELECT coalesce(json_agg(it), '[]') FROM (
        SELECT quote_literal(gid) AS id, database, extract(epoch FROM clock_timestamp() - prepared) AS seconds
        FROM pg_prepared_xacts) it),
    -- Howdah looks after the slots of its own standbys.
    'idleSlots', (SELECT coalesce(json_agg(it), '[]') FROM (
        SELECT slot_name AS name, coalesce(wal_status = 'lost', false) AS "isLost",
               greatest(pg_current_wal_lsn() - restart_lsn, 0) AS bytes
        FROM pg_replication_slots
        WHERE NOT pg_is_in_recovery() AND NOT active AND NOT (slot_type = 'physical' AND slot_name ~ '^howdah_')) it),
    'statements', (SELECT coalesce(json_agg(it), '[]') FROM (:statements ORDER BY mean DESC LIMIT 100) it));
