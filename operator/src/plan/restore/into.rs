//! A restore into a new cluster. The source's pass makes that cluster, and its own passes report from then on.

use howdah_contract::repository::Goal;
use howdah_contract::settings::Settings;
use howdah_crds::backup_spec::{Bootstrap, FromRepository, IfEmpty, OnDelete};
use howdah_crds::restore::{RestorePhase, RestorePlan};
use howdah_crds::status::ConditionType;
use howdah_crds::text::in_words;
use howdah_crds::{PostgresClusterSpec, unknown_spec_fields};
use serde_json::{Value, json};

use super::{CLUSTER_DELETED, Halt, caveat, fail, fits, progress, succeed};
use crate::kind::Kind;
use crate::objects::{Object, merge, workload};
use crate::plan::request::Restore;
use crate::plan::{Event, Step};
use crate::snapshot::{RESTORE_ANNOTATION, Snapshot};
use crate::version;
use crate::view::View;

/// Whether the restore has made its cluster already.
pub(super) fn is_made(snapshot: &Snapshot, restore: &Restore, target: &str) -> Result<bool, Halt> {
    match snapshot.objects.get(&Kind::PostgresCluster.named(target)) {
        Some(cluster) if cluster["metadata"]["annotations"][RESTORE_ANNOTATION] == restore.request.uid() => Ok(true),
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
pub(super) fn spec(view: &View, restore: &Restore, goal: &Goal, found: Option<&RestorePlan>) -> Result<Value, Halt> {
    let overrides = &restore.object.spec.overrides;
    let refuse = |why: String| Halt::Refuse(format!("spec.overrides does not give a valid cluster: {why}"));
    let unknown = unknown_spec_fields(overrides);
    if !unknown.is_empty() {
        return Err(refuse(format!("it has no field {}.", in_words(unknown.iter().map(|path| format!("spec{path}"))))));
    } else if overrides.get("bootstrap").is_some() {
        return Err(refuse("the restore sets spec.bootstrap.".to_owned()));
    }
    let mut spec = json!(copy(view, restore, goal, found));
    if overrides.is_object() {
        merge::patch(&mut spec, overrides);
    }
    let typed: PostgresClusterSpec =
        serde_path_to_error::deserialize(&spec).map_err(|error| refuse(format!("spec.{} is wrong.", error.path())))?;
    let settings = Settings::check(&typed, view.proven_image()).map_err(|flaws| refuse(flaws.to_string()))?;
    let trial = View { spec: typed.clone(), settings, instances: vec![], rivals: vec![], record: None, ..*view };
    trial.check_templates().map_err(|flaws| refuse(flaws.to_string()))?;
    if let Some(found) = found {
        fits(found, trial.settings.volume_bytes, "Raise spec.overrides.storage.size")?;
    }
    Ok(json!(typed))
}

fn copy(view: &View, restore: &Restore, goal: &Goal, found: Option<&RestorePlan>) -> PostgresClusterSpec {
    let mut spec = view.spec.clone();
    let source = FromRepository {
        repository: spec.backup.take().map(|backup| backup.repository),
        target: restore.object.spec.target.clone(),
        incarnation: goal.incarnation.clone(),
        from_backup: goal.backup.clone(),
        if_empty: IfEmpty::Fail,
    };
    spec.bootstrap = Bootstrap { restore: Some(source), ..Bootstrap::default() };
    (spec.instances, spec.durability, spec.on_delete) = (1, None, OnDelete::default());
    (spec.hibernate, spec.maintenance_window, spec.replica_of) = (false, None, None);
    (spec.services, spec.tls.server_secret, spec.pooler) = Default::default();
    own_contents(&mut spec);
    let older = found
        .map(|found| found.postgres_version.unsigned_abs())
        .filter(|it| view.major_version().is_some_and(|now| now != *it));
    let image =
        older.map_or(Some(view.proven_image()), |older| version::image_for(view.snapshot, view.environment, older));
    // With no version of its own, it takes that of the backup.
    (spec.image, spec.postgres.version) = (image.map(str::to_owned), None);
    let status = &view.snapshot.status;
    if let Some(older) = older.map(|it| it.to_string()).filter(|it| status.former_images.contains_key(it)) {
        // Today's may include some that the older version does not know.
        spec.postgres.parameters = status.former_parameters.get(&older).cloned().unwrap_or_default();
    }
    spec.storage.size = workload::size(view.volume_bytes()).into();
    // A cloud trusts an account by its name.
    let repository = view.settings.backup.as_ref().map(|backup| &backup.repository);
    if repository.is_some_and(|it| it.credentials_secret.is_none() && it.claim().is_none()) {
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

pub(super) fn create(view: &View, restore: &Restore, target: &str, spec: Value) -> Step {
    let mut cluster = Object::kept(view.snapshot, Kind::PostgresCluster.named(target), json!({"spec": spec}));
    cluster.json["metadata"] = json!({"name": target, "annotations": {RESTORE_ANNOTATION: restore.request.uid()}});
    let note = format!("Created the cluster {target} for the restore {}.", restore.request.key.name);
    Step::create(cluster).announced(Event::normal("Restoring", note))
}

/// `view` is of the cluster that `spec.into` names.
pub(super) fn follow(view: &View, restore: &Restore) -> Option<Step> {
    let (snapshot, name) = (view.snapshot, view.name());
    if snapshot.made_by.as_deref() != Some(restore.request.uid()) {
        return fail(restore, CLUSTER_DELETED, snapshot.now).filter(|_| !restore.is_early());
    }
    if snapshot.status.established || snapshot.status.is(ConditionType::Ready) {
        succeed(restore, &format!("The cluster {name} is Ready.{}", caveat(restore).unwrap_or_default()), snapshot.now)
    } else if let Some(problem) = view.founding_failure() {
        let problem = problem.trim_end_matches('.');
        fail(restore, &format!("{problem}. The cluster {name} is left for you to correct or delete."), snapshot.now)
    } else {
        let message = format!("Restoring into the cluster {name}. {}", progress(snapshot));
        restore.request.enter(RestorePhase::Restoring, message.trim_end())
    }
}
