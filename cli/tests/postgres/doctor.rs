//! Causes each of the doctor's findings in a real PostgreSQL, and follows its advice.

use std::fs;
use std::io::Write;
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};

use howdah_cli::doctor::{Check, Finding, Limits, Severity, examine_postgres};
use howdah_cli::program::Program;
use howdah_cli::sql::Server;

use crate::server::{Postgres, Version};

const PATIENCE: Duration = Duration::from_secs(120);
/// It needs quoting everywhere, and looks like a connection string.
const DATABASE: &str = "host=it's \\ \"ours\"";
const AT_ONCE: Limits = Limits { long: Duration::ZERO, blocked: Duration::ZERO, ..PATIENT };
const PATIENT: Limits = Limits { long: PATIENCE, blocked: PATIENCE, slow: PATIENCE, unused: Duration::ZERO };

impl Postgres {
    fn new() -> Self {
        let settings =
            "max_connections = 13\nmax_prepared_transactions = 1\nshared_preload_libraries = pg_stat_statements\n";
        let postgres = Self::started(Version::Newest, settings);
        let create =
            format!("CREATE DATABASE \"{}\"; CREATE EXTENSION pg_stat_statements", DATABASE.replace('"', "\"\""));
        assert!(postgres.session("postgres", &create).wait().unwrap().success());
        postgres
    }

    fn standby(&self) -> Self {
        let standby = Self::empty(Version::Newest);
        let source = self.folder().display();
        standby.run(
            "pg_basebackup",
            &format!("--pgdata=data --host={source} --write-recovery-conf --checkpoint=fast --no-sync"),
        );
        standby.start();
        standby
    }

    /// It stays open until it is waited for.
    fn session(&self, database: &str, sql: &str) -> Child {
        let mut psql = self.command("psql");
        psql.args(["-Xq", "--set=ON_ERROR_STOP=1"])
            .env("PGDATABASE", database)
            .stdin(Stdio::piped())
            .stdout(Stdio::null());
        let child = psql.spawn().unwrap();
        writeln!(child.stdin.as_ref().unwrap(), "{sql};").unwrap();
        child
    }

    fn tries(&self, sql: &str) -> bool {
        self.session(DATABASE, sql).wait().unwrap().success()
    }

    fn sql(&self, sql: &str) {
        assert!(self.tries(sql), "{sql}");
    }

    fn follow(&self, finding: &Finding) {
        self.sql(finding.sql.as_ref().unwrap());
    }

    fn server(&self, instance: &str) -> Server {
        let psql = Program::new(self.programs.join("psql"), PATIENCE)
            .args(["--username=postgres", "--host"])
            .args([self.folder()]);
        Server { instance: instance.to_owned(), psql }
    }

    /// Waits until the doctor finds exactly these, since statistics and other sessions take a moment.
    async fn finds<const N: usize>(&self, limits: Limits, expected: [Check; N]) -> [Finding; N] {
        self.finds_beside(&[], limits, expected).await
    }

    /// The counts of rows can come after a table's size has changed, and then give bloat of the other kind meanwhile.
    async fn finds_bloat(&self, severity: Severity) -> Finding {
        let began = Instant::now();
        loop {
            let [bloat] = self.finds(PATIENT, [Check::Bloat]).await;
            if bloat.severity == severity || began.elapsed() > PATIENCE {
                return bloat;
            }
        }
    }

    async fn finds_beside<const N: usize>(
        &self,
        standbys: &[Server],
        limits: Limits,
        expected: [Check; N],
    ) -> [Finding; N] {
        let began = Instant::now();
        loop {
            let mut findings = examine_postgres(&self.server("shop-1"), standbys, limits).await;
            findings.sort_by_key(|finding| finding.check);
            if findings.iter().map(|finding| finding.check).eq(expected) {
                return findings.try_into().unwrap();
            }
            let can_change = began.elapsed() < PATIENCE && findings.iter().all(|it| it.check != Check::Unchecked);
            assert!(can_change, "expected {expected:?}, and found {findings:#?}");
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }
}

#[track_caller]
fn says(finding: &Finding, severity: Severity, words: &str) {
    assert!(finding.severity == severity && finding.problem.contains(words), "{finding:#?}");
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn sessions_that_linger_block_or_crowd() {
    let postgres = Postgres::new();
    postgres.sql("CREATE TABLE orders (id int)");
    postgres.finds(AT_ONCE, []).await;

    let mut holder =
        postgres.session(DATABASE, "SET application_name = till; BEGIN; LOCK orders; SELECT 'hush' AS held");
    while postgres.tries("BEGIN; LOCK orders NOWAIT") {}
    let mut waiters = [(); 2].map(|()| postgres.session(DATABASE, "ALTER TABLE orders ALTER id DROP NOT NULL"));
    let expected = [Check::BlockedTransaction, Check::BlockedTransaction, Check::LongTransaction];
    let [first, second, long] = postgres.finds(AT_ONCE, expected).await;
    says(&long, Severity::Warning, "idle in transaction");
    assert_eq!((long.query.as_deref(), &first.sql, &second.sql), (Some("SELECT ..."), &long.sql, &long.sql));
    says(&second, Severity::Warning, r#"from "till", which is idle in transaction and began its transaction"#);
    assert_eq!(second.blocking_query, long.query);
    postgres.finds(PATIENT, []).await;
    postgres.follow(&second);
    assert!(waiters.iter_mut().all(|waiter| waiter.wait().unwrap().success()));
    holder.wait().unwrap();

    // A lock of a session's own needs no transaction.
    let mut holder = postgres.session(DATABASE, "SELECT pg_advisory_lock(7)");
    while postgres.tries("SELECT 1 / pg_try_advisory_lock(7)::int") {}
    let mut waiter = postgres.session(DATABASE, "SELECT pg_advisory_lock(7) AS too");
    let [blocked] = postgres.finds(Limits { long: PATIENCE, ..AT_ONCE }, [Check::BlockedTransaction]).await;
    says(&blocked, Severity::Warning, "which is idle and has been for");
    assert_eq!(blocked.blocking_query.as_deref(), Some("SELECT pg_advisory_lock(7);"));
    assert!(holder.wait().unwrap().success() && waiter.wait().unwrap().success());

    postgres.sql("BEGIN; INSERT INTO orders VALUES (1); PREPARE TRANSACTION 'it''s'");
    let [prepared] = postgres.finds(AT_ONCE, [Check::LongTransaction]).await;
    postgres.follow(&prepared);
    postgres.finds(AT_ONCE, []).await;

    let crowd = [(); 8].map(|()| postgres.session(DATABASE, ""));
    let [crowded] = postgres.finds(PATIENT, [Check::Connections]).await;
    says(&crowded, Severity::Warning, "shop-1 has 8 of its 10 connections");
    assert!(crowd.into_iter().all(|mut session| session.wait().unwrap().success()));

    postgres.sql("SELECT pg_sleep(0.2) AS dawdling");
    let findings = examine_postgres(&postgres.server("shop-1"), &[], Limits::default()).await;
    let slow = findings.iter().find(|it| it.query.as_deref() == Some("SELECT pg_sleep($1) AS dawdling")).unwrap();
    assert!(slow.check == Check::SlowQuery && slow.problem.contains(DATABASE), "{slow:?}");
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn tables_that_bloat_and_indexes_that_are_of_no_use() {
    let postgres = Postgres::new();
    postgres
        .sql(r#"CREATE TABLE "Old; orders" AS SELECT id, repeat('x', 400) AS note FROM generate_series(1, 60000) id"#);
    postgres.sql("ANALYZE");
    postgres.finds(PATIENT, []).await;

    assert!(!postgres.tries(r#"CREATE UNIQUE INDEX CONCURRENTLY "One a ten" ON "Old; orders" ((id / 10))"#));
    let [invalid] = postgres.finds(PATIENT, [Check::InvalidIndex]).await;
    postgres.sql(r#"CREATE INDEX by_id ON "Old; orders" (id)"#);
    let [_, unused] = postgres.finds(PATIENT, [Check::InvalidIndex, Check::UnusedIndex]).await;
    says(&unused, Severity::Advice, "public.by_id");
    postgres.finds(Limits { unused: Limits::default().unused, ..PATIENT }, [Check::InvalidIndex]).await;

    let standby = postgres.standby();
    let standbys = [standby.server("shop-2")];
    postgres.finds_beside(&standbys, PATIENT, [Check::InvalidIndex, Check::UnusedIndex]).await;
    standby.sql(r#"SELECT FROM "Old; orders" WHERE id = 7"#);
    postgres.finds_beside(&standbys, PATIENT, [Check::InvalidIndex]).await;
    drop(standby);
    let findings = examine_postgres(&postgres.server("shop-1"), &standbys, PATIENT).await;
    assert!(findings.iter().any(|it| it.check == Check::Unchecked && it.problem.contains("shop-2")), "{findings:?}");
    postgres.follow(&unused);

    postgres.sql(r#"DELETE FROM "Old; orders" WHERE id % 10 > 0"#);
    postgres.follow(&invalid);
    let dead = postgres.finds_bloat(Severity::Warning).await;
    says(&dead, Severity::Warning, "has 54000 dead rows");
    postgres.follow(&dead);
    let hollow = postgres.finds_bloat(Severity::Advice).await;
    says(&hollow, Severity::Advice, "is empty");
    postgres.follow(&hollow);
    postgres.finds(PATIENT, []).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn a_slot_that_nobody_reads_and_the_wraparound_that_it_brings() {
    let postgres = Postgres::new();
    postgres.sql("SELECT pg_create_physical_replication_slot('howdah_00000000000000a1', true)");
    postgres.sql("SELECT pg_create_logical_replication_slot('feed', 'pgoutput')");
    let [slot] = postgres.finds(PATIENT, [Check::Slot]).await;
    says(&slot, Severity::Warning, "feed has no consumer");

    for (mebi_ids, severity) in [(500u64, Severity::Warning), (1100, Severity::Critical)] {
        postgres.run("pg_ctl", "stop --wait");
        // The first id of a segment of pg_xact, which PostgreSQL then makes by itself.
        postgres.run("pg_resetwal", &format!("--next-transaction-id={} data", mebi_ids << 20));
        postgres.start();
        let [old, _] = postgres.finds(PATIENT, [Check::Wraparound, Check::Slot]).await;
        says(&old, severity, &format!("{} million transactions", (mebi_ids << 20) / 1_000_000));
    }
    postgres.follow(&slot);
    // Autovacuum, which would do this for template0, may take a minute to get there.
    postgres.sql("ALTER DATABASE template0 ALLOW_CONNECTIONS true");
    for database in ["postgres", "template0", "template1", DATABASE] {
        assert!(postgres.session(database, "VACUUM").wait().unwrap().success());
    }
    postgres.finds(PATIENT, []).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn a_slot_that_is_lost_and_multixacts_that_age() {
    let postgres = Postgres::new();
    postgres.sql("SELECT pg_create_physical_replication_slot('feed', true)");
    postgres.run("pg_ctl", "stop --wait");
    fs::write(postgres.folder().join("data/postgresql.conf"), "max_slot_wal_keep_size = 0").unwrap();
    postgres.start();
    postgres
        .sql("CREATE TABLE orders AS SELECT 1; SELECT pg_switch_wal(); CHECKPOINT; SELECT pg_switch_wal(); CHECKPOINT");
    let [slot] = postgres.finds(PATIENT, [Check::Slot]).await;
    says(&slot, Severity::Warning, "feed has lost the WAL");
    postgres.follow(&slot);

    // Its lock keeps autovacuum from freezing the multixacts that follow.
    postgres.sql("BEGIN; SELECT FROM orders FOR SHARE; PREPARE TRANSACTION 'held'");
    postgres.run("pg_ctl", "stop --wait");
    // The first id of a segment of pg_multixact/offsets, which must exist.
    let next: u64 = 900 << 20;
    let offsets = postgres.folder().join("data/pg_multixact/offsets");
    fs::hard_link(offsets.join("0000"), offsets.join(format!("{:04X}", next >> 16))).unwrap();
    postgres.run("pg_resetwal", &format!("--multixact-ids={next},1 data"));
    postgres.start();
    let [old] = postgres.finds(PATIENT, [Check::Wraparound]).await;
    says(&old, Severity::Warning, "943 million multixacts");
}
