//! Boots a host: the control plane, a node, or the annex, which is both.

use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use serde_json::json;

use super::daemons::supervise;
use super::{AUDIT_LOG, KUBECONFIG, bucket, network, provisioner, volumes, write_config};
use crate::process::Run;
use crate::topology::{Host, Site, registry, s3};
use crate::wait::until;

/// Settings of the whole machine, which a kubelet changes unless they have these values.
const KUBELET_WANTS: [(&str, u32); 6] = [
    ("kernel/keys/root_maxbytes", 25_000_000),
    ("kernel/keys/root_maxkeys", 1_000_000),
    ("kernel/panic", 10),
    ("kernel/panic_on_oops", 1),
    ("vm/overcommit_memory", 1),
    ("vm/panic_on_oom", 0),
];

/// Returns only if something fails.
pub async fn boot(site: Site, host: Host) -> Result<()> {
    fs::create_dir_all(super::RUN)?;
    network::configure(site, host).await?;
    if host == Host::CONTROL_PLANE {
        // This host is no node, and kube-proxy would look for its Node for 30 s. Any node's name will do.
        let proxy = async {
            wait_for_api().await?;
            supervise(format!("{} --hostname-override {}", kube_proxy(site, host), Host::NODES[0])).await
        };
        return tokio::try_join!(control_plane(site), proxy, bucket::serve()).map(drop);
    }
    shield_machine().await?;
    take_cgroups().await?;
    Run::line("mount --make-rshared /").done().await?;
    volumes::mount_all().await?;
    match site {
        Site::Main => node(site, host).await,
        Site::Annex(_) => {
            let node = async {
                wait_for_api().await?;
                node(site, host).await
            };
            tokio::try_join!(control_plane(site), node).map(drop)
        }
    }
}

async fn wait_for_api() -> Result<()> {
    until("the API server", 300, || Run::line("kubectl get --raw /readyz").done()).await
}

async fn control_plane(site: Site) -> Result<()> {
    let (address, domain, services) = (site.address_of(site.control_plane()), site.domain(), site.services());
    let audit_policy = write_config("audit.yaml", include_str!("../../config/audit.yaml"))?;
    // It forwards nothing, so a name outside the cluster is refused.
    let zones = format!("kubernetes {domain} in-addr.arpa ip6.arpa {{\n kubeconfig {KUBECONFIG} lab\n }}");
    let hosts = format!("hosts /dev/null {0} {{\n {1} {0}\n }}", s3::NAME, Host::CONTROL_PLANE.address());
    let corefile = write_config("Corefile", &format!(".:53 {{\n bind {address}\n {zones}\n {hosts}\n}}\n"))?;
    fs::write("/etc/resolv.conf", format!("nameserver {address}\nsearch {domain}\noptions ndots:3\n"))?;

    let api_server = format!(
        "kube-apiserver --advertise-address {address} --etcd-servers http://127.0.0.1:2379 \
         --service-cluster-ip-range {services} --authorization-mode Node,RBAC \
         --enable-admission-plugins OwnerReferencesPermissionEnforcement \
         --tls-cert-file /state/api.crt --tls-private-key-file /state/api.key --client-ca-file /state/ca.crt \
         --kubelet-client-certificate /state/admin.crt --kubelet-client-key /state/admin.key \
         --kubelet-preferred-address-types InternalIP --service-account-issuer https://kubernetes.default.svc \
         --service-account-signing-key-file /state/tokens.key --service-account-key-file /state/tokens.pub \
         --audit-policy-file {audit_policy} --audit-log-path {AUDIT_LOG}"
    );
    let api_clients = async {
        wait_for_api().await?;
        let controllers = format!(
            "kube-controller-manager --kubeconfig {KUBECONFIG} --leader-elect=false --root-ca-file /state/ca.crt \
             --use-service-account-credentials --service-account-private-key-file /state/tokens.key"
        );
        let scheduler = format!("kube-scheduler --kubeconfig {KUBECONFIG} --leader-elect=false");
        try_join_all([controllers, scheduler, format!("coredns -conf {corefile}")].map(supervise)).await
    };
    let etcd = supervise("etcd --data-dir /var/lib/etcd".to_owned());
    tokio::try_join!(etcd, supervise(api_server), api_clients)?;
    Ok(())
}

async fn node(site: Site, host: Host) -> Result<()> {
    let address = site.address_of(host);
    let mtu: u32 = fs::read_to_string("/sys/class/net/eth0/mtu")?.trim().parse()?;
    let anywhere = if address.is_ipv6() { "::/0" } else { "0.0.0.0/0" };
    let addresses = json!({"type": "host-local", "subnet": site.pods_of(host), "routes": [{"dst": anywhere}]});
    // No other host has a route to the annex's pods.
    let plugin = json!({"type": "ptp", "mtu": mtu, "ipam": addresses, "ipMasq": site != Site::Main});
    let pods = json!({"cniVersion": "0.4.0", "name": "lab", "plugins": [plugin]});
    write_config("cni/lab.conflist", &pods.to_string())?;
    let server = format!("server = \"http://{}:{}\"\n[host]\n", registry::ADDRESS, registry::PORT);
    write_config(&format!("registries/{}/hosts.toml", registry::NAME), &server)?;
    let containerd = write_config("containerd.toml", include_str!("../../config/containerd.toml"))?;
    let kubelet = json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "authentication": {"x509": {"clientCAFile": "/state/ca.crt"}},
        "cgroupDriver": "cgroupfs",
        "clusterDNS": [site.address_of(site.control_plane())],
        "clusterDomain": site.domain(),
        "resolvConf": "",
        "failSwapOn": false,
        "failCgroupV1": false,
        // The disk is the machine's, and how full it is says nothing about this node.
        "evictionHard": {"imagefs.available": "0%", "nodefs.available": "0%", "nodefs.inodesFree": "0%"},
        "imageGCHighThresholdPercent": 100,
        // Lets the kubelet carry on when it may not lower its OOM score.
        "featureGates": {"KubeletInUserNamespace": true},
    });
    let kubelet = format!(
        "kubelet --config {} --kubeconfig {KUBECONFIG} --node-ip {address} --node-labels topology.kubernetes.io/zone={}",
        write_config("kubelet.json", &kubelet.to_string())?,
        host.zone(),
    );
    let kubelet = async {
        until("containerd", 60, || async {
            ensure!(Path::new("/run/containerd/containerd.sock").exists(), "it has no socket");
            Ok(())
        })
        .await?;
        supervise(kubelet).await
    };
    let containerd = supervise(format!("containerd --config {containerd}"));
    tokio::try_join!(containerd, kubelet, supervise(kube_proxy(site, host)), provisioner::run(host))?;
    Ok(())
}

/// The zeros keep it from changing settings of the whole machine.
fn kube_proxy(site: Site, host: Host) -> String {
    let (pods, mode) = (site.pods(), host.proxy_mode());
    format!(
        "kube-proxy --kubeconfig {KUBECONFIG} --proxy-mode {mode} --cluster-cidr {pods} --conntrack-max-per-core 0 \
         --oom-score-adj 0"
    )
}

/// Covers the machine's settings and its kernel log with files of this container.
async fn shield_machine() -> Result<()> {
    for (setting, value) in KUBELET_WANTS {
        let cover = write_config(&format!("sys/{setting}"), &format!("{value}\n"))?;
        Run::line(&format!("mount --bind {cover} /proc/sys/{setting}")).done().await?;
    }
    Run::line("ln --symbolic --force /dev/null /dev/kmsg").done().await
}

/// Makes the container's cgroups writable. Its cgroup namespace shows none above them.
async fn take_cgroups() -> Result<()> {
    for mount in Run::line("findmnt --raw --noheadings --output TARGET --types cgroup,cgroup2").output().await?.lines()
    {
        Run::line("mount -o remount,bind,rw").arg(mount).done().await?;
    }
    let root = Path::new("/sys/fs/cgroup");
    let Ok(controllers) = fs::read_to_string(root.join("cgroup.controllers")) else { return Ok(()) };
    // On cgroup v2, only a group with no processes of its own can pass controllers down.
    let enable: Vec<_> = controllers.split_whitespace().map(|controller| format!("+{controller}")).collect();
    fs::create_dir_all(root.join("host"))?;
    until("the top cgroup to be empty", 30, || async {
        for pid in fs::read_to_string(root.join("cgroup.procs"))?.lines() {
            fs::write(root.join("host/cgroup.procs"), pid)?;
        }
        Ok(fs::write(root.join("cgroup.subtree_control"), enable.join(" "))?)
    })
    .await
}
