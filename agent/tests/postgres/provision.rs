//! Roles and databases from the spec.

use std::process::Command;

use anyhow::{Context, ensure};
use howdah_crds::names::password_key;
use howdah_proto::ProblemKind::{BadSpec, Retrying};
use howdah_proto::{Problem, ProblemKind};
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
                {"name": ODD, "memberOf": ["group", "pg_monitor"], "connectionLimit": 3, "parameters": parameters},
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
