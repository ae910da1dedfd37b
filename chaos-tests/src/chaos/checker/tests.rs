//! Plants each violation, on a real primary and standby.

use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use howdah_lab::api::Kind;
use howdah_lab::moment::Moment;
use howdah_lab::process::Run;
use rand::rngs::StdRng;
use serde_json::{Value, json};

use super::*;
use crate::chaos::fault::Fault;
use crate::cluster::Record;
use crate::workload::Event;

const NOBODY: u32 = 65534;
/// The largest value in the table, whose bytes are found in no other.
const MARK: u64 = 0x0123_4567_89ab_cd00;

/// Two servers on this machine. They listen only on sockets in their folder.
struct Pair {
    bin: PathBuf,
    folder: tempfile::TempDir,
}

impl Pair {
    fn new() -> Self {
        let bin = std::env::var_os("HOWDAH_TEST_PG_BIN").expect("HOWDAH_TEST_PG_BIN is unset; use ./dev test unit");
        let pair = Self { bin: bin.into(), folder: tempfile::tempdir().unwrap() };
        if rustix::process::geteuid().is_root() {
            std::os::unix::fs::chown(&pair.folder, Some(NOBODY), Some(NOBODY)).unwrap();
        }
        // With checksums, PostgreSQL would notice a changed page before the checks could.
        pair.run("initdb --no-sync --no-data-checksums --auth trust --username postgres primary").unwrap();
        let settings = "listen_addresses = ''\nunix_socket_directories = '..'\nfsync = off\nautovacuum = off\n";
        std::fs::write(pair.data("primary").join("postgresql.auto.conf"), settings).unwrap();
        pair.start("primary");
        pair
    }

    fn data(&self, instance: &str) -> PathBuf {
        self.folder.path().join(instance)
    }

    fn run(&self, line: &str) -> Result<()> {
        let mut words = line.split(' ');
        let mut command = Command::new(self.bin.join(words.next().unwrap()));
        command.args(words).current_dir(&self.folder).env_clear().env("PGHOST", self.folder.path());
        if rustix::process::geteuid().is_root() {
            // PostgreSQL refuses to run as root.
            command.uid(NOBODY).gid(NOBODY);
        }
        let output = command.output()?;
        ensure!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
        Ok(())
    }

    fn start(&self, instance: &str) {
        let start = format!("pg_ctl start --log log --options --port={} --pgdata {instance}", port(instance));
        self.run(&start).with_context(|| std::fs::read_to_string(self.data("log")).unwrap()).unwrap();
    }

    /// Changes a value in the standby's files of these relations, behind PostgreSQL's back.
    async fn tamper(&self, changes: &[(&str, u64, u64)]) {
        self.run("pg_ctl stop --pgdata standby").unwrap();
        for (relation, from, to) in changes {
            let path = self.psql_on_primary("postgres", &format!("SELECT pg_relation_filepath('{relation}')")).await;
            let path = self.data("standby").join(path.unwrap());
            let mut bytes = std::fs::read(&path).unwrap();
            let at = bytes.windows(8).rposition(|window| window == from.to_ne_bytes()).unwrap();
            bytes[at..at + 8].copy_from_slice(&to.to_ne_bytes());
            std::fs::write(path, bytes).unwrap();
        }
        self.start("standby");
    }

    /// Checks that these claims are violated, with these words, and that the others hold.
    async fn expect(&self, ledgers: &[Ledger], violations: &[(&str, &str)]) {
        let mut journal = Journal::new("pair", 0, moment(0));
        // A violation in the data is reported when patience ends, so only a busy machine is given much.
        for patience in [1, 4, 60] {
            let mut checks = Vec::new();
            check(self, "postgres", ledgers, &journal, patience, &mut checks).await;
            journal.checks = checks;
            if !journal.checks.iter().any(|check| matches!(check.outcome, Outcome::Unknown(_))) {
                break;
            }
        }
        assert_eq!(journal.checks.len(), 5);
        for Check { claim, outcome } in &journal.checks {
            let as_expected = match violations.iter().find(|(violated, _)| violated == claim) {
                Some((_, words)) => matches!(outcome, Outcome::Violated(text) if text.contains(words)),
                None => matches!(outcome, Outcome::Held(_)),
            };
            assert!(as_expected, "{claim}: {:?}, with {violations:?} planted", outcome.words());
        }
        assert_eq!(journal.problems().len(), violations.len());
    }
}

impl Drop for Pair {
    fn drop(&mut self) {
        for instance in ["standby", "primary"] {
            let _never_started = self.run(&format!("pg_ctl stop --mode immediate --pgdata {instance}"));
        }
    }
}

impl Arena for Pair {
    const AT_STANDBYS: f64 = 0.0;
    const MISFIRES: usize = 0;

    async fn record(&self) -> Result<Record> {
        let [primary, standby] = ["primary", "standby"].map(|name| json!({"instance": name, "id": name}));
        Ok(serde_json::from_value(json!({"epoch": 1, "primary": primary, "voters": [primary, standby], "copies": 2}))?)
    }

    fn exec(&self, instance: &str) -> Run {
        let env = Run::line("env -i PGUSER=postgres").arg(format!("PATH={}", self.bin.display()));
        env.args([format!("PGHOST={}", self.folder.path().display()), format!("PGPORT={}", port(instance))])
    }

    fn name(&self) -> &str {
        unreachable!()
    }

    fn namespace(&self) -> &str {
        unreachable!()
    }

    fn kubectl(&self) -> Run {
        unreachable!()
    }

    async fn get(&self, _: Kind, _: &str) -> Result<Value> {
        unreachable!()
    }

    async fn inflict(&self, _: Fault, _: &str, _: &mut StdRng) -> Result<Option<String>> {
        unreachable!()
    }

    async fn end_faults(&self) -> Result<()> {
        unreachable!()
    }

    async fn wait_whole(&self) -> Result<Record> {
        unreachable!()
    }

    async fn save_diagnostics(&self) -> String {
        unreachable!()
    }
}

fn port(instance: &str) -> u16 {
    if instance == "primary" { 5432 } else { 5433 }
}

fn moment(micros: u64) -> Moment {
    serde_json::from_value(json!(micros)).unwrap()
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn every_check_finds_its_violation() {
    let pair = Pair::new();
    prepare(&pair, "postgres").await.unwrap();
    // After a vacuum, PostgreSQL prefers to answer from the index alone.
    let rows = format!(
        "CREATE TABLE ledger (writer bigint, value bigint, PRIMARY KEY (writer, value));
         INSERT INTO ledger SELECT writer, value FROM generate_series(1, 2) writer, generate_series(1, 2000) value;
         INSERT INTO ledger VALUES (2, {MARK});
         VACUUM (FREEZE, ANALYZE) ledger"
    );
    pair.psql_on_primary("postgres", &rows).await.unwrap();
    pair.run("pg_basebackup --no-sync --checkpoint fast --write-recovery-conf --username postgres --pgdata standby")
        .unwrap();
    pair.start("standby");

    let commit =
        |value, timeline, began, at| Event::Acknowledged { value, timeline, began: moment(began), at: moment(at) };
    let refusal = |value| Event::Refused { value, reason: String::new() };
    let doubt = |value| Event::Unknown { value, reason: String::new() };
    // The old primary's last answer is late, which is no violation.
    let ledgers = |planted: &[Event]| {
        let old = [commit(1, 1, 0, 10), commit(2, 1, 20, 60), doubt(3), doubt(3000), refusal(3001)];
        let old = Ledger::planted(moment(1), old.into_iter().chain(planted.to_vec()));
        [Ledger::planted(moment(2), [commit(1, 2, 30, 40)]), old]
    };
    pair.expect(&ledgers(&[]), &[]).await;

    let planted = [commit(3002, 2, 70, 80), refusal(4), commit(5, 1, 90, 100)];
    let violations = [
        (NOTHING_LOST, "1 of 5 acknowledged commits are lost"),
        (NOTHING_REFUSED, "1 writes were refused and are stored"),
        (ONE_PRIMARY, "Timeline 1 took a write after timeline 2 had"),
    ];
    pair.expect(&ledgers(&planted), &violations).await;

    let damage = (NO_DAMAGE, "lacks matching index tuple");
    pair.tamper(&[("ledger_pkey", MARK, MARK + 1)]).await;
    pair.expect(&ledgers(&[]), &[damage]).await;

    pair.tamper(&[("ledger_pkey", MARK + 1, MARK), ("ledger", MARK, MARK + 1)]).await;
    pair.expect(&ledgers(&[]), &[damage, (SAME_ROWS, "on standby, not 4001|")]).await;
}
