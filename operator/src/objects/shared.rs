//! What the instances of a cluster share: their Services, the agents' account and configuration, and the disruption budget.

use howdah_contract::config::{AgentConfig, CONFIG_FORMAT, Identity};
use howdah_contract::network::DEFAULT_MAX_LAG;
use howdah_contract::pod::{CONFIG_KEY, POOL_KEY, RECORD_KEY};
use howdah_contract::repository::ArchiveConfig;
use howdah_crds::cluster::Durability;
use howdah_crds::names;
use howdah_crds::network_spec::Route;
use howdah_quorum::{Record, Request};
use serde_json::json;

use super::{Object, access, all_instances, logins, services};
use crate::change::needs::Need;
use crate::change::{self, Next, moves, tuning};
use crate::final_flush;
use crate::kind::Kind;
use crate::snapshot::Instance;
use crate::view::View;

/// In `NAME-leadership`, during a restore in place: no record of the new incarnation exists, and none has been founded.
pub const UNFOUNDED_KEY: &str = "unfounded";

/// Everything here but `NAME-rw` and the record, which agents write too.
pub fn all(view: &View) -> Vec<Object> {
    let mut objects = services::all(view);
    objects.push(config(view));
    objects.extend(access::for_agents(view));
    objects.extend(budget(view));
    objects
}

pub fn config(view: &View) -> Object {
    config_with(view, final_flush::asked(view))
}

pub fn config_with(view: &View, final_flush: Option<&str>) -> Object {
    let settings = &view.settings;
    let domain = view.environment.service_host(&names::pods_service(view.name()), &view.snapshot.namespace);
    let address = |instance: &str| (instance.to_owned(), format!("{}.{domain}", names::pod(instance)));
    let config = AgentConfig {
        format: CONFIG_FORMAT,
        instances: view.peers().map(|instance| address(&instance.name)).collect(),
        quorum_size: Some(view.quorum_size()),
        durability: settings.durability,
        max_lag_bytes: settings.max_lag_bytes,
        failover_after_millis: u64::try_from(settings.failover_after.as_millis()).unwrap_or(u64::MAX),
        // Settings that take a share of the volume must fit the smallest.
        volume_bytes: view.volume_sizes().fold(view.volume_bytes(), u64::min),
        wal_scale_bytes: view.wal_scale(),
        huge_pages: settings.allowance().huge_page_bytes.is_some(),
        tuning: tuning::wanted(view),
        fallbacks: tuning::fallbacks(view),
        restart: restart(view).map(|request| request.to_string()),
        final_flush: final_flush.map(str::to_owned),
        leaving: moves::leaving(view).map(|instance| instance.name.clone()).collect(),
        cordoned: view.peers().filter(|it| view.is_cordoned(it)).map(|instance| instance.name.clone()).collect(),
        allow_collation_change: settings.allow_collation_change,
        version: view.upgrade().map(|upgrade| upgrade.from).or(settings.version),
        initdb: settings.initdb.clone(),
        archive: settings.backup.as_ref().filter(|_| !settings.follows()).map(|backup| ArchiveConfig {
            repository: backup.repository.clone(),
            cluster: format!("{}/{}", view.snapshot.namespace, view.name()),
        }),
        identity: Some(Identity {
            name: format!("{}/{}", view.snapshot.namespace, view.name()),
            uid: view.snapshot.uid.clone(),
            hibernates: settings.hibernate,
        }),
        bootstrap: view.bootstrap(),
        replica: settings.replica.clone(),
        provision: logins::provision(view),
        service: Some(view.service(Route::ReadWrite)).filter(|name| *name != names::read_write_service(view.name())),
        max_lag_millis: Some(settings.max_lag)
            .filter(|lag| *lag != DEFAULT_MAX_LAG)
            .and_then(|lag| lag.as_millis().try_into().ok()),
    };
    let key = Kind::ConfigMap.named(names::config_map(view.name()));
    let pool = settings.pooler.as_ref().map(|pooler| json!(pooler.config).to_string());
    Object::owned(view.snapshot, key, json!({"data": {CONFIG_KEY: json!(config).to_string(), POOL_KEY: pool}}))
}

fn restart(view: &View) -> Option<Request> {
    let Next::Renew(all) = change::next(view) else { return None };
    let (instance, _) = all.into_iter().find(|(_, need)| *need == Need::Restart)?;
    Some(Request { instance: instance.name.as_str().into(), epoch: view.record.as_ref()?.epoch })
}

pub fn leadership(view: &View, record: Option<&Record>) -> Object {
    let body = record.map_or(json!({}), |record| json!({"data": {RECORD_KEY: record.to_json(), UNFOUNDED_KEY: null}}));
    Object::owned(view.snapshot, view.snapshot.record_key(), body)
}

/// One voter may be evicted at a time, if the rest can commit. Kubernetes counts ready pods, whether they vote or not.
fn budget(view: &View) -> Option<Object> {
    let claimed = view.record.as_ref().map_or(0, |record| record.claim.copies);
    let to_commit = if view.settings.durability == Durability::Strict { view.full_copies().max(claimed) } else { 1 };
    let counts = |it: &Instance| view.is_voter(it) && moves::leaving(view).all(|leaving| leaving.name != it.name);
    let idle = view.everyone().filter(|it| view.founded().is_some() && it.pod_is_ready() && !counts(it)).count();
    let spec = json!({
        "minAvailable": to_commit.max(view.settings.instances - 1) + idle,
        "maxUnavailable": null,
        "selector": {"matchLabels": all_instances(view.name())},
    });
    let key = Kind::PodDisruptionBudget.named(view.name());
    (view.settings.instances > 1).then(|| Object::owned(view.snapshot, key, json!({"spec": spec})))
}
