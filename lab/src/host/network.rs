//! A host's routes and packet filter.

use anyhow::Result;

use crate::process::Run;
use crate::topology::{Host, Site};

pub async fn configure(site: Site, host: Host) -> Result<()> {
    // With no default route, no packet can leave the lab.
    let mut commands = vec!["ip route del default".to_owned()];
    for node in Host::NODES.into_iter().filter(|node| *node != host) {
        commands.push(format!("ip route add {} via {}", node.pod_subnet(), node.address()));
    }
    // Only the settings of this container's own network become writable. The rest of /proc/sys is the machine's.
    commands.push("mount --bind /proc/sys/net /proc/sys/net".to_owned());
    commands.push("mount -o remount,bind,rw /proc/sys/net".to_owned());
    for command in commands {
        Run::line(&command).done().await?;
    }
    std::fs::write("/proc/sys/net/ipv4/ip_forward", "1")?;
    let address = site.address_of(host);
    if address.is_ipv6() {
        for (setting, value) in [("all/disable_ipv6", "0"), ("default/accept_dad", "0"), ("all/forwarding", "1")] {
            std::fs::write(format!("/proc/sys/net/ipv6/conf/{setting}"), value)?;
        }
        Run::line(&format!("ip address add {address}/64 dev eth0 nodad")).done().await?;
    }
    Run::line(&format!("ip route add {} dev eth0", site.services())).done().await?;
    Run::line("nft --file -").input(include_str!("../../config/faults.nft")).done().await?;
    // An unanswered attempt to connect through a Service is remembered, with the pod that it was sent to. For two
    // minutes by default, a later connection that drew the same port would go to that pod too, and hang.
    Ok(std::fs::write("/proc/sys/net/netfilter/nf_conntrack_tcp_timeout_syn_sent", "2")?)
}
