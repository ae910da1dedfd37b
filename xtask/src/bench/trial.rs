//! One fault, and the outage that it causes.

use std::convert::Infallible;
use std::fs;
use std::ops::Range;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use howdah_chaos::cluster::PATIENCE_SECONDS;
use howdah_chaos::workload::{History, Style, Writer};
use howdah_lab::api::{Kind, Object};
use howdah_lab::host::volumes::Mishap;
use howdah_lab::machine::Lab;
use howdah_lab::moment::Moment;
use howdah_lab::topology::Host;
use howdah_lab::wait::until;
use tokio::time::{sleep, timeout};

use super::log_folder;
use super::steps::Line;
use super::subject::{Roles, Subject};

/// kube-proxy applies at most one change a second, so a fault sooner after a rejoin would pay for that too.
const QUIET: Duration = Duration::from_secs(1);
const API_POLL: Duration = Duration::from_millis(500);
/// An API server that takes longer over a read is out.
const API_DEADLINE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    NodeLost,
    PostgresKilled,
    Switchover,
    PodDeleted,
    /// The node of the primary and of one standby.
    ZoneLost,
    DiskHung,
    DiskCrawling,
    /// So many percent of the packets that the primary's node sends, and of those that it is sent.
    PacketsLost(u8, u8),
}

impl Fault {
    fn cuts_power(self) -> bool {
        matches!(self, Self::NodeLost | Self::ZoneLost)
    }

    /// The primary may go on acknowledging a commit now and then.
    fn is_grey(self) -> bool {
        matches!(self, Self::DiskHung | Self::DiskCrawling | Self::PacketsLost(..))
    }
}

#[derive(Clone, Debug)]
pub struct Outage {
    /// From the last acknowledged commit before it to the first one after. A grey fault counts from its start to the
    /// next primary's first commit.
    pub gap: Range<Moment>,
    pub api_was_out: bool,
    /// How many acknowledged commits were lost.
    pub lost: usize,
    /// The pods' logs from the fault on, in order of time.
    pub log: Vec<Line>,
}

impl Outage {
    pub fn seconds(&self) -> f64 {
        self.gap.end.since(self.gap.start).as_secs_f64()
    }
}

/// Shares of a period, from `start`. However many are taken, they lie evenly over it.
pub fn phases(start: f64) -> impl Iterator<Item = f64> {
    let golden_ratio = (1.0 + 5_f64.sqrt()) / 2.0;
    std::iter::successors(Some(start), move |phase| Some((phase + golden_ratio).fract()))
}

/// Strikes the primaries of some clusters at once, `phase` of the way through their timers, and waits until they are
/// whole again. Returns each cluster's outage.
pub async fn run<S: Subject>(group: &[&S], fault: Fault, phase: f64) -> Result<Vec<Outage>> {
    let lab = &group.first().context("there is no cluster to strike")?.namespace().lab;
    let roles = gather(group, fault).await?;
    let period = group.iter().map(|subject| subject.period()).max().unwrap_or_default();
    let prepare = async |subject: &S, roles: &Roles| {
        let writer = subject.database().await?.start_writing(Style::Reconnecting).await?;
        anyhow::Ok((writer, subject.postmaster(&roles.primary).await?))
    };
    let prepared = try_join_all(group.iter().zip(&roles).map(|(subject, roles)| prepare(subject, roles)));
    let (prepared, ()) = tokio::join!(prepared, sleep(QUIET));
    let prepared = prepared?;
    sleep(period.mul_f64(phase)).await;

    let (struck, mut lapses) = (Moment::now(), Vec::new());
    let node = roles[0].primary.node;
    let recovery = async {
        if fault.cuts_power() {
            lab.power_off(&[node]).await?;
        }
        let each = group.iter().zip(&roles).zip(&prepared);
        try_join_all(each.map(|((subject, roles), (writer, pid))| strike(*subject, fault, roles, writer, *pid)))
            .await?;
        if fault.cuts_power() {
            lab.power_on(&[node]).await?;
        } else if fault.is_grey() {
            tokio::try_join!(lab.thaw(node), lab.heal())?;
        }
        try_join_all(group.iter().map(|subject| subject.whole())).await
    };
    let after = tokio::select! {
        after = recovery => after?,
        never = watch_api(lab, &mut lapses) => match never {},
    };

    let mut outages = Vec::new();
    for (((subject, before), after), (writer, _)) in group.iter().zip(roles).zip(after).zip(prepared) {
        // A killed postgres may just be started again.
        let moved = after.primary.pod != before.primary.pod;
        ensure!(moved || fault == Fault::PostgresKilled, "nobody took over from {}", before.primary.pod);
        let ledger = writer.stop().await?;
        let succeeded = ledger.history.new_timeline_at(struck).filter(|_| fault.is_grey());
        let gap = succeeded.map_or_else(|| longest_gap(&ledger.history, struck), |at| Ok(struck..at))?;
        let (lost, log) = tokio::try_join!(ledger.lost(), logs(*subject, struck))?;
        outages.push(Outage { api_was_out: overlaps(&gap, &lapses), gap, lost: lost.len(), log });
    }
    Ok(outages)
}

/// Moves every primary to the node of the first, so that one power cut strikes them all.
async fn gather<S: Subject>(group: &[&S], fault: Fault) -> Result<Vec<Roles>> {
    let mut gathered = Vec::new();
    let mut node: Option<Host> = None;
    for subject in group {
        let mut roles = subject.whole().await?;
        let nodes = || roles.standbys.iter().chain([&roles.primary]).map(|instance| instance.node).rev();
        let crowded = nodes().find(|node| fault == Fault::ZoneLost && nodes().filter(|it| it == node).count() > 1);
        let node = *node.get_or_insert(crowded.unwrap_or(roles.primary.node));
        if let Some(candidate) = roles.standbys.iter().find(|it| it.node == node && roles.primary.node != node) {
            subject.switch_over(&roles.primary, candidate).await?;
            roles = until(&format!("{} to lead", candidate.pod), PATIENCE_SECONDS, || async {
                let roles = subject.whole().await?;
                ensure!(roles.primary.node == node, "{} does", roles.primary.pod);
                Ok(roles)
            })
            .await?;
        }
        gathered.push(roles);
    }
    Ok(gathered)
}

/// Causes a fault, unless it is the whole node's, and waits until writes work again. Until then it asks nothing of
/// the cluster, which would take CPU from the failover.
async fn strike(subject: &impl Subject, fault: Fault, roles: &Roles, writer: &Writer, postmaster: u32) -> Result<()> {
    let (namespace, primary) = (subject.namespace(), &roles.primary);
    let old_pod = match fault {
        Fault::NodeLost | Fault::ZoneLost => return writer.wait_for_writes().await,
        Fault::DiskHung | Fault::DiskCrawling | Fault::PacketsLost(..) => {
            let struck = Moment::now();
            match fault {
                Fault::PacketsLost(sent, received) => namespace.lab.lose_packets(primary.node, sent, received).await?,
                Fault::DiskHung => subject.afflict(primary, Mishap::Hang).await?,
                _ => subject.afflict(primary, Mishap::Crawl).await?,
            }
            return writer.wait_for_successor(struck).await;
        }
        Fault::PostgresKilled => {
            namespace.lab.exec(primary.node, &format!("kill -KILL {postmaster}")).done().await?;
            None
        }
        Fault::Switchover => {
            subject.switch_over(primary, roles.standby()?).await?;
            None
        }
        Fault::PodDeleted => {
            let pod = namespace.api.get(Kind::POD, &primary.pod).await?;
            namespace.api.delete(Kind::POD, &primary.pod).await?;
            Some(pod)
        }
    };
    // Commits go on for a moment after each of these, so writes alone do not show a recovery.
    writer.wait_for_error().await?;
    writer.wait_for_writes().await?;
    let Some(old) = old_pod else { return Ok(()) };
    until(&format!("a new pod {}", primary.pod), PATIENCE_SECONDS, || async {
        ensure!(namespace.api.get(Kind::POD, &primary.pod).await?.uid() != old.uid(), "the old one is still there");
        Ok(())
    })
    .await
}

/// Notes the times in which the API server does not answer.
async fn watch_api(lab: &Lab, lapses: &mut Vec<Range<Moment>>) -> Infallible {
    let mut answered = Moment::now();
    loop {
        match timeout(API_DEADLINE, lab.api.get(Kind::NAMESPACE, "default")).await {
            Ok(Ok(_)) => answered = Moment::now(),
            Ok(Err(_)) | Err(_) => lapses.push(answered..Moment::now()),
        }
        sleep(API_POLL).await;
    }
}

fn overlaps(gap: &Range<Moment>, lapses: &[Range<Moment>]) -> bool {
    lapses.iter().any(|lapse| lapse.start < gap.end && gap.start < lapse.end)
}

/// The longest gap between acknowledged commits that ends after `from`.
pub fn longest_gap(history: &History, from: Moment) -> Result<Range<Moment>> {
    let gaps = history.gaps(Duration::from_micros(1)).into_iter().filter(|(_, end)| *end > from);
    let longest = gaps.max_by_key(|(start, end)| end.since(*start));
    let (start, end) = longest.with_context(|| format!("no commit was acknowledged after the fault: {history}"))?;
    Ok(start..end)
}

/// In [`log_folder`], with times counted from the start of the gap.
pub fn keep_log(name: &str, gap: &Range<Moment>, log: &[Line]) -> Result<()> {
    let head = format!("Commits stopped at +0.000, and went on at {:+.3}.\n", gap.end.since(gap.start).as_secs_f64());
    let lines: String = log.iter().map(|line| line.show(gap.start) + "\n").collect();
    fs::create_dir_all(log_folder())?;
    Ok(fs::write(log_folder().join(format!("{name}.log")), head + &lines)?)
}

/// A container that has been replaced takes its log with it.
pub async fn logs(subject: &impl Subject, from: Moment) -> Result<Vec<Line>> {
    let since = format!("--since={}s", Moment::now().since(from).as_secs() + 5);
    let read = || {
        let logs = subject.namespace().kubectl().words("logs --all-containers --prefix --timestamps --tail=-1");
        logs.args([&since, "--selector", &subject.selector()]).output()
    };
    let text = until("the pods' logs", 60, read).await?;
    let lines = text.lines().filter_map(Line::parse);
    let mut lines: Vec<_> = lines.filter(|line| line.at >= from).collect();
    lines.sort_by_key(|line| line.at);
    Ok(lines)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bench::moment;
    use howdah_chaos::workload::Event;

    fn span(from: u64, to: u64) -> Range<Moment> {
        moment(from).unwrap()..moment(to).unwrap()
    }

    #[test]
    fn the_gap_is_the_longest_that_ends_after_the_fault() {
        let mut history = History::default();
        for value in [10, 900, 910, 1400, 1410, 1700] {
            let at = moment(value).unwrap();
            history.add(Event::Acknowledged { value, began: at, at, timeline: 1 });
        }
        let gap = |from| longest_gap(&history, moment(from).unwrap()).ok();
        assert_eq!(gap(905), Some(span(910, 1400)));
        assert_eq!(gap(1399), Some(span(910, 1400)));
        assert_eq!(gap(1700), None);
    }

    #[test]
    fn only_an_api_outage_that_overlaps_sets_a_run_apart() {
        assert!(!overlaps(&span(10, 20), &[span(0, 10), span(20, 30)]));
        for lapse in [span(0, 11), span(12, 13), span(19, 30), span(0, 30)] {
            assert!(overlaps(&span(10, 20), &[span(0, 1), lapse]));
        }
    }

    #[test]
    fn ten_faults_leave_no_fifth_of_a_period_out() {
        for start in [0.0, 0.37, 0.99] {
            let fifths: Vec<_> = phases(start).take(10).map(|phase| (phase * 5.0) as u32).collect();
            assert!((0..5).all(|fifth| fifths.contains(&fifth)), "{fifths:?}");
        }
    }
}
