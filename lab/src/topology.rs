//! The lab's hosts and their addresses.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::str::FromStr;

pub const HOST_SUBNET: &str = "10.77.0.0/24";
pub const API_PORT: u16 = 6443;

/// The S3 server, which runs on the control plane.
pub mod s3 {
    pub const BUCKET: &str = "backups";
    pub const REGION: &str = "us-east-1";
    pub const PORT: u16 = 8333;
    pub const TLS_PORT: u16 = 8443;
    /// Its name in the lab's DNS. No bucket has a name of its own there.
    pub const NAME: &str = "s3.lab.test";

    pub fn endpoint() -> String {
        format!("http://{}:{PORT}", super::Host::CONTROL_PLANE.address())
    }

    pub fn tls_endpoint() -> String {
        format!("https://{NAME}:{TLS_PORT}")
    }
}

/// The registry, which runs only when it is asked for.
pub mod registry {
    /// For the machine and the nodes alike. Docker takes plain HTTP from no other host.
    pub const NAME: &str = "localhost:5077";
    pub const ADDRESS: &str = "10.77.0.15";
    pub const PORT: u16 = 5000;
}

/// One of the lab's containers. No other can be named, so a fault cannot be aimed at a stranger.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Host(u8);

impl Host {
    /// Runs the API server, DNS, the S3 server and the database clients, and no pods.
    pub const CONTROL_PLANE: Self = Self(0);
    pub const NODES: [Self; 3] = [Self(1), Self(2), Self(3)];
    pub const ALL: [Self; 4] = [Self(0), Self(1), Self(2), Self(3)];
    /// The whole of [`Site::Annex`]. It is there only while a test needs it, and is not among `ALL`.
    pub const ANNEX: Self = Self(4);

    pub fn address(self) -> Ipv4Addr {
        Ipv4Addr::new(10, 77, 0, 10 + self.0)
    }

    pub fn pod_subnet(self) -> String {
        format!("10.244.{}.0/24", self.0)
    }

    pub fn zone(self) -> String {
        format!("zone-{}", self.0)
    }

    /// kube-proxy's. Hosts differ in it, so that clients meet both.
    pub fn proxy_mode(self) -> &'static str {
        if self.0 < 3 { "iptables" } else { "nftables" }
    }

    pub fn others(self) -> impl Iterator<Item = Self> {
        Self::ALL.into_iter().filter(move |host| *host != self)
    }
}

/// The name of the container, its host name, and the name of its Kubernetes node.
impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "lab-{}", self.0)
    }
}

impl FromStr for Host {
    type Err = anyhow::Error;

    fn from_str(name: &str) -> anyhow::Result<Self> {
        let host = Self::ALL.into_iter().chain([Self::ANNEX]).find(|host| host.to_string() == name);
        host.ok_or_else(|| anyhow::anyhow!("{name:?} is not a host of the lab, which has lab-0 to lab-3"))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Family {
    Ipv4,
    Ipv6,
}

/// One of the lab's two Kubernetes clusters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Site {
    Main,
    /// One host, with a DNS domain of its own. Its pods and Services have addresses of this family alone.
    Annex(Family),
}

impl Site {
    const IPV6: Self = Self::Annex(Family::Ipv6);

    pub fn control_plane(self) -> Host {
        if self == Self::Main { Host::CONTROL_PLANE } else { Host::ANNEX }
    }

    pub fn nodes(self) -> &'static [Host] {
        if self == Self::Main { &Host::NODES } else { &[Host::ANNEX] }
    }

    pub fn domain(self) -> &'static str {
        if self == Self::Main { "cluster.local" } else { "corp.example" }
    }

    /// The address by which Kubernetes knows a host.
    pub fn address_of(self, host: Host) -> IpAddr {
        match self {
            Self::IPV6 => Ipv6Addr::new(0xfd77, 0, 0, 0, 0, 0, 0, host.0.into()).into(),
            _ => host.address().into(),
        }
    }

    pub fn pods_of(self, node: Host) -> String {
        if self == Self::IPV6 { "fd44::/64".to_owned() } else { node.pod_subnet() }
    }

    pub fn pods(self) -> String {
        if self == Self::Main { "10.244.0.0/16".to_owned() } else { self.pods_of(Host::ANNEX) }
    }

    pub fn services(self) -> &'static str {
        if self == Self::IPV6 { "fd96::/112" } else { "10.96.0.0/16" }
    }

    /// The address of the Service `kubernetes`.
    pub fn api_service(self) -> &'static str {
        if self == Self::IPV6 { "fd96::1" } else { "10.96.0.1" }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_labs_own_containers_can_be_named() {
        assert_eq!("lab-2".parse::<Host>().unwrap().address(), Ipv4Addr::new(10, 77, 0, 12));
        for stranger in ["", "lab-5", "lab-01", "lab-1 ", "1", "f3a9"] {
            assert!(stranger.parse::<Host>().is_err(), "{stranger:?}");
        }
    }
}
