//! Finds the parameters that wait for a restart, and has postgres restarted when it is this instance's turn.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use howdah_contract::config::Tuning;
use howdah_contract::report::Loaded;
use howdah_proto::Phase;
use howdah_quorum::{Epoch, Request, StartAs};
use tokio::time::{sleep, timeout};

use super::launch::Launch;
use super::matched::{Levels, is_matched};
use super::{AFTERMATH, CHECKPOINT_DEADLINE, DEADLINE, Postgres, check, conf, sql};
use crate::config::Objection;
use crate::net::server::{Outlook, Outlooks};

const RELOAD: Duration = Duration::from_millis(100);
const PERIOD: Duration = Duration::from_secs(1);
const STATE: &str =
    "SELECT current_setting($1, true), ARRAY(SELECT lower(name) FROM pg_settings WHERE pending_restart)";

/// Of a server that answers.
#[derive(Clone, Copy, PartialEq)]
struct Post {
    role: StartAs,
    epoch: Epoch,
    /// The primary is another cluster's, whose parameters change unannounced.
    is_replica: bool,
}

fn post(outlook: &Option<Outlook>) -> Option<Post> {
    let outlook = outlook.as_ref()?;
    let record = outlook.report.record.as_ref()?;
    let role = match outlook.status.phase() {
        Phase::Opening | Phase::Serving | Phase::Blocked => StartAs::Primary,
        Phase::Detached | Phase::Streaming => StartAs::Standby,
        _ => return None,
    };
    let is_replica = record.replica.is_some();
    Some(Post { role: if is_replica { StartAs::Standby } else { role }, epoch: record.epoch, is_replica })
}

pub async fn keep(postgres: Arc<Postgres>, mut outlooks: Outlooks) -> Result<()> {
    let mut states = postgres.runner.states();
    // A standby that has been outrun unnoticed turns unready in time.
    let stage = |it: &Option<Outlook>| (post(it), it.as_ref().is_some_and(|it| it.status.ready));
    loop {
        let (now, pid) = (stage(&outlooks.borrow()), postgres.runner.postgres_pid());
        let follow = async {
            let (Some(post), Some(pid)) = (now.0, pid) else { return std::future::pending().await };
            sleep(AFTERMATH).await;
            follow(&postgres, post, pid).await
        };
        tokio::select! {
            result = follow => result?,
            changed = async { outlooks.wait_for(|it| stage(it) != now).await.map(drop) } => changed?,
            changed = async { states.wait_for(|it| it.as_ref().and_then(|it| it.postgres_pid) != pid).await.map(drop) } => changed?,
        }
        postgres.loaded.send_replace(None);
    }
}

/// For as long as one postgres has one post.
async fn follow(postgres: &Postgres, Post { role, epoch, is_replica }: Post, pid: u32) -> Result<()> {
    let mut configuration = postgres.configuration.clone();
    let turn = Request { instance: postgres.pod.instance.clone(), epoch }.to_string();
    let mut pause = Duration::ZERO;
    loop {
        let has_turn = configuration.borrow_and_update().latest.restart.as_ref() == Some(&turn);
        match timeout(DEADLINE, look(postgres, role)).await.map_err(Into::into).flatten() {
            Ok(Some(Finding { mut loaded, is_outrun })) => {
                loaded.primary_first &= !is_replica;
                let is_due = has_turn && !loaded.pending.is_empty();
                // On a standby, these follow the WAL.
                let may_change = loaded.primary_first || loaded.pending.iter().any(|name| is_matched(name));
                postgres.loaded.send_replace(Some(loaded));
                if is_due {
                    // Clients are served meanwhile, and the checkpoint that shuts down then has little to write.
                    let _only_slower_without = timeout(CHECKPOINT_DEADLINE, sql::checkpoint(&postgres.layout)).await;
                }
                if is_outrun || is_due && configuration.borrow().latest.restart.as_ref() == Some(&turn) {
                    tracing::info!("restarting postgres for its parameters");
                    postgres.restarting.send_replace(Some(pid));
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
async fn look(postgres: &Postgres, role: StartAs) -> Result<Option<Finding>> {
    let Ok((config, _)) = postgres.config() else { return Ok(None) };
    let (layout, tuning) = (&postgres.layout, &config.tuning);
    let launch = postgres.launches.last().context("it is not known what postgres was started with")?;
    let row = sql::connect(layout).await?.query_one(STATE, &[&conf::REVISION]).await?;
    if row.try_get::<_, Option<&str>>(0)? != Some(&tuning.revision) {
        return Ok(None);
    }
    let bad_rule = if tuning.hba.is_empty() { None } else { sql::bad_hba_rule(layout).await? };
    if let Some(bad) = bad_rule.or(check::sessions(layout, tuning).await) {
        postgres.object(Objection::ToTuning(tuning.clone(), bad));
        return Ok(None);
    }
    let floor = match role {
        StartAs::Standby => Levels::recorded(&postgres.runner, layout).await?,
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
