//! What the instances of a cluster share: Services, the agents' account and configuration, and the disruption budget.

use howdah_crds::cluster::Durability;
use howdah_crds::names::{self, ROLE_LABEL};
use howdah_crds::pod::{AgentConfig, CONFIG_FORMAT, CONFIG_KEY, POSTGRES_PORT, RECORD_KEY};
use howdah_crds::repository::ArchiveConfig;
use howdah_crds::status::Role;
use howdah_quorum::{Record, Request};
use serde_json::{Value, json};

use super::{Object, access, all_instances};
use crate::change::needs::Need;
use crate::change::{self, Next, moves, tuning};
use crate::kind::Kind;
use crate::snapshot::Instance;
use crate::view::View;

/// Everything here but `NAME-rw` and the record, which agents write too.
pub fn all(view: &View) -> Vec<Object> {
    let name = view.name();
    let mut standbys = all_instances(name);
    standbys[ROLE_LABEL] = json!(Role::Standby);
    let headless = json!({"selector": all_instances(name), "clusterIP": "None", "publishNotReadyAddresses": true});
    let ready = |selector| json!({"selector": selector, "publishNotReadyAddresses": false});
    let mut objects = vec![
        service(view, names::pods_service(name), headless),
        service(view, names::read_only_service(name), ready(standbys)),
        service(view, names::read_service(name), ready(all_instances(name))),
        config(view),
    ];
    objects.extend(access::for_agents(view));
    objects.extend(budget(view));
    objects
}

/// `NAME-rw` without its selector and epoch. An agent's restart makes the pod unready, and must cut no client off.
pub fn read_write_service(view: &View) -> Object {
    service(view, names::read_write_service(view.name()), json!({"publishNotReadyAddresses": true}))
}

fn service(view: &View, name: String, mut spec: Value) -> Object {
    spec["type"] = "ClusterIP".into();
    spec["ports"] =
        json!([{"name": "postgres", "protocol": "TCP", "port": POSTGRES_PORT, "targetPort": POSTGRES_PORT}]);
    Object::owned(view.snapshot, Kind::Service.named(name), json!({"spec": spec}))
}

pub fn config(view: &View) -> Object {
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
        huge_pages: settings.huge_pages(),
        tuning: tuning::wanted(view),
        fallbacks: tuning::fallbacks(view),
        restart: restart(view).map(|request| request.to_string()),
        leaving: moves::leaving(view).map(|instance| instance.name.clone()).collect(),
        cordoned: view.peers().filter(|it| view.is_cordoned(it)).map(|instance| instance.name.clone()).collect(),
        allow_collation_change: settings.allow_collation_change,
        version: view.upgrade().map(|upgrade| upgrade.from).or(settings.version),
        initdb: settings.initdb.clone(),
        archive: settings.backup.as_ref().map(|backup| ArchiveConfig {
            repository: backup.repository.clone(),
            cluster: format!("{}/{}", view.snapshot.namespace, view.name()),
        }),
        bootstrap: view.bootstrap(),
    };
    let key = Kind::ConfigMap.named(names::config_map(view.name()));
    Object::owned(view.snapshot, key, json!({"data": {CONFIG_KEY: json!(config).to_string()}}))
}

fn restart(view: &View) -> Option<Request> {
    let Next::Renew(all) = change::next(view) else { return None };
    let (instance, _) = all.into_iter().find(|(_, need)| *need == Need::Restart)?;
    Some(Request { instance: instance.name.as_str().into(), epoch: view.record.as_ref()?.epoch })
}

pub fn leadership(view: &View, record: Option<&Record>) -> Object {
    let body = record.map_or(json!({}), |record| json!({"data": {RECORD_KEY: record.to_json()}}));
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
