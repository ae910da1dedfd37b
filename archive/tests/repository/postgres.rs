//! Real backups and real WAL, with PostgreSQL's own tools as the judges.

use std::fs;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use howdah_archive::*;
use jiff::Timestamp;
use tempfile::TempDir;

use crate::harness::made_up::{facts, id};
use crate::harness::{fails, folder, open, output, program};

const NOBODY: u32 = 65534;

struct Server {
    variable: &'static str,
    folder: TempDir,
}

impl Server {
    /// Its transaction ids are of epoch 3. It listens only on a socket in its folder.
    fn start(variable: &'static str) -> Self {
        let server = Self { variable, folder: TempDir::new().unwrap() };
        if rustix::process::geteuid().is_root() {
            std::os::unix::fs::chown(&server.folder, Some(NOBODY), Some(NOBODY)).unwrap();
        }
        server.run("initdb", &["-D", "data", "-U", "postgres", "--no-sync", "--no-locale", "-A", "trust"]);
        server.run("pg_resetwal", &["-e", "3", "data"]);
        let settings = format!(
            "listen_addresses = ''\nunix_socket_directories = '{}'\nfsync = off\nautovacuum = off\nwal_keep_size = 1GB\n\
             wal_level = logical\nmax_prepared_transactions = 2\n{}",
            server.folder.path().display(),
            if server.major() >= 17 { "summarize_wal = on" } else { "" },
        );
        fs::write(server.path("data/postgresql.auto.conf"), settings).unwrap();
        server.run("pg_ctl", &["start", "-w", "-D", "data", "-l", "log"]);
        server
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn major(&self) -> u32 {
        fs::read_to_string(self.path("data/PG_VERSION")).unwrap().trim().parse().unwrap()
    }

    fn command(&self, name: &str) -> Command {
        let mut command = program(self.variable, name);
        command.current_dir(&self.folder).env_clear().env("PGHOST", self.folder.path()).env("PGUSER", "postgres");
        // The server refuses to run as root.
        if rustix::process::geteuid().is_root() && ["initdb", "pg_resetwal", "pg_ctl"].contains(&name) {
            command.uid(NOBODY).gid(NOBODY);
        }
        command
    }

    fn run(&self, name: &str, arguments: &[&str]) -> String {
        String::from_utf8(output(self.command(name).args(arguments))).unwrap()
    }

    /// The last line of what the statements give, in one session.
    fn sql(&self, statements: &[&str]) -> String {
        let arguments = statements.iter().flat_map(|statement| ["-c", statement]);
        let said =
            self.run("psql", &["-XAtq", "-v", "ON_ERROR_STOP=1"].into_iter().chain(arguments).collect::<Vec<_>>());
        said.trim().lines().last().unwrap_or_default().to_owned()
    }

    async fn back_up(&self, line: &Line, parent: Option<&Manifest>) -> Manifest {
        let mut command = tokio::process::Command::from(self.command("pg_basebackup"));
        command.args(["-Ft", "-D", "-", "-X", "none", "-c", "fast"]).stdout(Stdio::piped()).stderr(Stdio::null());
        if let Some(parent) = parent {
            line.get_backup_manifest(parent, &self.path("parent")).await.unwrap();
            command.arg("--incremental=parent");
        }
        let mut child = command.spawn().unwrap();
        let draft =
            line.write_backup(&BackupId::new(Timestamp::now()), child.stdout.take().unwrap(), |_| {}).await.unwrap();
        assert!(child.wait().await.unwrap().success());
        line.commit(draft, Facts { finished: Timestamp::now(), ..facts(0, parent) }).await.unwrap()
    }

    async fn archive(&self, line: &Line, from: Segment) {
        let last = self.sql(&["SELECT pg_switch_wal()"]).parse::<Lsn>().unwrap().last_segment();
        for segment in (from.0..=last.0).map(Segment) {
            let name = SegmentName { timeline: Timeline::FIRST, segment };
            line.put_segment(name, &self.path(&format!("data/pg_wal/{name}"))).await.unwrap();
        }
        line.put_progress(Progress { timeline: Timeline::FIRST, through: last.end(), time: None }).await.unwrap();
    }

    /// What pg_waldump says of the record that a plan stops at.
    fn record_at(&self, plan: &Plan) -> String {
        let Stop::Lsn { at, .. } = plan.stop else { panic!("{:?}", plan.stop) };
        let (start, end) = (at.to_string(), plan.last_segment.end().to_string());
        let record = self.run("pg_waldump", &["-p", "data/pg_wal", "-s", &start, "-e", &end, "-n", "1"]);
        assert!(record.contains(&format!("lsn: {:X}/{:08X},", at.0 >> 32, at.0 as u32)), "{at}: {record:.200}");
        record
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _may_not_have_started = self.command("pg_ctl").args(["stop", "-m", "immediate", "-D", "data"]).output();
    }
}

async fn exercise(variable: &'static str) {
    let (server, (_root, access)) = (Server::start(variable), folder());
    let repository = open(&access);
    let line = repository.line(&id("a"));
    let system_id = server.sql(&["SELECT system_identifier FROM pg_control_system()"]).parse().unwrap();
    let (cluster, major, created) = ("shop/orders".to_owned(), server.major(), Timestamp::now());
    line.describe(Incarnation { id: id("a"), cluster, system_id, major, created, origin: Origin::default() })
        .await
        .unwrap();
    server.sql(&["CREATE TABLE t AS SELECT generate_series(1, 1000) n"]);
    let full = server.back_up(&line, None).await;

    // Dropping tables fills every list that stands before a prepared transaction's id, over several pages.
    let tables = |verb: &str| format!("DO $$BEGIN FOR i IN 1..150 LOOP EXECUTE format('{verb}', i); END LOOP; END$$");
    let (create, drop) = (tables("CREATE TABLE t%s (n int)"), tables("DROP TABLE t%s"));
    let (xid, insert) = ("SELECT pg_current_xact_id()", "INSERT INTO t VALUES (0)");
    let origin = "SELECT pg_replication_origin_create('o'), pg_replication_origin_session_setup('o')";
    let mut ends = Vec::new();
    for (statements, kind) in [
        (&["BEGIN", insert, xid, "COMMIT"][..], "COMMIT "),
        (&["BEGIN", insert, xid, "ROLLBACK"], "ABORT "),
        (&[origin, "BEGIN", insert, xid, "COMMIT"], "COMMIT "),
        (&["BEGIN", "SAVEPOINT s", "INSERT INTO t VALUES (0) RETURNING xmin", "COMMIT"], "COMMIT "),
        (&["BEGIN", "SAVEPOINT s", &create, xid, "PREPARE TRANSACTION 'p'", "ROLLBACK PREPARED 'p'"], "ABORT_PREPARED"),
        (
            &[&create, "BEGIN", "SAVEPOINT s", &drop, xid, "PREPARE TRANSACTION 'p'", "COMMIT PREPARED 'p'"],
            "COMMIT_PREPARED",
        ),
        (&["BEGIN", "SELECT pg_logical_emit_message(true, '', repeat('x', 17 << 20))", xid, "COMMIT"], "COMMIT "),
    ] {
        ends.push((server.sql(statements).parse::<u64>().unwrap(), kind));
    }
    server.sql(&["SELECT pg_create_restore_point('twice')", "SELECT pg_create_restore_point('l''été')"]);
    let second = server.back_up(&line, Some(&full).filter(|_| major >= 17)).await;
    server.sql(&["SELECT pg_create_restore_point('twice')"]);
    let before_last: Timestamp = server.sql(&["SELECT to_json(clock_timestamp()) #>> '{}'"]).parse().unwrap();
    server.sql(&[insert]);
    server.archive(&line, full.start.lsn.segment()).await;

    let plan = async |target| repository.plan(&Goal { target, ..Goal::default() }, None).await;
    for (xid, kind) in &ends {
        let record = server.record_at(&plan(Target::Xid(*xid)).await.unwrap());
        assert!(record.contains(kind) && record.contains(&format!(" {}", *xid as u32)), "{xid}: {record:.300}");
    }
    let xid = ends[0].0;
    assert_eq!((xid >> 32, plan(Target::Xid(xid & 0xFFFF_FFFF)).await), (3, plan(Target::Xid(xid)).await));
    fails(plan(Target::Xid(xid - (1 << 32))).await, "is not in the WAL");
    for (name, backup) in [("l'été", &full), ("twice", &second)] {
        let plan = plan(Target::RestorePoint(name.into())).await.unwrap();
        assert!(server.record_at(&plan).contains(&format!("RESTORE_POINT {name}")) && plan.backup() == backup);
    }
    fails(plan(Target::Time(Timestamp::now())).await, "after the end of the archive");

    let chain = plan(Target::Time(before_last)).await.unwrap().chain;
    for (manifest, folder) in chain.iter().zip(["0", "1"]) {
        line.extract(manifest, &server.path(folder), |_| {}).await.unwrap();
        server.run("pg_verifybackup", &["-w", "data/pg_wal", folder]);
    }
    if major >= 17 {
        server.run("pg_combinebackup", &["--no-sync", "-o", "whole", "0", "1"]);
        let bytes: usize = crate::harness::files(&server.path("whole")).values().map(Vec::len).sum();
        assert!(second.restored_bytes.abs_diff(bytes as u64) < second.restored_bytes / 50, "{bytes} {second:?}");
    }
}

// As tasks, which shows that callers can spawn what the repository does.
#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn the_newest_postgres() {
    tokio::spawn(exercise("HOWDAH_TEST_PG_BIN")).await.unwrap();
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn the_oldest_postgres() {
    tokio::spawn(exercise("HOWDAH_TEST_OLD_PG_BIN")).await.unwrap();
}
