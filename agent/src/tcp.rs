//! Sockets that need more than the standard library's defaults.

use std::io::Result;
use std::net::{IpAddr, SocketAddr};

use tokio::net::{TcpListener, TcpSocket};

/// Beyond this the kernel drops SYNs, and a busy process would pass for a failing link.
const BACKLOG: u32 = 4096;

pub fn socket_for(ip: IpAddr) -> Result<TcpSocket> {
    let socket = if ip.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_keepalive(true).map(|()| socket)
}

pub fn listen(ip: IpAddr, port: u16) -> Result<TcpListener> {
    let socket = socket_for(ip)?;
    socket.set_reuseaddr(true)?;
    socket.bind(SocketAddr::new(ip, port))?;
    socket.listen(BACKLOG)
}
