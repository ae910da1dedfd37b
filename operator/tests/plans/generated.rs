use std::fs;
use std::path::PathBuf;

use howdah_crds::PostgresCluster;
use howdah_crds::status::ConditionType::Stalled;
use howdah_operator::install;
use serde_json::json;

use crate::world::World;

fn in_checkout(path: &str) -> PathBuf {
    [env!("CARGO_MANIFEST_DIR"), "..", path].iter().collect()
}

#[test]
fn generated_files_are_current() {
    let files = [
        ("deploy/howdah.yaml", "manifest", install::manifest()),
        ("crds/postgresclusters.yaml", "crd", install::crd()),
    ];
    for (path, command, text) in files {
        let current = fs::read_to_string(in_checkout(path)).unwrap() == text.unwrap();
        assert!(current, "{path} is stale: run `cargo run -p howdah-operator -- {command} > {path}`");
    }
}

#[test]
fn the_examples_are_accepted() {
    for path in ["examples/minimal.yaml", "examples/full.yaml"] {
        let cluster: PostgresCluster = serde_yaml_ng::from_slice(&fs::read(in_checkout(path)).unwrap()).unwrap();
        let mut world = World::new(json!(cluster.spec));
        world.settle();
        world.expect(Stalled, "False NotStalled", "");
    }
}
