//! Says what the machine lacks, before anything slow has started.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use super::Cache;
use crate::process::{Run, which};

const GIB: u64 = 1 << 30;
const MEMORY_NEEDED: u64 = 4 * GIB;
const DISK_NEEDED: u64 = 8 * GIB;

pub async fn check_docker() -> Result<()> {
    ensure!(which("docker").is_some(), "Docker is missing. Install Docker Engine 20.10 or later.");
    Run::line("docker version")
        .done()
        .await
        .context("Docker does not answer. Start it, and check that this user may use it (the group `docker`).")
}

/// Checks that the machine can hold a new lab.
pub async fn check_machine(cache: &Cache) -> Result<()> {
    let info = Run::line("docker info --format").arg("{{.MemTotal}} {{.OperatingSystem}} {{.SecurityOptions}}");
    let info = info.output().await?;
    let memory: u64 = info.split(' ').next().unwrap_or_default().parse().context("Docker reports no memory size")?;
    let disk = rustix::fs::statvfs(cache.scratch()?.path())?;

    let mut missing = Vec::new();
    if info.contains("rootless") || info.contains("Docker Desktop") {
        missing.push("Docker Engine running as root on this machine: nodes must mount loop devices".to_owned());
    }
    if !Path::new("/dev/loop-control").exists() {
        missing.push("loop devices: run `sudo modprobe loop`".to_owned());
    }
    if memory < MEMORY_NEEDED {
        missing.push(format!("{} GiB of memory", MEMORY_NEEDED / GIB));
    }
    if disk.f_bavail.saturating_mul(disk.f_frsize) < DISK_NEEDED {
        missing.push(format!("{} GiB free in {}", DISK_NEEDED / GIB, cache.root().display()));
    }
    if !missing.is_empty() {
        bail!("the lab needs\n  - {}", missing.join("\n  - "));
    }
    Ok(())
}
