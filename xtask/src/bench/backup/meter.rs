//! Runs the hosts' meters around some work.

use std::process::Stdio;

use anyhow::{Context, Result};
use howdah_lab::host::meters::{Life, Span};
use howdah_lab::machine::Lab;
use howdah_lab::topology::Host;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncBufReadExt, BufReader};

/// Does `work`, and says when the S3 server moved data meanwhile.
pub async fn traffic<T>(lab: &Lab, work: impl Future<Output = Result<T>>) -> Result<(T, Span)> {
    let (value, span): (_, Option<Span>) = around(lab, Host::CONTROL_PLANE, "bucket", work).await?;
    Ok((value, span.context("the S3 server moved no data")?))
}

/// Does `work`, and says which of Howdah's and pgBackRest's processes ran on a node meanwhile.
pub async fn lives<T>(lab: &Lab, node: Host, work: impl Future<Output = Result<T>>) -> Result<(T, Lives)> {
    around(lab, node, "processes", work).await.map(|(value, lives)| (value, Lives(lives)))
}

async fn around<T, Reading: DeserializeOwned>(
    lab: &Lab,
    host: Host,
    meter: &str,
    work: impl Future<Output = Result<T>>,
) -> Result<(T, Reading)> {
    let meter = lab.exec(host, &format!("lab-host meter {meter}"));
    let mut meter = meter.spawn(Stdio::piped(), Stdio::piped(), Stdio::inherit())?;
    let mut lines = BufReader::new(meter.stdout.take().context("the meter has no output")?).lines();
    lines.next_line().await?.context("the meter did not start")?;
    let value = work.await?;
    drop(meter.stdin.take());
    Ok((value, serde_json::from_str(&lines.next_line().await?.context("the meter gave no reading")?)?))
}

/// Processes, by whether they started after the meter did.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Among {
    All,
    New,
    Old,
}

pub struct Lives(Vec<Life>);

impl Lives {
    /// From the start of the first new process with this command to the end of the last, so retries count.
    pub fn seconds_of(&self, command: &str) -> Result<f64> {
        let spans = self.0.iter().filter(|life| life.is_new && life.command == command).map(|life| life.seen);
        let whole = spans.reduce(|a, b| Span { first: a.first.min(b.first), last: a.last.max(b.last) });
        Ok(whole.with_context(|| format!("no `{command}` was seen to run"))?.seconds())
    }

    /// The most that any one of a program's processes has had resident, in MiB.
    pub fn peak(&self, program: &str, among: Among) -> Result<f64> {
        let counts = |life: &Life| among == Among::All || life.is_new == (among == Among::New);
        let lives = self.0.iter().filter(|life| life.command.starts_with(program) && counts(life));
        let peak = lives.map(|life| life.peak_kibibytes).max();
        Ok(peak.with_context(|| format!("no {program} was seen to run"))? as f64 / 1024.0)
    }
}
