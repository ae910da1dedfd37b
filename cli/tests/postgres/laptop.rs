//! A shell with the plugin, whose `kubectl` knows one cluster, and runs what is meant for its pod on this machine.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::{Command, Output};

use serde_json::json;
use tempfile::TempDir;

use crate::server::{Postgres, Version, open_folder};

const KUBECTL: &str = r#"#!/bin/sh
case "$*" in
    config*) exit 1 ;;
    exec*) while [ "$1" != -- ]; do shift; done; shift; exec "$@" ;;
    *--selector*) cat "${0%/*}/objects.json" ;;
    *) cat "${0%/*}/cluster.json" ;;
esac
"#;

pub struct Laptop {
    /// The cluster `shop`.
    shop: Postgres,
    /// Where the user's data comes from. `old PROGRAM` runs one of its programs against it.
    old: Postgres,
    home: TempDir,
}

impl Laptop {
    pub fn new(from: Version, to: Version) -> Self {
        let (shop, old, home) = (Postgres::started(to, ""), Postgres::started(from, ""), open_folder());
        let member = json!({"instance": "shop-1", "id": "0000000000000001"});
        let record = json!({
            "format": 1, "serial": 1, "incarnation": "first", "systemId": "1", "epoch": 1, "timeline": 1,
            "primary": member, "voters": [member], "copies": 1,
        });
        let objects = json!({"items": [
            {"kind": "ConfigMap", "metadata": {"name": "shop-leadership"}, "data": {"record": record.to_string()}},
            {"kind": "Pod", "metadata": {"name": "shop-1-0"}, "status": {"phase": "Running"}},
        ]});
        let cluster = json!({
            "apiVersion": "howdah.dev/v1", "kind": "PostgresCluster", "metadata": {"name": "shop"},
            "spec": {"storage": {"size": "1Gi"}}, "status": {"postgresVersion": if let Version::Newest = to { 18 } else { 14 }},
        });
        let to_old =
            format!("#!/bin/sh\nPGHOST='{}' PATH='{}' exec \"$@\"\n", old.folder().display(), old.programs.display());
        let bin = home.path().join("bin");
        fs::create_dir(&bin).unwrap();
        fs::write(bin.join("objects.json"), objects.to_string()).unwrap();
        fs::write(bin.join("cluster.json"), cluster.to_string()).unwrap();
        for (name, script) in [("kubectl", KUBECTL), ("old", &to_old)] {
            fs::write(bin.join(name), script).unwrap();
            fs::set_permissions(bin.join(name), fs::Permissions::from_mode(0o755)).unwrap();
        }
        // The checkout may be closed to the server's user.
        assert!(
            Command::new("cp")
                .arg(env!("CARGO_BIN_EXE_kubectl-howdah"))
                .arg(bin.join("howdah"))
                .status()
                .unwrap()
                .success()
        );
        let laptop = Self { shop, old, home };
        laptop.run("psql -qc 'CREATE ROLE app LOGIN' -c 'CREATE DATABASE app OWNER app'");
        laptop
    }

    pub fn shell(&self, script: &str) -> Command {
        let tools = std::env::var("HOWDAH_TEST_TOOLS_BIN").unwrap();
        let path = format!("{}/bin:{}:/usr/bin:/bin:{tools}", self.home.path().display(), self.shop.programs.display());
        let mut shell = self.shop.command("/bin/bash");
        shell.current_dir(&self.home).env("PATH", path).args(["-eo", "pipefail", "-c", script]);
        shell
    }

    fn output(&self, script: &str) -> (bool, String, String) {
        let Output { status, stdout, stderr } = self.shell(script).output().unwrap();
        (status.success(), String::from_utf8_lossy(&stdout).trim().to_owned(), String::from_utf8_lossy(&stderr).into())
    }

    #[track_caller]
    pub fn run(&self, script: &str) -> String {
        let (has_succeeded, output, remarks) = self.output(script);
        assert!(has_succeeded, "{script}\n{remarks}");
        output
    }

    #[track_caller]
    pub fn fails(&self, script: &str, words: &[&str]) {
        let (has_succeeded, _, remarks) = self.output(script);
        assert!(!has_succeeded && words.iter().all(|word| remarks.contains(word)), "{script}\n{remarks}");
    }

    pub fn write(&self, name: &str, text: &str) {
        fs::write(self.home.path().join(name), text).unwrap();
    }

    #[track_caller]
    pub fn on_old(&self, sql: &str) {
        self.write("setup.sql", sql);
        let mut psql = self.old.command("psql");
        let output =
            psql.args(["-qv", "ON_ERROR_STOP=1", "-f"]).arg(self.home.path().join("setup.sql")).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    }

    #[track_caller]
    pub fn ask(&self, role: &str, database: &str, sql: &str) -> String {
        self.write("question.sql", sql);
        self.run(&format!(
            "PGDATABASE={} psql -U {role} -Atqv ON_ERROR_STOP=1 -f question.sql",
            shlex::try_quote(database).unwrap()
        ))
    }

    /// Every database and role, and what loads have left on the volume.
    pub fn inventory(&self) -> String {
        let sql = "SELECT oid, datname FROM pg_database ORDER BY 1; SELECT rolname FROM pg_roles ORDER BY 1;
            SELECT count(*) FROM pg_auth_members; SELECT * FROM pg_ls_dir('base/pgsql_tmp', true, false)";
        self.ask("postgres", "postgres", sql)
    }
}
