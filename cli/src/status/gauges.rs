//! The figures that move too fast for a resource's status, read from the pods.

use std::collections::BTreeMap;

use futures::future::join_all;
use howdah_contract::pod::{VOLUME_DIR, WAL_DIR};
use serde::{Deserialize, Serialize};

use crate::kubectl::Kubectl;
use crate::snapshot::Snapshot;
use crate::sql::Server;

const LAGS: &str = "
    SELECT coalesce(json_agg(json_build_object(
        'application', application_name,
        'bytes', greatest(CASE WHEN pg_is_in_recovery() THEN sent_lsn ELSE pg_current_wal_lsn() END - replay_lsn, 0),
        'seconds', round(extract(epoch FROM replay_lag), 3))), '[]')
    FROM pg_stat_replication WHERE replay_lsn IS NOT NULL";

#[derive(Default)]
pub struct Gauges {
    pub lags: Vec<Lag>,
    /// By instance: its data's volume, and then its WAL's.
    pub disks: BTreeMap<String, Vec<Disk>>,
    pub gaps: Vec<String>,
}

/// How far a standby's replay is behind the primary.
#[derive(Clone, Serialize, Deserialize)]
pub struct Lag {
    #[serde(skip_serializing)]
    pub application: String,
    pub bytes: u64,
    pub seconds: Option<f64>,
}

impl Lag {
    /// A standby calls itself `INSTANCE:MEMBER:EPOCH`, with the start of a long name cut off.
    pub fn is_of(&self, instance: &str) -> bool {
        self.application.split_once(':').is_some_and(|(name, _)| name.contains('-') && instance.ends_with(name))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Disk {
    pub used_bytes: u64,
    pub free_bytes: u64,
}

impl Disk {
    /// There is still time to stop before the agent must.
    pub fn is_nearly_full(self) -> bool {
        self.free_bytes < ((self.used_bytes + self.free_bytes) / 10).min(256 << 20)
    }
}

impl Gauges {
    pub async fn read(kubectl: &Kubectl, snapshot: &Snapshot) -> Self {
        let running: Vec<&str> = snapshot.instances().into_iter().filter(|instance| snapshot.runs(instance)).collect();
        let disks = join_all(running.iter().map(async |instance| {
            let folders = [VOLUME_DIR, WAL_DIR].into_iter().take(snapshot.claims(instance).len().max(1));
            kubectl
                .exec(instance, &[])
                .args(["df", "-kP"])
                .args(folders)
                .within(kubectl.brief_deadline())
                .output()
                .await
        }));
        let lags = async {
            let primary = snapshot.primary().filter(|primary| running.len() > 1 && running.contains(primary));
            let Some(server) = primary.map(|primary| Server::briefly_in_pod(kubectl, primary)) else {
                return Ok(Vec::new());
            };
            server.ask("postgres", LAGS).await
        };
        let (disks, lags) = tokio::join!(disks, lags);
        let mut gauges = Self::default();
        match lags {
            Ok(lags) => gauges.lags = lags,
            Err(error) => gauges.gaps.push(format!("The lag is unknown: {error:#}")),
        }
        for (instance, disks) in running.into_iter().zip(disks) {
            match disks {
                Ok(text) => drop(gauges.disks.insert(instance.to_owned(), text.lines().filter_map(disk).collect())),
                Err(error) => gauges.gaps.push(format!("The disk of {instance} is unknown: {error:#}")),
            }
        }
        gauges
    }
}

/// From a line of `df -kP`, whose first column may hold spaces.
pub fn disk(line: &str) -> Option<Disk> {
    let mut numbers = line.split_whitespace().rev().skip(2).map(|word| word.parse::<u64>().ok()?.checked_mul(1024));
    let (free_bytes, used_bytes) = (numbers.next()??, numbers.next()??);
    Some(Disk { used_bytes, free_bytes })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_volumes_line_is_read() {
        assert_eq!(disk("Filesystem 1024-blocks Used Available Capacity Mounted on"), None);
        assert_eq!(
            disk("nas:/my share 1000 2 990 1% /var/lib/howdah"),
            Some(Disk { used_bytes: 2048, free_bytes: 990 << 10 })
        );
    }
}
