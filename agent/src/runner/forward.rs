//! Lets `pg_upgrade`, in the new version's container, run the old version's programs in theirs.
//!
//! So each version keeps its own libraries and locales, and no container restarts while the cluster is down.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Result, ensure};
use howdah_proto::RunRequest;

use super::client::Runner;

/// All that `pg_upgrade` needs of the old version.
pub(crate) const PROGRAMS: [&str; 4] = ["postgres", "pg_controldata", "pg_ctl", "pg_resetwal"];

#[derive(clap::Args)]
pub struct Forward {
    #[arg(long)]
    socket: PathBuf,
    /// The old server is the caller's to start and stop. Without this, a check that finds no server would start one.
    #[arg(long)]
    owned: bool,
    program: String,
    args: Vec<String>,
}

/// What stands in for `program`.
pub(crate) fn script(socket: &Path, owned: bool, program: &str) -> String {
    let (socket, owned) = (socket.display().to_string().replace('\'', r"'\''"), if owned { "--owned" } else { "" });
    format!("#!/bin/sh\nexec \"$HOWDAH_RUNNER\" forward --socket '{socket}' {owned} -- {program} \"$@\"\n")
}

impl Forward {
    /// It has no deadline of its own, since it ends with `pg_upgrade`.
    pub fn run(self) -> ExitCode {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        match runtime.map_err(Into::into).and_then(|runtime| runtime.block_on(self.ask())) {
            Ok(true) => ExitCode::SUCCESS,
            Ok(false) => ExitCode::FAILURE,
            Err(error) => {
                eprintln!("cannot run the old version's program: {error:#}");
                ExitCode::FAILURE
            }
        }
    }

    async fn ask(self) -> Result<bool> {
        let tells = |verb: &str| self.program == "pg_ctl" && self.args.last().is_some_and(|last| last == verb);
        let starts_postgres = tells("start");
        ensure!(self.owned || !(starts_postgres || tells("stop")), "the old server is in use");
        let request = RunRequest { program: self.program, args: self.args, starts_postgres, ..RunRequest::default() };
        let output = Runner::connect(self.socket).run_request(request).await?;
        print!("{}", output.stdout);
        eprint!("{}", output.stderr);
        Ok(output.success)
    }
}
