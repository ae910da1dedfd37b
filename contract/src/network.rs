//! `spec.tls`, `services`, `networkPolicy` and `pooler`, checked and with every default filled in.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

use howdah_crds::names;
use howdah_crds::network_spec::{NetworkPolicy, PoolMode, Pooler, Route, ServiceType, Services, Tls};
use howdah_crds::text::{excerpt, given};
use howdah_crds::units::{parse_duration, parse_period, text_of};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::flaws::{self, Flaws};

const DAY: Duration = Duration::from_secs(24 * 3600);
/// A quarter of it must be enough for every kubelet to refresh its pods' files.
const LEAST_LIFETIME: Duration = Duration::from_secs(8 * 60);
/// Renewal after a quarter of it leaves 18 months for an operator to be away. Apple's systems accept at most 825 days.
const DEFAULT_LIFETIME: Duration = Duration::from_hours(730 * 24);
const HOST_ADVICE: &str = "must be a DNS name or an address, with no port, scheme or path";
pub const DEFAULT_MAX_LAG: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, PartialEq)]
pub struct TlsSettings {
    pub server_secret: Option<String>,
    pub extra_hosts: Vec<String>,
    pub lifetime: Duration,
    pub ca_lifetime: Duration,
}

pub(crate) fn tls(tls: &Tls, flaws: &mut Flaws) -> TlsSettings {
    let period = |text, default| given(text).map_or(Some(default), parse_period).unwrap_or_default();
    let ca_lifetime = period(&tls.ca_lifetime, DAY * 366 * 30);
    let lifetime = period(&tls.lifetime, (ca_lifetime / 2).clamp(DAY * 360, DEFAULT_LIFETIME));
    if !(LEAST_LIFETIME..=DAY * 366 * 10).contains(&lifetime) {
        flaws.add("spec.tls.lifetime", "must be a period from 8m to 10y, such as 90d");
    } else if !(lifetime * 2..=DAY * 366 * 30).contains(&ca_lifetime) {
        flaws.add("spec.tls.caLifetime", "must be a period from twice spec.tls.lifetime to 30y, such as 5y");
    }
    let extra_hosts: Vec<String> = tls.extra_hosts.iter().map(|host| host.trim().to_ascii_lowercase()).collect();
    let is_host = |name: &str| name.strip_prefix("*.").map_or_else(|| host(name).is_some(), names::is_object_name);
    for host in extra_hosts.iter().filter(|host| !is_host(host)) {
        flaws.add(flaws::entry("spec.tls.extraHosts", host), HOST_ADVICE);
    }
    let server_secret = flaws::name(&tls.server_secret, "spec.tls.serverSecret", "Secret", flaws);
    TlsSettings { server_secret, extra_hosts, lifetime, ca_lifetime }
}

/// A DNS name or an address, as a certificate has it.
pub fn host(text: &str) -> Option<String> {
    let text = text.trim().to_ascii_lowercase();
    (text.parse::<IpAddr>().is_ok() || names::is_object_name(&text)).then_some(text)
}

/// Also as people copy it from a zone file or a URL.
pub fn external_host(text: &str) -> Option<String> {
    let text = text.trim();
    let bare =
        text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).or(text.strip_suffix('.')).unwrap_or(text);
    // No name ends in a number, so that is a port or a mistyped address.
    let is_mistyped =
        |host: &str| host.rsplit('.').next().is_some_and(|last| last.bytes().all(|byte| byte.is_ascii_digit()));
    host(bare).filter(|host| host.parse::<IpAddr>().is_ok() || !is_mistyped(host))
}

/// Returns how far a ready standby may be behind.
pub(crate) fn services(services: &Services, flaws: &mut Flaws) -> Duration {
    for route in Route::ALL {
        let (service, path) = (services.of(route), format!("spec.services.{}", route.suffix()));
        if given(&service.name).is_some_and(|name| !names::is_service_name(name)) {
            let advice = "must start with a letter, and have at most 63 lower-case letters, digits and hyphens";
            flaws.add(format!("{path}.name"), advice);
        }
        if given(&service.external_host).is_some_and(|text| external_host(text).is_none()) {
            flaws.add(format!("{path}.externalHost"), HOST_ADVICE);
        }
        flaws::check_annotations(&service.annotations, &path, flaws);
        let ranges = &service.load_balancer_source_ranges;
        if !ranges.is_empty() && service.kind != Some(ServiceType::LoadBalancer) {
            flaws.add(format!("{path}.loadBalancerSourceRanges"), "has no effect alone: set type to LoadBalancer");
        } else if !ranges.iter().all(|range| is_network(range)) {
            flaws.add(format!("{path}.loadBalancerSourceRanges"), "must be networks, such as 203.0.113.0/24");
        }
    }
    let max_lag = given(&services.ro.max_lag)
        .map_or(Some(DEFAULT_MAX_LAG), |text| parse_duration(text).or(parse_period(text)))
        .unwrap_or_default();
    if !(Duration::from_secs(1)..=DAY).contains(&max_lag) {
        flaws.add("spec.services.ro.maxLag", "must be a duration from 1s to 24h, such as 30s or 5m");
    }
    max_lag
}

/// What can be checked only with the cluster's name.
pub fn check_service_names(services: &Services, cluster: &str, flaws: &mut Flaws) {
    let mut taken = BTreeSet::from([names::pods_service(cluster)]);
    for route in Route::ALL.into_iter().filter(|route| !taken.insert(services.name(cluster, *route))) {
        flaws.add(format!("spec.services.{}", route.suffix()), "would have another Service's name: change one");
    }
}

fn is_network(text: &str) -> bool {
    let parts = text.split_once('/').and_then(|(ip, bits)| ip.parse::<IpAddr>().ok().zip(bits.parse::<u8>().ok()));
    parts.is_some_and(|(ip, bits)| bits <= if ip.is_ipv4() { 32 } else { 128 })
}

pub(crate) fn check_policy(policy: &NetworkPolicy, flaws: &mut Flaws) {
    for (list, peers) in [("clients", &policy.clients), ("scrapers", &policy.scrapers)] {
        for (index, peer) in peers.iter().enumerate() {
            let field = format!("spec.networkPolicy.{list}[{index}]");
            if peer.ip_block.is_some() == (peer.pod_selector.is_some() || peer.namespace_selector.is_some()) {
                flaws.add(field, "needs podSelector, namespaceSelector or both, or else ipBlock");
            } else if peer.ip_block.as_ref().is_some_and(|block| !is_network(&block.cidr)) {
                flaws.add(format!("{field}.ipBlock.cidr"), "must be a network, such as 203.0.113.0/24");
            }
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct PoolerSettings {
    pub instances: i32,
    pub image: Option<String>,
    pub config: PoolConfig,
    /// An object. The operator checks it as it merges it into a pod.
    pub pod_template: Value,
}

/// What the program beside PgBouncer is told.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PoolConfig {
    pub mode: PoolMode,
    /// Each value is a number.
    pub parameters: BTreeMap<String, String>,
    /// Of all instances, from which the size of a pool follows.
    pub max_connections: u32,
    pub instances: u32,
}

/// Those that change nothing about how PgBouncer logs in, or finds the primary.
const POOL_PARAMETERS: [&str; 19] = [
    "client_idle_timeout",
    "client_login_timeout",
    "default_pool_size",
    "idle_transaction_timeout",
    "log_connections",
    "log_disconnections",
    "log_stats",
    "max_client_conn",
    "max_db_connections",
    "max_prepared_statements",
    "max_user_connections",
    "min_pool_size",
    "query_timeout",
    "query_wait_timeout",
    "reserve_pool_size",
    "reserve_pool_timeout",
    "server_idle_timeout",
    "server_lifetime",
    "server_round_robin",
];

pub(crate) fn pooler(pooler: &Pooler, postgres: &BTreeMap<String, String>, flaws: &mut Flaws) -> PoolerSettings {
    let mut parameters = BTreeMap::new();
    for (name, value) in &pooler.parameters {
        let field = format!("spec.pooler.parameters.{}", excerpt(name));
        let number = value.as_bool().map(u32::from).or_else(|| text_of(value)?.trim().parse().ok());
        match number.filter(|number| *number <= 1_000_000) {
            _ if !POOL_PARAMETERS.contains(&name.as_str()) => {
                flaws.add(field, format!("cannot be set: use one of {}", POOL_PARAMETERS.join(", ")));
            }
            None => flaws.add(field, "must be a whole number up to 1000000, with no unit: timeouts are in seconds"),
            Some(number) => drop(parameters.insert(name.clone(), number.to_string())),
        }
    }
    let image = given(&pooler.image).map(str::to_owned);
    if image.as_deref().is_some_and(|image| !howdah_crds::image::is_name(image)) {
        flaws.add("spec.pooler.image", "must name an image that has pgbouncer");
    }
    let instances = pooler.instances.unwrap_or(2);
    let config = PoolConfig {
        mode: pooler.mode.unwrap_or_default(),
        parameters,
        max_connections: postgres.get("max_connections").and_then(|text| text.trim().parse().ok()).unwrap_or(100),
        instances: instances.unsigned_abs(),
    };
    let pod_template = pooler.pod_template.as_object().cloned().unwrap_or_default().into();
    PoolerSettings { instances, image, config, pod_template }
}
