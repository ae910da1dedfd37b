//! `psql`.

use std::fs::File;
use std::io::IsTerminal;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::{Arg, ArgAction, ArgMatches, Command};
use howdah_contract::pod::APP;
use howdah_crds::status::ConditionType;

use crate::kubectl::Kubectl;
use crate::output::Format;
use crate::snapshot::Snapshot;
use crate::{remote, subject};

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
    /// `kubectl exec` needs these two, so people type them. Beside `-i`, a `-t` is that one's too.
    #[arg(short, long, hide = true, alias = "stdin")]
    interactive: bool,
    #[arg(long, hide = true)]
    tty: bool,
    #[command(flatten)]
    own: OwnFlags,
    /// More arguments for psql
    #[arg(last = true)]
    arguments: Vec<String>,
}

/// psql's flags, but for those whose letters kubectl has.
const SWITCHES: [(Option<char>, &str); 15] = [
    (Some('a'), "echo-all"),
    (Some('A'), "no-align"),
    (Some('b'), "echo-errors"),
    (Some('e'), "echo-queries"),
    (Some('E'), "echo-hidden"),
    (Some('H'), "html"),
    (Some('l'), "list"),
    (Some('q'), "quiet"),
    (Some('t'), "tuples-only"),
    (Some('w'), "no-password"),
    (Some('x'), "expanded"),
    (Some('X'), "no-psqlrc"),
    (Some('z'), "field-separator-zero"),
    (Some('1'), "single-transaction"),
    (None, "csv"),
];
const OPTIONS: [(char, &str); 4] = [('F', "field-separator"), ('P', "pset"), ('R', "record-separator"), ('v', "set")];

/// As psql takes them.
struct OwnFlags(Vec<String>);

impl clap::Args for OwnFlags {
    fn augment_args(command: Command) -> Command {
        let flag = |name| Arg::new(name).long(name).help_heading("As in psql");
        let switches = SWITCHES.map(|(letter, name)| flag(name).short(letter).action(ArgAction::SetTrue));
        let options =
            OPTIONS.map(|(letter, name)| flag(name).short(letter).value_name("VALUE").action(ArgAction::Append));
        command.args(switches).args(options)
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for OwnFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let switches = SWITCHES.iter().filter(|(_, name)| matches.get_flag(name)).map(|(_, name)| format!("--{name}"));
        let values =
            |name| matches.get_many::<String>(name).into_iter().flatten().map(move |value| format!("--{name}={value}"));
        Ok(Self(switches.chain(OPTIONS.iter().flat_map(|(_, name)| values(*name))).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|flags| *self = flags)
    }
}

impl Psql {
    fn own_flags(&self) -> impl Iterator<Item = &String> {
        self.own.0.iter().filter(|flag| !(self.interactive && *flag == "--tuples-only"))
    }

    pub async fn run(&self, kubectl: &Kubectl, format: Format) -> Result<ExitCode> {
        ensure!(format == Format::Text, "--output does not apply to psql. Use its own flags, such as --csv");
        let open = |path: &PathBuf| File::open(path).with_context(|| format!("cannot read --file {}", path.display()));
        let script = self.file.as_ref().filter(|path| path.as_os_str() != "-").map(open).transpose()?;
        let (snapshot, named) = self.subject.find(kubectl).await?;
        let instance = chosen(&snapshot, named.as_deref(), self.standby)?;
        let is_prompt = self.file.is_none() && std::io::stdin().is_terminal() && std::io::stdout().is_terminal();
        let exec = match is_prompt {
            true => kubectl.exec(instance, &["--stdin", "--tty"]),
            false => remote::watched(kubectl.exec(instance, &["--stdin"])),
        };
        // Unlike --dbname, the variable is never read as a connection string. The root file system is read-only.
        let database = format!("PGDATABASE={}", self.dbname.as_deref().unwrap_or(main_database(&snapshot)));
        let psql = exec.args(["env", &database, "PSQL_HISTORY=/dev/null", "psql"]);
        let psql = psql.args(self.username.iter().map(|role| format!("--username={role}")));
        let psql = psql.args(self.command.iter().map(|sql| format!("--command={sql}")));
        let psql = psql.args(self.file.iter().flat_map(|_| ["--file=-", "--set=ON_ERROR_STOP=1"]));
        let psql = psql.args(self.own_flags()).args(&self.arguments);
        match script {
            Some(script) => remote::feed(&psql, script).await,
            None if is_prompt => psql.attend().await,
            None => remote::feed(&psql, std::io::stdin()).await,
        }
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

/// The same, but a standby in place of the primary if that is asked for.
pub fn chosen<'a>(snapshot: &'a Snapshot, named: Option<&'a str>, standby: bool) -> Result<&'a str> {
    match named {
        None if standby => {
            snapshot.working_standbys().first().copied().context("no standby streams. Leave out --standby.")
        }
        named => running(snapshot, named),
    }
}

pub fn main_database(snapshot: &Snapshot) -> &str {
    let databases = &snapshot.spec.databases;
    match databases.iter().any(|database| database.name == APP && database.absent) {
        true => databases.iter().find(|database| !database.absent).map_or("postgres", |database| &database.name),
        false => APP,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::command::parsed;

    #[test]
    fn psqls_own_flags_are_passed_on() {
        let psql: Psql = parsed("shop -Atc select -v a=1 -F, --csv -1");
        let expected = "--no-align --tuples-only --single-transaction --csv --field-separator=, --set=a=1";
        assert_eq!((psql.own.0.join(" ").as_str(), psql.command), (expected, vec!["select".to_owned()]));
        assert!(parsed::<Psql>("-it shop").own_flags().next().is_none());
    }
}
