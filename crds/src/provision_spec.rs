//! `spec.roles` and `spec.databases`, as people write them. Doc comments here are what `kubectl explain` prints.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::schema::{self, is_default};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Role {
    /// Its exact name, in at most 63 bytes.
    pub name: String,
    /// Drops the role, which must own nothing. Removing the entry does not.
    #[serde(default, skip_serializing_if = "is_default")]
    pub absent: bool,
    /// Whether it may log in, and so gets a password and a Secret. Unset, it may.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub login: Option<bool>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub superuser: Option<bool>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub createdb: Option<bool>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub createrole: Option<bool>,
    /// Lets it consume logical replication slots.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub replication: Option<bool>,
    #[serde(default, rename = "bypassRLS", skip_serializing_if = "Option::is_none")]
    pub bypass_rls: Option<bool>,
    /// With -1, there is no limit.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = -1))]
    pub connection_limit: Option<i32>,
    /// The roles whose rights it has, such as pg_read_all_data. If this is given, other memberships are revoked.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 64))]
    pub member_of: Option<Vec<String>>,
    /// Defaults of its sessions, such as {statement_timeout: 30s}. If this is given, others are reset.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "schema::parameters")]
    pub parameters: Option<BTreeMap<String, Value>>,
    /// A Secret of yours with the key password. It may come late or change, and Howdah never writes to it. Unset, a
    /// password is generated.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub password_secret: Option<String>,
    /// Changing this number generates a new password.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub password_revision: Option<i64>,
    /// The Secret that Howdah makes for applications. Unset, it is CLUSTER-ROLE.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secret_name: Option<String>,
    /// The database that this Secret names. Unset, it is one that the role owns, or else one that it reads, or else app.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub database: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Database {
    /// Its exact name, in at most 63 bytes.
    pub name: String,
    /// Drops the database with all its data. Removing the entry does not.
    #[serde(default, skip_serializing_if = "is_default")]
    pub absent: bool,
    /// Unset, it is the role of the same name if roles has one, or else app.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub owner: Option<String>,
    /// The roles that may read every table, future ones too.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(length(max = 64))]
    pub readers: Vec<String>,
    /// The image must have them.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(length(max = 64))]
    pub extensions: Vec<Extension>,
    /// Scripts for psql. Each runs once, in one transaction, as the owner, and never on restored or cloned data.
    #[serde(default, rename = "initSQL", skip_serializing_if = "is_default")]
    #[schemars(length(max = 16))]
    pub init_sql: Vec<Script>,
    /// Publications for logical replication. They make wal_level logical.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(length(max = 16))]
    pub publications: Vec<Publication>,
    /// Logical replication slots. They make wal_level logical, and survive a failover on PostgreSQL 17 and later.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(length(max = 14))]
    pub slots: Vec<Slot>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Extension {
    /// As in CREATE EXTENSION, such as pg_trgm, postgis or vector.
    pub name: String,
    /// Drops it, if nothing depends on it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub absent: bool,
    /// It is created if need be. Unset, a new extension goes into public.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub schema: Option<String>,
    /// In quotes, such as "1.6". Unset, a new extension gets its default version, and keeps it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub version: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Script {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub config_map_key_ref: Option<KeyRef>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secret_key_ref: Option<KeyRef>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct KeyRef {
    pub name: String,
    pub key: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Publication {
    pub name: String,
    /// Drops it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub absent: bool,
    /// Publishes every table, future ones too.
    #[serde(default, skip_serializing_if = "is_default")]
    pub all_tables: bool,
    /// Names as in SQL, such as orders or sales."Invoice". Each is published once it exists.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(length(max = 200))]
    pub tables: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Slot {
    /// Lower-case letters, digits and underscores.
    pub name: String,
    /// Drops it, once no consumer is connected.
    #[serde(default, skip_serializing_if = "is_default")]
    pub absent: bool,
    /// The output plugin. Unset, it is pgoutput.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub plugin: Option<String>,
}
