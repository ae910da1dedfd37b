//! `spec.replicaOf`, as people write it.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::backup_spec::Repository;
use crate::schema;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = schema::replica_rules()))]
pub struct ReplicaOf {
    /// Stream from the server in this Secret. It has the key uri, and perhaps ca.crt, tls.crt and tls.key.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 253))]
    pub connection_secret: Option<String>,
    /// The source's backup.repository, from which WAL is taken whenever none is streamed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub repository: Option<Repository>,
    /// Take what the source still has, stop following it, and take writes. Nothing else promotes.
    #[serde(default)]
    pub promote: bool,
    /// To follow the source, discard commits that it lacks: those that this cluster took as a primary, and those that
    /// the source lost in a restore or a forced election.
    #[serde(default)]
    pub allow_rewind: bool,
}
