SELECT o.type, o.identity, id FROM (
    SELECT tableoid, oid, nspowner FROM pg_catalog.pg_namespace WHERE nspname !~ '^pg_'
    UNION ALL SELECT tableoid, oid, relowner FROM pg_catalog.pg_class c
        WHERE relkind IN ('r', 'p', 'v', 'm', 'f', 'S') AND relpersistence <> 't' AND NOT (relkind = 'S' AND EXISTS (
            SELECT FROM pg_catalog.pg_depend WHERE (classid, objid, deptype) = (c.tableoid, c.oid, 'a')))
    UNION ALL SELECT tableoid, oid, proowner FROM pg_catalog.pg_proc
        WHERE (prokind = 'a' OR prolang IN (SELECT oid FROM pg_catalog.pg_language WHERE lanpltrusted))
          AND prorettype <> 'pg_catalog.event_trigger'::regtype
    UNION ALL SELECT tableoid, oid, typowner FROM pg_catalog.pg_type
    UNION ALL SELECT tableoid, oid, oprowner FROM pg_catalog.pg_operator
    UNION ALL SELECT tableoid, oid, collowner FROM pg_catalog.pg_collation
    UNION ALL SELECT tableoid, oid, dictowner FROM pg_catalog.pg_ts_dict
    UNION ALL SELECT tableoid, oid, cfgowner FROM pg_catalog.pg_ts_config
    UNION ALL SELECT tableoid, oid, stxowner FROM pg_catalog.pg_statistic_ext
    UNION ALL SELECT tableoid, oid, pubowner FROM pg_catalog.pg_publication WHERE NOT puballtables
    UNION ALL SELECT 'pg_catalog.pg_largeobject'::regclass, oid, lomowner FROM pg_catalog.pg_largeobject_metadata
) it (class, id, owner), pg_catalog.pg_identify_object(class, id, 0) o
WHERE owner = 'postgres'::regrole
  AND (id >= 16384 OR id = 2200 OR class = 'pg_catalog.pg_largeobject'::regclass)
  AND NOT EXISTS (
    SELECT FROM pg_catalog.pg_depend WHERE (classid, objid, objsubid) = (class, id, 0) AND deptype IN ('e', 'i'))
