use std::fs;
use std::path::PathBuf;

use howdah_crds::backup::PostgresBackupSpec;
use howdah_crds::restore::PostgresRestoreSpec;
use howdah_crds::status::ConditionType::Stalled;
use howdah_crds::unknown_spec_fields;
use howdah_operator::install;
use serde_json::Value;

use crate::world::{NOTHING, World};

fn in_checkout(path: &str) -> PathBuf {
    [env!("CARGO_MANIFEST_DIR"), "..", path].iter().collect()
}

#[test]
fn generated_files_are_current() {
    let files = install::files(&install::Values::default()).unwrap();
    for (path, text) in &files {
        let current = fs::read_to_string(in_checkout(path)).is_ok_and(|present| present == *text);
        assert!(current, "{path} is stale: run `cargo run -p howdah-operator -- generate`");
    }
    // Helm and OLM would install a file that is no longer generated.
    let mut paths = vec!["deploy/chart".to_owned(), "deploy/olm".to_owned()];
    while let Some(path) = paths.pop() {
        match fs::read_dir(in_checkout(&path)) {
            Ok(entries) => paths.extend(entries.map(|it| format!("{path}/{}", it.unwrap().file_name().display()))),
            Err(_) => assert!(files.contains_key(&path), "{path} is not generated: remove it"),
        }
    }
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
