//! Calls an agent as its peers do.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, Result};
use howdah_lab::api::{Api, Kind, Object};
use howdah_lab::topology::Host;
use howdah_proto::StatusRequest;
use howdah_proto::agent_client::AgentClient;
use k8s_openapi::api::core::v1::Secret;
use serde::{Deserialize, Serialize};
use tonic::transport::{Certificate, ClientTlsConfig, Endpoint, Identity};

use crate::cluster::Cluster;

pub const AGENT_PORT: u16 = 7432;
const PEER_NAME: &str = "agent.howdah.internal";

/// Those that a cluster's agents have, in PEM.
#[derive(Clone, Serialize, Deserialize)]
pub struct Certificates {
    authority: String,
    certificate: String,
    key: String,
}

impl Certificates {
    pub async fn of(api: &Api, cluster: &str) -> Result<Self> {
        let secret: Secret = serde_json::from_value(api.get(Kind::SECRET, &format!("{cluster}-certificates")).await?)?;
        let mut files = secret.data.unwrap_or_default();
        let mut file = |name| anyhow::Ok(String::from_utf8(files.remove(name).context("a file is missing")?.0)?);
        Ok(Self { authority: file("ca.crt")?, certificate: file("peer.crt")?, key: file("peer.key")? })
    }

    pub fn authority(&self) -> Certificate {
        Certificate::from_pem(&self.authority)
    }

    pub fn identity(&self) -> Identity {
        Identity::from_pem(&self.certificate, &self.key)
    }
}

#[derive(Serialize, Deserialize)]
struct Call {
    address: IpAddr,
    callee: Certificates,
    caller: Option<Certificates>,
}

impl Cluster {
    /// Asks an instance's agent for its name. The caller trusts it, so only the agent can refuse.
    pub async fn call_agent(&self, instance: &str, caller: Option<&Certificates>) -> Result<String> {
        let address = self.pod(instance).await?.text("/status/podIP").parse()?;
        let call = Call { address, callee: Certificates::of(self.api(), &self.name).await?, caller: caller.cloned() };
        self.lab().exec(Host::CONTROL_PLANE, "lab-host call-agent").input(serde_json::to_vec(&call)?).output().await
    }
}

/// Makes the call that is on standard input.
pub async fn call() -> Result<()> {
    howdah_proto::install_crypto();
    let Call { address, callee, caller } = serde_json::from_reader(std::io::stdin())?;
    let tls = ClientTlsConfig::new().domain_name(PEER_NAME).ca_certificate(callee.authority());
    let tls = caller.iter().map(Certificates::identity).fold(tls, ClientTlsConfig::identity);
    let endpoint =
        Endpoint::from_shared(format!("https://{}", SocketAddr::new(address, AGENT_PORT)))?.tls_config(tls)?;
    let asking = async {
        anyhow::Ok(AgentClient::new(endpoint.connect().await?).status(StatusRequest::default()).await?.into_inner())
    };
    let status = tokio::time::timeout(Duration::from_secs(10), asking).await.context("no answer in time")??;
    println!("{}", status.instance);
    Ok(())
}
