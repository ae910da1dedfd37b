use std::fs;
use std::path::PathBuf;

use howdah_crds::backup::PostgresBackupSpec;
use howdah_crds::restore::PostgresRestoreSpec;
use howdah_crds::status::ConditionType::Stalled;
use howdah_crds::unknown_spec_fields;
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
