//! PgBouncer's process, its configuration file and its console.

use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use howdah_contract::network::PoolConfig;
use howdah_contract::pod::{POOLER_ROLE, POSTGRES_PORT};
use postgres_protocol::escape::escape_identifier;
use rand::distr::{Alphanumeric, SampleString};
use rustix::process::{Pid, Signal, kill_process};
use tokio::process::{Child, Command};
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};
use tokio_postgres::{Client, SimpleQueryMessage, SimpleQueryRow as Row};

use super::{Pool, back};
use crate::provision::own::VERIFIER_FUNCTION;
use crate::{Layout, files};

const DEADLINE: Duration = Duration::from_secs(20);
const CONSOLE: &str = "pgbouncer";
const USERS_FILE: &str = "users.txt";
/// For the agent, Jobs and people.
const SPARE_CONNECTIONS: u32 = 20;

enum Flow {
    Running,
    /// It ends when no client has a server.
    Pausing(JoinHandle<Result<()>>),
    Paused,
}

pub struct Bouncer {
    pool: Arc<Pool>,
    child: Child,
    flow: Flow,
}

impl Bouncer {
    pub async fn start(pool: Arc<Pool>) -> Result<Self> {
        let layout = &pool.layout;
        // The role logs in with the certificate. This password only keeps clients from passing for it.
        let unknown = Alphanumeric.sample_string(&mut rand::rng(), 32);
        files::replace(&layout.run.join(USERS_FILE), format!("\"{POOLER_ROLE}\" \"{unknown}\"\n"))?;
        files::replace(&ini_file(layout), ini(layout, &pool.config.borrow()))?;
        let child = Command::new(&pool.pooler.program).arg(ini_file(layout)).kill_on_drop(true).spawn();
        let mut child = child.context("cannot run pgbouncer: spec.pooler.image must have it on its PATH")?;
        let listening = async {
            while console(layout).await.is_err() {
                sleep(Duration::from_millis(20)).await;
            }
        };
        tokio::select! {
            status = child.wait() => bail!("pgbouncer ended with {}. It must be 1.24 or later", status?),
            result = timeout(DEADLINE, listening) => result.context("pgbouncer does not start")?,
        }
        tracing::info!(primary = %*pool.primary.borrow(), "pgbouncer is running");
        Ok(Self { pool, child, flow: Flow::Running })
    }

    async fn command(&self, command: &str) -> Result<Vec<SimpleQueryMessage>> {
        let run = async { anyhow::Ok(console(&self.pool.layout).await?.simple_query(command).await?) };
        timeout(DEADLINE, run)
            .await
            .map_err(Into::into)
            .flatten()
            .with_context(|| format!("pgbouncer fails to {command}"))
    }

    pub async fn configure(&self, config: Option<PoolConfig>) -> Result<()> {
        let Some(config) = config.filter(|config| *config != *self.pool.config.borrow()) else { return Ok(()) };
        files::replace(&ini_file(&self.pool.layout), ini(&self.pool.layout, &config))?;
        self.pool.config.send_replace(config);
        self.command("RELOAD").await.map(drop)
    }

    pub async fn begin_pause(&mut self) -> Result<()> {
        if matches!(self.flow, Flow::Running) {
            tracing::info!("pausing");
            let client = timeout(DEADLINE, console(&self.pool.layout)).await??;
            self.flow = Flow::Pausing(tokio::spawn(async move { Ok(client.batch_execute("PAUSE").await?) }));
            // Its answer may never come. It must have begun, or it could overtake the command that ends it.
            let is_paused = |row: &Row| (row.get(0), row.get(1)) == (Some("paused"), Some("yes"));
            let begun = async {
                while !rows(&self.command("SHOW STATE").await?).any(is_paused) {
                    sleep(Duration::from_millis(1)).await;
                }
                anyhow::Ok(())
            };
            timeout(DEADLINE, begun).await.context("pgbouncer does not pause")??;
        }
        Ok(())
    }

    /// Returns when a pause that has begun is whole, and fails when PgBouncer ends.
    pub async fn until_paused(&mut self) -> Result<()> {
        let pausing = async {
            let Flow::Pausing(task) = &mut self.flow else { return std::future::pending().await };
            task.await?
        };
        tokio::select! {
            status = self.child.wait() => bail!("pgbouncer ended with {}", status?),
            result = pausing => result?,
        }
        self.flow = Flow::Paused;
        Ok(())
    }

    pub async fn lead_to(&mut self, primary: IpAddr) -> Result<()> {
        if self.pool.primary.send_if_modified(|before| std::mem::replace(before, primary) != primary) {
            // It then forgets what the former primary said of itself, such as its version.
            self.command("RECONNECT").await?;
            tracing::info!(%primary, "following a new primary");
        }
        match std::mem::replace(&mut self.flow, Flow::Running) {
            Flow::Running => return Ok(()),
            Flow::Pausing(task) => task.abort(),
            Flow::Paused => {}
        }
        tracing::info!("resuming");
        self.command("RESUME").await.map(drop)
    }

    /// Lets open transactions end first.
    pub async fn stop(mut self) -> Result<()> {
        if let Some(pid) = self.child.id().and_then(|id| Pid::from_raw(id.try_into().ok()?)) {
            kill_process(pid, Signal::INT)?;
        }
        let _killed_as_it_is_dropped = timeout(DEADLINE, self.child.wait()).await;
        let _have_had_their_last_answers = timeout(Duration::from_secs(1), self.pool.clients.closed()).await;
        Ok(())
    }
}

fn rows(messages: &[SimpleQueryMessage]) -> impl Iterator<Item = &Row> {
    messages.iter().filter_map(|message| if let SimpleQueryMessage::Row(row) = message { Some(row) } else { None })
}

/// PgBouncer admits its own UID on its socket.
async fn console(layout: &Layout) -> Result<Client> {
    super::connect(&layout.run, CONSOLE, CONSOLE).await
}

/// Closes an alias's connections to the primary, each once it is idle.
pub async fn reconnect(layout: &Layout, alias: &str) -> Result<()> {
    Ok(console(layout).await?.batch_execute(&format!("RECONNECT {}", escape_identifier(alias))).await?)
}

fn ini_file(layout: &Layout) -> PathBuf {
    layout.run.join("pgbouncer.ini")
}

fn given(config: &PoolConfig, name: &str) -> Option<u32> {
    config.parameters.get(name)?.parse().ok()
}

pub fn most_clients(config: &PoolConfig) -> usize {
    given(config, "max_client_conn").unwrap_or(1000) as usize
}

fn ini(layout: &Layout, config: &PoolConfig) -> String {
    let share = config.max_connections.saturating_sub(SPARE_CONNECTIONS) / config.instances.max(1);
    let pool_size = given(config, "default_pool_size").unwrap_or((share / 2).clamp(2, 50));
    // Each set of startup options has a pool of its own. A size of 0 is no limit.
    let role_size =
        if pool_size == 0 { 0 } else { share.max(2 * pool_size + given(config, "reserve_pool_size").unwrap_or(0)) };
    let fixed = [
        ("listen_addr", ""),
        ("unix_socket_mode", "0700"),
        ("auth_type", "scram-sha-256"),
        ("auth_user", POOLER_ROLE),
        ("auth_dbname", back::OWN_DATABASE),
        ("autodb_idle_timeout", "60"),
        ("server_tls_sslmode", "disable"),
        // Left to itself, it resets a session only in the mode `session`.
        ("server_reset_query", back::RESET),
        ("server_reset_query_always", "1"),
        ("server_connect_timeout", "60"),
        // A check that a dead primary never answers would hold a client up. A closed connection is noticed without one.
        ("server_check_query", ""),
        ("server_login_retry", "0.1"),
        ("max_prepared_statements", "200"),
        ("log_connections", "0"),
        ("log_disconnections", "0"),
        ("log_stats", "0"),
    ];
    let derived = [
        ("listen_port", POSTGRES_PORT.to_string()),
        ("unix_socket_dir", layout.run.display().to_string()),
        ("pool_mode", format!("{:?}", config.mode).to_lowercase()),
        ("max_client_conn", most_clients(config).to_string()),
        ("default_pool_size", pool_size.to_string()),
        ("max_user_connections", role_size.to_string()),
        ("auth_file", layout.run.join(USERS_FILE).display().to_string()),
        ("auth_query", format!("SELECT * FROM {VERIFIER_FUNCTION}($1)")),
    ];
    let derived = derived.iter().map(|(name, value)| (*name, value.as_str()));
    let given = config.parameters.iter().map(|(name, value)| (name.as_str(), value.as_str()));
    let lines: String =
        fixed.into_iter().chain(derived).chain(given).map(|(name, value)| format!("{name} = {value}\n")).collect();
    format!("[databases]\n* = host={} port={POSTGRES_PORT}\n[pgbouncer]\n{lines}", back::folder(layout).display())
}
