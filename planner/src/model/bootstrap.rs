//! Where a cluster's first data comes from.

use howdah_contract::backup_settings::Source;
use howdah_contract::replica::ReplicaConfig;
use howdah_contract::report::{Problem, ProblemKind};
use howdah_contract::repository::{Bootstrap, CloneConfig, RestoreConfig};
use howdah_crds::names;
use howdah_crds::network_spec::Route;
use k8s_openapi::api::core::v1::PersistentVolumeClaim;

use super::kind::{Key, Kind};
use super::pvc::Pvc;
use super::stored::Stored;
use super::view::View;

/// How a founder is to get its data. Once there is data, `spec.bootstrap` has no effect.
pub fn method(view: &View) -> Bootstrap {
    if let Some(restore) = view.snapshot.refounding() {
        return serde_json::from_value(restore.source.clone()).map_or(Bootstrap::InitdbIfNew, Bootstrap::Restore);
    }
    match &view.settings.source {
        _ if view.leadership.has_been_founded => Bootstrap::InitdbIfNew,
        _ if view.settings.follows() => Bootstrap::Replica,
        // It has been promoted, and has lost its data.
        Source::InitdbIfNew if view.settings.replica.as_ref().is_some_and(ReplicaConfig::has_source) => {
            Bootstrap::Replica
        }
        Source::InitdbIfNew => Bootstrap::InitdbIfNew,
        Source::Initdb => Bootstrap::Initdb,
        Source::Restore(restore) => {
            let can_be_empty = restore_pvc_key(view).is_none_or(|key| {
                let pvc = view.snapshot.get(&key).and_then(Stored::parse::<PersistentVolumeClaim>);
                pvc.as_ref().is_some_and(Pvc::names_its_volume)
            });
            let initialize_if_empty = restore.initialize_if_empty && can_be_empty;
            Bootstrap::Restore(RestoreConfig { initialize_if_empty, ..*restore.clone() }.into())
        }
        Source::Import(import) => Bootstrap::Import(import.clone()),
        Source::Clone(source) => {
            let services = source_key(view).and_then(|key| view.snapshot.get(&key)?.accepted_services());
            let service = services.unwrap_or_default().name(source, Route::Read);
            Bootstrap::Clone(CloneConfig {
                host: view.environment.service_host(&service, &view.snapshot.namespace),
                certificate_secret: names::certificate_secret(source),
            })
        }
    }
}

/// The PVC that `ifEmpty` asks about, until there is data.
pub fn restore_pvc_key(view: &View) -> Option<Key> {
    match &view.settings.source {
        Source::Restore(restore) if restore.initialize_if_empty && !view.leadership.has_been_founded => {
            Some(Kind::PersistentVolumeClaim.named(restore.repository.claim()?))
        }
        _ => None,
    }
}

/// The cluster to clone, until there is data.
pub fn source_key(view: &View) -> Option<Key> {
    let Source::Clone(source) = &view.settings.source else { return None };
    (!view.leadership.has_been_founded).then(|| Kind::PostgresCluster.named(source))
}

/// The PVCs of the repositories that agents need: the cluster's own, and those that its data comes from.
pub fn repository_pvcs(view: &View) -> Vec<String> {
    let mut pvcs: Vec<String> = view.settings.repository_claim().map(str::to_owned).into_iter().collect();
    if let Bootstrap::Restore(restore) = method(view) {
        pvcs.extend(restore.repository.claim().map(str::to_owned));
    }
    pvcs.dedup();
    let source = view.settings.replica.as_ref().and_then(|replica| replica.repository.as_ref()?.claim());
    let source = source.map(str::to_owned).filter(|pvc| !pvcs.contains(pvc));
    pvcs.extend(source);
    pvcs
}

/// Why the founder has given up on getting its data.
pub fn failure<'a>(view: &View<'a>) -> Option<&'a Problem> {
    let problem = view.snapshot.answers.get(view.leadership.founder()?)?.problem.as_ref()?;
    (problem.kind() == ProblemKind::BadSpec).then_some(problem)
}
