//! `report`.

mod redact;

use std::fs::OpenOptions;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use futures::future::LocalBoxFuture;
use futures::{FutureExt, StreamExt, stream};
use howdah_crds::names;
use jiff::Timestamp;
use serde_json::{Value, json};

use self::redact::Redactor;
use crate::doctor::{self, Limits};
use crate::kubectl::{BACKUPS, Kubectl, Object, RESTORES};
use crate::logs::{self, CONTAINERS};
use crate::output::{Format, note};
use crate::program::Program;
use crate::snapshot::Snapshot;
use crate::sql::Server;
use crate::status::{self, settings};
use crate::{psql, subject};

/// Beside those of a snapshot. Secrets are never among them.
const KINDS: [&str; 7] =
    ["statefulsets", "deployments", "jobs", "cronjobs", "poddisruptionbudgets", "networkpolicies", "endpointslices"];
const OPERATOR: &str = "--selector=app.kubernetes.io/name=howdah,app.kubernetes.io/component=operator";
const AT_ONCE: usize = 4;

#[derive(clap::Args)]
pub struct Report {
    #[command(flatten)]
    subject: subject::Cluster,
    /// Where to write it [default: howdah-CLUSTER-TIME.tar]
    #[arg(short, long)]
    file: Option<PathBuf>,
    /// Lines of each log, or -1 for all
    #[arg(long, value_name = "LINES", default_value_t = 2000, allow_negative_numbers = true)]
    tail: i64,
}

enum Content {
    Data(Value),
    Log(String),
}

/// A file's name, and the work that fills it.
type Part<'a> = (String, LocalBoxFuture<'a, Result<Content>>);

fn data<'a>(name: &str, work: impl Future<Output = Result<Value>> + 'a) -> Part<'a> {
    (format!("{name}.yaml"), async { work.await.map(Content::Data) }.boxed_local())
}

impl Report {
    pub async fn run(&self, kubectl: &Kubectl, format: Format) -> Result<()> {
        let (snapshot, now) = (self.subject.find(kubectl).await?, Timestamp::now());
        let title = format!("howdah-{}-{}", snapshot.name, now.strftime("%Y%m%d-%H%M%S"));
        let path = self.file.clone().unwrap_or_else(|| format!("{title}.tar").into());
        ensure!(!path.exists(), "{} exists. Give --file another name.", path.display());
        note(format!("Collecting from {}.", snapshot.name));
        let parts = objects(kubectl, &snapshot).into_iter().chain(self.logs(kubectl, &snapshot));
        let collecting = stream::iter(parts).map(async |(name, work)| (name, work.await)).buffered(AT_ONCE);
        let (files, gaps) = redacted(collecting.collect().await)?;
        write(&path, &title, &files, now).with_context(|| format!("cannot write {}", path.display()))?;
        gaps.iter().for_each(|gap| note(format!("Warning: left out {gap}")));
        let text = format!("Wrote {}. It has no Secret and no query, but names and addresses.", path.display());
        format.show(&json!({"file": path.to_string_lossy(), "leftOut": gaps}), text)
    }

    fn logs<'a>(&self, kubectl: &'a Kubectl, snapshot: &'a Snapshot) -> Vec<Part<'a>> {
        let tail = format!("--tail={}", self.tail);
        let log = |name: String, command: Program| -> Part<'a> {
            let command = command.args([&tail]);
            (format!("logs/{name}.log"), async move { command.output().await.map(Content::Log) }.boxed_local())
        };
        let mut parts = Vec::new();
        for source in logs::sources(snapshot, &CONTAINERS, logs::has_started) {
            parts.push(log(format!("{}-{}", source.instance, source.container), source.command(kubectl)));
        }
        for source in logs::sources(snapshot, &CONTAINERS, logs::has_restarted) {
            let name = format!("{}-{}-previous", source.instance, source.container);
            parts.push(log(name, source.command(kubectl).args(["--previous"])));
        }
        // Jobs and poolers. A container that the user has added may log anything.
        for pod in snapshot.all("Pod").filter(|pod| pod["metadata"]["labels"][names::INSTANCE_LABEL].is_null()) {
            let own = pod.items("/status/containerStatuses").iter().filter(|status| logs::has_started(status));
            for container in own.map(|status| status.text("/name")).filter(|name| ["job", "pgbouncer"].contains(name)) {
                parts.push(log(
                    pod.name().to_owned(),
                    kubectl.command(["logs", pod.name(), "--timestamps", "-c", container]),
                ));
            }
        }
        parts.push(("logs/operator.log".to_owned(), operator_log(kubectl, snapshot, tail).boxed_local()));
        parts
    }
}

fn objects<'a>(kubectl: &'a Kubectl, snapshot: &'a Snapshot) -> Vec<Part<'a>> {
    let cluster = &snapshot.name;
    let mut parts = vec![
        data("cluster", async { Ok(serde_json::to_value(&snapshot.resource)?) }),
        data("status", async { Ok(serde_json::to_value(status::picture(kubectl, snapshot).await)?) }),
        data("doctor", async {
            let mut findings = doctor::examine(kubectl, snapshot, Limits::default()).await;
            findings.iter_mut().for_each(|finding| (finding.query, finding.sql) = (None, None));
            Ok(serde_json::to_value(findings)?)
        }),
        data("settings", async {
            let server = Server::in_pod(kubectl, psql::running(snapshot, None)?);
            Ok(json!({"settings": settings::read(&server, snapshot, settings::Which::Changed).await?}))
        }),
        data("versions", async {
            let kubernetes: Value =
                serde_json::from_str(&kubectl.command(["version", "--output=json"]).output().await?)?;
            Ok(json!({"plugin": env!("CARGO_PKG_VERSION"), "kubernetes": kubernetes}))
        }),
        data("events", async move {
            let is_about =
                |name: &str| name.strip_prefix(cluster).is_some_and(|rest| rest.is_empty() || rest.starts_with('-'));
            let events: Vec<Value> = kubectl.get(&["events"]).await?;
            Ok(events.into_iter().filter(|event| is_about(event.text("/involvedObject/name"))).collect())
        }),
    ];
    for kind in ["ConfigMap", "PersistentVolumeClaim", "Pod", "Service"] {
        // A ConfigMap that someone has given the cluster's label may hold anything.
        let own = [names::config_map(cluster), names::leadership(cluster), names::drills(cluster)];
        let all = snapshot
            .all(kind)
            .filter(move |object| kind != "ConfigMap" || own.iter().any(|name| name == object.name()));
        parts.push(data(&format!("objects/{}s", kind.to_lowercase()), async { Ok(all.cloned().collect()) }));
    }
    for kind in KINDS {
        parts.push(data(&format!("objects/{kind}"), async move { Ok(kubectl.labelled(kind, cluster).await?.into()) }));
    }
    for kind in [BACKUPS, RESTORES] {
        parts.push(data(&format!("objects/{kind}"), async move {
            Ok(kubectl
                .get::<Value>(&[kind])
                .await?
                .into_iter()
                .filter(|object| object["spec"]["cluster"] == **cluster)
                .collect())
        }));
    }
    parts
}

/// The lines about this cluster. Those about others are none of the reader's business.
async fn operator_log(kubectl: &Kubectl, snapshot: &Snapshot, tail: String) -> Result<Content> {
    let pods: Vec<Value> = kubectl.get(&["pods", "--all-namespaces", OPERATOR]).await?;
    let pod = pods.iter().find(|pod| pod.text("/status/phase") == "Running").context("no operator runs")?;
    let command = kubectl.within(pod.text("/metadata/namespace")).command(["logs", pod.name(), "--timestamps", &tail]);
    let log = command.output().await?;
    let has = |line: &str, name: &str| line.split(|c: char| !c.is_alphanumeric() && c != '-').any(|word| word == name);
    let lines = log.lines().filter(|line| has(line, &snapshot.name) && has(line, &snapshot.namespace));
    Ok(Content::Log(lines.collect::<Vec<_>>().join("\n")))
}

type Files = Vec<(String, String)>;

/// The files, and what could not be collected.
fn redacted(mut collected: Vec<(String, Result<Content>)>) -> Result<(Files, Vec<String>)> {
    let mut redactor = Redactor::default();
    for (_, content) in &mut collected {
        if let Ok(Content::Data(value)) = content {
            redactor.withhold(value);
        }
    }
    let (mut files, mut gaps) = (Vec::new(), Vec::new());
    for (name, content) in collected {
        match content {
            Ok(Content::Data(mut value)) => {
                redactor.scrub(&mut value);
                files.push((name, serde_yaml_ng::to_string(&value)?));
            }
            Ok(Content::Log(log)) => {
                files.push((name, log.lines().map(|line| redactor.log_line(line) + "\n").collect()))
            }
            Err(error) => gaps.push(redactor.text(&format!("{name}: {error:#}"))),
        }
    }
    files.extend((!gaps.is_empty()).then(|| ("left-out.txt".to_owned(), gaps.join("\n") + "\n")));
    Ok((files, gaps))
}

fn write(path: &Path, folder: &str, files: &Files, now: Timestamp) -> Result<()> {
    let mut archive = tar::Builder::new(Vec::new());
    for (name, text) in files {
        let mut header = tar::Header::new_gnu();
        header.set_size(text.len() as u64);
        header.set_mode(0o644);
        header.set_mtime(now.as_second().unsigned_abs());
        archive.append_data(&mut header, format!("{folder}/{name}"), text.as_bytes())?;
    }
    Ok(OpenOptions::new().write(true).create_new(true).open(path)?.write_all(&archive.into_inner()?)?)
}
