//! `bootstrap.import`, from the oldest major version into the newest.

use howdah_contract::report::ProblemKind;
use howdah_contract::repository::{Bootstrap, ImportConfig};

use crate::harness::{Cluster, Instance, old_postgres_bin};

const ODD: &str = "host=x 'Ü\" -d";
const ROLES: &str = r#"
    CREATE ROLE mover LOGIN SUPERUSER PASSWORD 'p@ss/wörd';
    CREATE ROLE "we're" NOINHERIT CREATEDB CONNECTION LIMIT 7 VALID UNTIL '2099-01-01' LOGIN PASSWORD 'x';
    GRANT pg_monitor, app TO "we're" WITH ADMIN OPTION;
    ALTER ROLE "we're" SET search_path = "$user", "a, b";
    COMMENT ON ROLE "we're" IS 'it''s \ ours'"#;
const ROLE_FACTS: &str = r#"
    SELECT concat_ws('|', rolpassword, rolinherit, rolcreatedb, rolconnlimit, extract(year FROM rolvaliduntil),
                     shobj_description(oid, 'pg_authid'), (SELECT setconfig FROM pg_db_role_setting WHERE setrole = r.oid),
                     (SELECT count(*) FROM pg_auth_members WHERE member = r.oid AND admin_option))
    FROM pg_authid r WHERE rolname = 'we''re'"#;
const TABLES: &str = r#"
    CREATE EXTENSION pg_trgm;
    DROP TABLE IF EXISTS t;
    CREATE TABLE t (id serial PRIMARY KEY, v text);
    INSERT INTO t (v) SELECT md5(n::text) FROM generate_series(1, 5000) n;
    CREATE INDEX ON t USING gin (v gin_trgm_ops);
    ALTER TABLE t OWNER TO app; GRANT SELECT ON t TO "we're";"#;
const TABLE_FACTS: &str = "
    SELECT concat_ws('|', md5(string_agg(t::text, '' ORDER BY id)), (SELECT last_value FROM t_id_seq),
                     (SELECT relowner::regrole::text || relacl[2] FROM pg_class WHERE relname = 't'), (SELECT count(*) FROM pg_indexes WHERE tablename = 't'))
    FROM t";

async fn facts(instance: &Instance, database: &str) -> String {
    let client = instance.connect_to(database, "postgres").await.unwrap();
    client.batch_execute("SET search_path = public").await.unwrap();
    client.query_one(TABLE_FACTS, &[]).await.unwrap().get(0)
}

fn import(databases: &[&str]) -> Bootstrap {
    let databases = databases.iter().map(ToString::to_string).collect();
    Bootstrap::Import(ImportConfig { connection_secret: "old".to_owned(), databases })
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn roles_and_databases_come_whole_and_each_mistake_is_named() {
    let source = Cluster::running_from(&old_postgres_bin(), 1, |_| {}).await;
    source[0].sql(ROLES).await.unwrap();
    let job = "CREATE SCHEMA cron; CREATE TABLE cron.job AS SELECT 1::bigint AS jobid, true AS active";
    source[0].sql(job).await.unwrap();
    let odd = format!("\"{}\"", ODD.replace('"', "\"\""));
    source[0]
        .sql(&format!("CREATE DATABASE {odd} OWNER app ENCODING LATIN1 LOCALE 'C' TEMPLATE template0"))
        .await
        .unwrap();
    for database in ["app", "postgres", ODD] {
        source[0].connect_to(database, "postgres").await.unwrap().batch_execute(TABLES).await.unwrap();
    }
    source[0].sql(&format!("ALTER DATABASE {odd} SET default_transaction_read_only = on")).await.unwrap();

    let mut copy = Cluster::new(1, |config| config.bootstrap = import(&["nope"]));
    copy[0].start();
    assert_eq!(copy.problem(0, "no Secret old").await.kind(), ProblemKind::BadSpec);
    let attempt = |login: &str, databases: &[&str]| {
        let uri = format!("postgresql://{login}@{}/*", source[0].ip);
        copy.register.secrets.lock().unwrap().insert("old".to_owned(), [("uri".to_owned(), uri.into_bytes())].into());
        copy.register.config.send_modify(|config| config.bootstrap = import(databases));
    };
    attempt("mover:wrong", &["app"]);
    assert_eq!(copy.problem(0, "password authentication failed").await.kind(), ProblemKind::BadSpec);
    attempt("mover:p%40ss%2Fwörd", &["nope"]);
    assert_eq!(copy.problem(0, "no database nope").await.kind(), ProblemKind::BadSpec);
    attempt("we're:x", &["postgres"]);
    assert_eq!(copy.problem(0, "Use a role that can read all of it").await.kind(), ProblemKind::BadSpec);
    attempt("mover:p%40ss%2Fwörd", &[]);

    copy.healthy().await;
    assert_eq!(copy[0].sql(ROLE_FACTS).await.unwrap(), source[0].sql(ROLE_FACTS).await.unwrap());
    let moved_in = "SELECT concat(active, rolcanlogin) FROM cron.job, pg_roles WHERE rolname = 'mover'";
    assert_eq!(copy[0].sql(moved_in).await.unwrap(), "ft");
    for database in ["app", "postgres", ODD] {
        assert_eq!(facts(&copy[0], database).await, facts(&source[0], database).await);
    }
    let names = "SELECT string_agg(datname, ',' ORDER BY datname) FROM pg_database";
    assert_eq!(copy[0].sql(names).await.unwrap(), source[0].sql(names).await.unwrap());
    let client = copy[0].connect_to(ODD, "postgres").await.unwrap();
    let analyzed = "SELECT current_setting('server_encoding') || count(*) FROM pg_stats WHERE tablename = 't'";
    assert_eq!(client.query_one(analyzed, &[]).await.unwrap().get::<_, String>(0), "LATIN12");
    assert_eq!(copy[0].logged("wörd") + copy[0].logged("SCRAM-SHA-256$"), 0);
    assert!(!copy[0].layout.run.join("restore").exists() && !copy[0].layout.volume.join("restore").exists());
}
