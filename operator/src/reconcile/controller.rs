//! Feeds the queue from the watches, and runs what it hands out.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::ensure;
use futures::StreamExt;
use futures::stream::LocalBoxStream;
use howdah_crds::text::in_words;
use howdah_planner::model::environment::Environment;
use kube::Client;
use kube::runtime::events::{Recorder, Reporter};
use tokio::task::{self, JoinSet};
use tokio::time::{sleep_until, timeout};
use tracing::Instrument;

use super::cluster;
use crate::clients::cache::Cache;
use crate::clients::context::Context;
use crate::clients::store::Wakes;
use crate::counters::COUNTERS;
use crate::options::Options;
use crate::queue::{ClusterId, Outcome, WorkQueue};
use crate::stop::{Stop, stopped};

/// How long the passes under way get to finish. Each write stands alone, so the next operator can carry on from any.
const DRAINING: Duration = Duration::from_secs(5);
/// Of clusters in one message.
const MOST_NAMES: usize = 10;

/// Dropping it ends its watches and its passes.
pub struct Controller {
    pub context: Rc<Context>,
    wakes: LocalBoxStream<'static, Wakes>,
    passes: JoinSet<Outcome>,
    started: HashMap<task::Id, (ClusterId, Instant)>,
}

impl Controller {
    pub fn new(client: &Client, environment: &Environment, options: &Options, identity: &str) -> Self {
        let (cache, wakes) = Cache::watch(client, &options.namespaces);
        let reporter = Reporter { controller: "howdah.dev/operator".to_owned(), instance: Some(identity.to_owned()) };
        let context = Context {
            client: client.clone(),
            cache,
            recorder: Recorder::new(client.clone(), reporter),
            environment: environment.clone(),
            scope: options.namespaces.clone(),
            queue: RefCell::new(WorkQueue::new(options.concurrency.into(), Instant::now())),
            sightings: RefCell::default(),
            permits: Default::default(),
        };
        Self { context: Rc::new(context), wakes: wakes.boxed_local(), passes: JoinSet::new(), started: HashMap::new() }
    }

    pub async fn run(&mut self, stop: &Stop) {
        tokio::select! {
            () = self.until(|_| false) => {}
            () = stopped(stop) => {}
        }
        self.drain().await;
    }

    /// It is no error if a cluster is still on its way: the next run carries on.
    pub async fn run_once(mut self, patience: Duration, stop: &Stop) -> anyhow::Result<()> {
        let is_done = |context: &Context| context.cache.unlisted() == 0 && context.queue.borrow().is_done();
        tokio::select! {
            _ = timeout(patience, self.until(is_done)) => {}
            () = stopped(stop) => {}
        }
        self.drain().await;
        let queue = self.context.queue.borrow();
        let (census, unfinished) = (queue.census(Instant::now()), some_of(queue.unfinished()));
        tracing::info!(clusters = census.clusters, unfinished, "finished");
        ensure!(self.context.cache.unlisted() == 0, "some objects could not be listed: see the warnings above");
        ensure!(census.dead_letters.is_empty(), "passes keep failing for {}", some_of(&census.dead_letters));
        let missed = census.failing + census.unchecked;
        ensure!(missed == 0, "{missed} clusters have failed, or have not been checked: see the warnings above");
        Ok(())
    }

    async fn until(&mut self, is_done: impl Fn(&Context) -> bool) {
        while !is_done(&self.context) {
            self.start_passes();
            let next = self.context.queue.borrow().next_start();
            tokio::select! {
                Some(wakes) = self.wakes.next() => {
                    let (mut queue, now) = (self.context.queue.borrow_mut(), Instant::now());
                    wakes.iter().for_each(|(cluster, cause)| queue.wake(cluster, *cause, now));
                }
                Some(ended) = self.passes.join_next_with_id() => self.finish(ended),
                () = sleep_until(next.unwrap_or_else(Instant::now).into()), if next.is_some() => {}
                else => return,
            }
        }
    }

    fn start_passes(&mut self) {
        while let Some(ticket) = self.context.queue.borrow_mut().start(Instant::now()) {
            let (context, cluster) = (self.context.clone(), ticket.cluster.clone());
            let span = tracing::info_span!("reconcile", namespace = cluster.namespace, cluster = cluster.name);
            let pass = self.passes.spawn_local(async move { cluster::run(&context, &ticket).await }.instrument(span));
            self.started.insert(pass.id(), (cluster, Instant::now()));
        }
    }

    fn finish(&mut self, ended: Result<(task::Id, Outcome), task::JoinError>) {
        let (id, outcome) = ended.unwrap_or_else(|panic| (panic.id(), Outcome::Failed));
        let Some((cluster, began)) = self.started.remove(&id) else { return };
        COUNTERS.count_reconcile(outcome, began.elapsed());
        self.context.queue.borrow_mut().finish(&cluster, outcome, Instant::now(), rand::random());
    }

    async fn drain(&mut self) {
        let all_end = async {
            while let Some(ended) = self.passes.join_next_with_id().await {
                self.finish(ended);
            }
        };
        if timeout(DRAINING, all_end).await.is_err() {
            tracing::warn!(passes = self.passes.len(), "leaving passes unfinished");
        }
        self.passes.shutdown().await;
    }
}

fn some_of<'a>(clusters: impl IntoIterator<Item = &'a ClusterId>) -> String {
    let mut names: Vec<String> =
        clusters.into_iter().map(|cluster| format!("{}/{}", cluster.namespace, cluster.name)).collect();
    let more = names.len().saturating_sub(MOST_NAMES);
    names.truncate(MOST_NAMES);
    in_words(names.into_iter().chain((more > 0).then(|| format!("{more} more"))))
}
