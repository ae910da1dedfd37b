//! `backup` and `backups`.

use anyhow::{Result, ensure};
use howdah_crds::backup::{BackupPhase, BackupType, PostgresBackup, PostgresBackupStatus};
use howdah_crds::backup_status::{BackupStatus, EarlierWindow};
use serde_json::json;

use crate::kubectl::{BACKUPS, Kubectl, Object};
use crate::output::{Format, instant, or_dash, table};
use crate::snapshot::Snapshot;
use crate::subject;
use crate::wait::{A_DAY, Look, Waiting};

#[derive(clap::Args)]
pub struct Backup {
    #[command(flatten)]
    subject: subject::Cluster,
    /// A name to restore it by, such as before-migration
    #[arg(long, value_parser = subject::name)]
    name: Option<String>,
    /// Incremental needs PostgreSQL 17 or later
    #[arg(long = "type", value_enum, ignore_case = true, default_value = "full", value_name = "TYPE")]
    kind: Kind,
    #[command(flatten)]
    waiting: Waiting,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Kind {
    Full,
    Incremental,
}

#[derive(clap::Args)]
pub struct Backups {
    #[command(flatten)]
    subject: subject::Cluster,
}

pub fn ensure_repository(snapshot: &Snapshot) -> Result<()> {
    let advice = "Set spec.backup.repository with `kubectl edit pgc";
    ensure!(snapshot.resource.spec.backup.is_some(), "{0} has no place for backups. {advice} {0}`.", snapshot.name);
    Ok(())
}

impl Backup {
    pub async fn run(&self, kubectl: &Kubectl, format: Format) -> Result<()> {
        let snapshot = self.subject.find(kubectl).await?;
        let cluster = &snapshot.name;
        ensure_repository(&snapshot)?;
        snapshot.ensure_not_paused()?;
        ensure!(!snapshot.resource.spec.hibernate, "{cluster} hibernates. To start it: kubectl howdah wake {cluster}");
        let kind = match self.kind {
            Kind::Full => BackupType::Full,
            Kind::Incremental => BackupType::Incremental,
        };
        let metadata =
            self.name.as_ref().map_or(json!({"generateName": format!("{cluster}-")}), |name| json!({"name": name}));
        let spec = json!({"cluster": cluster, "type": kind});
        let manifest =
            json!({"apiVersion": "howdah.dev/v1", "kind": "PostgresBackup", "metadata": metadata, "spec": spec});
        let created = kubectl.create(&manifest, &[]).await?;
        let (name, what) = (created.name(), format!("the backup {}", created.name()));
        let look = async || Ok(progress(kubectl.find(BACKUPS, name).await?));
        let Some(backup) = self.waiting.maybe(kubectl, &what, A_DAY, look).await? else {
            return format.show(&created, format!("The backup {name} is asked for."));
        };
        let status = backup.status.clone().unwrap_or_default();
        let (size, duration, remark) =
            (or_dash(status.size), or_dash(status.duration), status.message.unwrap_or_default());
        format.show(&backup, format!("The backup {name} stored {size} in {duration}. {remark}"))
    }
}

fn progress(backup: Option<PostgresBackup>) -> Look<PostgresBackup> {
    let Some(backup) = backup else { return Look::Failed("the PostgresBackup was deleted".to_owned()) };
    let status = backup.status.clone().unwrap_or_default();
    match (status.phase, status.progress.zip(status.instance)) {
        (BackupPhase::Succeeded, _) => Look::Done(backup),
        (BackupPhase::Failed, _) => Look::Failed(format!("the backup failed. {}", or_dash(status.message))),
        (BackupPhase::Running, Some((progress, instance))) => {
            Look::Underway(format!("{progress} of {instance} is read."))
        }
        (phase @ (BackupPhase::Running | BackupPhase::Pending), _) => {
            Look::Underway(status.message.unwrap_or_else(|| format!("{phase:?}")))
        }
    }
}

impl Backups {
    pub async fn run(&self, kubectl: &Kubectl, format: Format) -> Result<()> {
        let snapshot = self.subject.find(kubectl).await?;
        let mut all: Vec<PostgresBackup> = kubectl.get(&[BACKUPS]).await?;
        all.retain(|backup| backup.spec.cluster == snapshot.name);
        let repository = snapshot.status.backup.as_ref();
        let header = ["NAME", "TYPE", "PHASE", "FINISHED", "SIZE", "DURATION", "ID", "KEPT AS", "MESSAGE"];
        all.sort_by_key(|backup| backup.metadata.creation_timestamp.clone());
        let rows = rows(&all, &repository.cloned().unwrap_or_default());
        let rows = if rows.is_empty() { String::new() } else { table(header, rows) };
        let summary = summary(repository);
        let text = kubectl.aim(format!("{summary}\n\n{rows}"));
        format.show(&json!({"cluster": snapshot.name, "repository": snapshot.status.backup, "items": all}), text)
    }
}

/// A backup stays in the repository when its object goes, as with its cluster or its namespace.
fn rows(objects: &[PostgresBackup], repository: &BackupStatus) -> Vec<[String; 9]> {
    let stored = &repository.stored;
    // The list may be cut short, or be older than the backup.
    let is_gone = |status: &PostgresBackupStatus| {
        let is_listed = stored.iter().any(|backup| Some(&backup.id) == status.id.as_ref());
        let is_older =
            status.started.as_ref().zip(repository.last_backup.as_ref()).is_some_and(|(began, last)| began.0 < last.0);
        status.phase == BackupPhase::Succeeded
            && !is_listed
            && is_older
            && repository.count == stored.len().try_into().ok()
    };
    let kept_as = |id: Option<&String>| {
        let tiers = stored.iter().filter(|backup| Some(&backup.id) == id).flat_map(|backup| &backup.kept_as);
        or_dash(tiers.map(|tier| format!("{tier:?}")).reduce(|all, tier| format!("{all},{tier}")))
    };
    let has_object = |id: &String| {
        objects.iter().any(|object| object.status.as_ref().is_some_and(|status| status.id.as_ref() == Some(id)))
    };
    let alone = stored.iter().rev().filter(|backup| !has_object(&backup.id)).cloned().map(|backup| {
        let (kind, remark) = (format!("{:?}", backup.kind), "Only in the repository: restore it by its ID.");
        [
            backup.name,
            kind,
            "Succeeded".into(),
            instant(backup.finished.0),
            backup.size,
            "-".into(),
            backup.id.clone(),
            kept_as(Some(&backup.id)),
            remark.into(),
        ]
    });
    let row = |backup: &PostgresBackup| {
        let mut status = backup.status.clone().unwrap_or_default();
        if is_gone(&status) {
            status.message = Some("It has expired or is damaged, and cannot be restored.".to_owned());
        }
        [
            or_dash(backup.metadata.name.as_ref()),
            format!("{:?}", status.kind.unwrap_or(backup.spec.kind)),
            format!("{:?}", status.phase),
            or_dash(status.finished.map(|time| instant(time.0))),
            or_dash(status.size),
            or_dash(status.duration),
            or_dash(status.id.as_ref()),
            kept_as(status.id.as_ref()),
            status.message.unwrap_or_default(),
        ]
    };
    alone.chain(objects.iter().map(row)).collect()
}

/// The windows that can be restored, and the last backup and drill.
pub fn summary(status: Option<&BackupStatus>) -> String {
    let Some(status) = status else { return "Backups:     none, because there is no spec.backup".to_owned() };
    let until = status.restorable_until.as_ref().map_or("now".to_owned(), |time| instant(time.0));
    let window = status.restorable_from.as_ref().map(|from| format!("{} to {until}", instant(from.0)));
    let stored = status.last_backup.as_ref().map(|last| {
        format!("{} in {}, the last at {}", or_dash(status.count), or_dash(status.size.as_ref()), instant(last.0))
    });
    let next = status.schedules.iter().filter_map(|schedule| Some(schedule.next_run.as_ref()?.0)).min();
    let drill = status.last_drill.as_ref().map(|drill| format!("{:?} at {}", drill.result, instant(drill.finished.0)));
    let none = if status.count.is_some() { "none yet" } else { "not known until the primary has read the repository" };
    let [window, stored] = [window, stored].map(|text| text.unwrap_or_else(|| none.to_owned()));
    let drill = drill.unwrap_or_else(|| "none yet".to_owned());
    let hindrance = status.retention_error.as_ref().map(|why| format!("\nRetention:   frees no space: {why}."));
    let next = next.map(|time| format!(", the next at {}", instant(time))).unwrap_or_default();
    let line = |window: &EarlierWindow| {
        format!(
            "\n             {} to {}, of the incarnation {}",
            instant(window.from.0),
            instant(window.until.0),
            window.incarnation
        )
    };
    let earlier: String = status.earlier.iter().map(line).collect();
    format!(
        "Restorable:  {window}{earlier}\nBackups:     {stored}{next}\nLast drill:  {drill}{}",
        hindrance.unwrap_or_default()
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_the_repository_holds_is_shown_with_or_without_an_object() {
        let (early, late) = ("2030-01-01T02:00:00Z", "2030-01-02T02:00:00Z");
        let stored =
            ["new", "old"].map(|id| json!({"id": id, "name": id, "type": "Full", "finished": early, "size": "1Gi", "keptAs": ["Held", "Daily"]}));
        let status = json!({"earlier": [{"incarnation": "a1", "from": early, "until": late}], "stored": stored});
        let status: BackupStatus = serde_json::from_value(status).unwrap();
        let object = json!({"metadata": {"name": "nightly"}, "spec": {"cluster": "shop"}, "status": {"phase": "Succeeded", "id": "new"}});
        let rows = rows(&[serde_json::from_value(object).unwrap()], &status);
        assert_eq!(Vec::from_iter(rows.iter().map(|row| [&row[0], &row[6]])), [["old", "old"], ["nightly", "new"]]);
        assert!(rows.iter().all(|row| row[7] == "Held,Daily"));
        let expired = json!({"metadata": {}, "spec": {"cluster": "shop"}, "status": {"phase": "Succeeded", "id": "x", "started": early}});
        let remark = |count| {
            let known = serde_json::from_value(json!({"count": count, "lastBackup": late})).unwrap();
            super::rows(&[serde_json::from_value(expired.clone()).unwrap()], &known)[0][8].clone()
        };
        assert_eq!([remark(0), remark(40)], ["It has expired or is damaged, and cannot be restored.", ""]);
        assert!(
            summary(Some(&status))
                .contains("2030-01-01 02:00:00 UTC to 2030-01-02 02:00:00 UTC, of the incarnation a1")
        );
    }
}
