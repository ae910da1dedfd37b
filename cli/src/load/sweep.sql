-- Removes all that a load leaves, be it done or not. The lock shows that none is under way.
SET lock_timeout = '10s';
SELECT pg_advisory_lock(hashtext('kubectl howdah load')) \g /dev/null
SET lock_timeout = '2min';
SELECT pg_terminate_backend(pid, 10000) FROM pg_stat_activity WHERE application_name = 'kubectl howdah load' \g /dev/null

-- Backups and clones skip this folder, and PostgreSQL empties it at every start.
SELECT current_setting('data_directory') || '/base/pgsql_tmp/pgsql_tmp_howdah_load' AS scratch \gset
\setenv SCRATCH :scratch
\! rm -rf "$SCRATCH"

SELECT CASE WHEN datistemplate THEN format('ALTER DATABASE %I IS_TEMPLATE false', datname) END,
       format('DROP DATABASE %I WITH (FORCE)', datname)
FROM pg_database WHERE datname ~ '^howdah_load_(old_)?\d+$' \gexec

-- The roles that it has made are members of this one until it is done.
DO $$
DECLARE made regrole;
BEGIN
    FOR made IN SELECT member FROM pg_auth_members WHERE roleid = to_regrole('howdah_load') LOOP
        BEGIN
            EXECUTE format('DROP ROLE %s', made);
        EXCEPTION WHEN dependent_objects_still_exist THEN
            NULL;
        END;
    END LOOP;
    DROP ROLE IF EXISTS howdah_load;
END $$;
