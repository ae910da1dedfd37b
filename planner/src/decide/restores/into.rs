//! A restore into a new cluster. The source's reconcile makes that cluster, and its own report from then on.

use howdah_contract::repository::Goal;
use howdah_contract::settings::Settings;
use howdah_crds::backup_spec::{Bootstrap, FromRepository, IfEmpty, OnDelete};
use howdah_crds::restore::RestorePlan;
use howdah_crds::text::in_words;
use howdah_crds::{PostgresClusterSpec, unknown_spec_fields};
use serde_json::json;

use super::halt::{Halt, fits};
use crate::model::images;
use crate::model::instances::Instances;
use crate::model::kind::Kind;
use crate::model::labels::RESTORE_ANNOTATION;
use crate::model::leadership::Leadership;
use crate::model::pvc::quantity;
use crate::model::request::Restore;
use crate::model::snapshot::Snapshot;
use crate::model::view::View;
use crate::template::{self, merge};

/// Whether the restore has made its cluster already.
pub fn is_made(snapshot: &Snapshot, restore: &Restore, target: &str) -> Result<bool, Halt> {
    match snapshot.get(&Kind::PostgresCluster.named(target)) {
        Some(cluster) if cluster.annotation(RESTORE_ANNOTATION) == Some(restore.request.uid()) => Ok(true),
        Some(_) => Err(Halt::Refuse(format!("The cluster {target} exists already. Give spec.into another name."))),
        // A cluster adopts kept volumes, and would then hold their data, not the backup's.
        None if snapshot.names_with_volumes.contains(target) => Err(Halt::Refuse(format!(
            "An earlier cluster {target} has left volumes behind. Give spec.into another name, or delete them with \
             `kubectl delete pvc -l howdah.dev/cluster={target}`."
        ))),
        None => Ok(false),
    }
}

/// The new cluster's spec. Before the check has `found` anything, it serves to find mistakes in the overrides early.
pub fn spec(
    view: &View,
    restore: &Restore,
    goal: &Goal,
    found: Option<&RestorePlan>,
) -> Result<PostgresClusterSpec, Halt> {
    let overrides = &restore.spec.overrides;
    let refuse = |why: String| Halt::Refuse(format!("spec.overrides does not give a valid cluster: {why}"));
    let unknown = unknown_spec_fields(overrides);
    if !unknown.is_empty() {
        return Err(refuse(format!("it has no field {}.", in_words(unknown.iter().map(|path| format!("spec{path}"))))));
    } else if overrides.get("bootstrap").is_some() {
        return Err(refuse("the restore sets spec.bootstrap.".to_owned()));
    }
    let mut merged = json!(copy(view, restore, goal, found));
    if overrides.is_object() {
        merge::patch(&mut merged, overrides);
    }
    let spec: PostgresClusterSpec = serde_path_to_error::deserialize(&merged)
        .map_err(|error| refuse(format!("spec.{} is wrong.", error.path())))?;
    let settings = Settings::check(&spec, &view.images.proven).map_err(|flaws| refuse(flaws.to_string()))?;
    let leadership = Leadership::new(view.snapshot, None);
    let trial = View::new(view.snapshot, view.environment, spec, settings, Instances::default(), leadership);
    template::check(&trial).map_err(|flaws| refuse(flaws.to_string()))?;
    if let Some(found) = found {
        fits(found, trial.settings.volume_bytes, "Raise spec.overrides.storage.size")?;
    }
    Ok(trial.spec)
}

fn copy(view: &View, restore: &Restore, goal: &Goal, found: Option<&RestorePlan>) -> PostgresClusterSpec {
    let mut spec = view.spec.clone();
    let source = FromRepository {
        repository: spec.backup.take().map(|backup| backup.repository),
        as_of: None,
        target: restore.spec.target.clone(),
        incarnation: goal.incarnation.clone(),
        from_backup: goal.backup.clone(),
        if_empty: IfEmpty::Fail,
    };
    spec.bootstrap = Bootstrap { restore: Some(source), ..Bootstrap::default() };
    (spec.instances, spec.durability, spec.on_delete) = (1, None, OnDelete::default());
    (spec.hibernate, spec.maintenance_window, spec.replica_of) = (false, None, None);
    (spec.services, spec.tls.server_secret, spec.pooler) = Default::default();
    own_contents(&mut spec);
    let version = found.map(|found| found.postgres_version.unsigned_abs());
    let older = version.filter(|version| view.leadership.major_version.is_some_and(|now| now != *version));
    let image =
        older.map_or(Some(&*view.images.proven), |older| images::for_version(view.snapshot, view.environment, older));
    // With no version of its own, it takes that of the backup.
    (spec.image, spec.postgres.version) = (image.map(str::to_owned), None);
    let status = &view.snapshot.status;
    if let Some(older) = older.map(|older| older.to_string()).filter(|older| status.former_images.contains_key(older)) {
        // Today's may include some that the older version does not know.
        spec.postgres.parameters = status.former_parameters.get(&older).cloned().unwrap_or_default();
    }
    spec.storage.size = quantity(view.storage.new_volume_bytes).into();
    // A cloud trusts an account by its name.
    let repository = view.settings.backup.as_ref().map(|backup| &backup.repository);
    if repository.is_some_and(|repository| repository.credentials_secret.is_none() && repository.claim().is_none()) {
        spec.service_account.name = Some(view.account());
    }
    spec
}

/// A copy drops nothing, since what was dropped may be what it is made for. It has no consumers, and its own Secrets.
fn own_contents(spec: &mut PostgresClusterSpec) {
    spec.roles.retain(|role| !role.absent);
    spec.databases.retain(|database| !database.absent);
    for role in &mut spec.roles {
        (role.password_secret, role.secret_name) = (None, None);
    }
    for database in &mut spec.databases {
        (database.extensions, database.init_sql, database.publications, database.slots) = Default::default();
    }
}
