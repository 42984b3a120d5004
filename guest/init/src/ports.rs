//! Connects to a server in the guest, for a peer of a published port.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddrV4, TcpStream};
use std::os::fd::OwnedFd;
use std::sync::LazyLock;

use rustix::net::{self, AddressFamily, SocketFlags, SocketType};
use vmpl_process::interfaces::give_address;
use vmpl_wire::ELSEWHERE;
use vmpl_wire::channels::Visit;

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
    static ALIAS: LazyLock<io::Result<()>> =
        LazyLock::new(|| give_address("lo:1", ELSEWHERE, Ipv4Addr::BROADCAST));
    ALIAS.as_ref().map_err(io::Error::kind)?;
    let flags = SocketFlags::CLOEXEC;
    let socket = net::socket_with(AddressFamily::INET, SocketType::STREAM, flags, None)?;
    net::bind(&socket, &SocketAddrV4::new(ELSEWHERE, 0))?;
    net::connect(&socket, &SocketAddrV4::new(Ipv4Addr::LOCALHOST, port))?;
    Ok(socket.into())
}
