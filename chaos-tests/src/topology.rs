//! The lab's hosts and their addresses.

use std::fmt;
use std::net::Ipv4Addr;
use std::str::FromStr;

pub const HOST_SUBNET: &str = "10.77.0.0/24";
pub const POD_SUBNET: &str = "10.244.0.0/16";
pub const SERVICE_SUBNET: &str = "10.96.0.0/16";
/// The address of the Service `kubernetes`.
pub const API_SERVICE: Ipv4Addr = Ipv4Addr::new(10, 96, 0, 1);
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

/// One of the lab's four containers. No other can be named, so a fault cannot be aimed at a stranger.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Host(u8);

impl Host {
    /// Runs the API server, DNS, the S3 server and the database clients, and no pods.
    pub const CONTROL_PLANE: Self = Self(0);
    pub const NODES: [Self; 3] = [Self(1), Self(2), Self(3)];
    pub const ALL: [Self; 4] = [Self(0), Self(1), Self(2), Self(3)];

    pub fn address(self) -> Ipv4Addr {
        Ipv4Addr::new(10, 77, 0, 10 + self.0)
    }

    pub fn pod_subnet(self) -> String {
        format!("10.244.{}.0/24", self.0)
    }

    pub fn zone(self) -> String {
        format!("zone-{}", self.0)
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
        let host = Self::ALL.into_iter().find(|host| host.to_string() == name);
        host.ok_or_else(|| anyhow::anyhow!("{name:?} is not a host of the lab, which has lab-0 to lab-3"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_labs_own_containers_can_be_named() {
        assert_eq!("lab-2".parse::<Host>().unwrap().address(), Ipv4Addr::new(10, 77, 0, 12));
        for stranger in ["", "lab-4", "lab-01", "lab-1 ", "1", "f3a9"] {
            assert!(stranger.parse::<Host>().is_err(), "{stranger:?}");
        }
    }
}
