//! `status`.

pub mod gauges;
mod picture;
pub mod settings;

use std::io::IsTerminal;
use std::time::Duration;

use anyhow::{Result, bail};
use futures::{StreamExt, TryStreamExt, stream};
use howdah_crds::PostgresCluster;
use jiff::Timestamp;

use self::gauges::Gauges;
use self::picture::Picture;
use crate::kubectl::{CLUSTERS, Kubectl};
use crate::output::{Format, instant, note, print};
use crate::snapshot::Snapshot;
use crate::sql::Server;
use crate::{deleted, operator, psql, subject};

const REFRESH: Duration = Duration::from_secs(2);
/// How many looks in a row may fail before `--watch` gives up.
const MOST_FAILURES: usize = 150;
const AT_ONCE: usize = 4;
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

#[derive(clap::Args)]
pub struct Status {
    #[command(flatten)]
    subject: subject::Instance,
    /// Keep the picture up to date
    #[arg(short, long)]
    watch: bool,
    /// Show every cluster of every namespace
    #[arg(short = 'A', long, conflicts_with_all = ["cluster", "watch", "settings"])]
    all_namespaces: bool,
    /// Show PostgreSQL's settings and where each came from: those that are not its own defaults, or with =all every one
    #[arg(long, value_enum, num_args = 0..=1, require_equals = true, default_missing_value = "changed")]
    #[arg(value_name = "WHICH", conflicts_with = "watch")]
    settings: Option<settings::Which>,
}

pub async fn picture(kubectl: &Kubectl, snapshot: &Snapshot) -> Picture {
    let (gauges, down_in) = tokio::join!(Gauges::read(kubectl, snapshot), operator::down_in(kubectl));
    Picture::new(snapshot, gauges, down_in)
}

impl Status {
    pub async fn run(&self, kubectl: &Kubectl, format: Format) -> Result<()> {
        if self.subject.is_blank() && !self.watch && self.settings.is_none() {
            return self.show_all(kubectl, format).await;
        }
        let (snapshot, named) = self.subject.find(kubectl).await?;
        if let Some(which) = self.settings {
            let server = Server::in_pod(kubectl, psql::running(&snapshot, named.as_deref())?);
            let all = settings::read(&server, &snapshot, which).await?;
            return format.show(&all, settings::text(&all));
        } else if self.watch {
            return watch(kubectl, format, &snapshot).await;
        }
        let picture = picture(kubectl, &snapshot).await;
        format.show(&picture, kubectl.aim(&picture))
    }

    async fn show_all(&self, kubectl: &Kubectl, format: Format) -> Result<()> {
        let scope = format!("--all-namespaces={}", self.all_namespaces);
        let clusters: Vec<PostgresCluster> = kubectl.get(&[CLUSTERS, &scope]).await?;
        if !self.all_namespaces {
            let gone = Vec::from_iter(deleted::find(kubectl, &clusters).await.into_values()).join("\n");
            match (clusters.is_empty(), gone.is_empty()) {
                (true, true) => bail!("this namespace has no cluster. Give --namespace, or -A for all."),
                (true, false) => bail!(gone),
                (false, false) => note(kubectl.aim(gone + "\n")),
                (false, true) => {}
            }
        }
        let draw = async |cluster: PostgresCluster| {
            let kubectl = kubectl.within(cluster.metadata.namespace.as_deref().unwrap_or_default());
            let picture = picture(&kubectl, &Snapshot::of(&kubectl, cluster).await?).await;
            anyhow::Ok((kubectl.aim(&picture), picture))
        };
        let (texts, pictures): (Vec<String>, Vec<Picture>) =
            stream::iter(clusters).map(draw).buffered(AT_ONCE).try_collect().await?;
        let text = if texts.is_empty() { "There is no cluster.".to_owned() } else { texts.join("\n") };
        format.show(&serde_json::json!({"items": pictures}), text)
    }
}

/// Redraws a terminal. Anything else gets each picture that differs from the last.
async fn watch(kubectl: &Kubectl, format: Format, first: &Snapshot) -> Result<()> {
    let redraws = format == Format::Text && std::io::stdout().is_terminal();
    let (mut shown, mut failures) = (String::new(), 0);
    loop {
        match first.again(kubectl).await {
            Ok(snapshot) => {
                let picture = picture(kubectl, &snapshot).await;
                let (text, now) = (format.render(&picture, kubectl.aim(&picture))?, instant(Timestamp::now()));
                match format {
                    _ if redraws => print(format!("{CLEAR_SCREEN}{text}\n{now}"))?,
                    _ if text == shown => {}
                    Format::Json => print(&text)?,
                    Format::Text | Format::Yaml => print(format!("--- # {now}\n{}", text.trim_end()))?,
                }
                (shown, failures) = (text, 0);
            }
            Err(error) if failures == MOST_FAILURES => return Err(error),
            Err(error) => {
                note(format!("Warning: {error:#}"));
                failures += 1;
            }
        }
        tokio::time::sleep(REFRESH).await;
    }
}
