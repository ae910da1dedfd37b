//! Database clients. They run where no fault stops them, which on the lab is the control plane, and report to the machine.

pub mod client;
mod history;
mod logins;
mod session;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::ops::Range;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use howdah_lab::machine::Lab;
use howdah_lab::moment::Moment;
use howdah_lab::process::Run;
use howdah_lab::wait::{stretched, until};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::process::Child;
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio::time::timeout;

use self::history::Skew;
use crate::cluster::{Cluster, PATIENCE_SECONDS};

pub use self::history::{Event, History};

/// So many acknowledgements show that writes work, and are not a last one that slipped through.
const STEADY_WRITES: usize = 20;

/// What a client needs to connect, with the server's certificate and name verified.
#[derive(Clone, Serialize, Deserialize)]
pub struct Login {
    pub host: String,
    pub user: String,
    pub password: String,
    pub database: String,
    pub authority: String,
}

/// How a writer treats its connection.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Style {
    /// Tries a new connection every 50 ms while it has no answer.
    Reconnecting,
    /// Keeps one connection, and never opens another.
    OneSession,
    /// Keeps one connection at a time, and pauses before the next.
    Probing,
}

/// The first line of a client's standard input, where a password shows in no process list.
#[derive(Serialize, Deserialize)]
struct Request {
    login: Login,
    job: Job,
}

#[derive(Serialize, Deserialize)]
enum Job {
    TellTime,
    Query(String),
    Write { writer: Moment, style: Style },
}

/// A database behind a Service.
#[derive(Clone)]
pub struct Database {
    /// Makes a command that runs `lab-host client`.
    client: Arc<dyn Fn() -> Run + Send + Sync>,
    skew: Skew,
    pub login: Login,
}

impl Database {
    pub fn new(lab: &Lab, login: Login) -> Self {
        let lab = lab.clone();
        let client = Arc::new(move || lab.exec(lab.site().control_plane(), "lab-host client"));
        Self { client, skew: Skew::default(), login }
    }

    /// For clients on another computer, which has a clock of its own. `client` runs `lab-host client` there.
    pub async fn remote(client: impl Fn() -> Run + Send + Sync + 'static, login: Login) -> Result<Self> {
        let database = Self { client: Arc::new(client), skew: Skew::default(), login };
        let answer = (database.client)().input(database.request(Job::TellTime)?).output().await?;
        Ok(Self { skew: Skew::between(serde_json::from_str(&answer)?, Moment::now()), ..database })
    }

    /// Runs SQL on a new connection, in one attempt. Returns a line for each row, with `|` between columns.
    pub async fn query(&self, sql: &str) -> Result<String> {
        let request = self.request(Job::Query(sql.to_owned()))?;
        (self.client)().input(request).output().await
    }

    /// Repeats a query until it succeeds.
    pub async fn query_patiently(&self, sql: &str) -> Result<String> {
        until(&format!("an answer from {}", self.login.host), PATIENCE_SECONDS, || self.query(sql)).await
    }

    /// Starts to insert unique values, and returns once they are being acknowledged.
    pub async fn start_writing(&self, style: Style) -> Result<Writer> {
        self.query_patiently(
            "CREATE TABLE IF NOT EXISTS ledger (writer bigint, value bigint, PRIMARY KEY (writer, value))",
        )
        .await?;
        let writer = self.spawn_writer(style).await?;
        writer.wait_for_writes().await?;
        Ok(writer)
    }

    /// Starts to try writes on another host, and returns once it has taken or refused one. The table must exist.
    pub async fn start_probing(&self, host: String) -> Result<Writer> {
        let elsewhere = Self { login: Login { host, ..self.login.clone() }, ..self.clone() };
        let writer = elsewhere.spawn_writer(Style::Probing).await?;
        writer.wait_for("get no answer", History::has_answer).await?;
        Ok(Writer { database: self.clone(), ..writer })
    }

    async fn spawn_writer(&self, style: Style) -> Result<Writer> {
        let id = Moment::now();
        let mut client = (self.client)().spawn(Stdio::piped(), Stdio::piped(), Stdio::inherit())?;
        let request = self.request(Job::Write { writer: id, style })?;
        client.stdin.as_mut().context("the client has no input")?.write_all(request.as_bytes()).await?;

        let mut lines = BufReader::new(client.stdout.take().context("the client has no output")?).lines();
        let (record, history) = watch::channel(History::default());
        let skew = self.skew;
        let listener = tokio::spawn(async move {
            while let Some(line) = lines.next_line().await? {
                let event = skew.correct(serde_json::from_str(&line)?);
                record.send_modify(|history| history.add(event));
            }
            Ok(())
        });
        Ok(Writer { database: self.clone(), id, client, listener, history })
    }

    fn request(&self, job: Job) -> Result<String> {
        Ok(serde_json::to_string(&Request { login: self.login.clone(), job })? + "\n")
    }
}

/// A client that is writing. It ends when it is dropped, since its standard input closes.
pub struct Writer {
    database: Database,
    id: Moment,
    client: Child,
    listener: JoinHandle<Result<()>>,
    history: watch::Receiver<History>,
}

impl Writer {
    /// What has happened so far.
    pub fn history(&self) -> History {
        self.history.borrow().clone()
    }

    /// What has happened so far, to be held against a database.
    pub fn so_far(&self) -> Ledger {
        Ledger { database: self.database.clone(), writer: self.id, history: self.history() }
    }

    /// Whether the client still reports.
    pub fn is_running(&self) -> bool {
        self.history.has_changed().is_ok()
    }

    /// Waits until writes that begin from now on are acknowledged.
    pub async fn wait_for_writes(&self) -> Result<()> {
        let now = Moment::now();
        self.wait_for("are not acknowledged", |history| history.acknowledged_since(now) >= STEADY_WRITES).await
    }

    /// Waits until another primary than that of `moment` acknowledges writes.
    pub async fn wait_for_successor(&self, moment: Moment) -> Result<()> {
        self.wait_for("stay with their primary", |history| history.new_timeline_at(moment).is_some()).await?;
        self.wait_for_writes().await
    }

    /// Waits until a write or a connection has failed, at any time since the start.
    pub async fn wait_for_error(&self) -> Result<()> {
        self.wait_for("met no error", |history| history.errors().next().is_some()).await
    }

    async fn wait_for(&self, failure: &str, seen: impl FnMut(&History) -> bool) -> Result<()> {
        let mut history = self.history.clone();
        let seen = timeout(stretched(Duration::from_secs(PATIENCE_SECONDS)), history.wait_for(seen)).await;
        let seen = seen.is_ok_and(|seen| seen.is_ok());
        ensure!(seen || self.is_running(), "the client of {} has ended: {}", self.database.login.host, self.history());
        ensure!(seen, "writes to {} {failure}: {}", self.database.login.host, self.history());
        Ok(())
    }

    /// Stops writing after some last acknowledgements, so that every outage in the history has an end.
    pub async fn stop(self) -> Result<Ledger> {
        self.wait_for_writes().await?;
        self.end().await
    }

    /// The end of an input that has long been idle may not get through `kubectl exec`, and a line does.
    async fn tell_to_stop(&mut self) {
        if let Some(mut input) = self.client.stdin.take() {
            let _already_ended = input.write_all(b"stop\n").await;
        }
    }

    /// Stops a client that may have ended already, and keeps what it had reported.
    pub async fn abandon(mut self) -> Ledger {
        self.tell_to_stop().await;
        let _killed_when_dropped = timeout(Duration::from_secs(10), self.listener).await;
        let history = self.history.borrow().clone();
        Ledger { database: self.database, writer: self.id, history }
    }

    /// Stops writing at once.
    pub async fn end(mut self) -> Result<Ledger> {
        self.tell_to_stop().await;
        let status =
            timeout(Duration::from_secs(30), self.client.wait()).await.context("the client did not stop")??;
        ensure!(status.success(), "the client failed ({status})");
        self.listener.await??;
        let history = self.history.borrow().clone();
        Ok(Ledger { database: self.database, writer: self.id, history })
    }
}

/// What one writer was told, to be held against what the database has.
pub struct Ledger {
    database: Database,
    writer: Moment,
    pub history: History,
}

impl Ledger {
    /// The query for the writer's values.
    pub fn query(&self) -> String {
        format!("SELECT value FROM ledger WHERE writer = {} ORDER BY value", self.writer)
    }

    pub async fn stored(&self) -> Result<BTreeSet<u64>> {
        Ok(self.database.query_patiently(&self.query()).await?.lines().map(str::parse).collect::<Result<_, _>>()?)
    }

    /// The values that were acknowledged and that the database does not have.
    pub async fn lost(&self) -> Result<Vec<u64>> {
        Ok(self.history.missing_from(&self.stored().await?))
    }

    /// The values that another cluster has.
    pub async fn found_in(&self, copy: &Cluster) -> Result<BTreeSet<u64>> {
        Ok(copy.app_psql(&self.query()).await?.lines().map(str::parse).collect::<Result<_, _>>()?)
    }

    /// Checks, row for row, that a cluster has what the database had at some moment of `stop`. Returns how many.
    pub async fn ensure_restored(&self, copy: &Cluster, stop: Range<Moment>) -> Result<usize> {
        let restored = self.found_in(copy).await?;
        let (missing, late) = self.history.differences(&restored, stop);
        // A write with an unknown outcome that a failover discarded must not come back.
        let foreign = restored.difference(&self.stored().await?).copied().collect();
        for (values, fault) in [(missing, "lacks acknowledged"), (late, "has later"), (foreign, "has discarded")] {
            let first = &values[..values.len().min(20)];
            ensure!(values.is_empty(), "{} {fault} commits: {} of them, first {first:?}", copy.name, values.len());
        }
        Ok(restored.len())
    }

    pub async fn ensure_nothing_lost(&self) -> Result<()> {
        let lost = self.lost().await?;
        let first = &lost[..lost.len().min(20)];
        ensure!(lost.is_empty(), "{} acknowledged commits were lost, first {first:?}: {}", lost.len(), self.history);
        Ok(())
    }
}

impl Cluster {
    /// The application's database behind the Service with this suffix: `rw`, `ro`, `r` or `pooler`.
    pub async fn database(&self, service: &str) -> Result<Database> {
        self.database_as("app", service).await
    }

    /// The same, from another role's Secret.
    pub async fn database_as(&self, role: &str, service: &str) -> Result<Database> {
        let secret = self.secret_of(role).await?;
        let key = |key: &str| secret.get(key).cloned().with_context(|| format!("the Secret has no {key}"));
        let login = Login {
            host: format!("{}.{}.svc", self.named(service), self.namespace.name),
            user: key("username")?,
            password: key("password")?,
            database: key("dbname")?,
            authority: key("ca.crt")?,
        };
        Ok(Database::new(self.lab(), login))
    }
}
