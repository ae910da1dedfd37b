//! Follows `NAME-config`, has the real postgres check each version, and keeps the last good one on the volume.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures::StreamExt;
use futures::stream::BoxStream;
use howdah_crds::cluster;
use howdah_crds::pod::{AgentConfig, CONFIG_FORMAT};
use howdah_quorum::{Durability, Policy};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::postgres::check::{Version, check};
use crate::problem::BadSpec;
use crate::runner::client::Runner;
use crate::volume::Volume;
use crate::{Layout, files};

const CHECK_DEADLINE: Duration = Duration::from_secs(30);

#[derive(Clone, Debug)]
pub struct Configuration {
    pub policy: Policy,
    /// Each instance's DNS name comes from here, even if its parameters are bad.
    pub latest: Arc<AgentConfig>,
    /// The newest version that passed the check, or why none has.
    pub good: Result<(Arc<AgentConfig>, Version), BadSpec>,
    /// Why `latest` did not pass.
    pub refusal: Option<BadSpec>,
}

pub fn parse(json: &[u8]) -> Result<AgentConfig> {
    let config: AgentConfig = serde_json::from_slice(json).context("the configuration is damaged")?;
    ensure!(
        config.format <= CONFIG_FORMAT,
        "the configuration has format {}, which needs a newer agent",
        config.format
    );
    ensure!(!config.instances.is_empty(), "the configuration names no instance");
    ensure!((1_000..=86_400_000).contains(&config.failover_after_millis), "failover.after must be from 1s to 24h");
    Ok(config)
}

fn policy(config: &AgentConfig) -> Policy {
    Policy {
        instances: config.instances.keys().map(|name| name.as_str().into()).collect(),
        durability: match config.durability {
            cluster::Durability::Strict => Durability::Strict,
            cluster::Durability::Available => Durability::Available,
            cluster::Durability::Async => Durability::Async { max_lag_bytes: config.max_lag_bytes },
        },
        after: Duration::from_millis(config.failover_after_millis),
    }
}

fn cache(layout: &Layout) -> PathBuf {
    layout.volume.join("config.json")
}

/// Drops the copy that an earlier pod left, which may be of an earlier spec or cluster.
pub fn forget(layout: &Layout) -> Result<()> {
    files::remove(&cache(layout))
}

/// Waits for the first configuration. With a copy on the volume, that needs no API.
pub async fn watch(
    updates: BoxStream<'static, AgentConfig>,
    layout: Arc<Layout>,
    volume: Volume,
    runner: Runner,
) -> Result<watch::Receiver<Configuration>> {
    let cached = volume.with(|layout| files::read(&cache(layout))).await?.and_then(|json| parse(&json).ok());
    let mut configs = futures::stream::iter(cached.clone()).chain(updates);
    let mut checker = Checker { layout, volume, runner, cached };
    let first = configs.next().await.context("the configuration's watch ended")?;
    let (publish, receiver) = watch::channel(checker.accept(first, None).await);
    tokio::spawn(async move {
        while let Some(config) = configs.next().await {
            let previous = publish.borrow().clone();
            if config != *previous.latest {
                publish.send_replace(checker.accept(config, previous.good.ok()).await);
            }
        }
    });
    Ok(receiver)
}

struct Checker {
    layout: Arc<Layout>,
    volume: Volume,
    runner: Runner,
    cached: Option<AgentConfig>,
}

impl Checker {
    async fn accept(&mut self, config: AgentConfig, last_good: Option<(Arc<AgentConfig>, Version)>) -> Configuration {
        let verdict = loop {
            match timeout(CHECK_DEADLINE, check(&self.runner, &self.layout, &config))
                .await
                .map_err(Into::into)
                .flatten()
            {
                Ok(version) => break Ok(version),
                Err(error) => match error.downcast::<BadSpec>() {
                    Ok(bad) => break Err(bad),
                    Err(error) => tracing::warn!("cannot check the configuration yet: {error:#}"),
                },
            }
            sleep(Duration::from_secs(1)).await;
        };
        match &verdict {
            Err(bad) => tracing::error!("the configuration is refused: {bad}"),
            Ok(_) if self.cached.as_ref() == Some(&config) => {}
            Ok(_) => {
                let copy = config.clone();
                match self.volume.with(move |layout| files::replace(&cache(layout), serde_json::to_vec(&copy)?)).await {
                    Ok(()) => self.cached = Some(config.clone()),
                    Err(error) => tracing::warn!("cannot keep a copy of the configuration: {error:#}"),
                }
            }
        }
        let latest = Arc::new(config);
        let refusal = verdict.as_ref().err().cloned();
        let good = verdict.map(|version| (latest.clone(), version)).or_else(|bad| last_good.ok_or(bad));
        Configuration { policy: policy(&latest), latest, good, refusal }
    }
}
