//! The parts of the CRD that its Rust types cannot express: CEL rules, and values of more than one type.

use schemars::{Schema, SchemaGenerator, json_schema};
use serde_json::{Value, json};

use crate::advice::{
    AFTER_ADVICE, BOOTSTRAP_ADVICE, CLUSTER_NAME_ADVICE, DESTINATION_ADVICE, ENDPOINT_ADVICE, LAG_ADVICE,
    LOCATION_ADVICE, LSN_ADVICE, MAX_LAG_BYTES, MAX_VOLUME_BYTES, MIN_VOLUME_BYTES, NO_TARGET_ADVICE,
    ONE_TARGET_ADVICE, OVERRIDES_ADVICE, REPLACE_ADVICE, RETENTION_ADVICE, SAME_NAME_ADVICE, SCHEDULE_NAME_ADVICE,
    SIZE_ADVICE, SOURCE_ADVICE, STRICT_ADVICE, URL_ADVICE, VERSION_ADVICE,
};
use crate::instant::NO_ZONE_ADVICE;
use crate::names::MAX_CLUSTER_NAME;
use crate::schedule::CRON_ADVICE;

pub fn is_cluster_name(field: &str) -> String {
    format!("{field}.matches('^[a-z]([-a-z0-9]{{0,{}}}[a-z0-9])?$')", MAX_CLUSTER_NAME - 2)
}

pub fn spec_rules() -> Value {
    json!([{
        "rule": "!has(self.durability) || self.durability != 'Strict' || self.instances > 1",
        "fieldPath": ".durability",
        "message": STRICT_ADVICE,
    }])
}

pub fn size(_: &mut SchemaGenerator) -> Schema {
    bytes(MIN_VOLUME_BYTES, MAX_VOLUME_BYTES, SIZE_ADVICE)
}

pub fn max_lag(_: &mut SchemaGenerator) -> Schema {
    bytes(0, MAX_LAG_BYTES, LAG_ADVICE)
}

fn bytes(least: u64, most: u64, advice: &str) -> Schema {
    let rule = format!(
        "type(self) == int ? self >= {least} && self <= {most} : \
         self.matches('^[0-9]+([.][0-9]+)?([KMGT]i|[kMGT])?$') \
         && !quantity(self).isLessThan(quantity('{least}')) \
         && !quantity(self).isGreaterThan(quantity('{most}'))"
    );
    int_or_string(&rule, advice)
}

pub fn major_version(_: &mut SchemaGenerator) -> Schema {
    let all: Vec<u32> = crate::image::MAJORS.collect();
    let texts: Vec<String> = all.iter().map(ToString::to_string).chain([String::new()]).collect();
    int_or_string(&format!("type(self) == int ? self in {all:?} : self in {texts:?}"), VERSION_ADVICE)
}

pub fn failover_after(_: &mut SchemaGenerator) -> Schema {
    int_or_string(&format!("type(self) == string && {}", duration_up_to("1h")), AFTER_ADVICE)
}

pub fn replace_after(_: &mut SchemaGenerator) -> Schema {
    let rule = format!("type(self) == string && (self == 'never' || self == 'Never' || {})", duration_up_to("720h"));
    int_or_string(&rule, REPLACE_ADVICE)
}

fn duration_up_to(most: &str) -> String {
    format!(
        "self.matches('^([0-9]{{1,6}}([.][0-9]+)?(ms|s|m|h))+$') \
         && duration(self) >= duration('1s') && duration(self) <= duration('{most}')"
    )
}

/// A bare number reaches the rule, whose message says more than a complaint about its type would.
fn int_or_string(rule: &str, message: &str) -> Schema {
    json_schema!({
        "x-kubernetes-int-or-string": true,
        "maxLength": 20,
        "x-kubernetes-validations": [{"rule": rule, "message": message}],
    })
}

/// Untyped, because kubectl sends an unquoted `Off` as `false`.
pub fn spread(_: &mut SchemaGenerator) -> Schema {
    json_schema!({"x-kubernetes-preserve-unknown-fields": true, "enum": ["Preferred", "Required", "Off", false]})
}

pub fn any_object(_: &mut SchemaGenerator) -> Schema {
    json_schema!({"type": "object", "x-kubernetes-preserve-unknown-fields": true})
}

pub fn parameters(_: &mut SchemaGenerator) -> Schema {
    untyped_map(200)
}

/// Untyped, because people write `cpu: 0.5`, which is neither an integer nor a string.
pub fn quantities(_: &mut SchemaGenerator) -> Schema {
    untyped_map(16)
}

fn untyped_map(most: u32) -> Schema {
    json_schema!({
        "type": "object",
        "maxProperties": most,
        "additionalProperties": {"x-kubernetes-preserve-unknown-fields": true},
    })
}

fn rule(rule: &str, message: &str) -> Value {
    json!({"rule": rule, "message": message})
}

/// A rule that holds where the field is absent.
fn field_rule(field: &str, test: &str, message: &str) -> Value {
    json!({"rule": format!("!has(self.{field}) || {test}"), "fieldPath": format!(".{field}"), "message": message})
}

fn at_most_one(fields: &[&str], message: &str) -> Value {
    let counts: Vec<String> = fields.iter().map(|field| format!("(has(self.{field}) ? 1 : 0)")).collect();
    rule(&format!("{} <= 1", counts.join(" + ")), message)
}

fn text(most: usize, test: &str, message: &str) -> Schema {
    json_schema!({"type": "string", "maxLength": most, "x-kubernetes-validations": [rule(test, message)]})
}

pub fn cluster_name(_: &mut SchemaGenerator) -> Schema {
    text(253, &is_cluster_name("self"), CLUSTER_NAME_ADVICE)
}

pub fn schedule_name(_: &mut SchemaGenerator) -> Schema {
    text(253, "self.matches('^[a-z0-9]([-a-z0-9]{0,38}[a-z0-9])?$')", SCHEDULE_NAME_ADVICE)
}

/// Only the number of fields. The operator checks the rest.
pub fn cron(_: &mut SchemaGenerator) -> Schema {
    text(200, r"self.matches(r'^\s*(@[a-zA-Z]+|\S+(\s+\S+){4})?\s*$')", CRON_ADVICE)
}

pub fn retention(_: &mut SchemaGenerator) -> Schema {
    int_or_string("type(self) == string && !self.matches('^ *[0-9.]+ *[mM]? *$')", RETENTION_ADVICE)
}

pub fn checksum(_: &mut SchemaGenerator) -> Schema {
    json_schema!({"type": "string", "enum": ["None", "SHA256", "CRC64NVME"]})
}

pub fn text_or_number(_: &mut SchemaGenerator) -> Schema {
    json_schema!({"x-kubernetes-int-or-string": true, "maxLength": 20})
}

pub fn repository_rules() -> Value {
    json!([
        rule("(has(self.url) && self.url != '') != (has(self.volumeClaim) && self.volumeClaim != '')", LOCATION_ADVICE),
        field_rule(
            "url",
            "self.url.matches('^ *$|^ *(s3://|gs://|az://([-a-z0-9]+@)?)[-a-zA-Z0-9_.]+(/|[[:space:]]*$)')",
            URL_ADVICE
        ),
        field_rule("endpoint", "self.endpoint.matches('^ *$|^ *https?://[^@?#]+$')", ENDPOINT_ADVICE),
    ])
}

pub fn bootstrap_rules() -> Value {
    // CEL reserves the word import.
    json!([at_most_one(&["initdb", "restore", "clone", "__import__"], BOOTSTRAP_ADVICE)])
}

pub fn replica_rules() -> Value {
    let test = "has(self.connectionSecret) || has(self.repository) || has(self.promote) && self.promote";
    json!([rule(test, SOURCE_ADVICE)])
}

pub fn target_rules() -> Value {
    json!([
        at_most_one(&["time", "lsn", "xid", "restorePoint", "backup"], ONE_TARGET_ADVICE),
        // kubectl drops a field with no value, such as a time that a template has lost.
        rule(
            "has(self.time) || has(self.lsn) || has(self.xid) || has(self.restorePoint) || has(self.backup)",
            NO_TARGET_ADVICE
        ),
        field_rule("time", "!self.time.matches('^ *[0-9]{4}-[0-9]+-[0-9]+([Tt ][0-9:., ]*)?$')", NO_ZONE_ADVICE),
        field_rule("lsn", "self.lsn.matches('^ *[0-9a-fA-F]{1,8}/[0-9a-fA-F]{1,8} *$')", LSN_ADVICE),
    ])
}

pub fn backup_rules() -> Value {
    json!([rule("self == oldSelf", "cannot be edited: create another PostgresBackup")])
}

pub fn restore_rules() -> Value {
    json!([
        rule("self == oldSelf", "cannot be edited: create another PostgresRestore"),
        rule("has(self.into) != has(self.inPlace)", DESTINATION_ADVICE),
        field_rule("into", "self.into != self.cluster", SAME_NAME_ADVICE),
        field_rule("overrides", "has(self.into)", OVERRIDES_ADVICE),
    ])
}

pub(crate) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
