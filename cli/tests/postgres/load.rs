//! `load`, with dumps that real servers have written.

use std::io::Write;
use std::process::Stdio;
use std::time::{Duration, Instant};

use crate::laptop::Laptop;
use crate::server::Version::{Newest, Oldest};

pub const SHOP: &str = include_str!("shop.sql");
/// An application reads, writes and migrates.
pub const USE: &str = r#"BEGIN;
    SELECT count(*), md5(string_agg(name, '' ORDER BY id)) = (SELECT md5(string_agg(E'größe\t\\.\r\n' || n, ''))
        FROM generate_series(1, 20000) n), twice(2), (SELECT count(*) FROM costly), encode(lo_get(42), 'escape') FROM items;
    INSERT INTO items (name) VALUES ('new'); INSERT INTO "Back Office".sales (item) VALUES (2); SELECT nextval('tickets') \gset
    ALTER TABLE items ADD note text; ALTER TYPE mood ADD VALUE 'mad'; DROP FUNCTION twice; DROP TYPE span, pair; CREATE TABLE more ();
    ROLLBACK"#;
pub const USED: &str = "20000|t|4|10|large";

fn with_shop() -> Laptop {
    let laptop = Laptop::new(Oldest, Newest);
    laptop.on_old(&format!("CREATE DATABASE store;\n\\connect store\n{SHOP}"));
    laptop
}

#[test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
fn every_format_and_packing_gives_the_same_database_to_app() {
    let laptop = with_shop();
    laptop.run(
        "old pg_dump store >plain; old pg_dump --clean --rows-per-insert 1000 store >inserts; old pg_dump -Fc store >custom
         old pg_dump -Fd -f folder store; old pg_dump -Ft store | gzip >tar.gz; tar -cf folder.tar folder
         { head -n 100 plain | gzip; tail -n +101 plain | gzip; } >gz; zstd -q <custom >zst; bzip2 <plain >bz2; xz <plain >xz
         { head -n 100 plain | lz4; tail -n +101 plain | lz4; } >lz4; { printf '\\357\\273\\277'; sed 's/$/\\r/' inserts; } >crlf",
    );
    let before = laptop.inventory().lines().count();
    for file in [
        "plain",
        "inserts",
        "custom",
        "folder",
        "tar.gz",
        "folder.tar",
        "gz",
        "zst",
        "bz2",
        "xz",
        "lz4",
        "crlf",
        "- <custom",
    ] {
        let said = laptop.run(&format!("howdah load shop --replace --yes -f {file}"));
        assert_eq!(said, "The database app of shop is loaded. Its owner app may use and change all that came.");
        assert_eq!(laptop.ask("app", "app", USE), USED, "{file}");
        assert_eq!(laptop.inventory().lines().count(), before, "{file}");
    }
    let extensions =
        "SELECT DISTINCT proowner::regrole FROM pg_proc WHERE proname IN ('similarity', 'file_fdw_handler');
        SELECT count(*) > 0 FROM pg_stats WHERE tablename = 'items'";
    assert_eq!(laptop.ask("app", "app", extensions), "postgres\nt");
}

#[test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
fn a_managed_services_roles_and_objects_are_left_behind_and_missing_owners_are_made() {
    let laptop = Laptop::new(Oldest, Newest);
    laptop.on_old(
        r#"CREATE ROLE rdsadmin; CREATE ROLE cloudsqlsuperuser; CREATE ROLE "Old Owner"; CREATE ROLE web; CREATE ROLE audit;
        SET allow_in_place_tablespaces = on;
        CREATE TABLESPACE fast LOCATION '';
        CREATE DATABASE store;
        \connect store
        CREATE EXTENSION adminpack;
        ALTER SCHEMA public OWNER TO cloudsqlsuperuser;
        GRANT EXECUTE ON FUNCTION pg_start_backup(text, boolean, boolean) TO rdsadmin;
        ALTER DEFAULT PRIVILEGES FOR ROLE rdsadmin GRANT ALL ON TABLES TO web;
        CREATE TABLE items (id serial PRIMARY KEY) TABLESPACE fast;
        INSERT INTO items DEFAULT VALUES;
        ALTER TABLE items OWNER TO "Old Owner";
        GRANT SELECT ON items TO web WITH GRANT OPTION;
        SET ROLE web; GRANT SELECT ON items TO audit; RESET ROLE;
        CREATE POLICY own ON items TO web USING (true);
        CREATE SUBSCRIPTION feed CONNECTION 'host=/nowhere' PUBLICATION p WITH (connect = false);
        COMMENT ON SUBSCRIPTION feed IS 'of production';
        CREATE SCHEMA _heroku; CREATE TABLE _heroku.log AS SELECT 1; GRANT USAGE ON SCHEMA _heroku TO PUBLIC;
        CREATE FUNCTION _heroku.refuse() RETURNS event_trigger LANGUAGE plpgsql AS 'BEGIN RAISE $$no$$; END';
        CREATE EVENT TRIGGER refuse ON ddl_command_start EXECUTE FUNCTION _heroku.refuse();"#,
    );
    for (format, database) in [("p", "app"), ("c", "copy")] {
        let said = laptop.run(&format!("old pg_dump -F{format} store | howdah load shop -d {database} -f -"));
        let left =
            "Left out: the event trigger refuse, the extension adminpack, the schema _heroku, the subscription feed.";
        assert!(said.ends_with(left) && said.contains("lists them: Old Owner, audit, web."), "{said}");
        let facts = "INSERT INTO items DEFAULT VALUES RETURNING id; ALTER TABLE items ADD a int; CREATE TABLE more ();
            SELECT tableowner, has_table_privilege('audit', 'items', 'SELECT') FROM pg_tables WHERE tablename = 'items';
            SELECT count(*) FROM pg_roles WHERE rolcanlogin OR rolname ~ '^(rds|cloud|howdah)'; SELECT count(*) FROM pg_subscription";
        assert_eq!(laptop.ask("app", database, facts), "2\nOld Owner|t\n2\n0");
        laptop.run(&format!("dropdb {database}; dropuser web; dropuser audit; dropuser 'Old Owner'"));
    }
}

#[test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
fn a_role_that_the_dump_restricts_gains_no_right() {
    let laptop = Laptop::new(Newest, Newest);
    laptop.on_old(
        "CREATE ROLE app; CREATE TABLE notes AS SELECT 'app' AS tenant UNION SELECT 'other'; GRANT SELECT ON notes TO app;
         ALTER TABLE notes ENABLE ROW LEVEL SECURITY; CREATE POLICY own ON notes USING (tenant = current_user)",
    );
    for format in ["p", "c"] {
        let load = format!("old pg_dump -F{format} | howdah load shop --replace -y -f -");
        assert!(laptop.run(&load).contains("has the rights that the dump gives it"));
        assert_eq!(laptop.ask("app", "app", "SELECT count(*) FROM notes"), "1");
        laptop.run(&format!("{load} --no-owner"));
        assert_eq!(laptop.ask("app", "app", "SELECT count(*) FROM notes"), "2");
    }
}

#[test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
fn a_whole_server_comes_with_its_roles_and_leaves_ours_alone() {
    let laptop = Laptop::new(Oldest, Newest);
    laptop.on_old(
        r#"ALTER ROLE postgres PASSWORD 'root'; CREATE ROLE ours SUPERUSER; CREATE ROLE rdsadmin; CREATE DATABASE rdsadmin;
        CREATE ROLE ann LOGIN PASSWORD 'one' IN ROLE pg_monitor, rdsadmin; ALTER ROLE ann SET work_mem = '7MB';
        SET password_encryption = md5; CREATE ROLE bob LOGIN PASSWORD 'two';
        CREATE DATABASE "it's \ ""odd""" OWNER ann ENCODING LATIN1 TEMPLATE template0;
        ALTER DATABASE "it's \ ""odd""" SET default_transaction_read_only = on;
        ALTER ROLE ann IN DATABASE "it's \ ""odd""" SET search_path = mine, public;
        REVOKE CONNECT ON DATABASE "it's \ ""odd""" FROM PUBLIC;
        CREATE TABLE misplaced AS SELECT 1;
        \connect "it's \ ""odd"""
        \encoding UTF8
        SET default_transaction_read_only = off; SET ROLE ann; CREATE TABLE words AS SELECT 'é' AS word;"#,
    );
    laptop.run("createuser ours");
    for flags in ["", "--replace -y"] {
        let said = laptop.run(&format!("old pg_dumpall --clean | howdah load shop -f - {flags}"));
        assert!(said.contains("The database app of shop is loaded from the dump's postgres."), "{said}");
        assert!(!flags.is_empty() || said.contains("cannot log in, until spec.roles lists them: bob."), "{said}");
        let facts = "SELECT octet_length(word), current_setting('search_path'), current_setting('work_mem'),
            current_setting('default_transaction_read_only'), pg_has_role('pg_monitor', 'USAGE'),
            has_database_privilege('bob', current_database(), 'CONNECT') FROM words";
        assert_eq!(laptop.ask("ann", "it's \\ \"odd\"", facts), "1|mine, public|7MB|on|t|f");
    }
    assert_eq!(laptop.ask("app", "app", "TABLE misplaced"), "1");
    let roles = "SELECT rolname, rolsuper, left(rolpassword, 3) FROM pg_authid WHERE rolname !~ '^pg_' ORDER BY 1";
    assert_eq!(laptop.ask("postgres", "postgres", roles), "ann|f|SCR\napp|f|\nbob|f|md5\nours|f|\npostgres|t|");
}

#[test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
fn a_newer_servers_script_loads_and_its_archive_is_refused_with_the_remedy() {
    let laptop = Laptop::new(Newest, Oldest);
    laptop.on_old("CREATE TABLE t AS SELECT 1");
    laptop.fails("old pg_dump -Fc | howdah load shop -f -", &["newer pg_dump", "Nothing was loaded"]);
    laptop.run("old pg_dump | howdah load shop -f -");
    assert_eq!(laptop.ask("app", "app", "DELETE FROM t RETURNING *"), "1");
}

#[test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
fn a_failure_leaves_everything_as_it_was() {
    let laptop = with_shop();
    laptop.on_old("CREATE DATABASE second; CREATE ROLE ann LOGIN IN ROLE pg_monitor; CREATE ROLE app IN ROLE pg_monitor;\n\\connect store\nALTER TABLE items OWNER TO ann");
    laptop.ask("app", "app", "CREATE TABLE precious AS SELECT 1");
    laptop.run(
        "old pg_dump store >plain; old pg_dump -Fc store >custom; old pg_dumpall >all; old pg_dump -a store >rows
         sed '/^19999\t/s/^/x/' all >bad; head -c 100000 plain >cut; head -n -12 plain >short; gzip <plain >whole.gz
         head -c -9 whole.gz >cut.gz; head -c -9000 custom >cut.dump; sed 's/pg_trgm WITH/vector WITH/' plain >vector
         sed \"s/LOCALE = 'C'/LOCALE = 'Klingon'/\" all >locale; echo 'CREATE TABLE t (); \\! id' >shell; echo 'SET a.b = 1' >idle
         echo 'BEGIN; CREATE TABLE t ();' >open",
    );
    let (before, line) = (laptop.inventory(), laptop.run("grep -n 'vector WITH' vector | cut -d: -f1"));
    for (file, words) in [
        ("bad", "invalid input syntax for type integer"),
        ("cut", "cut short"),
        ("short", "cut short"),
        ("cut.gz", "cut short"),
        ("cut.dump", "cut short"),
        ("vector", &format!("line {line}: ERROR:  extension \"vector\" is not available")),
        ("locale", "--default-locale"),
        ("rows", "--add"),
        ("shell", "line 1: pg_dump writes no \\!"),
        ("idle", "nothing to load"),
        ("open", "never commits"),
        ("all -d one", "two would be called one"),
    ] {
        laptop.fails(&format!("howdah load shop --replace -y -f {file}"), &[words, "Nothing was loaded."]);
        assert_eq!(laptop.inventory(), before, "{file}");
    }
    for file in ["plain", "custom"] {
        laptop.fails(&format!("howdah load shop -f {file}"), &["it has the table public.precious", "--replace"]);
    }
    laptop.fails("howdah load shop --replace -f plain", &["--yes"]);
    laptop.run("old pg_dump -Fc postgres >empty; old pg_dump --clean store >clean; echo 'DROP USER app; CREATE TABLE t (); x' >drop");
    for (arguments, words) in [
        ("--replace -y -f empty", "nothing to load"),
        ("--replace -y -f plain -N nowhere", "--exclude-schema nowhere matches nothing"),
        ("--add -f clean", "add --yes"),
        ("--add -f clean --yes -N 'Back Office'", "would drop what you exclude"),
        ("-d other -f drop", "syntax error"),
    ] {
        laptop.fails(&format!("howdah load shop {arguments}"), &[words, "Nothing was loaded."]);
    }
    laptop.fails("echo 'CREATE DATABASE app' | howdah load shop --replace -y -f -", &["nothing in the database app"]);
    laptop.fails("howdah load shop --add -f cut", &["cut short", "Nothing was loaded."]);
    laptop.ask("postgres", "app", "SELECT pg_create_logical_replication_slot('feed', 'pgoutput')");
    laptop.fails("howdah load shop --replace -y -f custom", &["has the slot feed", "--add"]);
    assert_eq!(laptop.inventory(), before);
    assert_eq!(laptop.ask("app", "app", "SELECT to_regclass('items'), * FROM precious"), "|1");
    laptop.run("howdah load shop -f locale --default-locale");
}

#[test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
fn what_is_added_comes_in_one_transaction_and_the_rest_keeps_its_owner() {
    let laptop = with_shop();
    laptop.ask("postgres", "app", "CREATE TABLE audit ()");
    laptop.run(
        "old pg_dump -Fc --section pre-data store >schema; old pg_dump --section data --section post-data store >rest",
    );
    laptop.run("howdah load shop --add -f schema");
    laptop
        .fails("sed 's/USING gin/USING tonic/' rest | howdah load shop --add -f -", &["tonic", "Nothing was loaded."]);
    assert_eq!(laptop.ask("app", "app", "SELECT count(*) FROM items"), "0");
    laptop.run("howdah load shop --add -f rest");
    assert_eq!(laptop.ask("app", "app", USE), USED);
    assert_eq!(laptop.ask("app", "app", "SELECT has_table_privilege('audit', 'SELECT')"), "f");

    let rows = |last| format!("echo \"SELECT pg_catalog.setval('public.items_id_seq', {last}, true);\"");
    laptop.fails(&format!("{{ {}; echo x; }} | howdah load shop --add -f -", rows(5)), &["Nothing was loaded."]);
    assert_eq!(laptop.ask("app", "app", "SELECT nextval('items_id_seq') > 20000"), "t");
    laptop.run(&format!("{} | howdah load shop --add -f -", rows(70000)));
    assert_eq!(laptop.ask("app", "app", "SELECT nextval('items_id_seq')"), "70001");
}

#[test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
fn nobody_comes_to_read_what_they_could_not() {
    let laptop = Laptop::new(Oldest, Newest);
    laptop.on_old(
        "CREATE ROLE app; CREATE ROLE tenant; CREATE DATABASE payroll;
         \\connect payroll
         CREATE TABLE salary AS SELECT 'tenant' AS who UNION SELECT 'other'; GRANT SELECT ON salary TO tenant;
         ALTER TABLE salary ENABLE ROW LEVEL SECURITY; CREATE POLICY own ON salary USING (who = 'tenant');
         CREATE FUNCTION watch() RETURNS event_trigger LANGUAGE plpgsql AS 'BEGIN END'",
    );
    laptop.run("old pg_dumpall | howdah load shop -f -");
    let rights = "SELECT has_table_privilege('salary', 'SELECT'), has_database_privilege('payroll', 'CREATE')";
    assert_eq!(laptop.ask("app", "payroll", rights), "f|f");
    laptop.run("old pg_dump payroll | howdah load shop -f -");
    assert_eq!(laptop.ask("app", "app", "SELECT proowner::regrole FROM pg_proc WHERE proname = 'watch'"), "postgres");

    laptop.on_old(
        "\\connect payroll\nSET ROLE tenant; CREATE TABLE own (); CREATE MATERIALIZED VIEW mine AS TABLE salary",
    );
    laptop.fails("old pg_dump -Fc payroll | howdah load shop -d copy -f -", &["row-level security"]);
    let said = laptop.run("old pg_dump -Fc -T mine payroll | howdah load shop -d copy -f -");
    assert!(said.contains(r#"GRANT "tenant" TO "app""#), "{said}");
}

#[test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
fn bytes_of_no_known_encoding_are_checked() {
    let laptop = Laptop::new(Oldest, Newest);
    laptop.on_old("CREATE DATABASE raw ENCODING SQL_ASCII TEMPLATE template0;\n\\connect raw\nCREATE TABLE t AS SELECT E'caf\\xe9'");
    for format in ["p", "c"] {
        laptop.fails(&format!("old pg_dump -F{format} raw | howdah load shop -f -"), &["pg_dump --encoding"]);
    }
    laptop.run("old pg_dump -Fc --encoding LATIN1 raw | howdah load shop -f -");
    assert_eq!(laptop.ask("app", "app", "TABLE t"), "café");
}

#[test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
fn a_script_that_a_person_wrote_does_what_it_would_under_psql() {
    let laptop = Laptop::new(Oldest, Newest);
    let setup =
        "CREATE EXTENSION pgcrypto; CREATE EXTENSION citext; CREATE ROLE mig; GRANT CREATE ON SCHEMA public TO mig;
        CREATE PUBLICATION feed FOR ALL TABLES";
    laptop.ask("postgres", "app", setup);
    laptop.write(
        "first",
        "CREATE SCHEMA tools; CREATE EXTENSION pgcrypto SCHEMA tools;
         DO $$ BEGIN CREATE ROLE web; END $$;
         CREATE TABLE role (id citext, owner bytea DEFAULT tools.gen_random_bytes(1)); CREATE UNIQUE INDEX u ON role (id);
         CREATE TABLE database (); GRANT SELECT ON database TO web; ALTER TABLE role RENAME COLUMN owner TO owner_id;
         ALTER DATABASE app SET work_mem = '9MB'; ALTER DATABASE other SET work_mem = '9MB'",
    );
    assert!(laptop.run("howdah load shop -O -f first").ends_with("Left out: the changes to the database other."));
    let facts = "SELECT to_regclass('u'), count(owner_id), has_table_privilege('web', 'database', 'SELECT'), current_setting('work_mem'),
        has_schema_privilege('mig', 'public', 'CREATE'), (SELECT pubname FROM pg_publication) FROM role";
    assert_eq!(laptop.ask("app", "app", facts), "u|0|t|9MB|t|feed");

    laptop.write(
        "second",
        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = 'music';
         DROP DATABASE IF EXISTS music; CREATE DATABASE music;
         \\c 'music'
         \\connect - postgres
         DROP SCHEMA public CASCADE; CREATE SCHEMA public; CREATE TABLE songs AS SELECT 1",
    );
    for flags in ["", "--replace -y"] {
        laptop.run(&format!("howdah load shop -f second {flags}"));
        assert_eq!(
            laptop.ask("app", "music", "TABLE songs") + &laptop.ask("app", "app", "SELECT count(*) FROM role"),
            "10"
        );
    }
    laptop
        .fails(r"printf '\\c music\nCREATE TABLE t ()' | howdah load shop --replace -y -f -", &["does not create it"]);
}

#[track_caller]
pub fn until(what: impl Fn() -> bool) {
    let began = Instant::now();
    while !what() {
        assert!(began.elapsed() < Duration::from_mins(2));
    }
}

#[test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
fn a_load_under_way_keeps_others_out_loses_no_write_and_is_undone_if_it_is_killed() {
    let laptop = Laptop::new(Oldest, Newest);
    let setup = "CREATE EXTENSION citext; ALTER DATABASE app SET howdah.seeds = 'done'; REVOKE TEMP ON DATABASE app FROM PUBLIC";
    laptop.ask("postgres", "app", setup);
    let before = laptop.inventory();
    let begin = || {
        let mut load = laptop.shell("exec howdah load shop -f -");
        let load = load.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        let rows = "a\n".repeat(400_000);
        write!(
            load.stdin.as_ref().unwrap(),
            "CREATE TABLE t (a citext); GRANT ALL ON t TO ann; COPY t FROM stdin;\n{rows}"
        )
        .unwrap();
        until(|| laptop.inventory().contains("\nann\n"));
        load
    };
    let mut killed = begin();
    killed.kill().unwrap();
    killed.wait().unwrap();
    until(|| laptop.inventory() == before);

    let load = begin();
    laptop.fails("echo 'CREATE TABLE u ()' | howdah load shop -d other -f -", &["another load is under way"]);
    let mut idle = laptop.shell("exec psql -U app -c 'CREATE TABLE meanwhile AS SELECT 7' -f -");
    let mut idle = idle.stdin(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap();
    until(|| laptop.ask("app", "app", "SELECT to_regclass('meanwhile')") == "meanwhile");
    writeln!(load.stdin.as_ref().unwrap(), "\\.").unwrap();
    let said = String::from_utf8(load.wait_with_output().unwrap().stdout).unwrap();
    idle.wait().unwrap();
    let aside = said.trim().trim_end_matches('.').rsplit(' ').next().unwrap();
    assert_eq!(laptop.ask("app", aside, "TABLE meanwhile"), "7");
    let facts = "SELECT count(*), current_setting('howdah.seeds'), has_database_privilege('ann', 'app', 'TEMP') FROM t";
    assert_eq!(laptop.ask("app", "app", facts), "400000|done|f");
}
