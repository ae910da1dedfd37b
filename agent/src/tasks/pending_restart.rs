//! Finds the parameters that wait for a restart, and has postgres restarted when the operator asks.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use howdah_contract::config::Tuning;
use howdah_contract::report::Loaded;
use howdah_proto::Phase;
use howdah_quorum::{Epoch, Request, StartAs};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::config::{Configuration, Objection, Objections, usable};
use crate::postgres::launch::{Launch, Launches};
use crate::postgres::matched::{Levels, is_matched};
use crate::postgres::{AFTERMATH, CHECKPOINT_DEADLINE, DEADLINE, check, conf, sql};
use crate::runner::client::Runner;
use crate::state::status::{AgentStatus, StatusWatch};
use crate::{Layout, Pod};

const RELOAD: Duration = Duration::from_millis(100);
const PERIOD: Duration = Duration::from_secs(1);
const STATE: &str =
    "SELECT current_setting($1, true), ARRAY(SELECT lower(name) FROM pg_settings WHERE pending_restart)";

/// Of a server that answers.
#[derive(Clone, Copy, PartialEq)]
struct Serving {
    role: StartAs,
    epoch: Epoch,
    /// The primary is another cluster's, whose parameters change unannounced.
    is_replica: bool,
}

fn serving(agent: &Option<AgentStatus>) -> Option<Serving> {
    let agent = agent.as_ref()?;
    let record = agent.report.record.as_ref()?;
    let role = match agent.status.phase() {
        Phase::Opening | Phase::Serving | Phase::Blocked => StartAs::Primary,
        Phase::Detached | Phase::Streaming => StartAs::Standby,
        _ => return None,
    };
    let is_replica = record.replica.is_some();
    Some(Serving { role: if is_replica { StartAs::Standby } else { role }, epoch: record.epoch, is_replica })
}

pub struct Restarter {
    pub pod: Pod,
    pub layout: Arc<Layout>,
    pub runner: Runner,
    pub configuration: watch::Receiver<Configuration>,
    pub launches: Arc<Launches>,
    pub objections: Objections,
    pub loaded: watch::Sender<Option<Loaded>>,
    pub restarting: watch::Sender<Option<u32>>,
}

pub async fn keep(restarter: Restarter, mut statuses: StatusWatch) -> Result<()> {
    let mut states = restarter.runner.states();
    // A standby that has been outrun unnoticed turns unready in time.
    let stage = |known: &Option<AgentStatus>| (serving(known), known.as_ref().is_some_and(|agent| agent.status.ready));
    loop {
        let (now, pid) = (stage(&statuses.borrow()), restarter.runner.postgres_pid());
        let follow = async {
            let (Some(serving), Some(pid)) = (now.0, pid) else { return std::future::pending().await };
            sleep(AFTERMATH).await;
            follow(&restarter, serving, pid).await
        };
        tokio::select! {
            result = follow => result?,
            changed = async { statuses.wait_for(|agent| stage(agent) != now).await.map(drop) } => changed?,
            changed = async { states.wait_for(|known| known.as_ref().and_then(|state| state.postgres_pid) != pid).await.map(drop) } => changed?,
        }
        restarter.loaded.send_replace(None);
    }
}

/// For as long as one postgres has one role in one epoch.
async fn follow(restarter: &Restarter, Serving { role, epoch, is_replica }: Serving, pid: u32) -> Result<()> {
    let mut configuration = restarter.configuration.clone();
    let request = Request { instance: restarter.pod.instance.clone(), epoch }.to_string();
    let mut pause = Duration::ZERO;
    loop {
        let is_asked = configuration.borrow_and_update().latest.restart.as_ref() == Some(&request);
        match timeout(DEADLINE, look(restarter, role)).await.map_err(Into::into).flatten() {
            Ok(Some(Finding { mut loaded, is_outrun })) => {
                loaded.primary_first &= !is_replica;
                let is_due = is_asked && !loaded.pending.is_empty();
                // On a standby, these follow the WAL.
                let may_change = loaded.primary_first || loaded.pending.iter().any(|name| is_matched(name));
                restarter.loaded.send_replace(Some(loaded));
                if is_due {
                    // Clients are served meanwhile, and the checkpoint that shuts down then has little to write.
                    let _only_slower_without = timeout(CHECKPOINT_DEADLINE, sql::checkpoint(&restarter.layout)).await;
                }
                if is_outrun || is_due && configuration.borrow().latest.restart.as_ref() == Some(&request) {
                    tracing::info!("restarting postgres for its parameters");
                    restarter.restarting.send_replace(Some(pid));
                    return std::future::pending().await;
                }
                let rest = if is_replica { PERIOD * 15 } else { Duration::MAX };
                pause = if may_change && role == StartAs::Standby { PERIOD } else { rest };
            }
            Ok(None) => pause = if pause > PERIOD * 8 { RELOAD } else { (pause * 2).clamp(RELOAD, PERIOD * 8) },
            Err(error) => {
                tracing::warn!("cannot tell which parameters wait for a restart: {error:#}");
                pause = DEADLINE;
            }
        }
        if let Ok(changed) = timeout(pause, configuration.changed()).await {
            changed?;
            pause = Duration::ZERO;
        }
    }
}

#[derive(Debug, PartialEq)]
struct Finding {
    loaded: Loaded,
    /// The primary has more of a matched parameter than this standby, which stops replaying until it restarts.
    is_outrun: bool,
}

/// None until the server has loaded a tuning that works.
async fn look(restarter: &Restarter, role: StartAs) -> Result<Option<Finding>> {
    let Ok((config, _)) = usable(&restarter.configuration) else { return Ok(None) };
    let (layout, tuning) = (&restarter.layout, &config.tuning);
    let launch = restarter.launches.last().context("it is not known what postgres was started with")?;
    let row = sql::connect(layout).await?.query_one(STATE, &[&conf::REVISION]).await?;
    if row.try_get::<_, Option<&str>>(0)? != Some(&tuning.revision) {
        return Ok(None);
    }
    let bad_rule = if tuning.hba.is_empty() { None } else { sql::bad_hba_rule(layout).await? };
    if let Some(bad) = bad_rule.or(check::sessions(layout, tuning).await) {
        restarter.objections.raise(Objection::ToTuning(tuning.clone(), bad));
        return Ok(None);
    }
    let floor = match role {
        StartAs::Standby => Levels::recorded(&restarter.runner, layout).await?,
        StartAs::Primary => Levels::default(),
    };
    Ok(Some(compare(&launch, tuning, floor, row.try_get(1)?)))
}

/// PostgreSQL's own flag knows which parameters need a restart and which values are equal, but it stays set when an
/// added parameter is removed again. It also covers Howdah's own, for which an upgrade must restart nothing.
fn compare(launch: &Launch, tuning: &Tuning, floor: Levels, flagged: Vec<String>) -> Finding {
    let wanted = Levels::wanted(tuning);
    let differs =
        |name: &String| !is_matched(name) && launch.tuning.parameters.get(name) != tuning.parameters.get(name);
    let mut pending: BTreeSet<String> = flagged.into_iter().filter(differs).collect();
    pending.extend(wanted.at_least(floor).unlike(launch.levels).map(|(name, _)| name.to_owned()));
    let primary_first = !wanted.covers(if floor == Levels::default() { launch.levels } else { floor });
    Finding {
        loaded: Loaded { revision: tuning.revision.clone(), pending: pending.into_iter().collect(), primary_first },
        is_outrun: !launch.levels.covers(floor),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tuning(text: &str) -> Tuning {
        let pairs = text.split_whitespace().filter_map(|pair| pair.split_once('='));
        let parameters = pairs.map(|(name, value)| (name.to_owned(), value.to_owned())).collect();
        Tuning { parameters, ..Tuning::default() }
    }

    #[test]
    fn a_restart_is_pending_only_where_it_would_change_something() {
        let (more, less) = ("max_connections=200", "max_connections=50");
        // What it started with, the spec, the primary's values on a standby, and PostgreSQL's flag.
        let cases = [
            ("", "shared_buffers=1GB work_mem=1MB", None, "shared_buffers", "shared_buffers"),
            ("shared_buffers=1024MB", "shared_buffers=1GB", None, "", ""),
            ("", "", None, "shared_buffers", ""),
            ("", more, None, "max_connections", "max_connections"),
            ("", more, Some(""), "max_connections", "max_connections"),
            ("", more, Some(more), "max_connections", "max_connections outrun"),
            ("", less, None, "max_connections", "max_connections primary-first"),
            ("", less, Some(""), "max_connections", "primary-first"),
            ("", less, Some(less), "max_connections", "max_connections"),
        ];
        for (started, spec, primary, flagged, expected) in cases {
            let launch = Launch::after(None, &tuning(started), Levels::wanted(&tuning(started)));
            let floor = primary.map(|text| Levels::wanted(&tuning(text))).unwrap_or_default();
            let found = compare(&launch, &tuning(spec), floor, flagged.split_whitespace().map(Into::into).collect());
            let mut words = found.loaded.pending;
            words.extend(found.loaded.primary_first.then(|| "primary-first".to_owned()));
            words.extend(found.is_outrun.then(|| "outrun".to_owned()));
            assert_eq!(words.join(" "), expected, "{started:?} to {spec:?} under {primary:?}");
        }
    }
}
