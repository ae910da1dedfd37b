//! The operator on the lab, seen through its Lease and its metrics.

use anyhow::{Context, Result, ensure};

use crate::api::{Kind, Object};
use crate::machine::{Lab, OPERATOR_LABELS, OPERATOR_NAMESPACE};
use crate::wait::until;

pub struct Metrics(pub String);

impl Metrics {
    /// `series` has its labels, and lacks the prefix `howdah_operator_`.
    pub fn get(&self, series: &str) -> Option<f64> {
        let start = format!("howdah_operator_{series} ");
        self.0.lines().find_map(|line| line.strip_prefix(&start)?.parse().ok())
    }

    /// Fails unless the replica leads, and has had a pass for every cluster.
    pub fn ensure_all_checked(&self) -> Result<()> {
        for (series, wanted) in [("leader", 1.0), ("unlisted_watches", 0.0), ("unchecked_clusters", 0.0)] {
            ensure!(self.get(series) == Some(wanted), "{series} is {:?}", self.get(series));
        }
        Ok(())
    }
}

impl Lab {
    /// The pod that holds the Lease.
    pub async fn leading_operator(&self) -> Result<String> {
        let lease = self.api.within(OPERATOR_NAMESPACE).get(Kind::LEASE, "howdah").await?;
        Ok(lease["spec"]["holderIdentity"].as_str().context("nobody holds the Lease")?.to_owned())
    }

    pub async fn metrics_of_operator(&self, pod: &str) -> Result<Metrics> {
        let path = format!("/api/v1/namespaces/{OPERATOR_NAMESPACE}/pods/{pod}:8080/proxy/metrics");
        Ok(Metrics(self.kubectl().words("get --request-timeout 3s --raw").arg(path).output().await?))
    }

    pub async fn leaders_metrics(&self) -> Result<Metrics> {
        self.metrics_of_operator(&self.leading_operator().await?).await
    }

    /// Returns the leader's pod, once it has checked every cluster.
    pub async fn wait_for_leader(&self) -> Result<String> {
        until("an operator to lead, and to check every cluster", 120, || async {
            let pod = self.leading_operator().await?;
            self.metrics_of_operator(&pod).await?.ensure_all_checked().map(|()| pod)
        })
        .await
    }

    pub async fn operator_pods(&self) -> Result<Vec<String>> {
        let pods = self.api.within(OPERATOR_NAMESPACE).list(Kind::POD, OPERATOR_LABELS).await?;
        Ok(pods.iter().map(|pod| pod.name().to_owned()).collect())
    }

    pub async fn restart_operator(&self) -> Result<()> {
        self.scale_operator(0).await?;
        self.start_operator().await
    }
}
