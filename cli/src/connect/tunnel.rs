//! A way to one instance's port, for one connection.
//!
//! `kubectl port-forward` ends with all its connections when one of them is reset, as happens whenever PostgreSQL closes
//! before the client's last bytes of TLS have come. So each connection has a process of its own.

use std::net::Ipv4Addr;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use howdah_contract::pod::POSTGRES_PORT;
use howdah_crds::names;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::net::TcpStream;
use tokio::process::Child;

use crate::kubectl::Kubectl;
use crate::program::complaint;

const OPENING: Duration = Duration::from_secs(20);

pub struct Tunnel {
    pub instance: String,
    port: u16,
    _process: Child,
}

impl Tunnel {
    pub async fn open(kubectl: &Kubectl, instance: &str) -> Result<Self> {
        let (pod, ports) = (format!("pod/{}", names::pod(instance)), format!(":{POSTGRES_PORT}"));
        let mut process = kubectl.command(["port-forward", "--address=127.0.0.1", &pod, &ports]).spawn_apart()?;
        let mut line = String::new();
        let mut output = BufReader::new(process.stdout.as_mut().context("kubectl has no pipes")?);
        tokio::time::timeout(OPENING, output.read_line(&mut line))
            .await
            .context("kubectl does not forward a port")??;
        // As in "Forwarding from 127.0.0.1:41235 -> 5432".
        match line.split([':', ' ']).nth(3).and_then(|port| port.parse().ok()) {
            Some(port) => Ok(Self { instance: instance.to_owned(), port, _process: process }),
            None => {
                process.start_kill()?;
                bail!(complaint(&String::from_utf8_lossy(&process.wait_with_output().await?.stderr)))
            }
        }
    }

    pub async fn enter(&self) -> Result<TcpStream> {
        let stream = TcpStream::connect((Ipv4Addr::LOCALHOST, self.port)).await?;
        stream.set_nodelay(true)?;
        Ok(stream)
    }
}
