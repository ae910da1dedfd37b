//! The things that can go wrong on the lab, and their ends.

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;

use super::Lab;
use super::docker::running;
use crate::api::{Kind, Object};
use crate::host::volumes::Mishap;
use crate::process::Run;
use crate::topology::Host;
use crate::wait::until;

/// A process in a pod's container.
#[derive(Clone, Copy, Debug)]
pub enum Process {
    /// The container's first process. The container ends with it.
    First,
    /// The oldest child of the first process.
    Child,
}

/// Unfreezes nodes and volumes, neither of which could be removed while frozen.
pub(super) async fn thaw() -> Result<()> {
    try_join_all(running().await?.into_iter().map(thaw_host)).await.map(drop)
}

async fn thaw_host(host: Host) -> Result<()> {
    let _was_paused = Run::line(&format!("docker unpause {host}")).succeeds().await;
    Run::line(&format!("docker exec {host} lab-host relieve")).done().await
}

impl Lab {
    /// Cuts the power of nodes, all at once. Peers meet silence, and writes that were not synced are lost.
    pub async fn power_off(&self, nodes: &[Host]) -> Result<()> {
        ensure!(!nodes.contains(&Host::CONTROL_PLANE), "the clients run on lab-0; stop the API server instead");
        try_join_all(nodes.iter().map(|node| self.exec(*node, "lab-host lose-power").done())).await?;
        Run::line("docker kill").args(nodes.iter().map(Host::to_string)).done().await?;
        Run::line("docker wait").args(nodes.iter().map(Host::to_string)).done().await
    }

    /// Boots nodes, and waits until they can run containers.
    pub async fn power_on(&self, nodes: &[Host]) -> Result<()> {
        try_join_all(nodes.iter().map(|node| async move {
            Run::line(&format!("docker start {node}")).done().await?;
            until(&format!("{node} to boot"), 60, || self.exec(*node, "ctr --connect-timeout 1s version").done()).await
        }))
        .await
        .map(drop)
    }

    /// Loses every packet that one host or its pods send to another. A host that boots forgets this.
    pub async fn drop_packets(&self, from: Host, to: Host) -> Result<()> {
        let senders = format!("{{ {}, {} }}", from.address(), from.pod_subnet());
        self.exec(to, "nft add element ip faults unheard").arg(senders).done().await
    }

    /// Cuts a host from all others, in both directions. It goes on running.
    pub async fn cut(&self, host: Host) -> Result<()> {
        let links = host.others().flat_map(|other| [(host, other), (other, host)]);
        try_join_all(links.map(|(from, to)| self.drop_packets(from, to))).await.map(drop)
    }

    /// Loses this share of the packets that a node and its pods send, and of those that they are sent.
    pub async fn lose_packets(&self, node: Host, sent_percent: u8, received_percent: u8) -> Result<()> {
        let rule = |chain, link, percent: u8| {
            let kept = 100 - percent.min(100);
            format!("add rule ip faults {chain} {link} eth0 numgen random mod 100 >= {kept} drop\n")
        };
        let rules = [("lost_out", "oifname", sent_percent), ("lost_in", "iifname", received_percent)];
        let rules =
            rules.into_iter().filter(|(.., percent)| *percent > 0).map(|(chain, link, it)| rule(chain, link, it));
        self.exec(node, "nft --file -").input(rules.collect::<String>()).done().await
    }

    /// Lets all packets through again.
    pub async fn heal(&self) -> Result<()> {
        let chains = ["mesh", "lost_in", "lost_out"].map(|chain| format!(" ; flush chain ip faults {chain}")).concat();
        let flush = |host| self.exec(host, &format!("nft flush set ip faults unheard{chains}")).done();
        try_join_all(running().await?.into_iter().map(flush)).await.map(drop)
    }

    /// Freezes every process of a node.
    pub async fn pause(&self, node: Host) -> Result<()> {
        Run::line(&format!("docker pause {node}")).done().await
    }

    /// Lets a node, its volumes and its PostgreSQL processes work again.
    pub async fn thaw(&self, node: Host) -> Result<()> {
        thaw_host(node).await
    }

    /// Waits for a `pg_rewind` on a node, and holds it half-way until `thaw`. Returns its process id, if one ran.
    pub async fn catch_rewind(&self, node: Host) -> Result<Option<u32>> {
        Ok(self.exec(node, "lab-host catch-rewind").output().await?.lines().next().map(str::parse).transpose()?)
    }

    pub async fn afflict(&self, node: Host, volume: &str, mishap: Mishap) -> Result<()> {
        // A crawl takes a process, which lasts as long.
        let detach = if matches!(mishap, Mishap::Crawl) { "--detach " } else { "" };
        let afflict = Run::line(&format!("docker exec {detach}{node} lab-host afflict"));
        afflict.args([volume, &format!("{mishap:?}").to_lowercase()]).done().await
    }

    /// Lets a standby replay for only a fiftieth of the time, until `thaw` or its promotion.
    pub async fn slow_replay(&self, namespace: &str, pod: &str) -> Result<()> {
        let (node, postmaster) = self.find_process(namespace, pod, "postgres", Process::Child).await?;
        let pid = self.exec(node, &format!("pgrep --parent {postmaster} --full startup")).output().await?;
        Run::line(&format!("docker exec --detach {node} lab-host slow {pid}")).done().await
    }

    /// Stops a pod's postmaster and its children until `thaw`, and leaves the runner and the agent running.
    pub async fn freeze_postgres(&self, namespace: &str, pod: &str) -> Result<()> {
        let (node, pid) = self.find_process(namespace, pod, "postgres", Process::Child).await?;
        self.exec(node, &format!("kill -STOP {pid}")).done().await?;
        self.exec(node, &format!("pkill -STOP --parent {pid}")).done().await
    }

    /// Does `work` while one of the control plane's daemons is stopped, with its connections open.
    pub async fn while_frozen<T>(&self, daemon: &str, work: impl Future<Output = T>) -> Result<T> {
        let pid = self.exec(Host::CONTROL_PLANE, &format!("pgrep --full ^{daemon}")).output().await?;
        let signal = |name: &str| self.exec(Host::CONTROL_PLANE, &format!("kill -{name} {pid}")).done();
        signal("STOP").await?;
        let value = work.await;
        signal("CONT").await.map(|()| value)
    }

    pub async fn stop_api(&self) -> Result<()> {
        self.exec(Host::CONTROL_PLANE, "lab-host stop kube-apiserver").done().await
    }

    /// Starts the API server, unless it answers already.
    pub async fn start_api(&self) -> Result<()> {
        if self.kubectl().words("get --raw /readyz").succeeds().await {
            return Ok(());
        }
        // Where these elect a leader, an outage ends them. Left running, they take the nodes for lost from a stale cache.
        let controllers = |verb: &str| {
            let daemons = ["kube-controller-manager", "kube-scheduler"];
            try_join_all(daemons.map(|it| self.exec(Host::CONTROL_PLANE, &format!("lab-host {verb} {it}")).done()))
        };
        controllers("stop").await?;
        self.exec(Host::CONTROL_PLANE, "lab-host start kube-apiserver").done().await?;
        self.wait_for_api().await?;
        controllers("start").await?;
        // Left alone, kube-proxy backs off for over a minute. Its rules stay in force while it restarts.
        try_join_all(running().await?.into_iter().map(|host| async move {
            self.exec(host, "lab-host stop kube-proxy").done().await?;
            self.exec(host, "lab-host start kube-proxy").done().await
        }))
        .await
        .map(drop)
    }

    /// Sends SIGKILL to a process in a pod. It comes from the node, so the container needs no shell.
    pub async fn kill(&self, namespace: &str, pod: &str, container: &str, process: Process) -> Result<()> {
        let (node, pid) = self.find_process(namespace, pod, container, process).await?;
        self.exec(node, &format!("kill -KILL {pid}")).done().await
    }

    /// The node that runs a process, and the process's id there.
    pub async fn find_process(&self, namespace: &str, pod: &str, name: &str, process: Process) -> Result<(Host, u32)> {
        let pod = self.api.within(namespace).get(Kind::POD, pod).await?;
        let node = pod.text("/spec/nodeName").parse()?;
        let mut containers =
            pod.items("/status/containerStatuses").iter().chain(pod.items("/status/initContainerStatuses"));
        let container = containers.find(|status| status["name"] == name);
        let id = container.and_then(|status| status.text("/containerID").strip_prefix("containerd://"));
        let id = id.with_context(|| format!("{} has no running container {name}", pod.name()))?;
        let pid_file = format!("/run/containerd/io.containerd.runtime.v2.task/k8s.io/{id}/init.pid");
        let first: u32 = self.exec(node, "cat").arg(pid_file).output().await?.parse()?;
        Ok(match process {
            Process::First => (node, first),
            Process::Child => {
                (node, self.exec(node, &format!("pgrep --oldest --parent {first}")).output().await?.parse()?)
            }
        })
    }

    /// Ends whatever faults are in force, and waits until Kubernetes works.
    pub async fn end_faults(&self) -> Result<()> {
        self.close_annex().await?;
        super::registry::close().await?;
        thaw().await?;
        let running = running().await?;
        let off: Vec<_> = Host::NODES.into_iter().filter(|node| !running.contains(node)).collect();
        self.power_on(&off).await?;
        self.heal().await?;
        self.start_api().await?;
        tokio::try_join!(self.settle(), self.relieve_bucket()).map(drop)
    }
}
