//! Keeps a host's programs running, each with a log of its name in `/var/log`.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Result, ensure};
use tokio::time::sleep;

use super::RUN;
use crate::process::Run;
use crate::wait::until;

const TICK: Duration = Duration::from_millis(250);

/// Exists while a daemon is meant to stay stopped.
fn hold_file(name: &str) -> PathBuf {
    format!("{RUN}/{name}.hold").into()
}

/// Exists while a daemon runs.
fn running_file(name: &str) -> PathBuf {
    format!("{RUN}/{name}.running").into()
}

/// Runs a command line for as long as the host is up, and starts it again whenever it exits.
pub async fn supervise(line: String) -> Result<()> {
    let name = line.split(' ').next().unwrap_or_default();
    let log = File::options().create(true).append(true).open(format!("/var/log/{name}.log"))?;
    loop {
        if !hold_file(name).exists() {
            fs::write(running_file(name), "")?;
            let mut child = Run::line(&line).spawn(Stdio::null(), log.try_clone()?.into(), log.try_clone()?.into())?;
            while child.try_wait()?.is_none() {
                if hold_file(name).exists() {
                    child.kill().await?;
                }
                sleep(TICK).await;
            }
            fs::remove_file(running_file(name))?;
        }
        sleep(TICK).await;
    }
}

/// Kills a daemon, and keeps it from starting again.
pub async fn stop(name: &str) -> Result<()> {
    fs::write(hold_file(name), "")?;
    until(&format!("{name} to stop"), 30, || async {
        ensure!(!running_file(name).exists(), "it still runs");
        Ok(())
    })
    .await
}

pub fn start(name: &str) -> Result<()> {
    if hold_file(name).exists() {
        fs::remove_file(hold_file(name))?;
    }
    Ok(())
}
