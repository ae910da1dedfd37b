//! What `status` shows of one cluster.

use std::fmt;

use howdah_crds::backup_status::BackupStatus;
use howdah_crds::durability::Durability;
use howdah_crds::status::{ConditionType, InstanceStatus, Phase, Role};
use serde::Serialize;

use super::gauges::{Disk, Gauges, Lag};
use crate::backup;
use crate::output::{bytes, listed, or_dash, table};
use crate::snapshot::Snapshot;

/// Each with the value that it has while all is well.
const CONDITIONS: [(ConditionType, bool); 12] = [
    (ConditionType::Stalled, false),
    (ConditionType::Ready, true),
    (ConditionType::Healthy, true),
    (ConditionType::DiskLow, false),
    (ConditionType::ConnectionsExhausted, false),
    (ConditionType::FaultTolerant, true),
    (ConditionType::Archiving, true),
    (ConditionType::BackedUp, true),
    (ConditionType::Detached, false),
    (ConditionType::SlotsAtRisk, false),
    (ConditionType::SizeIgnored, false),
    (ConditionType::Reconciling, false),
];

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Picture {
    name: String,
    namespace: String,
    ready: bool,
    healthy: bool,
    /// Those two are not to be trusted.
    outdated: bool,
    hibernates: bool,
    is_replica: bool,
    primary: Option<String>,
    service: String,
    quorum: Option<Quorum>,
    instances: Vec<Row>,
    backup: Option<BackupStatus>,
    /// The conditions that are not as they should be.
    concerns: Vec<Concern>,
    notes: Vec<String>,
}

#[derive(Serialize)]
struct Quorum {
    durability: Option<Durability>,
    epoch: u64,
    voters: usize,
    /// Each acknowledged commit is on so many voters.
    copies: usize,
    /// An election needs so many.
    electors: usize,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Row {
    #[serde(flatten)]
    status: InstanceStatus,
    fenced: bool,
    lag: Option<Lag>,
    disk: Option<Disk>,
    wal_disk: Option<Disk>,
}

#[derive(Serialize)]
struct Concern {
    condition: &'static str,
    status: String,
    reason: String,
    message: String,
}

impl Picture {
    /// `down_in` is the namespace of an operator that does not run.
    pub fn new(snapshot: &Snapshot, gauges: Gauges, down_in: Option<String>) -> Self {
        let status = &snapshot.status;
        let row = |reported: &InstanceStatus| {
            let name = &reported.name;
            let role = snapshot.primary().map(|_| if snapshot.leads(name) { Role::Primary } else { Role::Standby });
            let disk = |index: usize| gauges.disks.get(name)?.get(index).copied();
            Row {
                status: InstanceStatus { role, voter: snapshot.voter(name).is_some(), ..reported.clone() },
                fenced: snapshot.is_fenced(name),
                lag: gauges.lags.iter().find(|lag| lag.is_of(name)).cloned(),
                disk: disk(0),
                wal_disk: disk(1),
            }
        };
        let concern = |(kind, well): (ConditionType, bool)| {
            let condition = status
                .condition(kind)
                .filter(|condition| status.is(kind) != well && condition.reason != "NotConfigured")?;
            let (status, reason, message) =
                (condition.status.clone(), condition.reason.clone(), condition.message.clone());
            Some(Concern { condition: kind.as_str(), status, reason, message })
        };
        let quorum = snapshot.record.as_ref().filter(|record| record.system_id.is_some()).map(|record| Quorum {
            durability: status.durability,
            epoch: record.epoch.0,
            voters: record.voter_set.voters.len(),
            copies: record.voter_set.copies,
            electors: record.voter_set.read_quorum(),
        });
        let is_overtaken = quorum.as_ref().zip(status.epoch).is_some_and(|(now, seen)| now.epoch > seen.unsigned_abs());
        let stale = "The operator has yet to report on the last edit or election, so states may be out of date.";
        let pause =
            snapshot.how_to_resume().map(|advice| format!("It is paused, so states may be out of date. {advice}"));
        let down = down_in.map(|home| {
            format!("The operator in {home} does not run, so states may be out of date, those of the backups too.")
        });
        let is_outdated = down.is_some() || (is_overtaken && status.is(ConditionType::Healthy));
        let stale = pause.or(down).or_else(|| (!snapshot.is_current() || is_overtaken).then(|| stale.to_owned()));
        Self {
            name: snapshot.name.clone(),
            namespace: snapshot.namespace.clone(),
            ready: status.is(ConditionType::Ready),
            healthy: status.is(ConditionType::Healthy),
            outdated: is_outdated,
            hibernates: snapshot.spec.hibernate,
            is_replica: snapshot.record.as_ref().is_some_and(|record| record.replica.is_some()),
            primary: snapshot.primary().map(str::to_owned),
            service: snapshot.write_service(),
            quorum,
            instances: status.instances.iter().map(row).collect(),
            backup: status.backup.clone(),
            concerns: CONDITIONS.into_iter().filter_map(concern).collect(),
            notes: stale.into_iter().chain(gauges.gaps).collect(),
        }
    }

    fn cells(&self, row: &Row) -> [String; 8] {
        let status = &row.status;
        let state = match status.phase {
            _ if row.fenced => "Fenced".to_owned(),
            _ if status.lost_since.is_some() => "Lost".to_owned(),
            Phase::Pending if self.hibernates => "Stopped".to_owned(),
            phase => format!("{phase:?}"),
        };
        let lag = row.lag.as_ref().map(|lag| match lag.seconds.filter(|seconds| lag.bytes > 0 && *seconds >= 0.1) {
            Some(seconds) => format!("{}, {seconds:.1}s", bytes(lag.bytes)),
            None => bytes(lag.bytes),
        });
        let usage = |disk: Disk| {
            let size = disk.used_bytes.saturating_add(disk.free_bytes);
            format!("{}% of {}", disk.used_bytes.saturating_mul(100).div_ceil(size.max(1)), bytes(size))
        };
        [
            status.name.clone(),
            or_dash(status.role.map(|role| format!("{role:?}").to_lowercase())),
            state,
            if status.voter { "yes" } else { "no" }.to_owned(),
            or_dash(lag),
            or_dash(row.disk.map(usage)) + &row.wal_disk.map(|wal| format!(", WAL {}", usage(wal))).unwrap_or_default(),
            or_dash(status.node.as_ref()),
            or_dash(status.postgres_version.as_ref()),
        ]
    }
}

impl fmt::Display for Picture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let state = match (self.ready, self.healthy) {
            _ if self.outdated => "has no current report from the operator",
            (true, true) if self.is_replica => "is a replica, and is healthy",
            (true, false) if self.is_replica => "is a replica, and is not healthy",
            (true, true) => "takes writes, and is healthy",
            (true, false) => "takes writes, but is not healthy",
            (false, _) if self.hibernates => "hibernates",
            (false, _) => "takes no writes",
        };
        writeln!(f, "{} in {} {state}.\n", self.name, self.namespace)?;
        let header = ["INSTANCE", "ROLE", "STATE", "VOTER", "LAG", "DISK", "NODE", "VERSION"];
        writeln!(f, "{}\n", table(header, self.instances.iter().map(|row| self.cells(row))))?;
        writeln!(f, "Service:     {}", self.service)?;
        if let Some(Quorum { durability, epoch, voters, copies, electors }) = &self.quorum {
            let durability = or_dash(durability.map(|durability| format!("{durability:?}")));
            writeln!(
                f,
                "Quorum:      {durability}. Commits are on {copies} of {voters} voters, and an election needs {electors}. \
                 Epoch {epoch}."
            )?;
        }
        if !self.is_replica {
            writeln!(f, "{}", backup::summary(self.backup.as_ref()))?;
        }

        let mut remarks: Vec<String> = Vec::new();
        for Concern { condition, status, reason, message } in
            self.concerns.iter().filter(|_| !self.hibernates || self.ready)
        {
            // Reconciling repeats what the others say.
            let repeats = *condition == ConditionType::Reconciling.as_str();
            let is_new = |sentence: &&str| !repeats || remarks.iter().all(|said| !said.contains(sentence.trim_end()));
            let news: String = message.split_inclusive(". ").filter(is_new).collect();
            if !repeats || !news.is_empty() {
                remarks.push(format!("{condition} is {status} ({reason}). {}", news.trim_end()));
            }
        }
        for InstanceStatus { name, pending_restart, .. } in self.instances.iter().map(|row| &row.status) {
            remarks.extend(
                (!pending_restart.is_empty())
                    .then(|| format!("{name} awaits a restart for {}.", listed(pending_restart))),
            );
        }
        remarks.extend(self.notes.iter().cloned());
        if remarks.is_empty() { Ok(()) } else { writeln!(f, "\n{}", remarks.join("\n")) }
    }
}

#[cfg(test)]
mod tests {
    use howdah_crds::names;
    use serde_json::json;

    use super::*;
    use crate::snapshot::sample::healthy;

    #[test]
    fn a_cluster_is_not_called_healthy_on_the_word_of_an_operator_that_is_down() {
        let text = Picture::new(&healthy(), Gauges::default(), Some("ops".to_owned())).to_string();
        assert!(!text.contains("healthy") && text.contains("The operator in ops does not run"), "{text}");
    }

    #[test]
    fn a_pause_is_shown_for_as_long_as_its_annotation_asks() {
        let notes = |snapshot: &Snapshot| Picture::new(snapshot, Gauges::default(), None).notes.concat();
        let mut snapshot = healthy().paused();
        assert!(notes(&snapshot).ends_with("kubectl annotate pgc shop howdah.dev/paused-"));
        assert!(snapshot.ensure_not_paused().is_err() && snapshot.news().contains("paused"));
        snapshot.resource.metadata.annotations = Some([(names::PAUSED_ANNOTATION.into(), "false".into())].into());
        assert_eq!(notes(&snapshot), "");
    }

    #[test]
    fn a_cluster_in_trouble() {
        let mut snapshot = healthy()
            .annotated(&names::fence_annotation("shop-3"), "true")
            .saying("Healthy", false, "InstancesNotReady", "shop-3 is fenced.")
            .saying("Reconciling", true, "Repairing", "shop-3 is fenced.")
            .saying("BackedUp", false, "DrillFailed", "The drill failed.");
        let backup = json!({"restorableFrom": "2030-01-01T02:00:00Z", "lastBackup": "2030-01-05T02:00:00Z", "count": 5, "size": "3Gi"});
        snapshot.status.backup = serde_json::from_value(backup).unwrap();
        snapshot.status.instances[1].pending_restart = vec!["shared_buffers".into()];
        snapshot.status.epoch = Some(3);
        snapshot.status.retired_below = Some(1);
        let disk = Disk { used_bytes: 3 << 30, free_bytes: 7 << 30 };
        let gauges = Gauges {
            lags: vec![Lag { application: "shop-2:01:4".into(), bytes: 5 << 20, seconds: Some(1.25) }],
            disks: [("shop-1".into(), vec![disk, disk]), ("shop-2".into(), vec![disk])].into(),
            gaps: vec![],
        };
        insta::assert_snapshot!(Picture::new(&snapshot, gauges, None));
    }
}
