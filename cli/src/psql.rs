//! `psql`.

use std::fs::File;
use std::io::IsTerminal;
use std::path::PathBuf;
use std::process::{ExitCode, Stdio};

use anyhow::{Context, Result, ensure};
use howdah_crds::pod::APP;
use howdah_crds::status::ConditionType;

use crate::kubectl::Kubectl;
use crate::output::Format;
use crate::snapshot::Snapshot;
use crate::subject;

#[derive(clap::Args)]
pub struct Psql {
    #[command(flatten)]
    subject: subject::Instance,
    /// Connect to a standby
    #[arg(long, alias = "replica")]
    standby: bool,
    /// The database [default: app]
    #[arg(short, long, alias = "database", value_name = "NAME")]
    dbname: Option<String>,
    /// The role, which needs no password [default: postgres]
    #[arg(short = 'U', long, value_name = "ROLE")]
    username: Option<String>,
    /// Run this and end
    #[arg(short, long, value_name = "SQL", allow_hyphen_values = true)]
    command: Vec<String>,
    /// Run a script from this machine, up to its first error
    #[arg(short, long, conflicts_with = "command")]
    file: Option<PathBuf>,
    /// `kubectl exec` needs these two, so people type them.
    #[arg(short, long, hide = true)]
    interactive: bool,
    #[arg(short, long, hide = true)]
    tty: bool,
    /// More arguments for psql
    #[arg(last = true)]
    arguments: Vec<String>,
}

impl Psql {
    pub async fn run(&self, kubectl: &Kubectl, format: Format) -> Result<ExitCode> {
        ensure!(format == Format::Text, "--output does not apply to psql. Put its own flags last, as in: -- --csv");
        ensure!(!self.tty || self.interactive, "-t does not apply here. Put psql's own flags last, as in: -- -At");
        let open = |path: &PathBuf| File::open(path).with_context(|| format!("cannot read --file {}", path.display()));
        let script = self.file.as_ref().filter(|path| path.as_os_str() != "-").map(open).transpose()?;
        let (snapshot, named) = self.subject.find(kubectl).await?;
        let instance = match named.as_deref() {
            None if self.standby => {
                *snapshot.working_standbys().first().context("no standby streams. Leave out --standby.")?
            }
            named => running(&snapshot, named)?,
        };
        let is_prompt = self.file.is_none() && std::io::stdin().is_terminal() && std::io::stdout().is_terminal();
        let exec = kubectl.exec(instance, if is_prompt { &["--stdin", "--tty"] } else { &["--stdin"] });
        // Unlike --dbname, the variable is never read as a connection string. The root file system is read-only.
        let database = format!("PGDATABASE={}", self.dbname.as_deref().unwrap_or(main_database(&snapshot)));
        let psql = exec.args(["env", &database, "PSQL_HISTORY=/dev/null", "psql"]);
        let psql = psql.args(self.username.iter().map(|role| format!("--username={role}")));
        let psql = psql.args(self.command.iter().map(|sql| format!("--command={sql}")));
        let psql =
            psql.args(self.file.iter().flat_map(|_| ["--file=-", "--set=ON_ERROR_STOP=1"])).args(&self.arguments);
        psql.attend(script.map_or_else(Stdio::inherit, Stdio::from)).await
    }
}

/// The instance that is named, or else the primary.
pub fn running<'a>(snapshot: &'a Snapshot, named: Option<&'a str>) -> Result<&'a str> {
    let (cluster, ready) = (&snapshot.name, snapshot.message(ConditionType::Ready));
    ensure!(!snapshot.spec.hibernate, "{cluster} hibernates. To start it: kubectl howdah wake {cluster}");
    let instance = named.or(snapshot.primary()).with_context(|| format!("{cluster} has no primary. {ready}"))?;
    ensure!(snapshot.runs(instance), "{instance} does not run. {}", snapshot.news());
    Ok(instance)
}

fn main_database(snapshot: &Snapshot) -> &str {
    let databases = &snapshot.spec.databases;
    match databases.iter().any(|database| database.name == APP && database.absent) {
        true => databases.iter().find(|database| !database.absent).map_or("postgres", |database| &database.name),
        false => APP,
    }
}
