//! Follows the manual's page on restoring without Howdah.

use std::fs;
use std::process::Command;

use super::copies::{KEY_SECRET, ROWS, tools_bin};
use crate::harness::Cluster;

const PAGE: &str = include_str!("../../../../docs/tasks/restore-by-hand.md");

/// Runs the page's blocks, with other values in the first, and a look at the data before the last.
pub fn assert_restores(source: &Cluster, target: &str, expected: &str) {
    let blocks: Vec<&str> = PAGE.split("```bash\n").skip(1).map(|rest| rest.split_once("```").unwrap().0).collect();
    let [example, steps @ .., last] = &blocks[..] else { panic!("the page has too few blocks") };
    let (work, key_file) = (source.dir.path().join("by-hand"), source.dir.path().join("key.txt"));
    let key = source.register.secrets.lock().unwrap().get(KEY_SECRET).map(|key| key["key.txt"].clone());
    let values = [
        ("SOURCE", source.repository_folder().join(source.record().incarnation.0)),
        ("KEY", key.map(|key| fs::write(&key_file, key).map(|()| key_file).unwrap()).unwrap_or_default()),
        ("WORK", work.clone()),
        ("BACKUP", "".into()),
        ("TARGET", target.into()),
    ];
    let named = example.lines().map(|line| line.split_once('=').unwrap().0);
    assert!(named.eq(values.iter().map(|(name, _)| *name)), "{example}");

    let script = format!("{}psql -h \"$WORK\" -U postgres app -XAtc \"{ROWS}\"\n{last}", steps.concat());
    let path = std::env::join_paths([source[0].bin.clone(), tools_bin(), "/usr/bin".into(), "/bin".into()]).unwrap();
    let mut shell = Command::new("bash");
    shell.env_clear().env("PATH", path).envs(values).current_dir(source.dir.path());
    let output = shell.args(["-c", &script]).output().unwrap();
    let mut stop = Command::new(source[0].bin.join("pg_ctl"));
    let was_left_running = stop.args(["stop", "-m", "immediate", "-D"]).arg(work.join("data")).output().unwrap();
    assert!(output.status.success() && !was_left_running.status.success(), "{output:?}");

    let printed = String::from_utf8(output.stdout).unwrap();
    let lines: Vec<&str> = printed.lines().collect();
    let at = lines.iter().position(|line| *line == expected).unwrap_or_else(|| panic!("{printed}"));
    let unreplayed: u64 = lines[at - 1].parse().unwrap();
    assert_eq!(unreplayed == 0, target.is_empty(), "{printed}");
}
