//! The session that lasts as long as a load.
//!
//! It holds the lock, and puts the drafts in place, which it cannot do once the server has restarted or another leads.
//! When its input ends, as it does if the plugin is killed, the pod clears up by itself.

use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdin, ChildStdout};
use tokio::time::timeout;

use super::session::{APPLICATION, PATIENCE, Pod};
use crate::program::complaint;
use crate::status::gauges::{Disk, disk};

const SWEEP: &str = include_str!("sweep.sql");
const END: &str = "kubectl-howdah has its answer";
const SILENCE: Duration = Duration::from_secs(30);

pub struct Control {
    child: Option<Child>,
    input: Option<ChildStdin>,
    output: Lines<BufReader<ChildStdout>>,
    /// A folder on the volume, which does not exist yet.
    pub scratch: String,
    pub cores: usize,
}

pub struct Pulse {
    pub disk: Disk,
    /// Of the drafts.
    pub bytes: u64,
    /// The beginning of the statement that has run for the longest, if it quotes no data.
    pub statement: String,
}

impl Control {
    pub async fn open(pod: &Pod) -> Result<Self> {
        // After an error of its own, which psql tells with 3, the plugin is there to clear up.
        let shell = pod.in_charge(r#"$PSQL; test $? = 3 || printf %s "$1" | $PSQL >/dev/null"#).args([SWEEP]);
        let mut child = shell.spawn(Stdio::piped(), Stdio::piped(), Stdio::piped())?;
        let (input, output) = (child.stdin.take(), child.stdout.take().context("kubectl has no pipes")?);
        let output = BufReader::new(output).lines();
        let mut control = Self { child: Some(child), input, output, scratch: String::new(), cores: 1 };
        let begin = format!("{SWEEP} CREATE ROLE howdah_load; SELECT :'scratch';\n\\! nproc");
        let answer = control.run(&begin).await.map_err(|error| match error.to_string().contains("lock timeout") {
            true => anyhow!("another load is under way in this cluster. Wait for it, or end it"),
            false => error,
        })?;
        let mut lines = answer.lines();
        control.scratch = lines.next().context("PostgreSQL names no data directory")?.to_owned();
        control.cores = lines.next().and_then(|line| line.parse().ok()).unwrap_or(1);
        Ok(control)
    }

    /// What it prints. An error ends the session.
    pub async fn run(&mut self, sql: &str) -> Result<String> {
        self.run_within(PATIENCE, sql).await
    }

    async fn run_within(&mut self, patience: Duration, sql: &str) -> Result<String> {
        let exchange = async {
            let input = self.input.as_mut().context("the session has ended")?;
            let _its_end_says_why = input.write_all(format!("{sql}\n\\echo {END}\n").as_bytes()).await;
            let mut answer = String::new();
            while let Some(line) = self.output.next_line().await? {
                if line == END {
                    return Ok(answer);
                }
                answer += &(line + "\n");
            }
            bail!(self.end().await?.unwrap_or_else(|| "the connection to the primary has ended".to_owned()))
        };
        timeout(patience, exchange).await.map_err(|_| anyhow!("the primary does not answer"))?
    }

    /// Its complaint, if it has one.
    async fn end(&mut self) -> Result<Option<String>> {
        self.input = None;
        let output = self.child.take().context("the session has ended")?.wait_with_output().await?;
        Ok(Some(complaint(&String::from_utf8_lossy(&output.stderr))).filter(|line| !line.is_empty()))
    }

    pub async fn pulse(&mut self) -> Result<Pulse> {
        let sql = format!(
            "SELECT coalesce(sum(pg_database_size(oid)), 0) FROM pg_database WHERE datname ~ '^howdah_load_\\d+$';
             SELECT (SELECT regexp_replace(substring(query FROM $$^(?:COPY|CREATE|ALTER|REFRESH|ANALYZE)[^('$;]{{0,80}}$$), '\\s+', ' ', 'g')
                     FROM pg_stat_activity WHERE application_name = '{APPLICATION}' AND state = 'active'
                     ORDER BY query_start LIMIT 1);
             \\! df -kP \"${{SCRATCH%/*/*}}\""
        );
        let answer = self.run_within(SILENCE, &sql).await?;
        let mut lines = answer.lines();
        let (bytes, statement) = (lines.next().and_then(|error| error.parse().ok()), lines.next().unwrap_or_default());
        let (bytes, disk) = bytes.zip(lines.find_map(disk)).context("cannot read how full the volume is")?;
        Ok(Pulse { disk, bytes, statement: statement.trim().to_owned() })
    }

    /// Waits until the pod has cleared up.
    pub async fn close(mut self) -> Result<()> {
        timeout(PATIENCE, self.end())
            .await
            .context("the primary does not answer")??
            .map_or(Ok(()), |owner| bail!(owner))
    }
}

pub async fn sweep(pod: &Pod) -> Result<()> {
    pod.in_charge("$PSQL").within(SILENCE).feed(SWEEP).await.map(drop)
}
