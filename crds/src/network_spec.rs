//! How clients reach a cluster, as people write it. Doc comments here are what `kubectl explain` prints.

use std::collections::BTreeMap;

use k8s_openapi::api::networking::v1::NetworkPolicyPeer;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::names;
use crate::schema::{self, is_default};
use crate::text::given;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Tls {
    /// A Secret of yours with tls.crt, tls.key and ca.crt, as cert-manager writes it. Clients are shown this
    /// certificate. It may come late or change, and Howdah never writes to it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub server_secret: Option<String>,
    /// More DNS names and addresses for Howdah's own certificate, such as those of a load balancer.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(length(max = 32))]
    pub extra_hosts: Vec<String>,
    /// How long Howdah's certificates last, from 8m to 10y. They are renewed after a quarter of it. Unset, it is 730d,
    /// or down to 360d where caLifetime leaves no room for that.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lifetime: Option<String>,
    /// How long its CA lasts, from twice lifetime to 30y. It is renewed after half of it. Unset, it is 30y.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ca_lifetime: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Services {
    /// The primary.
    #[serde(default, skip_serializing_if = "is_default")]
    pub rw: Service,
    /// The ready standbys.
    #[serde(default, skip_serializing_if = "is_default")]
    pub ro: ReadOnlyService,
    /// Any ready instance.
    #[serde(default, skip_serializing_if = "is_default")]
    pub r: Service,
    /// PgBouncer, with spec.pooler.
    #[serde(default, skip_serializing_if = "is_default")]
    pub pooler: Service,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    ReadWrite,
    ReadOnly,
    Read,
    Pooler,
}

impl Route {
    pub const ALL: [Self; 4] = [Self::ReadWrite, Self::ReadOnly, Self::Read, Self::Pooler];

    /// Its field in `spec.services`, and the end of its usual name.
    pub fn suffix(self) -> &'static str {
        match self {
            Self::ReadWrite => "rw",
            Self::ReadOnly => "ro",
            Self::Read => "r",
            Self::Pooler => "pooler",
        }
    }
}

impl Services {
    pub fn of(&self, route: Route) -> &Service {
        match route {
            Route::ReadWrite => &self.rw,
            Route::ReadOnly => &self.ro.service,
            Route::Read => &self.r,
            Route::Pooler => &self.pooler,
        }
    }

    /// A valid name, whatever the spec says.
    pub fn name(&self, cluster: &str, route: Route) -> String {
        let chosen = given(&self.of(route).name).filter(|name| names::is_service_name(name));
        chosen.map_or_else(|| format!("{cluster}-{}", route.suffix()), str::to_owned)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Service {
    /// Unset, it is the cluster's name, a hyphen, and this field's name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// ClusterIP, the default, NodePort or LoadBalancer.
    #[serde(default, rename = "type", skip_serializing_if = "Option::is_none")]
    #[schemars(with = "ServiceType")]
    pub kind: Option<ServiceType>,
    /// Such as those that configure a load balancer.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(extend("maxProperties" = 32))]
    pub annotations: BTreeMap<String, String>,
    /// The DNS name or address by which clients outside Kubernetes reach it. Howdah's certificate names it, and but
    /// for services.r, roles' Secrets get keys for it. Unset, it is the load balancer's own address, if there is one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub external_host: Option<String>,
    /// With the type LoadBalancer: the networks that may connect, such as 203.0.113.0/24.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(length(max = 64))]
    pub load_balancer_source_ranges: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ReadOnlyService {
    #[serde(flatten)]
    pub service: Service,
    /// A standby that is further behind is not ready, from 1s to 24h. Unset, it is 30s.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max_lag: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum ServiceType {
    #[default]
    #[serde(rename = "ClusterIP")]
    ClusterIp,
    NodePort,
    LoadBalancer,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct NetworkPolicy {
    /// Who may reach PostgreSQL and the pooler, as in a NetworkPolicy's from. With none, only Howdah's own pods may.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(length(max = 64))]
    pub clients: Vec<NetworkPolicyPeer>,
    /// Who may read the metrics. With none, anyone may.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(length(max = 64))]
    pub scrapers: Vec<NetworkPolicyPeer>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Pooler {
    /// How many PgBouncers to run, from 1 to 16. Unset, it is 2.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 16))]
    pub instances: Option<i32>,
    /// For how long a client keeps a server connection: transaction, the default, session or statement.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "PoolMode")]
    pub mode: Option<PoolMode>,
    /// Any image with pgbouncer 1.24 or later. Unset, it is the operator's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 512))]
    pub image: Option<String>,
    /// Sizes and timeouts of pgbouncer.ini, such as {default_pool_size: 30}.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(schema_with = "schema::parameters")]
    pub parameters: BTreeMap<String, Value>,
    /// A partial pod template that is merged into its pods. The containers are "pgbouncer" and, under initContainers,
    /// "install".
    #[serde(default, skip_serializing_if = "Value::is_null")]
    #[schemars(schema_with = "schema::any_object")]
    pub pod_template: Value,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum PoolMode {
    #[default]
    Transaction,
    Session,
    Statement,
}
