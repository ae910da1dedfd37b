-- What one database knows of its tables and indexes. Sizes come from pg_class, so no lock on a table holds this up.
SELECT /* kubectl-howdah */ json_build_object(
    'tables', (SELECT coalesce(json_agg(it ORDER BY bytes DESC), '[]') FROM (
        SELECT c.oid::regclass::text AS name, c.relpages * current_setting('block_size')::bigint AS bytes,
               pg_stat_get_live_tuples(c.oid) AS live, pg_stat_get_dead_tuples(c.oid) AS dead,
               -- A row has 28 bytes of header and pointer. The statistics must cover every column.
               (SELECT (greatest(c.reltuples, 0) * (28 + sum(avg_width * (1 - null_frac))) * 100 / coalesce(
                           (SELECT option_value::int FROM pg_options_to_table(c.reloptions) WHERE option_name = 'fillfactor'),
                           100))::bigint
                FROM pg_stats s WHERE s.schemaname = n.nspname AND s.tablename = c.relname AND NOT s.inherited
                HAVING count(*) = (SELECT count(*) FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped)
               ) AS needed
        FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
        WHERE c.relkind IN ('r', 'm') AND c.relpersistence <> 't'
          AND (c.relpages >= 1000 OR pg_stat_get_dead_tuples(c.oid) >= 1000)) it),
    'invalidIndexes', (SELECT coalesce(json_agg(it), '[]') FROM (
        SELECT i.indexrelid::regclass::text AS name, c.relkind = 'I' AS "isPartitioned",
               c.relname ~ '_cc(new|old)\d*$' AS "isLeftover"
        FROM pg_index i JOIN pg_class c ON c.oid = i.indexrelid
        WHERE NOT i.indisvalid
          AND NOT EXISTS (SELECT FROM pg_stat_progress_create_index p WHERE p.relid = i.indrelid)) it),
    'unusedIndexes', (SELECT coalesce(json_agg(it ORDER BY bytes DESC), '[]') FROM (
        SELECT i.indexrelid::regclass::text AS name, c.relpages * current_setting('block_size')::bigint AS bytes
        FROM pg_index i JOIN pg_class c ON c.oid = i.indexrelid
        WHERE i.indisvalid AND NOT (i.indisunique OR i.indisexclusion OR c.relispartition) AND c.relpersistence <> 't'
          AND c.oid >= 16384 AND c.relpages >= 128 AND pg_stat_get_numscans(c.oid) = 0) it));
