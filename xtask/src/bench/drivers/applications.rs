//! The applications of `lab/drivers`, in one pod, and what they say.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Result, ensure};
use howdah_chaos::cluster::PATIENCE_SECONDS;
use howdah_chaos::namespace::Namespace;
use howdah_lab::api::{Kind, Object};
use howdah_lab::machine::checkout;
use howdah_lab::machine::images::Image;
use howdah_lab::moment::Moment;
use howdah_lab::topology::Host;
use howdah_lab::wait::until;
use serde_json::{Value, json};

const SOURCES: &str = "drivers";
const WORKERS: usize = 3;
/// Reading the logs takes CPU from the applications.
const POLL: Duration = Duration::from_secs(2);

#[derive(Clone, Copy)]
pub struct Driver {
    pub title: &'static str,
    container: &'static str,
    command: &'static str,
    /// The key of the Secret that the manual gives for it.
    key: &'static str,
}

pub const DRIVERS: [Driver; 5] = [
    Driver { title: "psycopg's pool", container: "psycopg", command: "python3 with_psycopg.py", key: "uri" },
    Driver { title: "SQLAlchemy", container: "sqlalchemy", command: "python3 with_sqlalchemy.py", key: "uri" },
    Driver { title: "asyncpg", container: "asyncpg", command: "python3 with_asyncpg.py", key: "uri" },
    Driver {
        title: "HikariCP",
        container: "hikari",
        command: "java -XX:TieredStopAtLevel=1 Orders.java",
        key: "jdbc-uri",
    },
    Driver { title: "node-postgres", container: "node", command: "node orders.js", key: "node-uri" },
];

/// That of the role `app`, which is all that the applications know.
pub const SECRET: &str = "shop-app";
pub const TABLE: &str = "CREATE TABLE IF NOT EXISTS orders (key text PRIMARY KEY)";

pub struct Applications<'a> {
    namespace: &'a Namespace,
    pod: String,
    containers: Vec<String>,
}

pub async fn install_sources(namespace: &Namespace) -> Result<()> {
    let create = namespace.kubectl().args(["create", "configmap", SOURCES, "--from-file"]);
    create.arg(checkout().join("lab/drivers")).done().await
}

impl<'a> Applications<'a> {
    /// Runs each driver with each of these prefixes before its key. Returns once every worker has committed.
    pub async fn start(namespace: &'a Namespace, node: Host, drivers: &[Driver], prefixes: &[&str]) -> Result<Self> {
        let (run, mut pod) = (rand::random::<u32>(), Namespace::application_pod(json!({})));
        let container = |(prefix, driver): (&str, &Driver)| {
            let uri = json!({"secretKeyRef": {"name": SECRET, "key": format!("{prefix}{}", driver.key)}});
            let name = format!("{prefix}{}", driver.container);
            let writer = format!("{name}-{run}");
            let fields = json!({
                "name": name,
                "image": Image::Drivers.name(),
                "command": Vec::from_iter(driver.command.split(' ')),
                "workingDir": "/app",
                // With no request, the database and pgbench would leave it next to no CPU.
                "resources": {"requests": {"cpu": "100m"}},
                "env": [{"name": "DATABASE_URL", "valueFrom": uri}, {"name": "WRITER", "value": writer}],
                "volumeMounts": [{"name": SOURCES, "mountPath": "/app"}],
            });
            Namespace::application_pod(fields)["spec"]["containers"][0].take()
        };
        let all = prefixes.iter().flat_map(|prefix| drivers.iter().map(move |driver| (*prefix, driver)));
        pod["spec"]["containers"] = all.map(container).collect::<Value>();
        let containers = pod.items("/spec/containers").iter().map(|it| it.text("/name").to_owned()).collect();
        pod["spec"]["volumes"] = json!([{"name": SOURCES, "configMap": {"name": SOURCES}}]);
        pod["spec"]["nodeName"] = node.to_string().into();
        let applications =
            Self { namespace, pod: namespace.api.create(Kind::POD, pod).await?.name().to_owned(), containers };
        until("every application to commit", PATIENCE_SECONDS, || async {
            ensure!(namespace.api.get(Kind::POD, &applications.pod).await?.is("Ready"), "their pod is not ready");
            for (name, log) in applications.containers.iter().zip(applications.logs().await?) {
                ensure!(log.all_commit_after(Moment(0)).is_some(), "{name} says: {}", log.last_line());
            }
            Ok(())
        })
        .await?;
        Ok(applications)
    }

    /// By prefix, and then by driver. One call reads them all, which spares the CPU.
    pub async fn logs(&self) -> Result<Vec<Log>> {
        let logs = self.namespace.kubectl().args(["logs", &self.pod, "--all-containers", "--prefix"]);
        let text = logs.deadline(Duration::from_secs(20)).output().await?;
        let of = |name: &String| {
            let prefix = format!("[pod/{}/{name}] ", self.pod);
            Log(text.lines().filter_map(|line| line.strip_prefix(&prefix)).collect::<Vec<_>>().join(
                "
",
            ))
        };
        Ok(self.containers.iter().map(of).collect())
    }

    /// Waits until every worker has committed after `moment`, or until `end`.
    pub async fn logs_once_back(&self, moment: Moment, end: Moment) -> Result<Vec<Log>> {
        loop {
            tokio::time::sleep(POLL).await;
            let logs = self.logs().await?;
            if logs.iter().all(|log| log.all_commit_after(moment).is_some()) || Moment::now() > end {
                return Ok(logs);
            }
        }
    }

    pub async fn stop(self) -> Result<()> {
        self.namespace.api.delete(Kind::POD, &self.pod).await?;
        until("the applications to end", PATIENCE_SECONDS, || self.namespace.api.ensure_absent(Kind::POD, &self.pod))
            .await
    }
}

/// One application's output.
pub struct Log(pub String);

impl Log {
    /// The key, the worker and the time of each.
    fn commits(&self) -> impl Iterator<Item = (&str, usize, Moment)> {
        self.0.lines().filter_map(|line| {
            let (key, micros) = line.strip_prefix("committed ")?.split_once(' ')?;
            Some((key, key.split('/').nth(1)?.parse().ok()?, Moment(micros.parse().ok()?)))
        })
    }

    /// When the last of its workers first committed after `moment`.
    pub fn all_commit_after(&self, moment: Moment) -> Option<Moment> {
        let first = |worker| Some(self.commits().find(|(_, by, at)| *by == worker && *at > moment)?.2);
        (0..WORKERS).map(first).collect::<Option<Vec<_>>>()?.into_iter().max()
    }

    pub fn lost(&self, stored: &BTreeSet<&str>) -> usize {
        self.commits().filter(|(key, ..)| !stored.contains(key)).count()
    }

    fn last_line(&self) -> &str {
        self.0.lines().last().unwrap_or("nothing")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_application_is_back_when_its_slowest_worker_is() {
        let lines = "committed a/0/0 1\ncommitted a/2/0 2\ncommitted a/1/0 3\nfailed reset\ncommitted a/1/2 20\n\
                     committed a/0/2 21\ncommitted a/2/1 25\ncommitted a/0/3 30";
        let log = Log(lines.to_owned());
        assert_eq!([0, 10, 25].map(|at| log.all_commit_after(Moment(at))), [Some(Moment(3)), Some(Moment(25)), None]);
        assert_eq!(log.lost(&["a/0/0", "a/1/0", "a/2/0", "a/1/1", "a/1/2"].into()), 3);
    }
}
