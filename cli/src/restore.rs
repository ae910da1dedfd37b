//! `restore`.

use anyhow::{Context, Result, anyhow};
use howdah_crds::names::{CLUSTER_LABEL, MAX_CLUSTER_NAME};
use howdah_crds::restore::{PostgresRestore, PostgresRestoreSpec, RestorePhase};
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::backup::ensure_repository;
use crate::consent::Consent;
use crate::create::{about_flags, cluster_name, spec_of, welcome};
use crate::kubectl::{CLUSTERS, Kubectl, Object, RESTORES};
use crate::output::{Format, instant, note, or_dash};
use crate::snapshot::Snapshot;
use crate::wait::{A_DAY, Look, Waiting};
use crate::{moment, subject};

#[derive(clap::Args)]
#[command(group(clap::ArgGroup::new("target").required(true)))]
pub struct Restore {
    #[command(flatten)]
    subject: subject::Cluster,
    /// Such as "10 minutes ago", "yesterday 17:00 CET", "2026-12-24 17:59:00+01" or latest
    #[arg(long, group = "target", value_name = "TIME", allow_hyphen_values = true)]
    to: Option<String>,
    /// The end of a backup, by its name or id
    #[arg(long, group = "target", value_name = "BACKUP")]
    to_backup: Option<String>,
    /// A name that was given to pg_create_restore_point()
    #[arg(long, group = "target", value_name = "NAME")]
    to_restore_point: Option<String>,
    /// A position in the WAL, such as 0/3000060
    #[arg(long, group = "target", value_name = "LSN")]
    to_lsn: Option<String>,
    /// The id of a transaction
    #[arg(long, group = "target", value_name = "XID")]
    to_xid: Option<String>,
    /// Stop just after the target, and not just before it
    #[arg(long)]
    inclusive: bool,
    /// The backup to start from, as when a later one is damaged
    #[arg(long, value_name = "BACKUP")]
    from_backup: Option<String>,
    /// The new cluster [default: CLUSTER-restored]
    #[arg(long, value_name = "NAME", value_parser = cluster_name)]
    into: Option<String>,
    /// Rewind the cluster itself, with the same Services and Secrets
    #[arg(long, conflicts_with = "into")]
    in_place: bool,
    /// How long the volumes from before are kept [default: 24h]
    #[arg(long, value_name = "PERIOD", requires = "in_place")]
    keep_old_volumes: Option<String>,
    #[command(flatten)]
    consent: Consent,
    #[command(flatten)]
    waiting: Waiting,
}

impl Restore {
    pub async fn run(&self, kubectl: &Kubectl, format: Format) -> Result<()> {
        let time = self.to.as_ref().map(|text| moment::parse(text, Timestamp::now()));
        let time = time.transpose().map_err(|advice| anyhow!("--to {advice}."))?.flatten();
        let snapshot = self.subject.find(kubectl).await?;
        ensure_repository(&snapshot)?;
        snapshot.ensure_not_paused()?;
        let cluster = &snapshot.name;
        let into = match &self.into {
            None if !self.in_place => Some(free_name(cluster, &kubectl.get(&[&format!("{CLUSTERS},pvc")]).await?)),
            given => given.clone(),
        };
        let spec = self.spec(&snapshot, time, into.as_deref())?;
        let others = [&self.to_backup, &self.to_restore_point, &self.to_lsn, &self.to_xid];
        let target = time.map(instant).or_else(|| others.into_iter().flatten().next().cloned());
        let target = target.unwrap_or_else(|| "the latest commit".to_owned());
        if let Some(into) = &into {
            note(format!("Restoring {cluster} as of {target} into the new cluster {into}. {cluster} stays as it is."));
        } else {
            let kept = self.keep_old_volumes.as_deref().unwrap_or("24h");
            let consequence = format!(
                "{cluster} goes back to {target}, and is down meanwhile. All that was committed since is undone. The old \
                 volumes are kept for {kept}."
            );
            self.consent.ask(&snapshot, &consequence)?;
        }
        let metadata = json!({"generateName": format!("{cluster}-restore-")});
        let manifest =
            json!({"apiVersion": "howdah.dev/v1", "kind": "PostgresRestore", "metadata": metadata, "spec": spec});
        let created = kubectl.create(&manifest, &[]).await?;
        let name = created.name();
        if self.in_place {
            note(kubectl.aim(format!("To call it off: kubectl delete pgrestore {name}")));
        }
        let look = async || Ok(progress(kubectl.find(RESTORES, name).await?));
        let Some(restore) = self.waiting.maybe(kubectl, "the restore", A_DAY, look).await? else {
            return format.show(&created, format!("The restore {name} is asked for."));
        };
        if let Some(caveat) = restore.status.as_ref().and_then(|status| status.plan.as_ref()?.caveat.as_ref()) {
            note(format!("Warning: {caveat}"));
        }
        format.show(&restore, kubectl.aim(welcome(into.as_ref().unwrap_or(cluster))))
    }

    fn spec(&self, snapshot: &Snapshot, time: Option<Timestamp>, into: Option<&str>) -> Result<Value> {
        let missing = || format!("{} has never had data, so there is nothing to rewind", snapshot.name);
        let incarnation =
            self.in_place.then(|| snapshot.status.incarnation.as_ref().with_context(missing)).transpose()?;
        let fields = [
            ("cluster", "CLUSTER", json!(snapshot.name)),
            ("target.time", "--to", json!(time.map(|time| format!("{time:.6}")))),
            ("target.backup", "--to-backup", json!(self.to_backup)),
            ("target.restorePoint", "--to-restore-point", json!(self.to_restore_point)),
            ("target.lsn", "--to-lsn", json!(self.to_lsn)),
            ("target.xid", "--to-xid", json!(self.to_xid)),
            ("fromBackup", "--from-backup", json!(self.from_backup)),
            ("into", "--into", json!(into)),
            ("inPlace.incarnation", "--in-place", json!(incarnation)),
            ("inPlace.keepOldVolumes", "--keep-old-volumes", json!(self.keep_old_volumes)),
        ];
        let mut spec = spec_of(&fields);
        if let Some(target) = spec.get_mut("target").filter(|_| self.inclusive) {
            target["inclusive"] = true.into();
        }
        let checked = howdah_contract::restore::check(&serde_json::from_value::<PostgresRestoreSpec>(spec.clone())?);
        checked.map_err(|flaws| about_flags(&fields, flaws.to_string().replace("use inPlace", "use --in-place")))?;
        Ok(spec)
    }
}

/// `objects` are the namespace's clusters and claims. A deleted cluster's claims keep its name taken.
fn free_name(cluster: &str, objects: &[Value]) -> String {
    let has = |object: &Value, name: &str| object.name() == name || object["metadata"]["labels"][CLUSTER_LABEL] == name;
    let names = (1..).map(|number: usize| {
        let suffix = if number == 1 { "-restored".to_owned() } else { format!("-restored{number}") };
        format!("{cluster:.room$}{suffix}", room = MAX_CLUSTER_NAME - suffix.len())
    });
    names.into_iter().find(|name| !objects.iter().any(|object| has(object, name))).unwrap_or_default()
}

fn progress(restore: Option<PostgresRestore>) -> Look<PostgresRestore> {
    let Some(restore) = restore else { return Look::Failed("the PostgresRestore was deleted".to_owned()) };
    let status = restore.status.clone().unwrap_or_default();
    match status.phase {
        RestorePhase::Succeeded => Look::Done(restore),
        RestorePhase::Failed => Look::Failed(format!("the restore failed. {}", or_dash(status.message))),
        phase @ (RestorePhase::Pending | RestorePhase::Checking | RestorePhase::Restoring) => {
            Look::Underway(status.message.unwrap_or_else(|| format!("{phase:?}")))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::command::parsed;
    use crate::snapshot::sample::healthy;

    #[test]
    fn flags_become_a_spec_or_a_complaint_about_them() {
        let spec = |line, into| parsed::<Restore>(line).spec(&healthy(), None, into).map_err(|error| error.to_string());
        assert_eq!(spec("--to latest --inclusive", Some("copy")), Ok(json!({"cluster": "shop", "into": "copy"})));
        assert_eq!(
            spec("--to-xid 740 --inclusive --in-place", None),
            Ok(
                json!({"cluster": "shop", "target": {"xid": "740", "inclusive": true}, "inPlace": {"incarnation": "first"}})
            )
        );
        assert!(spec("--to-lsn 3000060", Some("copy")).unwrap_err().starts_with("--to-lsn must be"));
        assert!(spec("--to-backup=", Some("copy")).unwrap_err().starts_with("--to-backup must be"));
        assert!(spec("--to latest", Some("shop")).unwrap_err().ends_with("use --in-place."));
    }

    #[test]
    fn a_second_guess_gets_another_name() {
        let left_behind =
            json!({"metadata": {"name": "shop-restored2-1", "labels": {CLUSTER_LABEL: "shop-restored2"}}});
        assert_eq!(free_name("shop", &[]), "shop-restored");
        assert_eq!(free_name("shop", &[json!({"metadata": {"name": "shop-restored"}}), left_behind]), "shop-restored3");
        assert_eq!(free_name(&"a".repeat(MAX_CLUSTER_NAME), &[]).len(), MAX_CLUSTER_NAME);
    }
}
