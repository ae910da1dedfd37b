//! Findings about a whole server: its sessions, slots, transaction ids and queries.

use anyhow::Result;
use serde::Deserialize;

use super::{Check, Finding, Limits, Severity, seconds};
use crate::output::bytes;
use crate::queries::{STATEMENTS, Statement};
use crate::sql::Server;

/// PostgreSQL stops giving out ids at about twice this age.
const CRITICAL_AGE: i64 = 1_000_000_000;
const CLIENT: &str = "client backend";
const SLOWEST: usize = 5;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Facts {
    is_standby: bool,
    freeze_age: i64,
    multixact_freeze_age: i64,
    databases: Vec<Database>,
    connections: u64,
    idle_connections: u64,
    most_connections: u64,
    sessions: Vec<Session>,
    prepared: Vec<Prepared>,
    idle_slots: Vec<Slot>,
    statements: Vec<Statement>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Database {
    name: String,
    is_used: bool,
    age: i64,
    multixact_age: i64,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Session {
    pid: i32,
    /// Its `backend_type`.
    kind: String,
    application: String,
    role: String,
    database: String,
    state: String,
    query: String,
    has_transaction: bool,
    /// The age of its transaction, or else of its state.
    seconds: f64,
    waited: Option<f64>,
    blockers: Vec<i32>,
}

#[derive(Deserialize)]
struct Prepared {
    /// As a literal of SQL.
    id: String,
    database: String,
    seconds: f64,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Slot {
    /// PostgreSQL allows only letters, digits and underscores in it.
    name: String,
    is_lost: bool,
    bytes: u64,
}

impl Facts {
    pub async fn read(server: &Server) -> Result<Self> {
        server.ask("postgres", &[STATEMENTS, include_str!("server.sql")].concat()).await
    }

    pub fn databases(&self) -> Vec<String> {
        self.databases.iter().filter(|database| database.is_used).map(|database| database.name.clone()).collect()
    }

    pub fn findings(&self, instance: &str, limits: Limits) -> Vec<Finding> {
        let mut findings = Vec::from_iter(self.headroom(instance));
        findings.extend(
            self.sessions
                .iter()
                .filter(|session| session.kind == CLIENT && session.has_transaction)
                .filter_map(|session| self.session(session, instance, limits)),
        );
        findings.extend(self.slowest(instance, limits));
        if !self.is_standby {
            findings.extend(self.wraparound());
            findings.extend(
                self.prepared
                    .iter()
                    .filter(|prepared| prepared.seconds >= limits.long.as_secs_f64())
                    .map(Prepared::finding),
            );
            findings.extend(self.idle_slots.iter().map(Slot::finding));
        }
        findings
    }

    /// Autovacuum freezes at a set age, so twice that age means that something holds it back.
    fn wraparound(&self) -> Option<Finding> {
        let ages = self.databases.iter().flat_map(|database| {
            [
                (database, database.age, self.freeze_age, "transactions"),
                (database, database.multixact_age, self.multixact_freeze_age, "multixacts"),
            ]
        });
        let overdue = ages.filter(|(_, age, usual, _)| *age >= (2 * usual).min(CRITICAL_AGE));
        let (database, age, _, unit) = overdue.max_by_key(|(it, age, ..)| (*age, it.is_used))?;
        let finding = Check::Wraparound.finds(
            if age >= CRITICAL_AGE { Severity::Critical } else { Severity::Warning },
            format!(
                "The database {} has rows that were not frozen in {} million {unit}. At 2,100 million, writes stop.",
                database.name,
                age / 1_000_000
            ),
            "End any long or prepared transaction and drop any idle slot, since they hold vacuum back. Then, in that database:",
        );
        Some(finding.by("VACUUM;".to_owned()))
    }

    fn headroom(&self, instance: &str) -> Option<Finding> {
        let Self { connections, idle_connections, most_connections, .. } = self;
        let severity = match connections * 100 / most_connections.max(&1) {
            ..80 => return None,
            80..95 => Severity::Warning,
            95.. => Severity::Critical,
        };
        Some(Check::Connections.finds(
            severity,
            format!("{instance} has {connections} of its {most_connections} connections in use, and {idle_connections} are idle."),
            "Make the applications' pools smaller, connect through spec.pooler, or raise max_connections in \
             spec.postgres.parameters.",
        ))
    }

    fn session(&self, session: &Session, instance: &str, limits: Limits) -> Option<Finding> {
        let Session { pid, role, database, state, .. } = session;
        let who = format!("The session {pid} of {role} in {database} on {instance}");
        let finding = if let Some(waited) = session.waited.filter(|waited| *waited >= limits.blocked.as_secs_f64()) {
            let problem = format!("{who} has waited {} for a lock", seconds(waited));
            match self.first_in_line(session) {
                Some(0) => {
                    let remedy = "Commit or roll back the one in pg_prepared_xacts that holds it.";
                    Check::BlockedTransaction.finds(
                        Severity::Warning,
                        format!("{problem} of a prepared transaction."),
                        remedy,
                    )
                }
                Some(holder) => self.sessions.iter().find(|other| other.pid == holder)?.blocks(&problem, instance),
                None => return None,
            }
        } else if session.seconds >= limits.long.as_secs_f64() {
            let problem = format!(
                "{who} began its transaction {} ago, and is {state}. It holds vacuum back.",
                seconds(session.seconds)
            );
            let remedy = format!(
                "Set idle_in_transaction_session_timeout or statement_timeout for the role. To end it, on {instance}:"
            );
            Check::LongTransaction
                .finds(Severity::Warning, problem, remedy)
                .by(format!("SELECT pg_terminate_backend({pid});"))
        } else {
            return None;
        };
        Some(finding.quoting(&session.query))
    }

    /// The process at the head of the queue that a session waits in, or 0 for a prepared transaction.
    fn first_in_line(&self, session: &Session) -> Option<i32> {
        let blocker = |pid: &i32| self.sessions.iter().find(|other| other.pid == *pid)?.blockers.first().copied();
        std::iter::successors(session.blockers.first().copied(), blocker).take(self.sessions.len()).last()
    }

    /// Of the slow ones, those that have cost the most in all.
    fn slowest(&self, instance: &str, limits: Limits) -> impl Iterator<Item = Finding> {
        let mut slow: Vec<&Statement> =
            self.statements.iter().filter(|statement| statement.mean >= limits.slow.as_secs_f64()).collect();
        slow.sort_by(|a, b| b.total.total_cmp(&a.total));
        slow.into_iter().take(SLOWEST).map(move |Statement { database, query, calls, mean, total, .. }| {
            let (mean, total) = (mean * 1000.0, seconds(*total));
            let problem =
                format!("A query in {database} on {instance} takes {mean:.0} ms a call: {total} in all, for {calls}.");
            let remedy =
                "Run it under EXPLAIN (ANALYZE, BUFFERS), and look for a sequential scan that an index would spare.";
            Check::SlowQuery.finds(Severity::Advice, problem, remedy).quoting(query)
        })
    }
}

impl Session {
    /// `problem` tells of the session that waits.
    fn blocks(&self, problem: &str, instance: &str) -> Finding {
        let Self { pid, kind, role, state, .. } = self;
        let age = seconds(self.seconds);
        let finds = |holder, remedy: String| {
            Check::BlockedTransaction
                .finds(Severity::Warning, format!("{problem}, behind {holder}."), remedy)
                .blocked_by(&self.query)
        };
        if kind != CLIENT {
            return finds(format!("the process {pid} ({kind}), which began {age} ago"), "Let it finish.".to_owned());
        }
        let application = Some(&self.application).filter(|name| !name.is_empty());
        let application = application.map_or("with no application_name".to_owned(), |name| format!("from {name:?}"));
        let since = if self.has_transaction {
            format!("began its transaction {age} ago")
        } else {
            format!("has been for {age}")
        };
        let holder = format!("the session {pid} of {role} {application}, which is {state} and {since}");
        finds(holder, format!("Let that one finish, or end it, which undoes its open transaction. On {instance}:"))
            .by(format!("SELECT pg_terminate_backend({pid});"))
    }
}

impl Prepared {
    fn finding(&self) -> Finding {
        let Self { id, database, .. } = self;
        let problem = format!(
            "A transaction in {database} was prepared {} ago. It holds its locks, and vacuum.",
            seconds(self.seconds)
        );
        let remedy = "Have its coordinator finish it. If that is gone, commit it or, in that database:";
        Check::LongTransaction.finds(Severity::Warning, problem, remedy).by(format!("ROLLBACK PREPARED {id};"))
    }
}

impl Slot {
    fn finding(&self) -> Finding {
        let name = &self.name;
        let (problem, remedy) = match self.is_lost {
            true => ("has lost the WAL that it needs".to_owned(), "Its consumer must start over. Drop it:"),
            false => (
                format!("has no consumer, and holds back vacuum and {} of WAL", bytes(self.bytes)),
                "Start its consumer. If that is gone for good, take the slot out of spec.databases if it is there, and:",
            ),
        };
        let finding = Check::Slot.finds(Severity::Warning, format!("The replication slot {name} {problem}."), remedy);
        finding.by(format!("SELECT pg_drop_replication_slot('{name}');"))
    }
}
