#![cfg(test)]

use std::fs;
use std::path::PathBuf;

fn in_checkout(path: &str) -> PathBuf {
    [env!("CARGO_MANIFEST_DIR"), "..", path].iter().collect()
}

#[test]
fn generated_files_are_current() {
    let files = howdah_packaging::files(&howdah_packaging::Values::default()).unwrap();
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
