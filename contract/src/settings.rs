//! A spec, checked and with every default filled in.

use std::collections::BTreeMap;
use std::time::Duration;

use howdah_crds::advice::{
    AFTER_ADVICE, LAG_ADVICE, MAX_LAG_BYTES, MAX_VOLUME_BYTES, MIN_VOLUME_BYTES, REPLACE_ADVICE, SIZE_ADVICE,
    STRICT_ADVICE,
};
use howdah_crds::backup_spec::{OnDelete, ServiceAccount};
use howdah_crds::cluster::{Failover, MAX_INSTANCES, Placement, PostgresClusterSpec, Updates};
use howdah_crds::durability::Durability;
use howdah_crds::network_spec::{NetworkPolicy, Services};
use howdah_crds::text::{excerpt, given};
use howdah_crds::units::{Amount, parse_duration, parse_period, text_of};
use serde_json::Value;

use crate::backup_settings::{self, BackupSettings, Source};
use crate::flaws::Flaws;
use crate::network::{self, PoolerSettings, TlsSettings};
use crate::postgres;
use crate::provision::Provision;
use crate::replica::ReplicaConfig;
use crate::tuning::Allowance;
use crate::window::Window;

/// Less memory than this is a slip of the unit, as in `512m`.
const MIN_MEMORY_BYTES: u64 = 32 << 20;
pub const DEFAULT_MAX_REPLAY: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    pub instances: usize,
    pub image: String,
    pub version: Option<u32>,
    pub agent_updates: Updates,
    pub window: Option<Window>,
    pub hibernate: bool,
    pub durability: Durability,
    pub placement: Placement,
    pub failover_after: Duration,
    pub max_lag_bytes: u64,
    pub max_replay: Duration,
    /// None for never.
    pub replace_after: Option<Duration>,
    pub volume_bytes: u64,
    pub grow_to: Option<u64>,
    pub class_name: Option<String>,
    pub wal: Option<Volume>,
    pub allow_shrink: bool,
    pub requests: BTreeMap<String, Resource>,
    pub limits: BTreeMap<String, Resource>,
    pub parameters: BTreeMap<String, String>,
    pub hba: Vec<String>,
    pub initdb: Vec<String>,
    pub allow_collation_change: bool,
    pub provision: Provision,
    pub tls: TlsSettings,
    pub services: Services,
    pub max_lag: Duration,
    pub network_policy: Option<NetworkPolicy>,
    pub pooler: Option<PoolerSettings>,
    /// An object. The operator checks it as it merges it into a pod.
    pub pod_template: Value,
    pub account: ServiceAccount,
    pub backup: Option<BackupSettings>,
    pub source: Source,
    pub replica: Option<ReplicaConfig>,
    pub on_delete: OnDelete,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Volume {
    pub bytes: u64,
    pub class_name: Option<String>,
}

impl Volume {
    /// `path` is where the spec has it.
    fn check(path: &str, size: &Value, class_name: Option<&str>, flaws: &mut Flaws) -> Self {
        if class_name.is_some_and(|name| !name.chars().all(|c| matches!(c, 'a'..='z' | '0'..='9' | '-' | '.'))) {
            flaws.add(format!("{path}.className"), "must be a name that `kubectl get storageclass` lists");
        }
        Self { bytes: volume_size(&format!("{path}.size"), size, flaws), class_name: class_name.map(str::to_owned) }
    }
}

fn volume_size(field: &str, size: &Value, flaws: &mut Flaws) -> u64 {
    let bytes = text_of(size).and_then(|text| Amount::parse(&text)).map_or(0, Amount::whole);
    if !(MIN_VOLUME_BYTES..=MAX_VOLUME_BYTES).contains(&bytes) {
        flaws.add(field, SIZE_ADVICE);
    }
    bytes
}

/// A quantity and how it was written. The spelling does not count in comparisons.
#[derive(Clone, Debug)]
pub struct Resource {
    pub amount: Amount,
    pub text: String,
}

impl PartialEq for Resource {
    fn eq(&self, other: &Self) -> bool {
        self.amount == other.amount
    }
}

impl Settings {
    pub fn check(spec: &PostgresClusterSpec, default_image: &str) -> Result<Self, Flaws> {
        let mut flaws = Flaws::default();
        let instances = usize::try_from(spec.instances).unwrap_or(0);
        if !(1..=MAX_INSTANCES).contains(&instances) {
            flaws.add("spec.instances", format!("must be from 1 to {MAX_INSTANCES}"));
        }
        let durability =
            spec.durability.unwrap_or(if instances >= 3 { Durability::Strict } else { Durability::Available });
        if durability == Durability::Strict && instances == 1 {
            flaws.add("spec.durability", STRICT_ADVICE);
        }
        let image = given(&spec.image).unwrap_or(default_image);
        if !howdah_crds::image::is_name(image) {
            flaws.add("spec.image", "must name an image, such as postgres:18");
        }
        let version = flaws
            .take("spec.postgres.version", howdah_crds::image::parse_major(spec.postgres.version.as_ref()))
            .flatten();
        let tagged = given(&spec.image).and_then(howdah_crds::image::major_version);
        if let Some((tagged, version)) = tagged.zip(version).filter(|(tagged, version)| tagged != version) {
            let advice =
                format!("names PostgreSQL {tagged}, and spec.postgres.version is {version}: change both together");
            flaws.add("spec.image", advice);
        }
        let data = Volume::check("spec.storage", &spec.storage.size, given(&spec.storage.class_name), &mut flaws);
        let wal = spec.storage.wal.as_ref().map(|wal| {
            let own = Volume::check("spec.storage.wal", &wal.size, given(&wal.class_name), &mut flaws);
            Volume { class_name: own.class_name.or(data.class_name.clone()), ..own }
        });
        let after = if spec.failover.after.is_null() { &Failover::default().after } else { &spec.failover.after };
        let failover_after = after.as_str().and_then(parse_duration).unwrap_or_default();
        if !(Duration::from_secs(1)..=Duration::from_secs(3600)).contains(&failover_after) {
            flaws.add("spec.failover.after", AFTER_ADVICE);
        }
        let lag = Some(&spec.failover.max_lag_bytes).filter(|lag| !lag.is_null());
        let lag = text_of(lag.unwrap_or(&Failover::default().max_lag_bytes));
        let max_lag_bytes = lag.and_then(|text| Amount::parse(&text)).map_or(u64::MAX, Amount::whole);
        if max_lag_bytes > MAX_LAG_BYTES {
            flaws.add("spec.failover.maxLagBytes", LAG_ADVICE);
        }
        let max_replay =
            given(&spec.failover.max_replay).map_or(Some(DEFAULT_MAX_REPLAY), parse_period).unwrap_or_default();
        if !(Duration::from_secs(1)..=Duration::from_hours(24)).contains(&max_replay) {
            flaws.add("spec.failover.maxReplay", "must be a duration from 1s to 24h, such as 5s");
        }
        let requests = resources("requests", &spec.resources.requests, &mut flaws);
        let limits = resources("limits", &spec.resources.limits, &mut flaws);
        for (name, request) in &requests {
            if let Some(limit) = limits.get(name).filter(|limit| limit.amount < request.amount) {
                let field = format!("spec.resources.requests.{name}");
                flaws.add(field, format!("is above its limit of {}: lower it, or raise the limit", limit.text));
            }
        }
        let parameters = postgres::parameters(&spec.postgres.parameters, instances, &mut flaws);
        let provision = Provision::check(&spec.roles, &spec.databases, &mut flaws);
        let is_logical = |level: &String| level.trim().eq_ignore_ascii_case("logical");
        if provision.needs_logical_wal() && !parameters.get("wal_level").is_none_or(is_logical) {
            flaws.add("spec.postgres.parameters.wal_level", "must be logical for publications and slots: remove it");
        }
        spec.network_policy.iter().for_each(|policy| network::check_policy(policy, &mut flaws));
        let backup = spec.backup.as_ref().map(|backup| backup_settings::backup(backup, &mut flaws));
        let settings = Self {
            instances,
            image: image.to_owned(),
            version,
            agent_updates: spec.agent_updates.unwrap_or(Updates::Follow),
            window: spec.maintenance_window.as_ref().and_then(|window| Window::check(window, &mut flaws)),
            hibernate: spec.hibernate,
            durability,
            placement: spec.placement,
            failover_after,
            max_lag_bytes,
            max_replay,
            replace_after: replace_after(&spec.failover.replace_after, &mut flaws),
            volume_bytes: data.bytes,
            class_name: data.class_name,
            wal,
            allow_shrink: spec.storage.allow_shrink,
            requests,
            limits,
            grow_to: spec.storage.grow_to.as_ref().map(|size| volume_size("spec.storage.growTo", size, &mut flaws)),
            provision: Provision { pooler: spec.pooler.is_some(), ..provision },
            tls: network::tls(&spec.tls, &mut flaws),
            services: spec.services.clone(),
            max_lag: network::services(&spec.services, &mut flaws),
            network_policy: spec.network_policy.clone(),
            pooler: spec.pooler.as_ref().map(|pooler| network::pooler(pooler, &parameters, &mut flaws)),
            parameters,
            hba: postgres::hba(&spec.postgres.hba, &mut flaws),
            initdb: postgres::initdb(&spec.postgres.initdb, &mut flaws),
            allow_collation_change: spec.postgres.allow_collation_change,
            pod_template: spec.pod_template.as_object().cloned().unwrap_or_default().into(),
            account: backup_settings::account(&spec.service_account, "spec.serviceAccount", &mut flaws),
            replica: spec.replica_of.as_ref().map(|replica| ReplicaConfig::check(replica, backup.as_ref(), &mut flaws)),
            backup,
            source: backup_settings::source(&spec.bootstrap, spec.backup.as_ref(), &mut flaws),
            on_delete: spec.on_delete,
        };
        flaws.or(settings)
    }

    pub fn data_volume(&self) -> Volume {
        Volume { bytes: self.volume_bytes, class_name: self.class_name.clone() }
    }

    pub fn allowance(&self) -> Allowance {
        let amount = |name: &str| {
            Some(self.limits.get(name).or(self.requests.get(name))?.amount).filter(|amount| amount.whole() > 0)
        };
        let pages = self.limits.keys().chain(self.requests.keys()).filter(|name| name.starts_with("hugepages-"));
        Allowance {
            memory_bytes: amount("memory").map(Amount::whole),
            huge_page_bytes: pages.filter_map(|name| amount(name)).map(Amount::whole).max(),
            millicores: amount("cpu").and_then(|cpu| cpu.thousandths().try_into().ok()),
            cpu_is_limited: self.limits.contains_key("cpu"),
            memory_limit_bytes: if self.limits.contains_key("memory") {
                amount("memory").map(Amount::whole)
            } else {
                None
            },
            memory_is_assumed: false,
        }
    }

    /// Whether the cluster is to be a replica.
    pub fn follows(&self) -> bool {
        self.replica.as_ref().is_some_and(|replica| !replica.promote)
    }

    /// The claim that holds the cluster's own repository.
    pub fn repository_claim(&self) -> Option<&str> {
        self.backup.as_ref()?.repository.claim()
    }
}

fn replace_after(value: &Value, flaws: &mut Flaws) -> Option<Duration> {
    let value = if value.is_null() { &Failover::default().replace_after } else { value };
    if value == "never" || value == "Never" {
        return None;
    }
    let after = value.as_str().and_then(parse_duration).unwrap_or_default();
    if !(Duration::from_secs(1)..=Duration::from_secs(720 * 3600)).contains(&after) {
        flaws.add("spec.failover.replaceAfter", REPLACE_ADVICE);
    }
    Some(after)
}

fn resources(side: &str, given: &BTreeMap<String, Value>, flaws: &mut Flaws) -> BTreeMap<String, Resource> {
    let mut checked = BTreeMap::new();
    for (name, value) in given {
        let field = format!("spec.resources.{side}.{}", excerpt(name));
        let known = ["cpu", "memory", "ephemeral-storage"].contains(&name.as_str());
        let resource = text_of(value).and_then(|text| Some(Resource { amount: Amount::parse(&text)?, text }));
        match resource {
            _ if !known && !name.starts_with("hugepages-") && !name.contains('/') => {
                flaws.add(field, "is not a resource: use cpu, memory, ephemeral-storage or hugepages-SIZE");
            }
            None => flaws.add(field, "must be a quantity, such as 500m or 2 for cpu, and 512Mi or 2Gi for memory"),
            Some(resource) if name == "memory" && (1..MIN_MEMORY_BYTES).contains(&resource.amount.whole()) => {
                flaws.add(field, "must be at least 32Mi: give the unit, as in 512Mi or 2Gi");
            }
            Some(resource) => drop(checked.insert(name.clone(), resource)),
        }
    }
    checked
}
