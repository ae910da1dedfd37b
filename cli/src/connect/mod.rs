//! `connect`.

mod relay;
mod tunnel;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::ErrorKind;
use std::net::Ipv4Addr;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use clap::builder::PossibleValuesParser;
use howdah_contract::flaws::Flaws;
use howdah_contract::pod::APP;
use howdah_contract::provision::Provision;
use howdah_contract::uri::{self, Credentials};
use k8s_openapi::api::core::v1::Secret;
use serde_json::{Value, json};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;

use self::tunnel::Tunnel;
use crate::kubectl::Kubectl;
use crate::output::{Format, listed, note};
use crate::program::{exit_code, told_to_end};
use crate::psql::{main_database, running};
use crate::snapshot::Snapshot;
use crate::sql::database_name;
use crate::subject;

const HOST: Ipv4Addr = Ipv4Addr::LOCALHOST;
/// The same each time if it can be, so that a tool's saved settings go on working.
const USUAL_PORT: u16 = 15432;
const KNOCK: Duration = Duration::from_millis(200);
/// With any of these, libpq would go elsewhere than `PGHOST` says.
const OVERRIDES: [&str; 2] = ["PGHOSTADDR", "PGSERVICE"];

#[derive(clap::Args)]
pub struct Connect {
    #[command(flatten)]
    subject: subject::Cluster,
    /// The role
    #[arg(short = 'U', long, alias = "role", value_name = "ROLE", default_value = APP)]
    username: String,
    /// The database [default: that of the role's Secret]
    #[arg(short, long, alias = "database", value_name = "NAME", value_parser = database_name)]
    dbname: Option<String>,
    /// The local port [default: 15432 if it is free and there is no command, or else any]
    #[arg(short, long)]
    port: Option<u16>,
    /// The form of the URI, as the role's Secret calls it
    #[arg(long, default_value = uri::KEYS[0], ignore_case = true, value_parser = PossibleValuesParser::new(uri::KEYS))]
    key: String,
    /// A program of this machine to run, with DATABASE_URL, PGHOST, PGPORT, PGUSER, PGPASSWORD and PGDATABASE
    #[arg(last = true)]
    command: Vec<OsString>,
}

impl Connect {
    pub async fn run(&self, kubectl: &Kubectl, format: Format) -> Result<ExitCode> {
        #[cfg(unix)]
        relay::allow_descriptors()?;
        let snapshot = self.subject.find(kubectl).await?;
        let first = Tunnel::open(kubectl, running(&snapshot, None)?);
        let (first, (password, database), listener) =
            tokio::try_join!(first, self.login(kubectl, &snapshot), self.listen())?;
        let port = listener.local_addr()?.port();
        let credentials = Credentials { role: &self.username, password: password.as_deref(), database: &database };
        let uris: BTreeMap<&str, String> =
            uri::KEYS.into_iter().zip(credentials.uris(&HOST.to_string(), port)).collect();
        let uri = uris.get(self.key.to_lowercase().as_str()).context("--key is unknown")?;
        let work = async {
            if let Some((program, arguments)) = self.command.split_first() {
                return run_tool(program, arguments, &credentials, port, uri).await;
            }
            let mut data =
                json!({"host": HOST, "port": port, "user": self.username, "password": password, "dbname": database});
            uris.iter().for_each(|(key, uri)| data[key] = Value::from(uri.as_str()));
            format.show(&data, uri)?;
            note(format!("{HOST}:{port} leads to the primary of {}, whichever that is, until Ctrl-C.", snapshot.name));
            tokio::signal::ctrl_c().await?;
            Ok(ExitCode::SUCCESS)
        };
        let service = snapshot.write_service();
        tokio::select! {
            status = work => status,
            never = relay::serve(kubectl, &service, listener, first) => match never {},
            Ok(()) = told_to_end() => Ok(ExitCode::FAILURE),
        }
    }

    /// The password, if Howdah has it, and the database.
    async fn login(&self, kubectl: &Kubectl, snapshot: &Snapshot) -> Result<(Option<String>, String)> {
        let (name, cluster) = (&self.username, &snapshot.name);
        let provision = Provision::check(&snapshot.spec.roles, &snapshot.spec.databases, &mut Flaws::default());
        let Some((role, login)) = provision.logins().find(|(role, _)| role.name == *name) else {
            if name == "postgres" && snapshot.spec.postgres.hba.is_empty() {
                let remedy = "Use `kubectl howdah psql`, or list a role with `superuser: true` in spec.roles";
                return Err(anyhow!("postgres has no password, and logs in only within the pod. {remedy}"));
            }
            let known = listed(provision.logins().map(|(role, _)| &role.name));
            note(format!("Howdah has no password for {name}, so your tool must give one. It has those of: {known}."));
            return Ok((None, self.dbname.clone().unwrap_or_else(|| main_database(snapshot).to_owned())));
        };
        let secret = role.secret(cluster);
        let found = kubectl.find::<Secret>("secret", &secret).await?.and_then(|secret| secret.data?.remove("password"));
        let found = found.with_context(|| format!("the Secret {secret} has no password yet. {}", snapshot.news()))?;
        let password = String::from_utf8_lossy(&found.0).trim_end_matches(['\r', '\n']).to_owned();
        Ok((Some(password), self.dbname.clone().unwrap_or_else(|| login.database.clone())))
    }

    async fn listen(&self) -> Result<TcpListener> {
        let bind = async |port| {
            // macOS and Windows would let it take this address from a server that listens on all.
            let is_served = port != 0 && matches!(timeout(KNOCK, TcpStream::connect((HOST, port))).await, Ok(Ok(_)));
            if is_served { Err(ErrorKind::AddrInUse.into()) } else { TcpListener::bind((HOST, port)).await }
        };
        match self.port {
            Some(port) => bind(port).await.with_context(|| format!("cannot take --port {port}. Choose another")),
            None if !self.command.is_empty() => Ok(bind(0).await?),
            None => match bind(USUAL_PORT).await {
                Ok(listener) => Ok(listener),
                Err(_) => Ok(bind(0).await?),
            },
        }
    }
}

async fn run_tool(
    program: &OsString,
    arguments: &[OsString],
    login: &Credentials<'_>,
    port: u16,
    uri: &str,
) -> Result<ExitCode> {
    let cannot_run = || format!("cannot run {}", program.display());
    // On Windows, `Command` alone finds no `npm.cmd`.
    let mut tool = tokio::process::Command::new(which::which(program).with_context(cannot_run)?);
    tool.args(arguments).kill_on_drop(true).env("PGHOST", HOST.to_string()).env("PGPORT", port.to_string());
    tool.envs([("DATABASE_URL", uri), ("PGUSER", login.role), ("PGDATABASE", login.database)]);
    tool.envs(login.password.map(|password| ("PGPASSWORD", password)));
    for name in OVERRIDES {
        tool.env_remove(name);
    }
    let mut tool = tool.spawn().with_context(cannot_run)?;
    loop {
        tokio::select! {
            status = tool.wait() => return Ok(exit_code(status?)),
            // It is meant for the tool, which may only cancel a query.
            signal = tokio::signal::ctrl_c() => signal?,
        }
    }
}
