-- Gives a draft its name. It takes over the settings and grants that the dump has not given it, and the database that
-- had the name gets another.
CREATE PROCEDURE pg_temp.swap(draft name, wanted name, aside name) LANGUAGE plpgsql AS $$
DECLARE
    old pg_database := (SELECT d FROM pg_database d WHERE datname = wanted);
    new pg_database := (SELECT d FROM pg_database d WHERE datname = draft);
    it record;
BEGIN
    FOR it IN
        SELECT setrole, array_agg(entry) AS entries FROM (
            SELECT DISTINCT ON (setrole, split_part(entry, '=', 1)) setrole, entry
            FROM pg_db_role_setting, unnest(setconfig) entry WHERE setdatabase IN (old.oid, new.oid)
            ORDER BY setrole, split_part(entry, '=', 1), setdatabase <> new.oid) merged
        GROUP BY setrole
    LOOP
        DELETE FROM pg_db_role_setting WHERE (setdatabase, setrole) = (new.oid, it.setrole);
        INSERT INTO pg_db_role_setting VALUES (new.oid, it.setrole, it.entries);
    END LOOP;
    IF old.datacl IS NOT NULL AND new.datacl IS NULL THEN
        EXECUTE format('REVOKE ALL ON DATABASE %I FROM PUBLIC', draft);
        FOR it IN SELECT * FROM aclexplode(old.datacl) LOOP
            EXECUTE format('GRANT %s ON DATABASE %I TO %s %s', it.privilege_type, draft,
                CASE it.grantee WHEN 0 THEN 'PUBLIC' ELSE it.grantee::regrole::text END,
                CASE WHEN it.is_grantable THEN 'WITH GRANT OPTION' END);
        END LOOP;
    END IF;
    IF old.datconnlimit >= 0 AND new.datconnlimit = -1 THEN
        EXECUTE format('ALTER DATABASE %I CONNECTION LIMIT %s', draft, old.datconnlimit);
    END IF;

    -- A rename keeps new sessions out, and waits 5 s for those that are there. One may slip in just before it.
    FOR it IN SELECT * FROM (VALUES (old.oid, wanted, aside), (new.oid, draft, wanted)) steps (id, was, becomes)
              WHERE id IS NOT NULL LOOP
        FOR attempt IN 1..10 LOOP
            BEGIN
                PERFORM pg_stat_clear_snapshot();
                PERFORM pg_terminate_backend(pid) FROM pg_stat_activity WHERE datid = it.id;
                EXECUTE format('ALTER DATABASE %I RENAME TO %I', it.was, it.becomes);
                EXIT;
            EXCEPTION WHEN object_in_use THEN
                IF attempt = 10 THEN RAISE; END IF;
            END;
        END LOOP;
    END LOOP;
END $$;
