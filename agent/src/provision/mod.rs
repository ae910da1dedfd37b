//! Keeps a primary's roles and databases as the spec describes them. Each pass compares, so it also repairs drift.

mod access;
mod contents;
mod databases;
mod language;
mod notes;
pub mod own;
mod passwords;
mod psql;
mod roles;
pub mod seed;
pub mod shield;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use howdah_contract::pod::POOLER_ROLE;
use howdah_contract::provision::Provision;
use howdah_contract::report::{Problem, ProblemKind, Provisioned};
use howdah_proto::Phase;
use postgres_protocol::escape::{escape_identifier as ident, escape_literal as literal};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tokio_postgres::Client;

use self::passwords::Passwords;
use crate::config::{Configuration, usable};
use crate::disk::Volumes;
use crate::postgres::{AFTERMATH, DEADLINE, sql};
use crate::runner::client::Runner;
use crate::state::status::{AgentStatus, StatusWatch};
use crate::storage::volume::Volume;
use crate::{ControlPlane, Layout};

const PERIOD: Duration = Duration::from_secs(30);
/// While something is awaited.
const SHORT_PERIOD: Duration = Duration::from_secs(3);
/// A seed may be slow.
const PASS_DEADLINE: Duration = Duration::from_secs(1800);
const MOST_PROBLEMS: usize = 8;

fn serves(agent: &Option<AgentStatus>) -> bool {
    agent.as_ref().is_some_and(|agent| agent.status.phase() == Phase::Serving && !agent.is_replica())
}

pub struct Provisioner {
    pub layout: Arc<Layout>,
    pub volume: Volume,
    pub runner: Runner,
    pub shared_session: Arc<sql::SharedSession>,
    pub configuration: watch::Receiver<Configuration>,
    pub control: Arc<dyn ControlPlane>,
    pub volumes: watch::Receiver<Volumes>,
    pub provisioned: watch::Sender<Option<Provisioned>>,
}

pub async fn keep(provisioner: Provisioner, mut statuses: StatusWatch) -> Result<()> {
    let mut passwords = Passwords::default();
    loop {
        let waiting = access::keep_while_waiting(&provisioner, statuses.clone());
        tokio::select! {
            served = async { statuses.wait_for(serves).await.map(drop) } => served?,
            never = waiting => match never {},
        }
        tokio::select! {
            result = follow(&provisioner, &mut passwords) => result?,
            stopped = async { statuses.wait_for(|agent| !serves(agent)).await.map(drop) } => stopped?,
        }
        provisioner.provisioned.send_replace(None);
    }
}

async fn follow(provisioner: &Provisioner, passwords: &mut Passwords) -> Result<()> {
    let mut configuration = provisioner.configuration.clone();
    sleep(AFTERMATH).await;
    loop {
        let config = configuration.borrow().latest.clone();
        let (wanted, mut problems) = (&config.provision, Problems::default());
        let done = timeout(PASS_DEADLINE, pass(provisioner, wanted, passwords, &mut problems)).await;
        let failure = done.context("it takes too long").flatten().err();
        let before = provisioner.provisioned.borrow().clone();
        let is_known = before.as_ref().is_none_or(|before| before.revision == wanted.revision);
        let awaits = failure.is_some() || problems.0.iter().any(|problem| problem.kind() == ProblemKind::Retrying);
        if let Some(error) = &failure {
            tracing::warn!("cannot look after the roles and databases: {error:#}");
            problems.awaits(format!("The roles and databases cannot be looked at: {error:#}"));
        }
        // A server that is stopping, or short of connections, says nothing about what it has.
        if failure.is_none() || !is_known {
            let report = Provisioned { revision: wanted.revision.clone(), problems: problems.0 };
            let is_news = |problem: &&Problem| before.as_ref().is_none_or(|before| !before.problems.contains(problem));
            report.problems.iter().filter(is_news).for_each(|problem| tracing::warn!("{}", problem.message));
            provisioner.provisioned.send_replace(Some(report));
        }
        let is_edited = |now: &Configuration| {
            now.latest.provision != *wanted || language::wanted(&now.latest.tuning) != language::wanted(&config.tuning)
        };
        let edited = async { configuration.wait_for(is_edited).await.map(drop) };
        timeout(if awaits { SHORT_PERIOD } else { PERIOD }, edited).await.unwrap_or(Ok(()))?;
    }
}

/// What fails holds up nothing else.
async fn pass(
    provisioner: &Provisioner,
    wanted: &Provision,
    passwords: &mut Passwords,
    problems: &mut Problems,
) -> Result<()> {
    access::keep(provisioner).await?;
    let (session, (config, version)) =
        (Session::open(&provisioner.layout, "postgres").await?, usable(&provisioner.configuration)?);
    language::keep(&session, &config.tuning, problems).await?;
    own::keep(&session, &version, wanted.pooler, problems).await?;
    if wanted.pooler {
        access::insulate(&session.0, POOLER_ROLE).await?;
    }
    keep_roles(provisioner, &session, wanted, passwords, problems).await?;
    let fill = async {
        for database in databases::keep(&session, wanted, version.major, problems).await? {
            if let Err(error) = contents::keep(provisioner, database, version.major, problems).await {
                let failed = Err::<(), _>(error.downcast::<tokio_postgres::Error>()?);
                problems.note(&databases::path(database), "Correct that in SQL", failed)?;
            }
        }
        Ok(())
    };
    tokio::select! {
        result = fill => result,
        result = follow_roles(provisioner, wanted, passwords) => result,
    }?;
    roles::drop_absent(&session, wanted, problems).await
}

async fn keep_roles(
    provisioner: &Provisioner,
    session: &Session,
    wanted: &Provision,
    passwords: &mut Passwords,
    problems: &mut Problems,
) -> Result<()> {
    if let Err(error) =
        timeout(DEADLINE, passwords.refresh(&*provisioner.control, wanted)).await.map_err(Into::into).flatten()
    {
        problems.awaits(format!("The passwords cannot be read: {error}"));
    }
    roles::keep(session, wanted, passwords, usable(&provisioner.configuration)?.1.major, problems).await
}

/// So that a new password does not wait for a slow script. The next pass reports on it.
async fn follow_roles(provisioner: &Provisioner, wanted: &Provision, passwords: &mut Passwords) -> Result<()> {
    let (mut configuration, mut last) = (provisioner.configuration.clone(), wanted.revision.clone());
    loop {
        let config = configuration.wait_for(|now| now.latest.provision.revision != last).await?.latest.clone();
        let session = Session::open(&provisioner.layout, "postgres").await?;
        keep_roles(provisioner, &session, &config.provision, passwords, &mut Problems::default()).await?;
        last.clone_from(&config.provision.revision);
    }
}

#[derive(Default)]
struct Problems(Vec<Problem>);

impl Problems {
    fn add(&mut self, kind: ProblemKind, message: String) {
        if self.0.len() < MOST_PROBLEMS {
            self.0.push(Problem { kind: kind.into(), message });
        }
    }

    /// For what may come by itself.
    fn awaits(&mut self, message: String) {
        self.add(ProblemKind::Retrying, message);
    }

    fn refuses(&mut self, message: String) {
        self.add(ProblemKind::BadSpec, message);
    }

    /// Notes what PostgreSQL has refused. Any other failure ends the pass.
    fn note<T>(&mut self, path: &str, remedy: &str, result: Result<T, tokio_postgres::Error>) -> Result<Option<T>> {
        let error = match result {
            Ok(value) => return Ok(Some(value)),
            Err(error) => error,
        };
        let is_refusal = |error: &&tokio_postgres::error::DbError| !error.code().code().starts_with("57P");
        match (sql::lasting(&error), error.as_db_error().filter(is_refusal)) {
            (Some(refusal), _) => self.refuses(format!("{path}: {}. {remedy}", refusal.message())),
            (None, Some(refusal)) => self.awaits(format!("{path} waits: {}", refusal.message())),
            (None, None) => return Err(error.into()),
        }
        Ok(None)
    }
}

struct Session(Client);

impl Session {
    async fn open(layout: &Layout, database: &str) -> Result<Self> {
        // Clients would queue behind a lock that it waits for. As a replica it fires none of the user's event
        // triggers, whose functions expect another search path.
        let limits = [("lock_timeout", "2s"), ("statement_timeout", "10min"), ("session_replication_role", "replica")];
        Ok(Self(sql::connect_with(layout, database, &limits).await?))
    }

    /// Runs the statements, each alone, until one fails. Returns whether none did.
    async fn run(&self, path: &str, remedy: &str, statements: Vec<String>, problems: &mut Problems) -> Result<bool> {
        for statement in &statements {
            if problems.note(path, remedy, self.0.batch_execute(statement).await)?.is_none() {
                return Ok(false);
            }
        }
        if !statements.is_empty() {
            tracing::info!(entry = path, statements = statements.len(), "brought up to date");
        }
        Ok(true)
    }
}
