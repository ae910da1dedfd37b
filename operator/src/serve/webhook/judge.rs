//! What is said of a request. An update is blamed only for what it brings, so nothing that exists gets stuck.

use std::collections::BTreeMap;

use howdah_contract::flaws::Flaws;
use howdah_contract::settings::Settings;
use howdah_crds::backup_spec::Fate;
use howdah_crds::durability::Durability;
use howdah_crds::names::TRIAL_ANNOTATION;
use howdah_crds::restore::PostgresRestoreSpec;
use howdah_crds::text::given;
use howdah_crds::{PostgresClusterSpec, image};
use serde::Deserialize;
use serde_json::{Value, json};

use super::parameters::{Doubt, doubt};

/// The StorageClasses, by name.
pub type Classes = BTreeMap<String, Class>;

#[derive(Clone, Copy, Debug)]
pub struct Class {
    pub is_default: bool,
    pub can_grow: bool,
}

#[derive(Default)]
struct Findings {
    flaws: Flaws,
    warnings: Vec<String>,
}

/// The answer to an AdmissionReview. `classes` is None if they could not be read.
pub fn answer(review: &Value, classes: Option<&Classes>) -> Value {
    let request = &review["request"];
    let is_trial =
        request["dryRun"] == true && request["object"]["metadata"]["annotations"][TRIAL_ANNOTATION] == "true";
    let examine = |object: &Value| match request["kind"]["kind"].as_str() {
        _ if is_trial => None,
        Some("PostgresCluster") => Some(cluster(&Deserialize::deserialize(&object["spec"]).ok()?, classes)),
        Some("PostgresRestore") => {
            let flaws =
                howdah_contract::restore::check(&PostgresRestoreSpec::deserialize(&object["spec"]).ok()?).err()?;
            Some(Findings { flaws, warnings: Vec::new() })
        }
        _ => None,
    };
    let [mut new, old] = ["object", "oldObject"].map(|which| examine(&request[which]).unwrap_or_default());
    new.warnings.retain(|warning| !old.warnings.contains(warning));
    let mut response = json!({"uid": request["uid"], "allowed": true, "warnings": new.warnings});
    if let Err(flaws) = new.flaws.beyond(&old.flaws).or(()) {
        response["allowed"] = false.into();
        response["status"] = json!({"code": 400, "message": flaws.to_string()});
    }
    json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response})
}

fn cluster(spec: &PostgresClusterSpec, classes: Option<&Classes>) -> Findings {
    let (settings, flaws) = match Settings::check(spec, "postgres") {
        Ok(settings) => (Some(settings), Flaws::default()),
        Err(flaws) => (None, flaws),
    };
    let mut findings = Findings { flaws, warnings: settings.iter().flat_map(risks).map(str::to_owned).collect() };
    let major = settings.and_then(|settings| settings.version.or(image::major_version(&settings.image)));
    for name in spec.postgres.parameters.keys().filter(|name| name.len() <= 127 && name.is_ascii()) {
        let field = format!("spec.postgres.parameters.{}", name.escape_debug());
        match doubt(&name.to_ascii_lowercase(), major) {
            Some(Doubt::Slip(known)) => findings.flaws.add(field, format!("is unknown (did you mean {known}?)")),
            Some(Doubt::OtherVersions(first, last)) => {
                let versions = if first == last { first.to_string() } else { format!("{first} to {last}") };
                findings.warnings.push(format!("{field} exists only in PostgreSQL {versions}"));
            }
            Some(Doubt::Unknown) => findings.warnings.push(format!("{field} is no parameter of a stock PostgreSQL")),
            None => {}
        }
    }
    classes.into_iter().for_each(|classes| storage(spec, classes, &mut findings));
    findings
}

fn storage(spec: &PostgresClusterSpec, classes: &Classes, findings: &mut Findings) {
    let (data, wal) =
        (given(&spec.storage.class_name), spec.storage.wal.as_ref().and_then(|wal| given(&wal.class_name)));
    for (field, name) in [("spec.storage.className", data), ("spec.storage.wal.className", wal)] {
        if name.is_some_and(|name| !classes.contains_key(name)) {
            findings
                .flaws
                .add(field, "names no StorageClass: create it first, or take one from `kubectl get storageclass`");
        }
    }
    let class = data.map_or_else(|| classes.values().find(|class| class.is_default), |name| classes.get(name));
    let warning = match class {
        None if data.is_none() => {
            "there is no default StorageClass: set spec.storage.className, or the volumes may never come"
        }
        Some(class) if spec.storage.grow_to.is_some() && !class.can_grow => {
            "spec.storage.growTo is set, and the StorageClass does not allow volume expansion"
        }
        _ => return,
    };
    findings.warnings.push(warning.to_owned());
}

fn risks(settings: &Settings) -> impl Iterator<Item = &'static str> + use<> {
    let trusts = |rule: &String| !rule.starts_with("local") && rule.split_whitespace().any(|word| word == "trust");
    let deletes = [settings.on_delete.volumes, settings.on_delete.backups] == [Fate::Delete; 2];
    let is_off =
        |name: &str| settings.parameters.get(name).is_some_and(|value| ["off", "false"].contains(&value.as_str()));
    let risks = [
        (
            settings.backup.is_none(),
            "there is no spec.backup, so a dropped table or a deleted namespace is gone for good",
        ),
        (settings.instances == 1, "spec.instances is 1, so there is no failover"),
        (
            settings.durability == Durability::Async,
            "spec.durability is Async, so a failover can lose acknowledged commits",
        ),
        (
            settings.instances == 2 && settings.durability == Durability::Strict,
            "with 2 instances and Strict, writes stop while either is down",
        ),
        (deletes, "spec.onDelete deletes both the volumes and the backups with the cluster"),
        (settings.hba.iter().any(trusts), "spec.postgres.hba admits clients with no password"),
        (is_off("autovacuum"), "autovacuum is off, so tables will bloat"),
        (settings.image.ends_with(":latest"), "spec.image ends in :latest, which may become another major version"),
    ];
    risks.into_iter().filter_map(|(applies, warning)| applies.then_some(warning))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn object(mut fields: Value) -> Value {
        fields["storage"]["size"] = "1Gi".into();
        fields["backup"]["repository"]["url"] = "s3://backups/shop".into();
        json!({"spec": fields})
    }

    /// Whether it is allowed, and all that is said.
    fn said(kind: &str, new: Value, old: Value) -> (bool, String) {
        let classes = Classes::from([("ext4".to_owned(), Class { is_default: true, can_grow: false })]);
        let request = json!({"uid": "7", "kind": {"kind": kind}, "object": new, "oldObject": old});
        let response = answer(&json!({"request": request}), Some(&classes))["response"].take();
        assert_eq!(response["uid"], "7");
        let texts = response["warnings"].as_array().unwrap().iter().chain([&response["status"]["message"]]);
        (response["allowed"] == true, texts.filter_map(Value::as_str).collect())
    }

    #[test]
    fn a_mistake_is_refused_and_a_risk_is_named_once() {
        let parameter = |name: &str| json!({"postgres": {"version": 17, "parameters": {name: "off"}}});
        let schedule =
            |cron: &str, zone: &str| json!({"maintenanceWindow": {"cron": cron, "timeZone": zone, "duration": "1h"}});
        assert_eq!(said("PostgresCluster", object(json!({})), Value::Null), (true, String::new()));
        for (fields, is_allowed, words) in [
            (parameter("Autovacum"), false, "parameters.Autovacum is unknown (did you mean autovacuum?)"),
            (parameter("io_method"), true, "only in PostgreSQL 18"),
            (parameter("made_up_by_a_fork"), true, "no parameter of a stock"),
            (parameter("autovacuum"), true, "will bloat"),
            (schedule("61 * * * *", "UTC"), false, "spec.maintenanceWindow.cron"),
            (schedule("0 3 * * *", "Europe/Atlantis"), false, "spec.maintenanceWindow.timeZone"),
            (json!({"storage": {"className": "fast"}}), false, "className names no StorageClass"),
            (json!({"storage": {"wal": {"size": "1Gi", "className": "fast"}}}), false, "wal.className names no"),
            (json!({"storage": {"growTo": "9Gi"}}), true, "expansion"),
            (json!({"instances": 1}), true, "no failover"),
            (json!({"instances": 2, "durability": "Strict"}), true, "writes stop"),
            (json!({"durability": "Async"}), true, "can lose"),
            (json!({"image": "postgres:latest"}), true, "another major"),
            (json!({"postgres": {"hba": ["host all all all trust"]}}), true, "no password"),
            (json!({"onDelete": {"volumes": "Delete", "backups": "Delete"}}), true, "deletes both"),
        ] {
            let (allowed, text) = said("PostgresCluster", object(fields.clone()), object(json!({})));
            assert!(allowed == is_allowed && text.contains(words), "{fields}: {allowed}, {text}");
            assert_eq!(said("PostgresCluster", object(fields.clone()), object(fields)), (true, String::new()));
        }
    }

    #[test]
    fn the_operators_trial_of_a_deleted_cluster_is_not_judged() {
        let mut twin = object(json!({"storage": {"className": "gone"}}));
        twin["metadata"]["annotations"][TRIAL_ANNOTATION] = "true".into();
        for is_dry in [true, false] {
            let request = json!({"kind": {"kind": "PostgresCluster"}, "object": twin, "dryRun": is_dry});
            assert_eq!(answer(&json!({"request": request}), Some(&Classes::new()))["response"]["allowed"], is_dry);
        }
    }

    #[test]
    fn a_restores_time_needs_its_zone_and_what_cannot_be_read_is_let_through() {
        let restore = |time: &str| json!({"spec": {"cluster": "shop", "into": "copy", "target": {"time": time}}});
        assert!(said("PostgresRestore", restore("2030-01-01 10:00 Europe/Berlin"), Value::Null).0);
        assert!(!said("PostgresRestore", restore("2030-01-01 10:00 Europe/Atlantis"), Value::Null).0);
        assert!(said("PostgresCluster", json!({"spec": 5}), Value::Null).0);
        assert_eq!(answer(&json!([]), None)["response"]["allowed"], true);
    }
}
