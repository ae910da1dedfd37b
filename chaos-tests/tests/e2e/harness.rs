//! Gives each test the lab, and cleans up after it.

use std::cell::{OnceCell as Once, RefCell};
use std::io::Write;
use std::panic::AssertUnwindSafe;
use std::path::PathBuf;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use futures::FutureExt;
use howdah_chaos::cluster::Cluster;
use howdah_chaos::diagnostics;
use howdah_chaos::namespace::Namespace;
use howdah_lab::machine::Lab;
use howdah_lab::topology::Family;
use serde_json::{Value, json};
use tokio::runtime::Runtime;
use tokio::sync::{Mutex, MutexGuard, OnceCell, RwLock, Semaphore, SemaphorePermit};

/// So many tests run beside the one that has the shared cluster. More would starve a machine with two cores.
const PERMIT_COUNT: u32 = 2;
/// The locks below serve in the order of arrival, and a test that holds back for this long lets others go first.
/// Only the suite's length depends on it.
const HEAD_START: Duration = Duration::from_millis(500);

static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().expect("cannot start tokio"));
/// Held for writing by a test that breaks nodes, the API server or the operator.
static LAB: RwLock<()> = RwLock::const_new(());
static PERMITS: Semaphore = Semaphore::const_new(PERMIT_COUNT as usize);
/// A cluster from the minimal manifest, which passes from test to test until one fails.
static SHOP: Mutex<Option<Cluster>> = Mutex::const_new(None);

pub struct Test {
    pub lab: Lab,
    /// When its wait for a permit, or for the shared cluster, ended.
    started: Once<Instant>,
    namespaces: RefCell<Vec<Namespace>>,
    permits: RefCell<Option<SemaphorePermit<'static>>>,
    shop: RefCell<Option<MutexGuard<'static, Option<Cluster>>>>,
}

/// Runs a test that touches only its own namespaces.
pub fn beside_others(body: impl AsyncFnOnce(&Test) -> Result<()>) {
    in_turn(1, async |lab| {
        let _shared = LAB.read().await;
        run(lab, body).await
    });
}

/// The same for a long test, which would end long after the rest if it did not start first.
pub fn ahead_of_others(body: impl AsyncFnOnce(&Test) -> Result<()>) {
    in_turn(0, async |lab| {
        let _shared = LAB.read().await;
        run(lab, body).await
    });
}

/// Runs a test that may break the lab, and fixes the lab afterwards.
pub fn alone(body: impl AsyncFnOnce(&Test) -> Result<()>) {
    in_turn(2, async |lab| {
        let _exclusive = LAB.write().await;
        run(lab, body).await.and(lab.end_faults().await)
    });
}

fn in_turn(rank: u32, work: impl AsyncFnOnce(&Lab) -> Result<()>) {
    static ATTACHED: OnceCell<Lab> = OnceCell::const_new();
    let outcome = RUNTIME.block_on(async {
        let lab = ATTACHED.get_or_try_init(Lab::attach).await?;
        tokio::time::sleep(rank * HEAD_START).await;
        work(lab).await
    });
    outcome.unwrap_or_else(|error| panic!("{error:#}"));
}

async fn run(lab: &Lab, body: impl AsyncFnOnce(&Test) -> Result<()>) -> Result<()> {
    let (started, namespaces, permits, shop) = Default::default();
    let test = Test { lab: lab.clone(), started, namespaces, permits, shop };
    let name = std::thread::current().name().unwrap_or("test").to_owned();
    let outcome = AssertUnwindSafe(body(&test)).catch_unwind().await;
    let outcome = outcome
        .unwrap_or_else(|panic| Err(anyhow!(panic.downcast_ref::<String>().cloned().unwrap_or("a panic".into()))));
    let seconds = test.started.get().map_or(0, |it| it.elapsed().as_secs());
    let failure = outcome.as_ref().err().map(|error| format!(" FAILED: {error:#}")).unwrap_or_default();
    // Unlike `println!`, this shows at once, and for a test that passes too.
    writeln!(std::io::stderr(), "{seconds:>4} s {name}{failure}")?;

    let mut namespaces = test.namespaces.take();
    if outcome.is_err() {
        namespaces.extend(test.shop.take().and_then(|mut shop| shop.take()).map(|shop| shop.namespace));
        let title = name.replace("::", "-");
        for namespace in &namespaces {
            println!("{}", diagnostics::save(namespace, &title).await);
        }
        if std::env::var("HOWDAH_E2E_KEEP").is_ok_and(|keep| keep == "true") {
            return outcome;
        }
    }
    let removed = futures::future::try_join_all(namespaces.iter().map(Namespace::remove)).await;
    outcome.and(removed.map(drop))
}

impl Test {
    /// The first one waits for a permit, unless the test has the shared cluster.
    pub async fn namespace(&self) -> Result<Namespace> {
        self.namespace_in(&self.lab).await
    }

    /// A namespace in a second Kubernetes cluster, which only a test that runs [`alone`] may have.
    pub async fn annex(&self, family: Family) -> Result<Namespace> {
        self.started.get_or_init(Instant::now);
        self.namespace_in(&self.lab.open_annex(family).await?).await
    }

    async fn namespace_in(&self, lab: &Lab) -> Result<Namespace> {
        if self.permits.borrow().is_none() && self.shop.borrow().is_none() {
            self.permits.replace(Some(PERMITS.acquire().await?));
        }
        self.started.get_or_init(Instant::now);
        let namespace = Namespace::create(lab, "test").await?;
        self.namespaces.borrow_mut().push(namespace.clone());
        Ok(namespace)
    }

    /// A healthy cluster `shop` of this test's own.
    pub async fn cluster(&self, fields: Value) -> Result<Cluster> {
        let cluster = self.namespace().await?.apply_cluster("shop", spec(fields)).await?;
        cluster.wait_healthy().await?;
        Ok(cluster)
    }

    /// The shared cluster, healthy, and this test's until it ends.
    pub async fn shop(&self) -> Result<Cluster> {
        let mut shop = SHOP.lock().await;
        self.started.get_or_init(Instant::now);
        let cluster = match shop.clone() {
            Some(cluster) => cluster,
            None => shop.insert(Namespace::create(&self.lab, "shared").await?.apply_minimal().await?).clone(),
        };
        self.shop.replace(Some(shop));
        cluster.wait_healthy().await?;
        Ok(cluster)
    }

    /// Lets another test start, while this one waits for minutes to pass.
    pub fn stand_up(&self) {
        self.permits.take();
    }

    /// Waits until no other test runs, and keeps it so. Returns the shared cluster.
    pub async fn outlast_others(&self) -> Result<Cluster> {
        self.permits.take();
        let shop = self.shop().await?;
        self.permits.replace(Some(PERMITS.acquire_many(PERMIT_COUNT).await?));
        Ok(shop)
    }
}

/// A spec with these fields, and with a storage size unless they have one.
pub fn spec(mut fields: Value) -> Value {
    if fields["storage"].is_null() {
        fields["storage"] = json!({"size": "1Gi"});
    }
    fields
}

/// A program that `./dev` has built. The tests' own is in `deps`, one folder down.
pub fn built(program: &str) -> PathBuf {
    std::env::current_exe().expect("the tests have a path").with_file_name("..").join(program)
}
