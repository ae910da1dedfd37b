//! Servers that run as processes on this machine's loopback.

use std::fs::{self, File};
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::path::Path;
use std::process::Stdio;

use anyhow::{Context, Result};
use tokio::process::Child;

use crate::process::Run;

pub fn free_addresses<const N: usize>() -> Result<[SocketAddr; N]> {
    let listeners: Vec<_> = (0..N).map(|_| TcpListener::bind((Ipv4Addr::LOCALHOST, 0))).collect::<Result<_, _>>()?;
    let addresses: Vec<_> = listeners.iter().map(TcpListener::local_addr).collect::<Result<_, _>>()?;
    addresses.try_into().ok().context("too few ports")
}

/// Dropping it kills it.
pub fn start(run: Run, log: &Path) -> Result<Child> {
    let log = File::options().create(true).append(true).open(log)?;
    run.env("NO_PROXY", "*").spawn(Stdio::null(), log.try_clone()?.into(), log.into())
}

pub fn last_lines(log: &Path) -> String {
    let text = fs::read_to_string(log).unwrap_or_default();
    let lines: Vec<&str> = text.lines().collect();
    format!("{} ends in:\n{}\n", log.display(), lines[lines.len().saturating_sub(20)..].join("\n"))
}
