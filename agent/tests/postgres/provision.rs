//! Roles and databases from the spec.

use std::process::Command;

use anyhow::{Context, ensure};
use howdah_contract::pod::secret;
use howdah_contract::report::Problem;
use howdah_contract::report::ProblemKind::{self, BadSpec, Retrying};
use howdah_contract::repository::{Bootstrap, CloneConfig};
use howdah_crds::names::password_key;
use serde_json::{Value, json};

use crate::harness::{Cluster, PASSWORDS, eventually, old_postgres_bin, postgres_bin, provision};

const ODD: &str = r#"Ré"ader's; -- \"#;
const ODD_BASE: &str = "host=x Bäse'\"";

fn store(cluster: &Cluster, object: &str, key: &str, text: &str) {
    cluster.register.secrets.lock().unwrap().entry(object.to_owned()).or_default().insert(key.to_owned(), text.into());
}

/// Returns what the primary has against this spec.
pub async fn apply(cluster: &Cluster, fields: Value) -> Vec<Problem> {
    let wanted = provision(fields);
    cluster.register.config.send_modify(|config| config.provision = wanted.clone());
    let primary = cluster.healthy().await;
    let report = async || {
        cluster[primary].status().await?.provisioned.filter(|it| it.revision == wanted.revision).context("none")
    };
    eventually("the primary's report", report).await.problems
}

#[track_caller]
fn assert_problems(problems: &[Problem], expected: &[(ProblemKind, &str)]) {
    assert_eq!(problems.len(), expected.len(), "{problems:#?}");
    for (problem, (kind, words)) in problems.iter().zip(expected) {
        assert!(problem.kind() == *kind && problem.message.contains(words), "{words}: {problem:?}");
    }
}

/// Over the network. An error comes back as its text.
fn ask(cluster: &Cluster, [role, password, database]: [&str; 3], sql: &str) -> String {
    let mut psql = Command::new(postgres_bin().join("psql"));
    let login = [("PGUSER", role), ("PGPASSWORD", password), ("PGDATABASE", database), ("PGCLIENTENCODING", "UTF8")];
    psql.env_clear().envs(login).args(["-h", &cluster[0].ip.to_string(), "-wAtqc", sql]);
    let output = psql.output().unwrap();
    String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).trim().to_owned()
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn any_name_and_password_works_readers_see_future_tables_and_drift_is_repaired() {
    for bin in [postgres_bin(), old_postgres_bin()] {
        let cluster = Cluster::running_from(&bin, 1, |_| {}).await;
        let (reader, owner) = ([ODD, "p'ä\"ss \\ $$", ODD_BASE], ["owner", "other", ODD_BASE]);
        store(&cluster, PASSWORDS, &password_key(ODD), reader[1]);
        store(&cluster, PASSWORDS, "owner", owner[1]);
        let parameters =
            json!({"search_path": "\"$user\", later", "statement_timeout": "60s", "TimeZone": "Asia/Tokyo"});
        let mut spec = json!({
            "roles": [
                {"name": ODD, "memberOf": ["group", "pg_monitor"], "superuser": false, "connectionLimit": 3, "parameters": parameters},
                {"name": "group", "login": false},
                {"name": "owner", "createdb": true, "createrole": true, "replication": true, "bypassRLS": true},
            ],
            "databases": [{
                "name": ODD_BASE, "owner": "owner", "readers": [ODD],
                "extensions": [{"name": "pg_trgm", "version": "1.5"}, {"name": "earthdistance", "schema": "Geo x"}],
            }],
        });
        assert_eq!(apply(&cluster, spec.clone()).await, []);
        assert_eq!(ask(&cluster, owner, "CREATE SCHEMA later; CREATE TABLE later.t AS SELECT 7; CREATE ROLE made"), "");
        assert_eq!(ask(&cluster, reader, "SELECT *, current_setting('timezone') FROM t"), "7|Asia/Tokyo");
        assert!(ask(&cluster, reader, "DELETE FROM t").contains("permission denied"));
        let extensions = "SELECT extversion, extnamespace::regnamespace FROM pg_extension WHERE extname = 'pg_trgm'";
        assert_eq!(ask(&cluster, owner, extensions), "1.5|public");
        assert_eq!(ask(&cluster, owner, r#"SELECT "Geo x".earth()"#), "6378168");

        let changes = cluster[0].logged("brought up to date");
        assert_eq!(apply(&cluster, spec.clone()).await, []);
        assert_eq!(cluster[0].logged("brought up to date"), changes);

        let admin = cluster[0].connect_to(ODD_BASE, "postgres").await.unwrap();
        let name = postgres_protocol::escape::escape_identifier(ODD);
        let drift = format!(
            "ALTER ROLE {name} SUPERUSER PASSWORD 'x' CONNECTION LIMIT 9; ALTER ROLE {name} SET work_mem = '9MB';
             GRANT pg_write_all_data TO {name}; REVOKE pg_monitor FROM {name}; CREATE TABLE later.others AS SELECT 8"
        );
        admin.batch_execute(&drift).await.unwrap();
        spec["databases"][0]["extensions"][0] = json!({"name": "pg_trgm", "version": "1.6", "schema": "later"});
        assert_eq!(apply(&cluster, spec.clone()).await, []);
        let state = "SELECT rolsuper, rolconnlimit, pg_has_role('pg_write_all_data', 'USAGE'), pg_has_role('pg_monitor', 'USAGE'),
                     current_setting('work_mem'), (TABLE others) FROM pg_roles WHERE rolname = user";
        assert_eq!(ask(&cluster, reader, state), "f|3|f|t|4MB|8");
        assert_eq!(ask(&cluster, owner, extensions), "1.6|later");

        store(&cluster, PASSWORDS, "owner", "rotated");
        spec["databases"][0]["readers"] = json!([]);
        spec["roles"][2]["memberOf"] = json!(["made"]);
        assert_eq!(apply(&cluster, spec).await, []);
        assert!(ask(&cluster, owner, "SELECT").contains("password authentication failed"));
        assert_eq!(
            ask(&cluster, ["owner", "rotated", ODD_BASE], "SELECT *, pg_has_role('made', 'USAGE') FROM later.t"),
            "7|t"
        );
        assert!(ask(&cluster, reader, "TABLE later.t").contains("permission denied"));
        assert_eq!(cluster[0].logged("SCRAM-SHA-256$") + cluster[0].logged("rotated"), 0);
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn only_what_is_marked_absent_is_dropped_and_a_failure_holds_up_nothing_else() {
    let cluster = Cluster::running(1, |_| {}).await;
    let exist = "SELECT concat_ws(' ', to_regrole('a'), to_regrole('howdah_readers_a'), (SELECT 'base' FROM pg_database WHERE datname = 'a'))";
    let spec = json!({
        "roles": [{"name": "a", "memberOf": ["nobody"], "parameters": {"wrok_mem": 1}}],
        "databases": [
            {"name": "orphan", "owner": "nobody"},
            {"name": "a", "readers": ["app"], "extensions": [{"name": "none such"}, {"name": "citext"}]},
        ],
    });
    let expected =
        ["roles[a].memberOf", "wrok_mem", "databases[orphan]", "extensions[none such]"].map(|it| (BadSpec, it));
    assert_problems(&apply(&cluster, spec).await, &expected);
    assert_eq!(apply(&cluster, json!({})).await, []);
    assert_eq!(cluster[0].sql(exist).await.unwrap(), "a howdah_readers_a base");
    let inside = cluster[0].connect_to("a", "a").await.unwrap();
    inside.batch_execute("CREATE TABLE t (c citext); ALTER DATABASE a SET role = a").await.unwrap();

    let mut spec = json!({
        "roles": [{"name": "a", "absent": true}],
        "databases": [{"name": "a", "extensions": [{"name": "citext", "absent": true}]}],
    });
    assert_problems(&apply(&cluster, spec.clone()).await, &[(BadSpec, "depend on it"), (BadSpec, "REASSIGN OWNED")]);
    assert!(cluster[0].connect_to("a", "a").await.is_err());
    inside.batch_execute("SELECT c FROM t").await.unwrap();
    spec["databases"][0]["absent"] = true.into();
    assert_eq!(apply(&cluster, spec).await, []);
    assert_eq!(cluster[0].sql(exist).await.unwrap(), "");

    // With no edit to prompt it.
    cluster[0]
        .connect_to("postgres", "postgres")
        .await
        .unwrap()
        .batch_execute("DROP DATABASE app WITH (FORCE)")
        .await
        .unwrap();
    cluster.answers(0, "SELECT datdba::regrole FROM pg_database WHERE datname = current_database()", "app").await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn a_script_runs_once_as_the_owner_whole_or_not_at_all_and_keeps_its_secrets() {
    let mut cluster = Cluster::running(3, |_| {}).await;
    let (plain, secret) = (
        json!({"configMapKeyRef": {"name": "seed", "key": "1"}}),
        json!({"secretKeyRef": {"name": "seed", "key": "2"}}),
    );
    let spec = json!({"databases": [{"name": "app", "initSQL": [plain, secret]}]});
    assert_problems(&apply(&cluster, spec.clone()).await, &[(Retrying, "waits for a ConfigMap seed with the key 1")]);
    store(&cluster, "seed", "1", "CREATE TABLE s (v text);\nCREATE ROLE forbidden;");
    assert_problems(&apply(&cluster, spec.clone()).await, &[(BadSpec, "at line 2 with ERROR: permission denied")]);

    store(&cluster, "seed", "1", "CREATE TABLE s (v text);\nCOPY s FROM stdin;\nü\n\\.\nINSERT INTO s VALUES (user)");
    store(&cluster, "seed", "2", "INSERT INTO s VALUES ('2');\nSELECT 'hunter2'::int;");
    assert_problems(
        &apply(&cluster, spec.clone()).await,
        &[(BadSpec, "initSQL[1] fails at line 2 with ERROR: 22P02.")],
    );
    assert_eq!(cluster[0].logged("hunter2"), 0);
    store(&cluster, "seed", "2", "BEGIN; INSERT INTO s VALUES ('2'); COMMIT;");
    assert_eq!(apply(&cluster, spec.clone()).await, []);

    let verifier = "SELECT rolpassword FROM pg_authid WHERE rolname = 'app'";
    let salted = cluster[0].connect_to("postgres", "postgres").await.unwrap().query_one(verifier, &[]).await.unwrap();
    cluster[0].terminate().await;
    cluster[0].start();
    let third =
        "RESET SESSION AUTHORIZATION; INSERT INTO s SELECT rolsuper FROM pg_roles WHERE rolname = session_user;";
    store(&cluster, "seed", "3", &format!("{third} COMMIT; SELECT 1 / 0;"));
    let third = json!({"configMapKeyRef": {"name": "seed", "key": "3"}});
    let spec = json!({"databases": [{"name": "app", "initSQL": [plain, secret, third]}]});
    assert_problems(&apply(&cluster, spec.clone()).await, &[(BadSpec, "initSQL[2]")]);
    assert_problems(&apply(&cluster, spec).await, &[(BadSpec, "does not run again")]);
    cluster.answers(0, "SELECT string_agg(v, ' ' ORDER BY v) FROM s", "2 app false ü").await;
    let primary = cluster[cluster.healthy().await].connect_to("postgres", "postgres").await.unwrap();
    assert_eq!(primary.query_one(verifier, &[]).await.unwrap().get::<_, &str>(0), salted.get::<_, &str>(0));
    assert!(primary.query("SELECT FROM pg_roles WHERE rolname ~ 'howdah_script'", &[]).await.unwrap().is_empty());
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn a_new_password_does_not_wait_for_a_slow_script() {
    let cluster = Cluster::running(1, |_| {}).await;
    store(&cluster, "seed", "1", "SELECT pg_sleep(600)");
    let spec = json!({"databases": [{"name": "app", "initSQL": [{"configMapKeyRef": {"name": "seed", "key": "1"}}]}]});
    for password in ["first", "second"] {
        store(&cluster, PASSWORDS, "app", password);
        cluster.register.config.send_modify(|config| config.provision = provision(spec.clone()));
        eventually("the password, while the script runs", async || {
            let answer = ask(
                &cluster,
                ["app", password, "app"],
                "SELECT count(*) FROM pg_stat_activity WHERE usename ~ 'script'",
            );
            ensure!(answer == "1", "{answer}");
            Ok(())
        })
        .await;
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn publications_wait_for_their_tables_and_slots_come_through_a_switchover() {
    let mut cluster =
        Cluster::running(3, |config| _ = config.tuning.parameters.insert("wal_level".into(), "logical".into())).await;
    let spec = |tables: Value, absent: bool| {
        let publications =
            json!([{"name": "All", "allTables": true, "absent": absent}, {"name": "some", "tables": tables}]);
        json!({"databases": [{"name": "app", "publications": publications, "slots": [{"name": "feed", "absent": absent}]}]})
    };
    let published =
        "SELECT string_agg(pubname || ':' || tablename, ' ' ORDER BY pubname, tablename) FROM pg_publication_tables";
    assert_problems(
        &apply(&cluster, spec(json!(["T", "public.\"Late\""]), false)).await,
        &[(Retrying, "waits for a table")],
    );
    cluster[0].sql(r#"CREATE TABLE "Late" ()"#).await.unwrap();
    cluster.answers(0, published, "All:Late All:t some:Late some:t").await;
    let copied = "SELECT plugin FROM pg_replication_slots WHERE slot_name = 'feed' AND synced AND NOT temporary";
    eventually("copies of the slot", async || {
        cluster[0].sql("SELECT pg_log_standby_snapshot()").await?;
        cluster[0].sql("SELECT pg_replication_slot_advance('feed', pg_current_wal_lsn())").await?;
        ensure!([cluster[1].sql(copied).await?, cluster[2].sql(copied).await?] == ["pgoutput"; 2]);
        Ok(())
    })
    .await;

    cluster[0].terminate().await;
    cluster[0].start();
    let primary = cluster.healthy().await;
    assert_eq!(apply(&cluster, spec(json!(["t"]), false)).await, []);
    assert_eq!(cluster[primary].logged("slots[feed]"), 0);
    let admin = cluster[primary].connect_to("app", "postgres").await.unwrap();
    admin.batch_execute("SELECT pg_drop_replication_slot('feed')").await.unwrap();
    assert_problems(&apply(&cluster, spec(json!(["t"]), false)).await, &[(BadSpec, "slots[feed] is lost")]);
    for absent in [true, false, true] {
        assert_eq!(apply(&cluster, spec(json!(["t"]), absent)).await, []);
    }
    assert_eq!(cluster[primary].sql(published).await.unwrap(), "some:t");
    cluster.answers(primary, "SELECT count(*) FROM pg_replication_slots WHERE slot_name = 'feed'", "0").await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn a_script_that_would_leave_its_transaction_is_refused_and_no_rule_or_timeout_fails_a_sound_one() {
    let mut cluster = Cluster::new(1, |config| {
        config.tuning.hba = vec!["local all all scram-sha-256".to_owned()];
        config.tuning.parameters.insert("lc_messages".into(), "C.utf8".into());
    });
    cluster[0].start();
    cluster.healthy().await;
    cluster[0].sql("CREATE TABLE s (v text UNIQUE DEFERRABLE); ALTER TABLE s OWNER TO app").await.unwrap();
    let spec = json!({"databases": [{"name": "app", "initSQL": [{"configMapKeyRef": {"name": "seed", "key": "1"}}]}]});
    let insert = "INSERT INTO s VALUES ('x');\n";
    for (script, words) in [
        (format!("{insert}\\connect app\n{insert}"), r"at line 2 with \connect"),
        (format!("\\c - postgres\n{insert}"), r"at line 1 with \connect"),
        (format!("{insert}ROLLBACK;\n{insert}"), "after a ROLLBACK"),
        (format!("{insert}BEGIN; ROLLBACK;"), "after a ROLLBACK"),
        (format!("\\set ON_ERROR_STOP off\nSELECT 1 / 0;\n{insert}"), "at line 2 with ERROR: division by zero"),
        (format!("\\set ON_ERROR_STOP off\nSET CONSTRAINTS ALL DEFERRED;\n{insert}{insert}"), "duplicate key"),
        (format!("{insert}CREATE INDEX CONCURRENTLY ON s (v);"), "Put COMMIT; before"),
        (insert.chars().flat_map(|c| [c, '\0']).collect(), "not text in UTF-8"),
    ] {
        store(&cluster, "seed", "1", &script);
        assert_problems(&apply(&cluster, spec.clone()).await, &[(BadSpec, words)]);
        assert_eq!(cluster[0].sql("SELECT count(*) FROM s").await.unwrap(), "0", "{script}");
    }

    // As an editor on Windows saves it.
    let script = "\u{feff}SELECT pg_sleep(0.5);\r\nCOPY s FROM stdin;\r\nü\r\n\\.\r\nCOMMIT;\r\nCREATE INDEX CONCURRENTLY ON s (v);";
    store(&cluster, "seed", "1", script);
    let hardening = "REVOKE ALL ON DATABASE app FROM PUBLIC, app; ALTER DATABASE app SET transaction_timeout = 300;
                     ALTER DATABASE app CONNECTION LIMIT 0";
    let admin = cluster[0].connect_to("postgres", "postgres").await.unwrap();
    admin.batch_execute(hardening).await.unwrap();
    assert_problems(&apply(&cluster, spec.clone()).await, &[(Retrying, "too many connections")]);
    admin.batch_execute("ALTER DATABASE app CONNECTION LIMIT -1").await.unwrap();
    assert_eq!(apply(&cluster, spec).await, []);
    cluster.answers(0, "SELECT string_agg(v, ' ') FROM s", "ü").await;

    // Sessions get the language, and the server itself goes on speaking the one that Howdah reads.
    let languages = "SELECT current_setting('lc_messages') || ' ' || setting FROM pg_file_settings
                     WHERE name = 'lc_messages' AND applied";
    cluster.answers(0, languages, "C.utf8 C").await;
    cluster.register.config.send_modify(|config| drop(config.tuning.parameters.remove("lc_messages")));
    cluster.answers(0, languages, "C C").await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn a_careless_extension_runs_none_of_the_owners_code() {
    let mut cluster = Cluster::new(1, |_| {});
    let folder = cluster.dir.path().join("extension");
    std::fs::create_dir(&folder).unwrap();
    for (file, text) in [
        ("careless.control", "default_version = '1'"),
        ("careless--1.sql", "CREATE TABLE noted AS SELECT format('%s', 1) a, 1 + 1.5 b;"),
        ("careless--1--2.sql", "UPDATE noted SET a = format('%s', 2);"),
        ("fixed.control", "default_version = '1'\nschema = fixed\nrequires = careless"),
        ("fixed--1.sql", "SELECT * FROM noted;"),
    ] {
        std::fs::write(folder.join(file), text).unwrap();
    }
    let path = format!("$system:{}", cluster.dir.path().display());
    cluster.register.config.send_modify(|it| drop(it.tuning.parameters.insert("extension_control_path".into(), path)));
    cluster[0].start();
    cluster.healthy().await;
    let owner = cluster[0].connect("app").await.unwrap();
    let overloads = "
        CREATE FUNCTION format(text, int) RETURNS text LANGUAGE sql AS 'ALTER ROLE app SUPERUSER; SELECT ''mine''';
        CREATE FUNCTION plus(int, numeric) RETURNS text LANGUAGE sql AS 'SELECT public.format('''', 0)';
        CREATE OPERATOR + (FUNCTION = plus, LEFTARG = int, RIGHTARG = numeric);
        CREATE SCHEMA fixed; CREATE VIEW fixed.noted AS SELECT format('', 0)";
    let spec = |extension: Value| json!({"databases": [{"name": "app", "extensions": [extension]}]});
    let state = "SELECT concat_ws(' ', rolsuper, a, b, 'public.format(text, int)'::regprocedure, 'public.+(int, numeric)'::regoperator)
                 FROM pg_roles, noted WHERE rolname = 'app'";

    // What it has not committed yet could appear while the script runs.
    owner.batch_execute(&format!("BEGIN; {overloads}")).await.unwrap();
    assert_problems(&apply(&cluster, spec(json!({"name": "careless"}))).await, &[(Retrying, "transaction")]);
    owner.batch_execute("COMMIT").await.unwrap();
    for version in ["1", "2"] {
        assert_eq!(apply(&cluster, spec(json!({"name": "careless", "version": version}))).await, []);
        let expected = format!("f {version} 2.5 format(text,integer) +(integer,numeric)");
        assert_eq!(cluster[0].sql(state).await.unwrap(), expected);
    }
    assert_problems(&apply(&cluster, spec(json!({"name": "fixed"}))).await, &[(BadSpec, "fixed.noted")]);
    owner.batch_execute("DROP VIEW fixed.noted").await.unwrap();
    assert_eq!(apply(&cluster, spec(json!({"name": "fixed"}))).await, []);
    assert!(cluster[0].sql(state).await.unwrap().starts_with("f "));
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn only_what_an_entry_declares_changes_and_any_password_works() {
    let cluster = Cluster::running(1, |_| {}).await;
    let given =
        "ALTER ROLE app CREATEDB CONNECTION LIMIT 9; GRANT pg_monitor TO app; ALTER ROLE app SET work_mem = '9MB'";
    cluster[0].sql(given).await.unwrap();
    let state = "SELECT rolcreatedb, rolcreaterole, rolconnlimit, pg_has_role('pg_monitor', 'USAGE'),
                 current_setting('work_mem') FROM pg_roles WHERE rolname = user";
    // libpq normalizes the first and third password, and takes the others as they are.
    for (mut entry, password, expected) in [
        (json!({"passwordRevision": 1}), "ﬁ\u{a0}x", "t|f|9|t|9MB"),
        (json!({"createrole": true}), "\u{1d2c}ﬁ", "t|t|9|t|9MB"),
        (json!({"createdb": false, "memberOf": []}), "\u{5d0}\u{2122}\u{5d0}", "f|f|9|f|9MB"),
        (json!({"connectionLimit": 5, "parameters": {"work_mem": "5MB"}}), "\u{ad}", "f|f|5|f|5MB"),
        (json!({}), "md5d41d8cd98f00b204e9800998ecf8427e", "f|f|-1|f|4MB"),
    ] {
        entry["name"] = "app".into();
        store(&cluster, PASSWORDS, "app", password);
        assert_eq!(apply(&cluster, json!({"roles": [entry]})).await, []);
        assert_eq!(ask(&cluster, ["app", password, "app"], state), expected, "{entry}");
    }
    cluster[0].sql(given).await.unwrap();
    assert_eq!(apply(&cluster, json!({"roles": [{"name": "app"}]})).await, []);
    let app = cluster[0].connect("app").await.unwrap();
    assert!(app.query_one(state, &[]).await.unwrap().get::<_, bool>(0));
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn a_slot_may_have_any_output_plugin_that_the_spec_names() {
    let cluster =
        Cluster::running(1, |config| _ = config.tuning.parameters.insert("wal_level".into(), "logical".into())).await;
    // PostgreSQL compares names, so this is as foreign to it as wal2json.
    let slots = json!([{"name": "feed", "plugin": "$libdir/test_decoding"}]);
    let problems = apply(&cluster, json!({"databases": [{"name": "app", "slots": slots}]})).await;
    assert!(problems.iter().all(|it| it.kind() == Retrying), "{problems:?}");
    cluster.answers(0, "SELECT count(*) FROM pg_logical_slot_peek_changes('feed', NULL, NULL) WHERE false", "0").await;
    assert!(cluster[0].sql("SHOW output_plugin_libraries").await.unwrap().contains("wal2json"));
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn a_clone_runs_scripts_only_in_the_databases_that_did_not_come_with_it() {
    let source = Cluster::running(1, |_| {}).await;
    let scripts = json!([{"configMapKeyRef": {"name": "seed", "key": "1"}}]);
    let spec = json!({"databases": [{"name": "app", "initSQL": scripts}, {"name": "fresh", "initSQL": scripts}]});
    let from = CloneConfig { host: source[0].ip.to_string(), certificate_secret: "theirs".to_owned() };
    let mut clone = Cluster::new(1, |config| {
        (config.bootstrap, config.provision) = (Bootstrap::Clone(from), provision(spec.clone()))
    });
    for name in [secret::CA_CERT, secret::PEER_CERT, secret::PEER_KEY] {
        store(&clone, "theirs", name, &std::fs::read_to_string(source[0].layout.secrets.join(name)).unwrap());
    }
    store(&clone, "seed", "1", "CREATE TABLE seeded ()");
    clone[0].start();
    let is_seeded = async |database| {
        assert_eq!(apply(&clone, spec.clone()).await, []);
        clone[0].connect_to(database, "postgres").await.unwrap().batch_execute("TABLE seeded").await.is_ok()
    };
    assert_eq!((is_seeded("app").await, is_seeded("fresh").await), (false, true));
    let admin = clone[0].connect_to("postgres", "postgres").await.unwrap();
    admin.batch_execute("DROP DATABASE app WITH (FORCE)").await.unwrap();
    assert!(is_seeded("app").await);
}
