//! All of the operator's I/O.

mod agents;
mod backups;
mod cache;
mod execute;
mod observe;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, bail};
use futures::StreamExt;
use howdah_crds::PostgresCluster;
use howdah_crds::status::PostgresClusterStatus;
use kube::api::PostParams;
use kube::runtime::controller::{self, Action};
use kube::runtime::events::{Recorder, Reporter};
use kube::{Api, Client, ResourceExt};
use tokio::sync::Mutex;
use tracing::Instrument;

use crate::environment::Environment;
use crate::plan::accept::accept;
use crate::plan::departure::FINALIZER;
use crate::plan::plan;
use crate::report;
use cache::Cache;

const DEADLINE: Duration = Duration::from_secs(5);
const RETRY: Duration = Duration::from_secs(1);
const CONCURRENCY: u16 = 16;

struct Context {
    client: Client,
    cache: Cache,
    recorder: Recorder,
    environment: Environment,
    /// Held from counting the turns that are taken to taking one.
    turns: Mutex<()>,
}

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error(transparent)]
    Kube(#[from] kube::Error),
    #[error("the API server did not answer within {DEADLINE:?}")]
    Timeout,
}

impl Error {
    fn status(&self) -> Option<&kube::core::Status> {
        if let Self::Kube(kube::Error::Api(status)) = self { Some(status) } else { None }
    }

    /// The write was based on a snapshot that no longer holds.
    fn is_stale(&self) -> bool {
        self.status().is_some_and(|status| matches!(status.code, 404 | 409))
    }
}

async fn call<T>(request: impl Future<Output = kube::Result<T>>) -> Result<T, Error> {
    Ok(tokio::time::timeout(DEADLINE, request).await.map_err(|_| Error::Timeout)??)
}

/// Reconciles every cluster, for ever.
pub async fn run(environment: Environment) -> anyhow::Result<()> {
    let mut config = kube::Config::infer().await.context("cannot find the Kubernetes API")?;
    config.connect_timeout = Some(Duration::from_secs(3));
    config.read_timeout = Some(cache::SILENCE);
    config.default_retry = false;
    let client = Client::try_from(config).context("cannot make a client for the Kubernetes API")?;
    tracing::info!(version = env!("CARGO_PKG_VERSION"), ?environment, "starting");

    let (cache, changes) = Cache::watch(&client);
    let clusters = cache.clusters.clone();
    let reporter = Reporter { controller: "howdah.dev/operator".to_owned(), instance: std::env::var("HOSTNAME").ok() };
    let recorder = Recorder::new(client.clone(), reporter);
    let context = &Arc::new(Context { recorder, client, cache, environment, turns: Mutex::default() });
    controller::applier(
        |cluster: Arc<PostgresCluster>, context: Arc<Context>| {
            let (namespace, name) = (cluster.namespace().unwrap_or_default(), cluster.name_any());
            let span = tracing::info_span!("reconcile", namespace, cluster = name);
            Box::pin(async move { Ok::<_, Infallible>(reconcile(&context, &namespace, &name).await) }.instrument(span))
        },
        |_, never, _| match *never {},
        context.clone(),
        clusters,
        changes.map(Ok::<_, Infallible>),
        controller::Config::default().concurrency(CONCURRENCY).debounce(Duration::from_millis(20)),
    )
    // The watches run only while this is polled, so nothing here may wait for another.
    .for_each_concurrent(None, |outcome| async move {
        if let Err(controller::Error::ObjectNotFound(cluster)) = outcome {
            backups::without_cluster(context, cluster.namespace.as_deref().unwrap_or_default(), &cluster.name).await;
        }
    })
    .await;
    bail!("the watches ended")
}

async fn reconcile(context: &Context, namespace: &str, name: &str) -> Action {
    context.cache.filled().await;
    match pass(context, Api::namespaced(context.client.clone(), namespace), name).await {
        Ok(action) => action,
        Err(error) if error.is_stale() => Action::requeue(RETRY / 4),
        Err(error) => {
            tracing::warn!("will try again: {:#}", anyhow::Error::from(error));
            Action::requeue(RETRY.mul_f64(1.0 + rand::random::<f64>()))
        }
    }
}

async fn pass(context: &Context, api: Api<PostgresCluster>, name: &str) -> Result<Action, Error> {
    // Not from the cache: the status holds the accepted spec, and whether there ever was data.
    let is_ours = |it: &PostgresCluster| {
        it.metadata.deletion_timestamp.is_none() || it.finalizers().iter().any(|finalizer| finalizer == FINALIZER)
    };
    let Some(mut cluster) = call(api.get_opt(name)).await?.filter(is_ours) else {
        return Ok(Action::await_change());
    };
    let snapshot = observe::snapshot(context, &cluster).await?;
    let verdict = accept(&snapshot, &context.environment);
    let mut plan = plan(&snapshot, verdict.view.as_ref());
    if verdict.spec != snapshot.status.accepted_spec {
        // Nothing is made from a spec, or a default image, before it is on record.
        write_status(context, &api, &mut cluster, report::status(&snapshot, &verdict, &plan)).await?;
    }
    let (outcome, errands) =
        tokio::join!(execute::plan(context, &cluster, &plan), execute::errands(context, &cluster, &snapshot, &plan));
    let outcome = outcome?;
    plan.stalls.extend(outcome.refusals);
    plan.hindrances.extend(errands.refusals.into_iter().map(|refusal| refusal.message));
    let status = report::status(&snapshot, &verdict, &plan);
    let wait = if outcome.stale || errands.stale { RETRY / 2 } else { report::next_look(&snapshot, &status) };
    write_status(context, &api, &mut cluster, status).await?;
    if let Some(change) = &plan.finalizer {
        execute::finalizer(context, &cluster, change).await?;
    }
    Ok(Action::requeue(wait))
}

async fn write_status(
    context: &Context,
    api: &Api<PostgresCluster>,
    cluster: &mut PostgresCluster,
    status: PostgresClusterStatus,
) -> Result<(), Error> {
    let before = cluster.status.replace(status.clone()).unwrap_or_default();
    if before != status {
        *cluster = call(api.replace_status(&cluster.name_any(), &PostParams::default(), cluster)).await?;
        for event in report::events(&before, &status) {
            execute::publish(context, cluster, &event).await;
        }
    }
    Ok(())
}
