//! The objects whose names follow from the spec or from other objects. A snapshot must hold them if they exist, since
//! the cache lags, and lacks what has no label.

use howdah_crds::names;
use howdah_crds::network_spec::Route;

use super::backups::{drills, schedules};
use super::membership::moves;
use crate::model::bootstrap;
use crate::model::instance::Instance;
use crate::model::kind::{Key, Kind};
use crate::model::naming::{self, cron_job_key, drill_log_key, instance_keys};
use crate::model::request::{Backup, Restore};
use crate::model::view::View;

pub fn for_cluster(view: &View) -> Vec<Key> {
    let (name, provision) = (view.name(), &view.settings.provision);
    let mut keys = vec![Kind::ServiceAccount.named(view.account())];
    keys.extend(bootstrap::source_key(view).into_iter().chain(bootstrap::restore_pvc_key(view)));
    keys.extend(moves::successors_due(view).flat_map(|ordinal| instance_keys(name, ordinal)));
    let successors: Vec<Instance> =
        moves::successors_due(view).map(|ordinal| Instance::of(view.snapshot, ordinal)).collect();
    let with_wal = view.instances.all().chain(&successors).filter(|instance| view.storage.has_wal_volume(instance));
    keys.extend(with_wal.map(Instance::wal_pvc_key));

    let supplied = provision.logins().filter_map(|(_, login)| login.password_secret.clone());
    let made = provision.logins().map(|(role, _)| role.secret(name));
    keys.extend(
        supplied.chain(made).chain(view.settings.tls.server_secret.clone()).map(|name| Kind::Secret.named(name)),
    );
    keys.extend(for_network(view));
    keys
}

/// The pooler's objects and the NetworkPolicy, if the spec has them.
pub fn for_network(view: &View) -> Vec<Key> {
    let pooler = [Kind::Deployment.named(names::pooler(view.name())), Kind::Service.named(view.service(Route::Pooler))];
    let pooler = view.settings.pooler.as_ref().map(|_| pooler).into_iter().flatten();
    pooler.chain(view.settings.network_policy.as_ref().map(|_| Kind::NetworkPolicy.named(view.name()))).collect()
}

/// What only backups and restores need.
pub fn for_backups(view: &View) -> Vec<Key> {
    let (snapshot, name) = (view.snapshot, view.name());
    let open = Backup::all(&snapshot.objects).into_iter().filter(|backup| !backup.is_finished());
    let mut keys: Vec<Key> =
        open.filter_map(|backup| backup.started_job()).chain(drills::running_job(snapshot)).collect();
    if let Some(backup) = &view.settings.backup {
        let account = view.job_account(backup);
        keys.extend((account != view.account()).then(|| Kind::ServiceAccount.named(account)));
        keys.extend([Kind::Role, Kind::RoleBinding].map(|kind| kind.named(names::job_role(name))));
        keys.push(drill_log_key(name));
        if let Some(schedules) = schedules::in_force(view, backup) {
            keys.extend(schedules.backups.iter().map(|schedule| cron_job_key(name, &schedule.name)));
            keys.push(Kind::CronJob.named(names::drill_cron_job(name)));
        }
    }
    let early = Restore::all(&snapshot.objects)
        .into_iter()
        .filter(|restore| restore.is_early() && restore.spec.cluster == name);
    keys.extend(early.filter_map(|restore| restore.spec.into).map(|name| Kind::PostgresCluster.named(name)));
    keys.extend(snapshot.status.restore.as_ref().map(|restore| Kind::PostgresRestore.named(&restore.name)));
    keys
}

/// The objects that the cluster cannot do without, and that someone else has made.
pub fn taken_names(view: &View) -> Vec<Key> {
    let mut keys = naming::keys(view.name(), view.settings.instances, &view.settings.services);
    keys.extend(view.instances.all().flat_map(|instance| instance_keys(view.name(), instance.ordinal)));
    keys.extend(
        view.instances.all().filter(|instance| view.storage.has_wal_volume(instance)).map(Instance::wal_pvc_key),
    );
    keys.retain(|key| view.snapshot.is_foreign(key));
    keys
}
