//! What runs inside the lab's containers.

pub mod boot;
pub mod bucket;
pub mod daemons;
pub mod meters;
mod network;
pub mod processes;
mod provisioner;
mod spell;
pub mod volumes;

use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::process::Run;
use crate::topology::Host;

/// A tmpfs, for what a boot makes anew.
const RUN: &str = "/run/lab";
const KUBECONFIG: &str = "/state/inside.kubeconfig";
/// Every write that a service account outside `kube-system` attempts, as JSON lines, on the control plane.
pub const AUDIT_LOG: &str = "/var/log/audit.log";

/// The host that this is. Anywhere else it is an error, since the commands here rearrange routes and mounts.
pub fn identify() -> Result<Host> {
    let refusal = "lab-host runs only inside the lab's containers";
    ensure!(Path::new("/.dockerenv").exists() && Path::new(KUBECONFIG).exists(), refusal);
    std::fs::read_to_string("/proc/sys/kernel/hostname")?.trim().parse().context(refusal)
}

/// The first half of a power cut; Docker then kills the container.
/// The link goes first, so that no peer hears a connection close or an error from the disk.
pub async fn lose_power() -> Result<()> {
    Run::line("ip link set eth0 down").done().await?;
    volumes::lose_unsynced_writes().await
}

/// Writes a file for this boot, and returns its path.
fn write_config(name: &str, content: &str) -> Result<String> {
    let path = format!("{RUN}/{name}");
    std::fs::create_dir_all(Path::new(&path).parent().unwrap_or(Path::new(RUN)))?;
    std::fs::write(&path, content).with_context(|| format!("cannot write {path}"))?;
    Ok(path)
}
