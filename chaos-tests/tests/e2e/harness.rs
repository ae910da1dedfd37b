//! Gives each test the lab, and cleans up after it.

use std::cell::RefCell;
use std::panic::AssertUnwindSafe;
use std::sync::LazyLock;
use std::time::Instant;

use anyhow::{Result, anyhow};
use futures::FutureExt;
use howdah_chaos::cluster::Cluster;
use howdah_chaos::diagnostics;
use howdah_chaos::lab::Lab;
use howdah_chaos::namespace::Namespace;
use serde_json::{Value, json};
use tokio::runtime::Runtime;
use tokio::sync::{Mutex, MutexGuard, RwLock};

static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().expect("cannot start tokio"));
/// Held for writing by a test that breaks nodes, the API server or the operator.
static LAB: RwLock<()> = RwLock::const_new(());
/// A cluster from the minimal manifest, which passes from test to test until one fails.
static SHOP: Mutex<Option<Cluster>> = Mutex::const_new(None);

pub struct Test {
    pub lab: Lab,
    namespaces: RefCell<Vec<Namespace>>,
    shop: RefCell<Option<MutexGuard<'static, Option<Cluster>>>>,
}

/// Runs a test that touches only its own namespaces.
pub fn beside_others(body: impl AsyncFnOnce(&Test) -> Result<()>) {
    RUNTIME
        .block_on(async {
            let _shared = LAB.read().await;
            run(body).await
        })
        .unwrap_or_else(|error| panic!("{error:#}"));
}

/// Runs a test that may break the lab, and mends the lab afterwards.
pub fn alone(body: impl AsyncFnOnce(&Test) -> Result<()>) {
    RUNTIME
        .block_on(async {
            let _exclusive = LAB.write().await;
            let lab = Lab::attach().await?;
            let outcome = run(body).await;
            outcome.and(lab.end_faults().await)
        })
        .unwrap_or_else(|error| panic!("{error:#}"));
}

async fn run(body: impl AsyncFnOnce(&Test) -> Result<()>) -> Result<()> {
    let test = Test { lab: Lab::attach().await?, namespaces: RefCell::default(), shop: RefCell::default() };
    let started = Instant::now();
    let outcome = AssertUnwindSafe(body(&test)).catch_unwind().await;
    let outcome = outcome.unwrap_or_else(|_| Err(anyhow!("an assertion failed")));
    println!("The test had the lab for {:.0?}.", started.elapsed());

    let mut namespaces = test.namespaces.take();
    if outcome.is_err() {
        namespaces.extend(test.shop.take().and_then(|mut shop| shop.take()).map(|shop| shop.namespace));
        let title = std::thread::current().name().unwrap_or("test").replace("::", "-");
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
    pub async fn namespace(&self) -> Result<Namespace> {
        let namespace = Namespace::create(&self.lab, "test").await?;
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
        let cluster = match shop.clone() {
            Some(cluster) => cluster,
            None => shop.insert(Namespace::create(&self.lab, "shared").await?.apply_minimal().await?).clone(),
        };
        self.shop.replace(Some(shop));
        cluster.wait_healthy().await?;
        Ok(cluster)
    }
}

/// A spec with these fields, and with a storage size unless they have one.
pub fn spec(mut fields: Value) -> Value {
    if fields["storage"].is_null() {
        fields["storage"] = json!({"size": "1Gi"});
    }
    fields
}
