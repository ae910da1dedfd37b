//! The kernel's table of connections, in which kube-proxy's choice of a pod outlasts the pod.

use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use howdah_contract::pod::POSTGRES_PORT;
use netlink_packet_core::{
    DefaultNla, Emitable, NLA_F_NESTED, NLM_F_ACK, NLM_F_DUMP, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload,
};
use netlink_packet_netfilter::conntrack::{
    ConntrackAttribute, ConntrackMessage, ConntrackMessageType, IPTuple, ProtoInfo, ProtoInfoTCP, ProtoTuple, Protocol,
    Tuple,
};
use netlink_packet_netfilter::{NetfilterHeader, NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily};
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketType, netlink};

const DEADLINE: Duration = Duration::from_secs(2);
/// The most that the kernel sends at once.
const DATAGRAM_BYTES: usize = 32 << 10;
const CTA_TUPLE_ORIG: u16 = 1;
const CTA_FILTER: u16 = 25;
const CTA_FILTER_ORIG_FLAGS: u16 = 1;
const BY_PROTOCOL_AND_DESTINATION_PORT: u32 = 1 << 3 | 1 << 5;
/// `TIME_WAIT` and `CLOSE`.
const CLOSED_STATES: [u8; 2] = [7, 8];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Family {
    V4,
    V6,
}

impl Family {
    pub fn of(address: IpAddr) -> Self {
        if address.is_ipv4() { Self::V4 } else { Self::V6 }
    }
}

/// A TCP connection to PostgreSQL's port, whose destination this node rewrites.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Flow {
    pub client: SocketAddr,
    pub service: IpAddr,
    pub backend: IpAddr,
}

/// Those that are open, or are being opened.
pub fn flows(family: Family) -> Result<Vec<Flow>> {
    // From Linux 5.8 on this leaves out the node's other connections, of which there may be a million.
    let flags = DefaultNla::new(CTA_FILTER_ORIG_FLAGS, BY_PROTOCOL_AND_DESTINATION_PORT.to_ne_bytes().into());
    let port = Tuple::Proto(vec![ProtoTuple::Protocol(Protocol::Tcp), ProtoTuple::DestinationPort(POSTGRES_PORT)]);
    // The library's own attributes cannot mark a filter as nested, and the kernel demands that.
    let attributes = vec![nested(CTA_TUPLE_ORIG, &port), nested(CTA_FILTER, &flags)];
    let request = ConntrackMessage::Other { message_type: ConntrackMessageType::Get.into(), attributes };
    let mut flows = Vec::new();
    ask(family, NLM_F_DUMP, request, |entry| flows.extend(flow(entry)))?;
    Ok(flows)
}

fn nested(kind: u16, inner: &impl Emitable) -> DefaultNla {
    let mut bytes = vec![0; inner.buffer_len()];
    inner.emit(&mut bytes);
    DefaultNla::new(kind | NLA_F_NESTED, bytes)
}

pub fn delete(Flow { client, service, .. }: &Flow) -> Result<()> {
    let original = ConntrackAttribute::CtaTupleOrig(vec![
        Tuple::Ip(vec![IPTuple::SourceAddress(client.ip()), IPTuple::DestinationAddress(*service)]),
        Tuple::Proto(vec![
            ProtoTuple::Protocol(Protocol::Tcp),
            ProtoTuple::SourcePort(client.port()),
            ProtoTuple::DestinationPort(POSTGRES_PORT),
        ]),
    ]);
    ask(Family::of(*service), NLM_F_ACK, ConntrackMessage::Delete(vec![original]), |_| {})
}

/// Each request has a socket of its own, so that none reads what a failed one has left. An entry that is gone is no error.
fn ask(
    family: Family,
    flags: u16,
    request: ConntrackMessage,
    mut each: impl FnMut(&[ConntrackAttribute]),
) -> Result<()> {
    let family = if family == Family::V4 { NetfilterProtoFamily::IPv4 } else { NetfilterProtoFamily::IPv6 };
    let mut request = NetlinkMessage::from(NetfilterMessage::new(NetfilterHeader::new(family, 0, 0), request));
    request.header.flags = NLM_F_REQUEST | flags;
    request.finalize();
    let mut buffer = vec![0; request.buffer_len()];
    request.serialize(&mut buffer);
    let socket = rustix::net::socket(AddressFamily::NETLINK, SocketType::RAW, Some(netlink::NETFILTER))?;
    set_socket_timeout(&socket, Timeout::Recv, Some(DEADLINE))?;
    rustix::net::send(&socket, &buffer, SendFlags::empty())?;
    buffer.resize(DATAGRAM_BYTES, 0);
    loop {
        let (length, _) = rustix::net::recv(&socket, &mut buffer[..], RecvFlags::empty())?;
        let mut rest = &buffer[..length];
        while !rest.is_empty() {
            let answer = NetlinkMessage::<NetfilterMessage>::deserialize(rest).context("cannot read the answer")?;
            ensure!(answer.header.length > 0, "the answer is empty");
            rest = rest.get((answer.header.length as usize).next_multiple_of(4)..).unwrap_or_default();
            match answer.payload {
                NetlinkPayload::Error(error) if error.code.is_some() && error.to_io().kind() != ErrorKind::NotFound => {
                    return Err(error.to_io().into());
                }
                NetlinkPayload::Error(_) | NetlinkPayload::Done(_) => return Ok(()),
                NetlinkPayload::InnerMessage(message) => {
                    if let NetfilterMessageInner::Conntrack(ConntrackMessage::New(entry)) = message.inner {
                        each(&entry);
                    }
                }
                _ => {}
            }
        }
    }
}

fn flow(entry: &[ConntrackAttribute]) -> Option<Flow> {
    let (mut original, mut reply) = (None, None);
    for attribute in entry {
        match attribute {
            ConntrackAttribute::CtaTupleOrig(tuple) => original = ends(tuple),
            ConntrackAttribute::CtaTupleReply(tuple) => reply = ends(tuple),
            ConntrackAttribute::CtaProtoInfo(facts) if facts.iter().any(is_closed) => return None,
            _ => {}
        }
    }
    let ((client, service), (backend, _)) = original.zip(reply)?;
    let flow = Flow { client, service: service.ip(), backend: backend.ip() };
    (service.port() == POSTGRES_PORT && flow.backend != flow.service).then_some(flow)
}

fn is_closed(facts: &ProtoInfo) -> bool {
    let is_closed_state =
        |fact: &ProtoInfoTCP| matches!(fact, ProtoInfoTCP::State(state) if CLOSED_STATES.contains(state));
    matches!(facts, ProtoInfo::TCP(facts) if facts.iter().any(is_closed_state))
}

/// The source and the destination, if the protocol is TCP.
fn ends(tuple: &[Tuple]) -> Option<(SocketAddr, SocketAddr)> {
    let (mut from, mut to, mut from_port, mut to_port) = (None, None, None, None);
    for part in tuple {
        match part {
            Tuple::Ip(fields) => fields.iter().for_each(|field| match field {
                IPTuple::SourceAddress(address) => from = Some(*address),
                IPTuple::DestinationAddress(address) => to = Some(*address),
                _ => {}
            }),
            Tuple::Proto(fields) if fields.contains(&ProtoTuple::Protocol(Protocol::Tcp)) => {
                fields.iter().for_each(|field| match field {
                    ProtoTuple::SourcePort(port) => from_port = Some(*port),
                    ProtoTuple::DestinationPort(port) => to_port = Some(*port),
                    _ => {}
                });
            }
            _ => {}
        }
    }
    Some((from.zip(from_port)?.into(), to.zip(to_port)?.into()))
}
