//! The command line.

use std::process::ExitCode;

use anyhow::{Result, anyhow};

use crate::kubectl::Kubectl;
use crate::output::Format;
use crate::{
    backup, completion, connect, create, doctor, dump, hibernate, instance, lead, load, logs, psql, queries, report,
    repository, restore, status,
};

/// Runs and looks after PostgreSQL clusters
#[derive(clap::Parser)]
#[command(name = "kubectl-howdah", bin_name = "kubectl howdah", version, args_override_self = true)]
#[command(after_help = "kubectl's other flags for the connection, such as --as and --server, work too.")]
pub struct CommandLine {
    #[command(subcommand)]
    verb: Verb,
    /// The form of the result
    #[arg(short, long, global = true, value_enum, ignore_case = true, default_value_t, value_name = "FORMAT")]
    output: Format,
    #[command(flatten)]
    kubectl: Kubectl,
}

#[derive(clap::Subcommand)]
enum Verb {
    /// Create a cluster
    Create(create::Create),
    /// Show the instances, their lag and disks, the quorum and the window that can be restored
    Status(status::Status),
    /// Open psql on the primary, or on another instance
    Psql(psql::Psql),
    /// Open a local port to the primary and print a URI, or run a program of this machine against it
    Connect(connect::Connect),
    /// Load a dump, wholly or not at all
    Load(load::Load),
    /// Dump a database, or all, to this machine
    Dump(dump::Dump),
    /// List the queries that take the most time
    #[command(alias = "slow", alias = "slow-queries")]
    Queries(queries::Queries),
    /// Print the logs of PostgreSQL, the agents and the pooler, merged by time
    Logs(logs::Logs),
    /// Hand over to a standby, and lose nothing
    Switchover(lead::Switchover),
    /// Force an election when the primary is gone for good and failover is refused
    Promote(lead::Promote),
    /// Restart an instance, or all in turn
    Restart(instance::Stop),
    /// Discard a standby's data, and copy the primary again
    Rebuild(instance::Stop),
    /// Stop an instance and keep it stopped, with its volume untouched
    Fence(instance::Stop),
    /// Let a fenced instance start again
    Unfence(instance::Unfence),
    /// Stop all instances, and keep the volumes
    Hibernate(hibernate::Hibernate),
    /// Start a cluster that hibernates
    Wake(hibernate::Wake),
    /// Take a backup now
    Backup(backup::Backup),
    /// List the backups, and the window that can be restored
    Backups(backup::Backups),
    /// Try the backups' store for everything that Howdah relies on
    TestRepository(repository::TestRepository),
    /// Restore to a point in time, into a new cluster or in place
    Restore(restore::Restore),
    /// Look for what a DBA would, and say what to do about it
    Doctor(doctor::Doctor),
    /// Write a support bundle with no secrets
    Report(report::Report),
    /// Print the script that completes kubectl's and this plugin's words
    Completion(completion::Completion),
    /// Print the plugin's version
    Version,
}

impl CommandLine {
    pub async fn run(mut self) -> Result<ExitCode> {
        self.kubectl.pin().await;
        let kubectl = self.kubectl.clone();
        self.dispatch().await.map_err(|error| anyhow!(kubectl.aim(format!("{error:#}"))))
    }

    async fn dispatch(self) -> Result<ExitCode> {
        let (kubectl, format) = (&self.kubectl, self.output);
        match self.verb {
            Verb::Psql(verb) => return verb.run(kubectl, format).await,
            Verb::Doctor(verb) => return verb.run(kubectl, format).await,
            Verb::Connect(verb) => return verb.run(kubectl, format).await,
            Verb::Load(verb) => verb.run(kubectl, format).await,
            Verb::Dump(verb) => verb.run(kubectl, format).await,
            Verb::Queries(verb) => verb.run(kubectl, format).await,
            Verb::Create(verb) => verb.run(kubectl, format).await,
            Verb::Status(verb) => verb.run(kubectl, format).await,
            Verb::Logs(verb) => verb.run(kubectl, format).await,
            Verb::Switchover(verb) => verb.run(kubectl, format).await,
            Verb::Promote(verb) => verb.run(kubectl, format).await,
            Verb::Restart(verb) => verb.restart(kubectl, format).await,
            Verb::Rebuild(verb) => verb.rebuild(kubectl, format).await,
            Verb::Fence(verb) => verb.fence(kubectl, format).await,
            Verb::Unfence(verb) => verb.run(kubectl, format).await,
            Verb::Hibernate(verb) => verb.run(kubectl, format).await,
            Verb::Wake(verb) => verb.run(kubectl, format).await,
            Verb::Backup(verb) => verb.run(kubectl, format).await,
            Verb::Backups(verb) => verb.run(kubectl, format).await,
            Verb::TestRepository(verb) => verb.run(kubectl, format).await,
            Verb::Restore(verb) => verb.run(kubectl, format).await,
            Verb::Report(verb) => verb.run(kubectl, format).await,
            Verb::Completion(verb) => verb.run(kubectl).await,
            Verb::Version => {
                let version = env!("CARGO_PKG_VERSION");
                format.show(&serde_json::json!({"version": version}), version)
            }
        }
        .map(|()| ExitCode::SUCCESS)
    }
}

/// One verb's arguments, split at spaces.
#[cfg(test)]
pub(crate) fn parsed<T: clap::Args>(line: &str) -> T {
    let command = T::augment_args(clap::Command::new("verb").no_binary_name(true));
    T::from_arg_matches(&command.try_get_matches_from(line.split_whitespace()).unwrap()).unwrap()
}

#[cfg(test)]
mod tests {
    use clap::{CommandFactory, Parser};

    use super::*;

    #[test]
    fn kubectls_habits_are_understood() {
        CommandLine::command().debug_assert();
        let lines = [
            "status shop -n sales -ojson",
            "-n=sales status pgc/shop -o wide -w",
            "status -A --context prod --as ann --as-group a --as-group b --insecure-skip-tls-verify",
            "status shop -n alias -n sales --request-timeout=0",
            "logs -f shop --tail=-1 --since 1h -c agent",
            "psql shop -it -d app -c select -c again -- -At",
            "create shop --dry-run -o yaml",
            "create shop --dry-run=server --replicas 2 --wait",
            "backup shop --wait=false --type incremental",
            "restore shop --to -10m --in-place -y --timeout 1h",
        ];
        for line in lines {
            let parsed = CommandLine::try_parse_from(["howdah"].into_iter().chain(line.split(' ')));
            assert_eq!(parsed.err().map(|error| error.to_string()), None, "{line}");
        }
    }
}
