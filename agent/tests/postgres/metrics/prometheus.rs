//! A real Prometheus, which finds a cluster's instances labelled as Kubernetes would have them.

use std::fs::{self, File};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::{Child, Command};

use anyhow::{Result, ensure};
use howdah_contract::pod::METRICS_PORT;
use reqwest::Url;
use serde_json::{Value, json};

use super::{get, shipped};
use crate::harness::{Cluster, eventually};

pub struct Prometheus {
    process: Child,
    address: SocketAddr,
}

impl Prometheus {
    pub fn start(cluster: &Cluster, rules: &[Value]) -> Self {
        let bin = std::env::var_os("HOWDAH_TEST_PROMETHEUS_BIN").map(PathBuf::from);
        let bin =
            bin.expect("set HOWDAH_TEST_PROMETHEUS_BIN to a folder that holds prometheus, or run ./dev test unit");
        let target = |(name, ip): (&String, &String)| {
            json!({"targets": [format!("{ip}:{METRICS_PORT}")], "labels": {
                "__meta_kubernetes_namespace": "test",
                "__meta_kubernetes_pod_name": format!("{name}-0"),
                "__meta_kubernetes_pod_label_howdah_dev_cluster": "db",
                "__meta_kubernetes_pod_label_howdah_dev_instance": name,
            }})
        };
        let targets: Value = cluster.register.config.borrow().instances.iter().map(target).collect();
        let config = json!({
            "global": {"scrape_interval": "1s", "evaluation_interval": "500ms"},
            "rule_files": ["rules.yml"],
            "scrape_configs": [{"job_name": "pods", "static_configs": targets, "relabel_configs": shipped::relabelings()}],
        });
        let dir = cluster.dir.path().join("prometheus");
        fs::create_dir(&dir).unwrap();
        fs::write(dir.join("prometheus.yml"), config.to_string()).unwrap();
        fs::write(dir.join("rules.yml"), json!({"groups": [{"name": "all", "rules": rules}]}).to_string()).unwrap();
        let address = SocketAddr::new(cluster[0].ip, 9090);
        let mut command = Command::new(bin.join("prometheus"));
        command.arg(format!("--web.listen-address={address}")).stderr(File::create(dir.join("log")).unwrap());
        Self { process: command.current_dir(dir).env_clear().spawn().unwrap(), address }
    }

    pub async fn api(&self, path: &str, parameters: &[(&str, &str)]) -> Result<Value> {
        let url = Url::parse_with_params(&format!("http://{}/api/v1/{path}", self.address), parameters)?;
        let mut answer: Value = serde_json::from_str(&get(url).await?)?;
        ensure!(answer["status"] == "success", "{answer}");
        Ok(answer["data"].take())
    }

    pub async fn query(&self, query: &str) -> Result<Vec<Value>> {
        Ok(serde_json::from_value(self.api("query", &[("query", query)]).await?["result"].take())?)
    }

    /// Waits until a query returns numbers, and returns the labels of the first.
    pub async fn finds(&self, query: &str) -> Value {
        eventually(query, async || {
            let mut samples = self.query(query).await?;
            ensure!(!samples.is_empty() && samples.iter().all(|it| it["value"][1] != "NaN"), "it gives {samples:?}");
            Ok(samples[0]["metric"].take())
        })
        .await
    }
}

impl Drop for Prometheus {
    fn drop(&mut self) {
        let _already_exited = self.process.kill().and_then(|()| self.process.wait());
    }
}
