-- The applications' queries. The view of pg_stat_statements may be missing, or in any schema.
SELECT coalesce(
    (SELECT format($$
        SELECT d.datname AS database, pg_get_userbyid(s.userid) AS role, left(s.query, 2000) AS query, s.calls, s.rows,
               s.mean_exec_time / 1000 AS mean, s.max_exec_time / 1000 AS max, s.total_exec_time / 1000 AS total
        FROM %s.pg_stat_statements s JOIN pg_database d ON d.oid = s.dbid
        WHERE d.datname <> 'postgres' AND s.query ~* '^(\s|--[^\n]*\n|/\*.*\*/|\()*(select|insert|update|delete|merge|with|call|copy|refresh|table)\M'
          AND s.query !~ 'kubectl-howdah'$$, extnamespace::regnamespace)
     FROM pg_extension
     WHERE extname = 'pg_stat_statements' AND current_setting('shared_preload_libraries') ~ 'pg_stat_statements'),
    'SELECT 0 AS mean WHERE false') AS statements \gset
