//! Starts the lab, and removes it.

use std::fs;
use std::os::unix::fs::DirBuilderExt;

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use serde_json::json;

use super::docker::{self, LABEL, NETWORK, hosts, running};
use super::images::Image;
use super::{Cache, Lab, built, cache, credentials, packages};
use crate::api::{Kind, Object};
use crate::host::volumes::SHARED;
use crate::process::Run;
use crate::progress::step;
use crate::topology::{API_PORT, HOST_SUBNET, Host, Site};
use crate::wait::{SLOWNESS_VARIABLE, until};

/// The last file that a new lab gets, so that one whose start was interrupted is made again.
const STARTED: &str = "started";
/// Raise it with any change that a running lab would not pick up.
const LAYOUT: u32 = 6;
const SHARED_VOLUME: &str = "howdah-lab-shared";

/// What [`STARTED`] holds.
fn layout() -> String {
    format!("{LAYOUT} {}", packages::kubernetes_version())
}

/// Downloads and builds what a lab needs, unless it is cached.
pub async fn prepare(cache: &Cache) -> Result<()> {
    tokio::try_join!(
        packages::TOOLS.provide(cache),
        packages::BACKUP_TOOLS.provide(cache),
        Image::Pause.provide(cache),
        Image::Postgres.provide(cache)
    )?;
    Ok(())
}

/// Whether a whole lab is there. Its nodes may be off.
pub(super) async fn exists(cache: &Cache) -> Result<bool> {
    let hosts = hosts("--all").await?;
    Ok(fs::read_to_string(cache.state().join(STARTED)).is_ok_and(|found| found == layout())
        && Host::ALL.iter().all(|host| hosts.contains(host))
        && running().await?.contains(&Host::CONTROL_PLANE))
}

impl Lab {
    /// Starts a lab, or ends every fault in the one that is there.
    pub async fn up() -> Result<Self> {
        let cache = Cache::locate()?;
        let lab = if exists(&cache).await? {
            copy_lab_host(&cache)?;
            let lab = Self::connect(cache).await?;
            step("Check the running lab", lab.end_faults()).await?;
            lab
        } else {
            prepare(&cache).await?;
            step("Start Kubernetes", Self::create(cache)).await?
        };
        tokio::try_join!(lab.provide(Image::Pause), lab.provide(Image::Postgres))?;
        Ok(lab)
    }

    async fn create(cache: Cache) -> Result<Self> {
        down(&cache).await?;
        Run::line(&format!("docker network create --label {LABEL} --subnet {HOST_SUBNET}"))
            .args(["--opt", "com.docker.network.bridge.enable_ip_masquerade=false", NETWORK])
            .done()
            .await
            .with_context(|| format!("the lab needs the subnet {HOST_SUBNET} to be free"))?;
        Run::line(&format!("docker volume create --label {LABEL} {SHARED_VOLUME}")).done().await?;
        write_state(&cache)?;
        credentials::issue_for_bucket(&cache.state())?;
        let lab = Self::start_control_plane(cache).await?;
        try_join_all(Host::NODES.map(|node| start_host(&lab.cache, node))).await?;
        tokio::try_join!(lab.settle(), lab.relieve_bucket())?;
        fs::write(lab.cache.state().join(STARTED), layout())?;
        Ok(lab)
    }

    pub(super) async fn start_control_plane(cache: Cache) -> Result<Self> {
        let host = cache.site.control_plane();
        start_host(&cache, host).await?;
        let published = docker::list(&format!("port {host} {API_PORT}")).await?;
        credentials::write_kubeconfig(&cache.kubeconfig(), published.first().context("the API has no port")?)?;
        let lab = Self::connect(cache).await?;
        lab.wait_for_api().await?;
        lab.kubectl().words("apply -f -").input(include_str!("../../config/storage-classes.yaml")).done().await?;
        Ok(lab)
    }

    pub(super) async fn wait_for_api(&self) -> Result<()> {
        let what = format!("the API server, whose log is in /var/log of {}", self.site().control_plane());
        until(&what, 120, || self.kubectl().words("get --raw /readyz").done()).await
    }

    pub(super) async fn wait_for_nodes(&self) -> Result<()> {
        until("the nodes, whose logs are in their /var/log", 180, || async {
            for node in self.site().nodes() {
                let found = self.api.get(Kind::NODE, &node.to_string()).await?;
                ensure!(found.is("Ready") && found.items("/spec/taints").is_empty(), "{node} is not ready");
            }
            self.api.within("default").get(Kind::SERVICE_ACCOUNT, "default").await.map(drop)
        })
        .await
    }

    /// Waits until every node is ready, and a new Service works on every host and has a name in DNS.
    /// After a fault, Kubernetes' own parts can take a minute to watch the API again.
    pub async fn settle(&self) -> Result<()> {
        self.wait_for_nodes().await?;
        let api = self.api.within("kube-system");
        let service = json!({"metadata": {"generateName": "probe-"}, "spec": {"ports": [{"port": 53}]}});
        let service = api.create(Kind::SERVICE, service).await?;
        let name = service.name();
        let endpoints = json!({
            "metadata": {
                "name": name,
                "labels": {"kubernetes.io/service-name": name},
                "ownerReferences": [{"apiVersion": "v1", "kind": "Service", "name": name, "uid": service.uid()}],
            },
            "addressType": "IPv4",
            "endpoints": [{"addresses": [Host::CONTROL_PLANE.address()]}],
            "ports": [{"name": "", "port": 53}],
        });
        api.create(Kind::ENDPOINT_SLICE, endpoints).await?;
        let probe = async |host| {
            let by_name = format!("{name}.kube-system.svc");
            let address = if host == Host::CONTROL_PLANE { &by_name } else { service.text("/spec/clusterIP") };
            let probe = format!("lab-host reach {address}:53");
            until(&format!("a new Service to answer on {host}"), 180, || self.exec(host, &probe).done()).await
        };
        try_join_all(Host::ALL.map(probe)).await?;
        api.delete(Kind::SERVICE, name).await
    }
}

/// Makes the folder that a site's hosts have at `/state`.
pub(super) fn write_state(cache: &Cache) -> Result<()> {
    let state = cache.state();
    fs::DirBuilder::new().mode(0o700).create(&state)?;
    credentials::issue(&state, cache.site)?;
    let inside = format!("{}:{API_PORT}", cache.site.control_plane().address());
    credentials::write_kubeconfig(&state.join("inside.kubeconfig"), &inside)?;
    copy_lab_host(cache)
}

/// Gives the hosts this checkout's `lab-host`. A copy that is running is replaced, not overwritten.
fn copy_lab_host(cache: &Cache) -> Result<()> {
    let folder = cache.state().join("bin");
    fs::create_dir_all(&folder)?;
    // A test's own program lies elsewhere than lab-host.
    let source =
        if cache.site == Site::Main { built("lab-host")? } else { cache.of(Site::Main).state().join("bin/lab-host") };
    fs::copy(source, folder.join("next")).context("lab-host is not built; use ./dev")?;
    Ok(fs::rename(folder.join("next"), folder.join("lab-host"))?)
}

/// No host is privileged. Its cgroup namespace hides the machine's cgroups from the kubelet, and the only block
/// devices that a node may open are loop devices (major 7).
async fn start_host(cache: &Cache, host: Host) -> Result<()> {
    let mut run = Run::line(&format!("docker run --detach --init --name {host} --hostname {host} --label {LABEL}"))
        .words(&format!("--network {NETWORK} --ip {}", host.address()))
        .words("--cgroupns private --cap-add NET_ADMIN --cap-add SYS_ADMIN")
        .words("--security-opt seccomp=unconfined --security-opt apparmor=unconfined")
        .words(&format!("--tmpfs /run:exec --volume /var --env {SLOWNESS_VARIABLE}"))
        .arg(format!("--volume={}:/tools:ro", cache.tools().display()))
        .arg(format!("--volume={}:/state:ro", cache.state().display()));
    if host == cache.site.control_plane() {
        run = run.words(&format!("--publish 127.0.0.1::{API_PORT}"));
    }
    run = if host == Host::CONTROL_PLANE {
        let s3_server = packages::BACKUP_TOOLS.folder(cache).join("bin/weed");
        run.arg(format!("--volume={}:/usr/bin/weed:ro", s3_server.display()))
    } else {
        run.words(&format!("--volume {SHARED_VOLUME}:{SHARED}"))
            .words("--cap-add SYS_PTRACE --device /dev/loop-control --device-cgroup-rule")
            .arg("b 7:* rwm")
    };
    let family = match cache.site {
        Site::Main => None,
        Site::Annex(family) => Some(format!("{family:?}").to_lowercase()),
    };
    run.args([Image::Host.name(), "lab-host", "boot"]).args(family).done().await
}

/// Removes the containers, their volumes and the network. Loop devices detach with their last mount.
pub async fn down(cache: &Cache) -> Result<()> {
    let _a_broken_lab_must_go_too = super::faults::thaw().await;
    for (list, remove) in [
        ("ps --all", "docker rm --force --volumes"),
        ("volume ls", "docker volume rm"),
        ("network ls", "docker network rm"),
    ] {
        let ours = docker::list(&format!("{list} --quiet --filter label={LABEL}")).await?;
        if !ours.is_empty() {
            Run::line(remove).args(ours).deadline(docker::PATIENCE).done().await?;
        }
    }
    cache::remove(&cache.state())
}

/// Removes what the lab keeps between runs: its images and downloads.
pub async fn purge(cache: &Cache) -> Result<()> {
    let images = docker::list("images --format {{.Repository}}:{{.Tag}} howdah-lab/*").await?;
    if !images.is_empty() {
        Run::line("docker rmi").args(images).deadline(docker::PATIENCE).done().await?;
    }
    cache::remove(cache.root())
}
