//! Connects to a server in the guest, for a peer of a published port.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddrV4, TcpStream};
use std::os::fd::OwnedFd;
use std::sync::LazyLock;

use rustix::net::{self, AddressFamily, SocketFlags, SocketType};
use vmpl_wire::channels::Visit;

use crate::network;

/// Where a peer from beyond the host's loopback seems to be, since servers trust localhost. RFC 7600
/// keeps this address for a sender that has none.
const ELSEWHERE: Ipv4Addr = Ipv4Addr::new(192, 0, 0, 8);

pub fn connect(
    Visit {
        port,
        peer_is_local,
    }: Visit,
) -> io::Result<OwnedFd> {
    let stream = match peer_is_local {
        true => TcpStream::connect((Ipv4Addr::LOCALHOST, port))
            .or_else(|_| TcpStream::connect((Ipv6Addr::LOCALHOST, port)))?,
        false => connect_from_elsewhere(port)?,
    };
    // The peer's system has gathered small writes already.
    stream.set_nodelay(true)?;
    Ok(stream.into())
}

fn connect_from_elsewhere(port: u16) -> io::Result<TcpStream> {
    static ALIAS: LazyLock<io::Result<()>> = LazyLock::new(|| network::add_alias(ELSEWHERE));
    ALIAS.as_ref().map_err(io::Error::kind)?;
    let flags = SocketFlags::CLOEXEC;
    let socket = net::socket_with(AddressFamily::INET, SocketType::STREAM, flags, None)?;
    net::bind(&socket, &SocketAddrV4::new(ELSEWHERE, 0))?;
    net::connect(&socket, &SocketAddrV4::new(Ipv4Addr::LOCALHOST, port))?;
    Ok(socket.into())
}
