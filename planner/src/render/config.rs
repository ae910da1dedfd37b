//! The agents' configuration, and the disruption budget.

use howdah_contract::backup_settings::BackupSettings;
use howdah_contract::config::{AgentConfig, CONFIG_FORMAT, Identity};
use howdah_contract::network::DEFAULT_MAX_LAG;
use howdah_contract::pod::{CONFIG_KEY, POOL_KEY};
use howdah_contract::repository::{ArchiveConfig, DEFAULT_ARCHIVE_DELAY};
use howdah_contract::settings::DEFAULT_MAX_REPLAY;
use howdah_crds::names;
use howdah_crds::network_spec::Route;
use k8s_openapi::api::core::v1::ConfigMap;
use k8s_openapi::api::policy::v1::{PodDisruptionBudget, PodDisruptionBudgetSpec};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use serde_json::json;

use super::object::Object;
use super::patch;
use super::plan::Step;
use super::secrets::logins;
use crate::decide::shared::Shared;
use crate::model::instance::Instance;
use crate::model::kind::Kind;
use crate::model::view::View;
use crate::model::{bootstrap, labels};

pub fn config_map(view: &View, shared: &Shared, final_flush: Option<&str>) -> Object {
    let config = json!(agent_config(view, shared, final_flush)).to_string();
    let pool = view.settings.pooler.as_ref().map(|pooler| json!(pooler.config).to_string());
    let key = Kind::ConfigMap.named(names::config_map(view.name()));
    Object::owned(view.snapshot, key, ConfigMap::default()).with_entry(CONFIG_KEY, config).with_entry(POOL_KEY, pool)
}

fn agent_config(view: &View, shared: &Shared, final_flush: Option<&str>) -> AgentConfig {
    let (settings, domain) = (&view.settings, view.pods_host());
    let full_name = format!("{}/{}", view.snapshot.namespace, view.name());
    let address = |peer: &&Instance| (peer.name.clone(), format!("{}.{domain}", names::pod(&peer.name)));
    let restart = shared.restart.zip(view.leadership.epoch());
    let archive = |backup: &BackupSettings| ArchiveConfig {
        delay_millis: (backup.archive_delay != DEFAULT_ARCHIVE_DELAY)
            .then_some(backup.archive_delay.as_millis() as u64),
        keep: backup.keep.clone(),
        ..ArchiveConfig::new(backup.repository.clone(), full_name.clone())
    };
    AgentConfig {
        format: CONFIG_FORMAT,
        instances: shared.peers.iter().map(address).collect(),
        quorum_size: Some(shared.quorum_size),
        durability: settings.durability,
        max_lag_bytes: settings.max_lag_bytes,
        failover_after_millis: u64::try_from(settings.failover_after.as_millis()).unwrap_or(u64::MAX),
        volume_bytes: view.storage.smallest_volume_bytes,
        wal_scale_bytes: view.storage.wal_scale_bytes,
        huge_pages: settings.allowance().huge_page_bytes.is_some(),
        tuning: shared.tuning.clone(),
        fallbacks: shared.fallbacks.clone(),
        restart: restart.map(|(instance, epoch)| {
            howdah_quorum::Request { instance: instance.name.as_str().into(), epoch }.to_string()
        }),
        final_flush: final_flush.map(str::to_owned),
        leaving: shared.leaving.iter().map(|instance| instance.name.clone()).collect(),
        cordoned: shared.peers.iter().filter(|peer| peer.is_cordoned).map(|peer| peer.name.clone()).collect(),
        allow_collation_change: settings.allow_collation_change,
        version: view.images.upgrade.as_ref().map(|upgrade| upgrade.from).or(settings.version),
        initdb: settings.initdb.clone(),
        archive: if settings.follows() { None } else { settings.backup.as_ref().map(archive) },
        identity: Some(Identity {
            name: full_name.clone(),
            uid: view.snapshot.uid.clone(),
            hibernates: settings.hibernate,
        }),
        bootstrap: bootstrap::method(view),
        replica: settings.replica.clone(),
        provision: logins::provision(view),
        service: Some(view.service(Route::ReadWrite)).filter(|name| *name != names::read_write_service(view.name())),
        max_lag_millis: Some(settings.max_lag)
            .filter(|lag| *lag != DEFAULT_MAX_LAG)
            .and_then(|lag| lag.as_millis().try_into().ok()),
        max_replay_millis: Some(settings.max_replay)
            .filter(|replay| *replay != DEFAULT_MAX_REPLAY)
            .and_then(|replay| replay.as_millis().try_into().ok()),
        zones: shared.peers.iter().filter_map(|peer| Some((peer.name.clone(), view.zone_of(peer)?.clone()))).collect(),
    }
}

pub fn disruption_budget(view: &View, min_available: Option<usize>) -> Option<Step> {
    let (snapshot, key) = (view.snapshot, Kind::PodDisruptionBudget.named(view.name()));
    let Some(min_available) = min_available else { return Step::delete(snapshot, key) };
    let spec = PodDisruptionBudgetSpec {
        min_available: Some(IntOrString::Int(min_available.try_into().unwrap_or(i32::MAX))),
        selector: Some(labels::selector(labels::select_instances(view.name()))),
        ..PodDisruptionBudgetSpec::default()
    };
    let budget =
        Object::owned(snapshot, key, PodDisruptionBudget { spec: Some(spec), ..PodDisruptionBudget::default() });
    patch::ensure(snapshot, &budget.without(&["spec", "maxUnavailable"]))
}
