//! Follows `NAME-config`, has the real postgres judge it, and keeps a copy on the volume.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt};
use howdah_contract::config::{AgentConfig, CONFIG_FORMAT, Tuning};
use howdah_contract::network::DEFAULT_MAX_LAG;
use howdah_crds::durability::Durability as Wanted;
use howdah_quorum::{DesiredRole, Durability, Policy};
use tokio::sync::{mpsc, watch};
use tokio::time::{sleep, timeout};

use crate::postgres::check::{self, Version};
use crate::problem::BadSpec;
use crate::runner::client::{Life, Runner};
use crate::storage::volume::Volume;
use crate::supervision::Tasks;
use crate::{Layout, files};

const CHECK_DEADLINE: Duration = Duration::from_secs(30);
const MOST_OBJECTIONS: usize = 8;

#[derive(Clone, Debug)]
pub struct Configuration {
    pub policy: Policy,
    pub latest: Arc<AgentConfig>,
    /// `latest`, with the newest tuning that PostgreSQL has not refused. An error if postgres must not run.
    pub good: Result<(Arc<AgentConfig>, Version), BadSpec>,
    /// Why `good` is not `latest`, or why `latest` does not work although nothing can take its place.
    pub refusal: Option<BadSpec>,
    /// The runner whose image was asked.
    pub life: Life,
}

/// What only a running or a starting server shows.
pub enum Objection {
    ToTuning(Tuning, BadSpec),
    ToImage(BadSpec),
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
    let instance = |name: &String| name.as_str().into();
    Policy {
        instances: config.instances.keys().map(instance).collect(),
        size: config.quorum_size.unwrap_or(config.instances.len()),
        durability: match config.durability {
            Wanted::Strict => Durability::Strict,
            Wanted::Available => Durability::Available,
            Wanted::Async => Durability::Async { max_lag_bytes: config.max_lag_bytes },
        },
        after: Duration::from_millis(config.failover_after_millis),
        max_lag: config.max_lag_millis.map_or(DEFAULT_MAX_LAG, Duration::from_millis),
        leaving: config.leaving.iter().map(instance).collect(),
        cordoned: config.cordoned.iter().map(instance).collect(),
        zones: config.zones.iter().map(|(name, zone)| (instance(name), zone.as_str().into())).collect(),
        desired_role: match &config.replica {
            None => DesiredRole::Unsaid,
            Some(replica) if replica.promote => DesiredRole::Lead,
            Some(_) => DesiredRole::Follow,
        },
    }
}

fn cache(layout: &Layout) -> PathBuf {
    layout.volume.join("config.json")
}

/// The copy on the volume, if it can be read.
pub fn cached(layout: &Layout) -> Result<Option<AgentConfig>> {
    Ok(files::read(&cache(layout))?.and_then(|json| parse(&json).ok()))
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
    tasks: &mut Tasks,
) -> Result<(watch::Receiver<Configuration>, Objections)> {
    let cached = volume.with(cached).await?;
    let mut configs = futures::stream::iter(cached.clone()).chain(updates);
    let mut latest = configs.next().await.context("the configuration's watch ended")?;
    let mut lives = runner.lives();
    lives.mark_unchanged();
    let mut judge = Judge::new(layout, runner)?;
    let (publish, receiver) = watch::channel(judge.decide(&latest, None).await);
    let (object, mut objections) = mpsc::channel(MOST_OBJECTIONS);
    let (keep, kept) = watch::channel(latest.clone());
    tasks.spawn("keeping a copy of the configuration", keep_copy(volume, cached, kept).map(Ok));
    tasks.spawn("following the configuration", async move {
        loop {
            tokio::select! {
                Some(config) = configs.next() => if std::mem::replace(&mut latest, config) == latest { continue },
                Some(objection) = objections.recv() => if !judge.hear(objection) { continue },
                Ok(()) = lives.changed() => {}
                () = publish.closed() => return Ok(()),
            }
            let in_force = publish.borrow().good.as_ref().ok().map(|(config, _)| config.tuning.clone());
            publish.send_replace(judge.decide(&latest, in_force).await);
            keep.send_replace(latest.clone());
        }
    });
    Ok((receiver, Objections(object)))
}

/// Apart from the rest, so that a hung disk holds up no change of the policy.
async fn keep_copy(volume: Volume, mut stored: Option<AgentConfig>, mut configs: watch::Receiver<AgentConfig>) {
    loop {
        let config = configs.borrow_and_update().clone();
        if stored.as_ref() != Some(&config) {
            let copy = config.clone();
            let written = volume.with(move |layout| files::replace(&cache(layout), serde_json::to_vec(&copy)?)).await;
            let failed = |error| tracing::warn!("cannot keep a copy of the configuration: {error:#}");
            stored = written.map_err(failed).ok().map(|()| config);
        }
        if configs.changed().await.is_err() {
            return;
        }
    }
}

/// What is known of the image, and of how it takes each tuning.
struct Judge {
    layout: Arc<Layout>,
    runner: Runner,
    life: Life,
    version: Option<Result<Version, BadSpec>>,
    checked: Vec<(Tuning, Result<(), BadSpec>)>,
    /// A copy outlasts the agent, so that an upgraded one does not try again what has failed.
    objections: Vec<(Tuning, BadSpec)>,
    to_image: Option<BadSpec>,
    allows_collation_change: bool,
}

impl Judge {
    fn new(layout: Arc<Layout>, runner: Runner) -> Result<Self> {
        let stored = files::read(&Self::file(&layout))?.and_then(|json| serde_json::from_slice(&json).ok());
        let life = *runner.lives().borrow();
        Ok(Self {
            layout,
            runner,
            life,
            version: None,
            checked: Vec::new(),
            objections: stored.unwrap_or_default(),
            to_image: None,
            allows_collation_change: false,
        })
    }

    fn file(layout: &Layout) -> PathBuf {
        layout.run.join("objections.json")
    }

    /// Returns whether it is news.
    fn hear(&mut self, objection: Objection) -> bool {
        match objection {
            Objection::ToImage(bad) => self.to_image.replace(bad).is_none(),
            Objection::ToTuning(tuning, bad) => {
                let is_new = self.objection(&tuning).is_none();
                self.objections.extend(is_new.then_some((tuning, bad)));
                is_new
            }
        }
    }

    fn objection(&self, tuning: &Tuning) -> Option<&BadSpec> {
        self.objections.iter().find(|(refused, _)| refused == tuning).map(|(_, bad)| bad)
    }

    async fn decide(&mut self, latest: &AgentConfig, in_force: Option<Tuning>) -> Configuration {
        let life = *self.runner.lives().borrow();
        if std::mem::replace(&mut self.life, life) != life {
            (self.version, self.checked, self.objections, self.to_image) = Default::default();
        }
        let allows = latest.allow_collation_change;
        if std::mem::replace(&mut self.allows_collation_change, allows) != allows {
            self.to_image = None;
        }
        let is_known = |tuning: &Tuning| *tuning == latest.tuning || latest.fallbacks.contains(tuning);
        self.checked.retain(|(tuning, _)| is_known(tuning));
        self.objections.retain(|(tuning, _)| is_known(tuning));
        let json = serde_json::to_vec(&self.objections).unwrap_or_default();
        files::replace(&Self::file(&self.layout), json).unwrap_or_else(|error| tracing::warn!("{error:#}"));

        let (good, refusal) = match self.image().await {
            Ok(version) => {
                let (tuning, refusal) = self.choose(latest, in_force).await;
                (tuning.map(|tuning| (Arc::new(AgentConfig { tuning, ..latest.clone() }), version)), refusal)
            }
            Err(bad) => (Err(bad.clone()), Some(bad)),
        };
        if let Some(bad) = &refusal {
            tracing::error!("the configuration is refused: {bad}");
        }
        Configuration { policy: policy(latest), latest: Arc::new(latest.clone()), good, refusal, life }
    }

    async fn image(&mut self) -> Result<Version, BadSpec> {
        let version = match self.version.take() {
            Some(version) => version,
            None => persist(|| check::image_version(&self.runner)).await,
        };
        let version = self.version.insert(version).clone()?;
        self.to_image.clone().map_or(Ok(version), Err)
    }

    /// The tuning to run on, and why that is not simply the latest.
    async fn choose(
        &mut self,
        latest: &AgentConfig,
        in_force: Option<Tuning>,
    ) -> (Result<Tuning, BadSpec>, Option<BadSpec>) {
        let checked = self.check(&latest.tuning).await;
        let Some(bad) = checked.clone().err().or(self.objection(&latest.tuning).cloned()) else {
            return (Ok(latest.tuning.clone()), None);
        };
        let gone_back = Some(BadSpec(format!("{bad}. The earlier parameters and hba rules are in force")));
        for fallback in &latest.fallbacks {
            if self.objection(fallback).is_none() && self.check(fallback).await.is_ok() {
                return (Ok(fallback.clone()), gone_back);
            }
        }
        (checked.map(|()| latest.tuning.clone()).or_else(|bad| in_force.ok_or(bad)), Some(bad))
    }

    async fn check(&mut self, tuning: &Tuning) -> Result<(), BadSpec> {
        if let Some((_, verdict)) = self.checked.iter().find(|(known, _)| known == tuning) {
            return verdict.clone();
        }
        let verdict = persist(|| check::tuning(&self.runner, &self.layout, tuning)).await;
        self.checked.push((tuning.clone(), verdict.clone()));
        verdict
    }
}

/// Asks until there is a verdict. While the runner is away, postgres is too, and nothing waits for one.
async fn persist<T, F: Future<Output = Result<T>>>(ask: impl Fn() -> F) -> Result<T, BadSpec> {
    loop {
        match timeout(CHECK_DEADLINE, ask()).await.map_err(Into::into).flatten() {
            Ok(value) => return Ok(value),
            Err(error) => match error.downcast() {
                Ok(bad) => return Err(bad),
                Err(error) => tracing::warn!("cannot check the configuration yet: {error:#}"),
            },
        }
        sleep(Duration::from_secs(1)).await;
    }
}

/// An error if postgres must not run.
pub fn usable(configuration: &watch::Receiver<Configuration>) -> Result<(Arc<AgentConfig>, Version)> {
    Ok(configuration.borrow().good.clone()?)
}

#[derive(Clone)]
pub struct Objections(mpsc::Sender<Objection>);

impl Objections {
    /// One that finds the queue full is found again at the next attempt.
    pub fn raise(&self, objection: Objection) {
        let _queue_is_full = self.0.try_send(objection);
    }
}
