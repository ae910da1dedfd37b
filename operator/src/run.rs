//! Runs the operator: on one thread, within a [`tokio::task::LocalSet`].

use std::rc::Rc;
use std::time::Duration;

use anyhow::Context as _;
use howdah_planner::model::environment::Environment;
use kube::Api;
use kube::client::ClientBuilder;
use tower::util::MapRequestLayer;

use crate::clients::lease::Lease;
use crate::clients::{cache, drill_volumes};
use crate::counters;
use crate::options::Options;
use crate::reconcile::controller::Controller;
use crate::serve::vitals::{self, Vitals};
use crate::stop::{Stop, stopped};

pub async fn run(environment: Environment, options: Options, stop: Stop) -> anyhow::Result<()> {
    let mut config = kube::Config::infer().await.context("cannot find the Kubernetes API")?;
    config.connect_timeout = Some(Duration::from_secs(3));
    config.read_timeout = Some(cache::SILENCE);
    config.default_retry = false;
    let builder = ClientBuilder::try_from(config).context("cannot make a client for the Kubernetes API")?;
    let client = builder.with_layer(&MapRequestLayer::new(counters::count_request)).build();
    tracing::info!(version = env!("CARGO_PKG_VERSION"), ?environment, ?options, "starting");

    let identity = std::env::var("HOSTNAME").ok().filter(|name| !name.is_empty());
    let identity = identity.unwrap_or_else(|| format!("howdah-{:08x}", rand::random::<u32>()));
    let controller = || Controller::new(&client, &environment, &options, &identity);
    if options.once {
        return controller().run_once(Duration::from_secs(options.once_timeout.into()), &stop).await;
    }
    let vitals = Vitals::new(stop.clone());
    let listener = vitals::listen(options.listen).await?;
    let namespace = environment.namespace.as_deref().unwrap_or(client.default_namespace());
    let mut lease = Lease::new(Api::namespaced(client.clone(), namespace), identity.clone(), &vitals.has_joined);
    let lead = async {
        while !*stop.borrow() {
            let since = tokio::select! {
                since = lease.win() => since,
                () = stopped(&stop) => break,
            };
            tracing::info!(identity, "leading");
            let mut controller = controller();
            vitals.leading.replace(Rc::downgrade(&controller.context));
            tokio::select! {
                () = controller.run(&stop) => {}
                never = drill_volumes::keep(&client, &options.namespaces) => match never {},
                () = lease.keep(since) => tracing::warn!(identity, "no longer leading"),
            }
        }
        lease.give_up().await;
    };
    tokio::select! {
        never = vitals.serve(listener) => match never {},
        () = lead => {}
    }
    tracing::info!("stopped");
    Ok(())
}
