//! What a manager's own processes cost while nothing happens.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use futures::future::try_join_all;
use howdah_lab::process::Run;
use tokio::time::sleep;

use super::subject::{Instance, Subject};

/// Linux reports CPU time in hundredths of a second.
const MILLIS_PER_TICK: f64 = 10.0;
/// An agent looks more often for a moment after any change.
const CALM: Duration = Duration::from_secs(2);

/// One process's cost.
#[derive(Clone, Copy, Debug)]
pub struct Cost {
    pub process: &'static str,
    pub mebibytes: f64,
    pub millicores: f64,
}

#[derive(Debug, PartialEq, Eq)]
struct Reading {
    ticks: u64,
    resident_kibibytes: u64,
}

/// The costs in the primary's pod, and in a standby's.
pub async fn measure(subject: &impl Subject, window: Duration) -> Result<[Vec<Cost>; 2]> {
    let roles = subject.whole().await?;
    sleep(CALM).await;
    let costs = async |instance: &Instance| {
        let (lab, processes) = (&subject.namespace().lab, subject.processes(instance).await?);
        let on_node = |line: &str| lab.exec(instance.node, line);
        try_join_all(processes.into_iter().map(|(name, pid)| watch(on_node, name, pid, window))).await
    };
    Ok(tokio::try_join!(costs(&roles.primary), costs(roles.standby()?))?.into())
}

/// `run` makes a command for the host of the process.
pub async fn watch(run: impl Fn(&str) -> Run, process: &'static str, pid: u32, window: Duration) -> Result<Cost> {
    let read = async || {
        let text = run(&format!("cat /proc/{pid}/stat /proc/{pid}/status")).output().await?;
        let reading = parse(&text).with_context(|| format!("cannot read the usage of the {process}: {text}"))?;
        anyhow::Ok((reading, Instant::now()))
    };
    let (before, began) = read().await?;
    sleep(window).await;
    let (after, ended) = read().await?;
    Ok(Cost {
        process,
        mebibytes: before.resident_kibibytes.max(after.resident_kibibytes) as f64 / 1024.0,
        millicores: after.ticks.saturating_sub(before.ticks) as f64 * MILLIS_PER_TICK / (ended - began).as_secs_f64(),
    })
}

/// Reads a process's `stat` followed by its `status`. Its time includes that of children that have ended.
fn parse(text: &str) -> Option<Reading> {
    let (_, after_name) = text.lines().next()?.rsplit_once(')')?;
    let times = after_name.split_whitespace().skip(11).take(4);
    let resident = text.lines().find_map(|line| line.strip_prefix("VmRSS:"))?;
    Some(Reading {
        ticks: times.map(|ticks| ticks.parse::<u64>().ok()).sum::<Option<_>>()?,
        resident_kibibytes: resident.split_whitespace().next()?.parse().ok()?,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn user_and_system_time_are_summed_whatever_the_name() {
        let stat = "71 (a) b) S 1 71 71 0 -1 4194560 900 0 7 0 1 20 300 4000 20 0 3 0 5150 9000000 1500";
        let reading = parse(&format!("{stat}\nVmHWM:\t    9000 kB\nVmRSS:\t    6144 kB\n"));
        assert_eq!(reading, Some(Reading { ticks: 4321, resident_kibibytes: 6144 }));
        assert_eq!(parse(stat), None, "a zombie has no resident memory to report");
    }
}
