//! PostgreSQL's `restore_command` during a restore. It asks the agent, which alone can reach the repository.
//!
//! The request is one line, with a file's name. The answer is an [`Answer`] as JSON, and then the connection ends.

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

/// Set by the runner for every program: where its own executable is.
pub const RUNNER_VARIABLE: &str = "HOWDAH_RUNNER";
pub const SOCKET_VARIABLE: &str = "HOWDAH_WAL_SOCKET";

/// PostgreSQL takes any exit code up to 125 for the end of the archive, even that of a panic or a usage error.
/// So only [`ABSENT`] is passed on as that.
pub const COMMAND: &str = r#""$HOWDAH_RUNNER" fetch-wal %f %p; case $? in 0) ;; 9) exit 1 ;; *) exit 255 ;; esac"#;
const ABSENT: u8 = 9;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Answer {
    /// The file is here, on the data directory's file system, and is the caller's to move.
    Take(PathBuf),
    /// The restore does not need it.
    Absent,
}

/// It has no deadline of its own: the agent bounds its attempts, and the connection ends if the agent does.
pub fn fetch(socket: &Path, name: &str, destination: &Path) -> ExitCode {
    let ask = || -> Result<ExitCode> {
        let mut stream = UnixStream::connect(socket)?;
        stream.write_all(format!("{name}\n").as_bytes())?;
        match serde_json::from_reader(stream).context("the agent gave no answer")? {
            Answer::Take(file) => Ok(std::fs::rename(file, destination).map(|()| ExitCode::SUCCESS)?),
            Answer::Absent => Ok(ABSENT.into()),
        }
    };
    ask().unwrap_or_else(|error| {
        eprintln!("cannot fetch {name}: {error:#}");
        ExitCode::FAILURE
    })
}
