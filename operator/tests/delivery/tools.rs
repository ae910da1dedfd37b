//! Runs programs in an empty folder outside the checkout.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde::Deserialize;
use serde_json::Value;

pub fn in_checkout(path: &str) -> String {
    format!("{}/../{path}", env!("CARGO_MANIFEST_DIR"))
}

pub fn objects_in(yaml: &str) -> Vec<Value> {
    let documents = serde_yaml_ng::Deserializer::from_str(yaml).map(|it| Value::deserialize(it).unwrap());
    documents.filter(|object| !object.is_null()).collect()
}

pub fn shipped(path: &str) -> Vec<Value> {
    objects_in(&fs::read_to_string(in_checkout(path)).unwrap())
}

/// Such as "Role sales/howdah.operator".
pub fn title(object: &Value) -> String {
    let [kind, namespace, name] = [&object["kind"], &object["metadata"]["namespace"], &object["metadata"]["name"]];
    let namespace = namespace.as_str().map(|it| format!("{it}/")).unwrap_or_default();
    format!("{} {namespace}{}", kind.as_str().unwrap(), name.as_str().unwrap())
}

pub fn find<'a>(objects: &'a [Value], kind: &str) -> &'a Value {
    objects.iter().find(|object| object["kind"] == kind).unwrap_or_else(|| panic!("there is no {kind}"))
}

#[track_caller]
pub fn assert_same(mut left: Vec<Value>, mut right: Vec<Value>) {
    left.sort_by_key(title);
    right.sort_by_key(title);
    assert_eq!(left.iter().map(title).collect::<Vec<_>>(), right.iter().map(title).collect::<Vec<_>>());
    for (left, right) in left.iter().zip(&right) {
        // Kustomize writes the bound 9.0 as 9.
        let [left, right] = [left, right].map(|it| it.to_string().replace(".0,", ",").replace(".0}", "}"));
        assert_eq!(left, right);
    }
}

pub struct Workdir(tempfile::TempDir);

impl Workdir {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn write(&self, name: &str, text: &str) {
        let path = self.0.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }

    pub fn operator(&self, line: &str) -> Result<String, String> {
        self.run(Path::new(env!("CARGO_BIN_EXE_howdah-operator")), &line.split(' ').collect::<Vec<_>>())
    }

    pub fn tool(&self, name: &str, arguments: &[&str]) -> Result<String, String> {
        let folder = std::env::var_os("HOWDAH_TEST_DEPLOY_BIN")
            .expect("set HOWDAH_TEST_DEPLOY_BIN to a folder with helm, kustomize and lua, or run `./dev test unit`");
        self.run(&PathBuf::from(folder).join(name), arguments)
    }

    /// What it printed, or its complaint.
    fn run(&self, program: &Path, arguments: &[&str]) -> Result<String, String> {
        let mut command = Command::new(program);
        let output =
            command.args(arguments).current_dir(&self.0).env_clear().env("HOME", self.0.path()).output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
    }
}
