use std::fs;
use std::path::PathBuf;

use howdah_crds::backup::PostgresBackupSpec;
use howdah_crds::restore::PostgresRestoreSpec;
use howdah_crds::status::ConditionType::Stalled;
use howdah_crds::unknown_spec_fields;
use howdah_planner::model::kind::Kind::StatefulSet;
use howdah_planner::model::labels::SPEC_ANNOTATION;
use serde_json::Value;

use crate::world::{NOTHING, World};

fn in_checkout(path: &str) -> PathBuf {
    [env!("CARGO_MANIFEST_DIR"), "..", path].iter().collect()
}

fn spec(path: &str) -> Value {
    let text = fs::read_to_string(in_checkout(path)).unwrap();
    serde_yaml_ng::from_str::<Value>(text.split("\n---\n").next().unwrap()).unwrap()["spec"].take()
}

#[test]
fn the_examples_are_accepted() {
    for path in ["examples/minimal.yaml", "examples/full.yaml", "examples/backups/cluster.yaml"] {
        assert_eq!(unknown_spec_fields(&spec(path)), NOTHING);
        let mut world = World::new(spec(path));
        world.settle();
        world.expect(Stalled, "False NotStalled", "");
    }
    assert!(serde_json::from_value::<PostgresBackupSpec>(spec("examples/backups/backup.yaml")).is_ok());
    for path in ["examples/backups/restore-into.yaml", "examples/backups/restore-in-place.yaml"] {
        howdah_contract::restore::check(&serde_json::from_value::<PostgresRestoreSpec>(spec(path)).unwrap()).unwrap();
    }
}

/// The pod of a new cluster, and the digest by which it is known to be outdated.
fn pod_and_digest(spec: Value) -> (Value, Value) {
    let mut world = World::new(spec);
    world.settle();
    let template = &world.get(StatefulSet, "shop-1")["spec"]["template"];
    (template["spec"].clone(), template["metadata"]["annotations"][SPEC_ANNOTATION].clone())
}

#[test]
fn every_field_that_shapes_the_pod_is_in_its_digest() {
    // An edit of these changes the image in place, or moves the instance to other volumes.
    const CARRIED_OUT_OTHERWISE: [&str; 2] = ["postgres", "storage"];
    let full = spec("examples/full.yaml");
    let (pod, digest) = pod_and_digest(full.clone());
    for field in full.as_object().unwrap().keys().filter(|field| !CARRIED_OUT_OTHERWISE.contains(&field.as_str())) {
        let mut without = full.clone();
        without[field] = Value::Null;
        let (other_pod, other_digest) = pod_and_digest(without);
        assert!(other_pod == pod || other_digest != digest, "add spec.{field} to spec_fingerprint");
    }
}

#[test]
fn the_digest_of_a_plain_pod_is_that_of_the_last_release() {
    let (_, digest) = pod_and_digest(spec("examples/minimal.yaml"));
    assert_eq!(digest, "582d8ffb736981f0", "an upgrade of Howdah would replace every pod");
}
