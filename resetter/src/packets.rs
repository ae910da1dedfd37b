//! What the resetter sends.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;

use anyhow::{Result, bail};
use etherparse::PacketBuilder;
use howdah_contract::pod::POSTGRES_PORT;
use rustix::io::Errno;
use rustix::net::{AddressFamily, Protocol, SendFlags, SocketFlags, SocketType, ipproto};

use crate::conntrack::{Family, Flow};

const HOPS: u8 = 64;

fn socket(family: Family, kind: SocketType, protocol: Protocol) -> Result<OwnedFd> {
    let family = if family == Family::V4 { AddressFamily::INET } else { AddressFamily::INET6 };
    Ok(rustix::net::socket_with(family, kind, SocketFlags::NONBLOCK, Some(protocol))?)
}

pub fn raw_socket(family: Family) -> Result<OwnedFd> {
    socket(family, SocketType::RAW, ipproto::RAW)
}

/// Sends a SYN-ACK from the Service's address. Whatever its numbers are, an open connection answers with an ACK
/// (RFC 5961, section 4.2). With no conntrack entry it belongs to no flow, and starts none.
pub fn challenge(Flow { client, service, .. }: &Flow) -> Result<()> {
    let header = match (service, client.ip()) {
        (IpAddr::V4(from), IpAddr::V4(to)) => PacketBuilder::ipv4(from.octets(), to.octets(), HOPS),
        (IpAddr::V6(from), IpAddr::V6(to)) => PacketBuilder::ipv6(from.octets(), to.octets(), HOPS),
        _ => bail!("{service} and {client} are of different families"),
    };
    let mut packet = Vec::new();
    header.tcp(POSTGRES_PORT, client.port(), 0, u16::MAX).syn().ack(0).write(&mut packet, &[])?;
    let socket = raw_socket(Family::of(*service))?;
    rustix::net::sendto(socket, &packet, SendFlags::empty(), &SocketAddr::new(client.ip(), 0))?;
    Ok(())
}

/// PostgreSQL logs nothing about a client that leaves before it has sent a byte.
pub fn begin_connecting(service: IpAddr) -> Result<OwnedFd> {
    let socket = socket(Family::of(service), SocketType::STREAM, ipproto::TCP)?;
    match rustix::net::connect(&socket, &SocketAddr::new(service, POSTGRES_PORT)) {
        // kube-proxy refuses while it knows no endpoint.
        Ok(()) | Err(Errno::INPROGRESS | Errno::CONNREFUSED) => Ok(socket),
        Err(error) => Err(error.into()),
    }
}
