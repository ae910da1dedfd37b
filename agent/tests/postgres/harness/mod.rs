//! A cluster of real instances around a register in memory.

pub mod backups;
mod instance;
mod register;
pub mod secrets;

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::ops::{Index, IndexMut};
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU8, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use howdah_contract::config::{AgentConfig, Tuning};
use howdah_contract::provision::Provision;
use howdah_contract::report::Problem;
use howdah_contract::settings::Settings;
use howdah_crds::durability::Durability;
use howdah_proto::Phase;
use howdah_quorum::{Record, Request, Verb, quorum_copies};
use tempfile::TempDir;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use self::register::{Access, Register};

pub use self::instance::{Instance, major, old_postgres_bin, postgres_bin};
pub use self::register::{DRILLS, PASSWORDS};

/// Generous, because no test here measures time.
const PATIENCE: Duration = Duration::from_secs(150);
const POLL: Duration = Duration::from_millis(100);

/// Tries until `attempt` succeeds.
pub async fn eventually<T>(what: &str, attempt: impl AsyncFn() -> Result<T>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        match timeout(Duration::from_secs(5), attempt()).await.map_err(Into::into).flatten() {
            Ok(value) => return value,
            Err(error) => assert!(Instant::now() < deadline, "gave up waiting for {what}: {error:#}"),
        }
        sleep(POLL).await;
    }
}

/// What the operator makes of a spec with these fields.
pub fn provision(mut fields: serde_json::Value) -> Provision {
    fields["storage"] = serde_json::json!({"size": "1Gi"});
    let settings = Settings::check(&serde_json::from_value(fields).unwrap(), "postgres").unwrap();
    let revision = format!("{:x}", rand::random::<u64>());
    Provision { passwords_version: revision.clone(), revision, ..settings.provision }
}

pub struct Cluster {
    instances: Vec<Instance>,
    pub register: Arc<Register>,
    next_value: AtomicI64,
    acknowledged: Mutex<BTreeSet<i64>>,
    pub results: Arc<Mutex<backups::Results>>,
    pub dir: TempDir,
}

impl Cluster {
    /// A cluster that is not started. Instance 0 is its founder.
    pub fn new(size: usize, adjust: impl FnOnce(&mut AgentConfig)) -> Self {
        static CLUSTERS: AtomicU8 = AtomicU8::new(0);
        instance::drop_privileges();
        let (process, cluster) = (std::process::id().to_le_bytes(), CLUSTERS.fetch_add(1, Ordering::SeqCst));
        let (block, place) = (0x80 | (cluster / 40) << 4 | process[1] & 0xF, cluster % 40 * 6);
        let ip = |n: usize| IpAddr::from([127, block, process[0], place + n as u8 + 1]);
        let name = |n: usize| format!("db-{n}");
        let mut config = AgentConfig {
            format: 1,
            instances: (0..size).map(|n| (name(n), ip(n).to_string())).collect(),
            durability: if size > 2 { Durability::Strict } else { Durability::Available },
            quorum_size: None,
            max_lag_bytes: 1 << 20,
            failover_after_millis: 3000,
            volume_bytes: 256 << 20,
            wal_scale_bytes: None,
            huge_pages: false,
            tuning: Tuning {
                parameters: [("shared_buffers".to_owned(), "16MB".to_owned())].into(),
                ..Tuning::default()
            },
            fallbacks: vec![],
            restart: None,
            final_flush: None,
            leaving: [].into(),
            cordoned: [].into(),
            allow_collation_change: false,
            version: None,
            initdb: vec![],
            archive: None,
            bootstrap: Default::default(),
            replica: None,
            provision: provision(serde_json::json!({})),
            service: None,
            max_lag_millis: None,
            max_replay_millis: None,
            zones: [].into(),
            identity: None,
        };
        adjust(&mut config);
        let register = Arc::new(Register {
            record: watch::Sender::new(Record::new("first".into(), name(0).as_str().into())),
            config: watch::Sender::new(config),
            route: watch::Sender::new(None),
            requests: Mutex::default(),
            roles: Mutex::default(),
            stops: Mutex::default(),
            secrets: Mutex::new([(PASSWORDS.to_owned(), [("app".to_owned(), secrets::PASSWORD.into())].into())].into()),
            down: AtomicBool::new(false),
        });
        // A socket's path must be short.
        let dir = tempfile::Builder::new().prefix("howdah").tempdir_in("/tmp").unwrap();
        secrets::issue(&dir.path().join("secrets"));
        let instances =
            (0..size).map(|n| Instance::new(dir.path(), &name(n), ip(n), Access(register.clone(), n))).collect();
        Self {
            instances,
            register,
            next_value: AtomicI64::new(0),
            acknowledged: Mutex::default(),
            results: Arc::default(),
            dir,
        }
    }

    /// A healthy cluster with a few commits, whose primary is instance 0.
    pub async fn running(size: usize, adjust: impl FnOnce(&mut AgentConfig)) -> Self {
        Self::running_from(&postgres_bin(), size, adjust).await
    }

    pub async fn running_from(bin: &Path, size: usize, adjust: impl FnOnce(&mut AgentConfig)) -> Self {
        let mut cluster = Self::new(size, adjust);
        for instance in &mut cluster.instances {
            instance.bin = bin.to_owned();
            instance.start();
        }
        assert_eq!(cluster.healthy().await, 0);
        cluster[0].connect("app").await.unwrap().batch_execute("CREATE TABLE t (v bigint)").await.unwrap();
        cluster.write().await;
        cluster
    }

    pub async fn terminate(&mut self) {
        futures::future::join_all(self.instances.iter_mut().map(Instance::terminate)).await;
    }

    pub fn record(&self) -> Record {
        self.register.record.borrow().clone()
    }

    pub fn ask(&self, verb: Verb, n: usize) {
        let request = Request { instance: format!("db-{n}").as_str().into(), epoch: self.record().epoch };
        self.register.requests.lock().unwrap().insert(verb, request);
        self.register.record.send_modify(|_| {});
    }

    pub fn acknowledged(&self) -> BTreeSet<i64> {
        self.acknowledged.lock().unwrap().clone()
    }

    /// Stops expecting the commits so far to exist.
    pub fn accept_loss(&self) {
        self.acknowledged.lock().unwrap().clear();
    }

    pub fn set_api_down(&self, down: bool) {
        self.register.down.store(down, Ordering::SeqCst);
    }

    pub async fn id(&self, n: usize) -> String {
        eventually("a status", async || self[n].status().await).await.member_id
    }

    fn routed(&self) -> Result<usize> {
        let (epoch, n) = self.register.route.borrow().context("no route")?;
        ensure!(epoch == self.record().epoch, "the route is of an earlier epoch");
        Ok(n)
    }

    /// Waits until every instance is ready and votes, and returns the primary.
    pub async fn healthy(&self) -> usize {
        eventually("a healthy cluster", async || {
            let (record, primary) = (self.record(), self.routed()?);
            let size = self.instances.len();
            let copies =
                if self.register.config.borrow().durability == Durability::Async { 1 } else { quorum_copies(size) };
            ensure!((record.voter_set.voters.len(), record.voter_set.copies) == (size, copies), "{record:?}");
            for (n, instance) in self.instances.iter().enumerate() {
                let status = instance.status().await?;
                let phase = if n == primary { Phase::Serving } else { Phase::Streaming };
                ensure!(status.ready && status.phase() == phase && status.record == record.to_json(), "{status:?}");
                ensure!(record.voter_set.lists(status.member_id.parse()?), "{status:?}");
            }
            Ok(primary)
        })
        .await
    }

    pub async fn phase(&self, n: usize, phase: Phase) {
        let reached = async || {
            self[n].status().await.and_then(|it| (it.phase() == phase).then_some(()).context(format!("{it:?}")))
        };
        eventually(phase.as_str_name(), reached).await;
    }

    pub async fn problem(&self, n: usize, mentioning: &str) -> Problem {
        eventually("a problem", async || {
            let status = self[n].status().await?;
            status.problem.clone().filter(|it| it.message.contains(mentioning)).context(format!("{status:?}"))
        })
        .await
    }

    pub async fn record_where(&self, test: impl Fn(&Record) -> bool) -> Record {
        eventually("a record", async || Some(self.record()).filter(&test).context(format!("{:?}", self.record()))).await
    }

    /// Commits twenty values as the application, wherever the route leads, and returns the instance that took the last.
    pub async fn write(&self) -> usize {
        eventually("a commit", async || {
            let n = self.routed()?;
            let client = self[n].connect("app").await?;
            for _ in 0..20 {
                let value = self.next_value.fetch_add(1, Ordering::SeqCst);
                client.execute("INSERT INTO t VALUES ($1)", &[&value]).await?;
                self.acknowledged.lock().unwrap().insert(value);
            }
            Ok(n)
        })
        .await
    }

    /// Leaves instance 0 down, with a commit that no other has, and returns the new primary.
    pub async fn strand_a_commit(&mut self) -> usize {
        self[1].crash();
        self[2].crash();
        let commit = self.begin_doomed_commit(0).await;
        self[0].crash();
        assert!(!commit.await.unwrap());
        self[1].start();
        self[2].start();
        self.write().await
    }

    /// Starts a commit on instance `n`, and returns once it is waiting for standbys.
    pub async fn begin_doomed_commit(&self, n: usize) -> tokio::task::JoinHandle<bool> {
        let client = self[n].connect("app").await.unwrap();
        let commit = tokio::spawn(async move { client.batch_execute("INSERT INTO t VALUES (-1)").await.is_ok() });
        self.answers(n, "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'SyncRep'", "1").await;
        commit
    }

    pub async fn answers(&self, n: usize, sql: &str, expected: &str) {
        eventually(sql, async || self[n].sql(sql).await.and_then(|it| (it == expected).then_some(()).context(it)))
            .await;
    }

    /// Waits for health, and checks that every instance has every acknowledged commit.
    pub async fn assert_nothing_lost(&self) -> usize {
        self.healthy().await;
        let primary = self.write().await;
        let acknowledged = self.acknowledged();
        let values = acknowledged.iter().map(i64::to_string).collect::<Vec<_>>().join(",");
        let (count, expected) =
            (format!("SELECT count(*) FROM t WHERE v IN ({values})"), acknowledged.len().to_string());
        assert_eq!(self[primary].sql(&count).await.unwrap(), expected);
        for n in 0..self.instances.len() {
            self.answers(n, &count, &expected).await;
        }
        primary
    }
}

impl Index<usize> for Cluster {
    type Output = Instance;

    fn index(&self, n: usize) -> &Instance {
        &self.instances[n]
    }
}

impl IndexMut<usize> for Cluster {
    fn index_mut(&mut self, n: usize) -> &mut Instance {
        &mut self.instances[n]
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if std::thread::panicking() || std::env::var_os("HOWDAH_TEST_KEEP").is_some() {
            self.dir.disable_cleanup(true);
            eprintln!("the instances' logs and data are kept in {}", self.dir.path().display());
        }
    }
}
