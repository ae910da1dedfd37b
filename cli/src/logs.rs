//! `logs`.

use std::collections::BTreeMap;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures::future::join_all;
use howdah_crds::names;
use howdah_crds::status::Phase;
use jiff::Timestamp;
use serde::Serialize;
use serde_json::{Map, Value};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::task::JoinSet;

use crate::kubectl::{Kubectl, Object, period};
use crate::output::{Format, note, print, printable};
use crate::program::Program;
use crate::snapshot::Snapshot;
use crate::subject;

pub const CONTAINERS: [&str; 3] = ["agent", "postgres", "old-postgres"];
const POOLER: &str = "pgbouncer";
/// How often `--follow` looks for containers that have started.
const LOOK: Duration = Duration::from_secs(3);
const MOST_FAILURES: usize = 20;
/// For the log of an instance that does not answer, whose node may be dead.
const SHORT_DEADLINE: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct Logs {
    #[command(flatten)]
    subject: subject::Instance,
    /// Go on printing, also through restarts and from new instances
    #[arg(short, long)]
    follow: bool,
    /// Only this one, such as postgres, agent or pgbouncer
    #[arg(short, long, value_parser = subject::name)]
    container: Option<String>,
    /// Lines of each container, or -1 for all [default: 50, or all with --since]
    #[arg(long, value_name = "LINES", allow_negative_numbers = true)]
    tail: Option<i64>,
    /// Only what is newer than this, such as 10m
    #[arg(long, value_name = "PERIOD", value_parser = period)]
    since: Option<Duration>,
    /// From before the container's last restart
    #[arg(short, long, conflicts_with = "follow")]
    previous: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Source {
    /// Or the pod of a pooler.
    pub instance: String,
    #[serde(skip)]
    pod: String,
    pub container: String,
}

impl Source {
    pub fn command(&self, kubectl: &Kubectl) -> Program {
        kubectl.command(["logs", &self.pod, "--timestamps", &format!("--container={}", self.container)])
    }
}

#[derive(Serialize)]
pub struct Entry {
    pub timestamp: Timestamp,
    #[serde(flatten)]
    source: Source,
    #[serde(flatten)]
    pub fields: Map<String, Value>,
}

impl Entry {
    /// From a line of `kubectl logs --timestamps`.
    pub fn parse(source: &Source, line: &str) -> Option<Self> {
        let (time, text) = line.split_once(' ')?;
        let plain = |_| Map::from_iter([("message".to_owned(), text.into())]);
        let mut fields: Map<String, Value> = serde_json::from_str(text).unwrap_or_else(plain);
        fields.retain(|name, _| !["timestamp", "instance", "container"].contains(&name.as_str()));
        Some(Self { timestamp: time.parse().ok()?, source: source.clone(), fields })
    }

    pub fn field(&self, name: &str) -> &str {
        self.fields.get(name).and_then(Value::as_str).unwrap_or_default()
    }

    pub fn text(&self) -> String {
        let level = Some(self.field("severity")).filter(|severity| !severity.is_empty()).unwrap_or(self.field("level"));
        let is_detail = |(name, value): &(&String, &Value)| {
            !["level", "severity", "message", "target"].contains(&name.as_str()) && *value != "00000"
        };
        let shown = |(name, value): (&String, &Value)| match value {
            Value::String(text) => format!(" {name}={text}"),
            other => format!(" {name}={other}"),
        };
        let details: String = self.fields.iter().filter(is_detail).map(shown).collect();
        let (Source { instance, container, .. }, message) =
            (&self.source, self.field("message").replace('\n', "\n    "));
        format!("{:.3} {instance} {container:8} {level:5} {message} {details}", self.timestamp).trim_end().to_owned()
    }

    fn print(&self, format: Format) -> Result<()> {
        match format {
            Format::Text => print(printable(&self.text())),
            Format::Json => print(serde_json::to_string(self)?),
            Format::Yaml => print(format!("---\n{}", format.render(self, "")?.trim_end())),
        }
    }
}

/// The containers with one of these names whose status passes the test.
pub fn sources(snapshot: &Snapshot, containers: &[&str], test: impl Fn(&Value) -> bool) -> Vec<Source> {
    let mut sources = Vec::new();
    let instances = snapshot.instances().into_iter().filter_map(|instance| Some((instance, snapshot.pod(instance)?)));
    let is_pooler = |pod: &&Value| pod.name().starts_with(&format!("{}-", names::pooler(&snapshot.name)));
    for (instance, pod) in instances.chain(snapshot.all("Pod").filter(is_pooler).map(|pod| (pod.name(), pod))) {
        let statuses = pod.items("/status/initContainerStatuses").iter().chain(pod.items("/status/containerStatuses"));
        let names = statuses
            .filter(|status| test(status))
            .map(|status| status.text("/name"))
            .filter(|name| containers.contains(name));
        sources.extend(names.map(|name| Source {
            instance: instance.to_owned(),
            pod: pod.name().to_owned(),
            container: name.to_owned(),
        }));
    }
    sources
}

pub fn has_restarted(status: &Value) -> bool {
    status["lastState"]["terminated"].is_object()
}

pub fn has_started(status: &Value) -> bool {
    !status["state"]["waiting"].is_object() || has_restarted(status)
}

impl Logs {
    pub async fn run(&self, kubectl: &Kubectl, format: Format) -> Result<()> {
        let (snapshot, named) = self.subject.find(kubectl).await?;
        let containers = self.container.as_deref().map_or([&CONTAINERS[..], &[POOLER]].concat(), |name| vec![name]);
        let chosen = |snapshot: &Snapshot, test: fn(&Value) -> bool| {
            let mut all = sources(snapshot, &containers, test);
            all.retain(|source| named.as_ref().is_none_or(|named| *named == source.instance));
            all
        };
        let first = chosen(&snapshot, if self.previous { has_restarted } else { has_started });
        let lacking = if self.previous { "restarted" } else { "started" };
        ensure!(self.follow || !first.is_empty(), "there is no such log, because no such container has {lacking}");

        let began = Timestamp::now();
        let entries = self.backlog(kubectl, &snapshot, &first).await?;
        entries.iter().try_for_each(|entry| entry.print(format))?;
        if !self.follow {
            return Ok(());
        }
        let mut printed: BTreeMap<Source, Timestamp> =
            entries.into_iter().map(|entry| (entry.source, entry.timestamp)).collect();
        let (mut streams, mut open, mut failures) = (JoinSet::new(), Vec::new(), 0);
        loop {
            while let Some(ended) = streams.try_join_next() {
                let (source, last): (Source, Result<Timestamp>) = ended?;
                open.retain(|other| *other != source);
                printed.insert(source, last?);
            }
            match snapshot.again(kubectl).await {
                Ok(now) => {
                    failures = 0;
                    for source in chosen(&now, |status| status["state"]["running"].is_object()) {
                        if !open.contains(&source) {
                            let after = printed.get(&source).copied().unwrap_or(began);
                            open.push(source.clone());
                            let command = source.command(kubectl);
                            streams
                                .spawn(async move { (source.clone(), stream(command, &source, after, format).await) });
                        }
                    }
                }
                Err(error) if failures == MOST_FAILURES => return Err(error),
                Err(_) => failures += 1,
            }
            tokio::time::sleep(LOOK).await;
        }
    }

    async fn backlog(&self, kubectl: &Kubectl, snapshot: &Snapshot, sources: &[Source]) -> Result<Vec<Entry>> {
        let tail = self.tail.unwrap_or(if self.since.is_some() { -1 } else { 50 });
        let mut flags = vec![format!("--tail={tail}"), format!("--previous={}", self.previous)];
        flags.extend(self.since.map(|since| format!("--since={}s", since.as_secs().max(1))));
        let read = async |source: &Source| {
            let command = source.command(kubectl).args(&flags);
            let is_silent = snapshot.reported(&source.instance).is_some_and(|reported| reported.phase == Phase::Silent);
            let hurries = is_silent && kubectl.request_timeout.is_none();
            if hurries { command.within(SHORT_DEADLINE) } else { command }.output().await
        };
        let texts = join_all(sources.iter().map(read)).await;
        let (mut entries, all_failed) = (Vec::new(), texts.iter().all(Result::is_err));
        for (source, text) in sources.iter().zip(texts) {
            match text.with_context(|| format!("cannot read the log of {} in {}", source.container, source.instance)) {
                Ok(text) => entries.extend(text.lines().filter_map(|line| Entry::parse(source, line))),
                Err(error) if all_failed => return Err(error),
                Err(error) => note(format!("Warning: {error:#}")),
            }
        }
        entries.sort_by_key(|entry| entry.timestamp);
        Ok(entries)
    }
}

/// Prints what is newer than `after` until the container ends, and returns the time of the last line.
async fn stream(command: Program, source: &Source, after: Timestamp, format: Format) -> Result<Timestamp> {
    let command = command.args(["--follow".to_owned(), format!("--since-time={after:.0}")]);
    let mut child = command.spawn(Stdio::null(), Stdio::piped(), Stdio::null())?;
    let mut lines = BufReader::new(child.stdout.take().context("kubectl has no output")?).split(b'\n');
    let mut last = after;
    while let Some(line) = lines.next_segment().await? {
        if let Some(entry) =
            Entry::parse(source, &String::from_utf8_lossy(&line)).filter(|entry| entry.timestamp > after)
        {
            entry.print(format)?;
            last = last.max(entry.timestamp);
        }
    }
    Ok(last)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kind_of_line_is_readable() {
        let source = Source { instance: "shop-1".into(), pod: String::new(), container: "postgres".into() };
        let cases = [
            (
                r#"{"timestamp":"x","level":"INFO","severity":"STATEMENT","message":"select\n1","pid":7,"user":"app"}"#,
                "STATEMENT select\n    1  pid=7 user=app",
            ),
            (r#"{"level":"WARN","message":"slow","sqlstate":"00000","target":"postgres"}"#, "WARN  slow"),
            ("thread 'main' panicked", "      thread 'main' panicked"),
        ];
        for (line, expected) in cases {
            let entry = Entry::parse(&source, &format!("2030-01-01T00:00:00.123456789Z {line}")).unwrap();
            assert_eq!(entry.text(), format!("2030-01-01T00:00:00.123Z shop-1 postgres {expected}"));
        }
    }
}
