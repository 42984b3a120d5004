//! Asks Linux whether an address is the host's own.
//!
//! A list of the interfaces' addresses would miss broadcasts and ranges that are routed as local,
//! and would go stale while the guest runs. A route lookup has all of them, and sends nothing.

use std::io;
use std::net::Ipv4Addr;
use std::os::fd::OwnedFd;

use rustix::io::{Errno, retry_on_intr};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

/// From `linux/in_route.h`.
const RTCF_LOCAL: u32 = 0x8000_0000;

/// Linux's `nlmsghdr`.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    size: u32,
    kind: u16,
    flags: u16,
    sequence_and_port: [u32; 2],
}

/// A header, an `rtmsg` and one `rtattr`.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Message {
    header: Header,
    family: u8,
    prefix_length: u8,
    unused: [u8; 5],
    route_type: u8,
    flags: u32,
    attribute_size: u16,
    attribute: u16,
    address: [u8; 4],
}

pub struct Routes(OwnedFd);

impl Routes {
    pub fn open() -> io::Result<Self> {
        let (family, flags) = (AddressFamily::NETLINK, SocketFlags::CLOEXEC);
        Ok(Self(socket_with(family, SocketType::RAW, flags, None)?))
    }

    /// In doubt it is.
    pub fn is_hosts(&self, address: Ipv4Addr) -> bool {
        match self.route_type(address) {
            Ok(route_type) => route_type != libc::RTN_UNICAST,
            // No route, or one of the kinds `unreachable`, `prohibit` and `blackhole`.
            Err(Errno::NETUNREACH | Errno::HOSTUNREACH | Errno::ACCESS | Errno::INVAL) => false,
            Err(_) => true,
        }
    }

    fn route_type(&self, address: Ipv4Addr) -> Result<u8, Errno> {
        let request = Message {
            header: Header {
                size: size_of::<Message>() as u32,
                kind: libc::RTM_GETROUTE,
                flags: libc::NLM_F_REQUEST as u16,
                sequence_and_port: [0; 2],
            },
            family: libc::AF_INET as u8,
            prefix_length: 32,
            attribute_size: 8,
            attribute: libc::RTA_DST,
            address: address.octets(),
            ..Message::new_zeroed()
        };
        // Whatever a security module refuses here is no answer about the route.
        retry_on_intr(|| rustix::io::write(&self.0, request.as_bytes())).or(Err(Errno::IO))?;
        // Linux drops what does not fit.
        let mut reply = Message::new_zeroed();
        retry_on_intr(|| rustix::io::read(&self.0, reply.as_mut_bytes())).or(Err(Errno::IO))?;
        if reply.header.kind == libc::RTM_NEWROUTE {
            // An ordinary route through `lo` ends at the host too, and only the flag shows it.
            return Ok(match reply.flags & RTCF_LOCAL {
                0 => reply.route_type,
                _ => libc::RTN_LOCAL,
            });
        }
        match i32::read_from_prefix(&reply.as_bytes()[size_of::<Header>()..]) {
            Ok((error @ -4095..0, _)) => Err(Errno::from_raw_os_error(-error)),
            _ => Err(Errno::IO),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_hosts_addresses_are_those_that_linux_lists_as_local() {
        let routes = Routes::open().unwrap();
        let table = std::fs::read_to_string("/proc/net/fib_trie").unwrap();
        let lines = Vec::from_iter(table.lines().map(str::trim));
        let local = lines.windows(2).filter(|it| it[1] == "/32 host LOCAL");
        let local = Vec::from_iter(local.map(|it| it[0]["|-- ".len()..].parse().unwrap()));
        assert!(local.contains(&Ipv4Addr::LOCALHOST));
        for address in local {
            assert_eq!(routes.route_type(address), Ok(libc::RTN_LOCAL));
        }
        // No interface has these two, but the first lies in a local range.
        assert!(routes.is_hosts(Ipv4Addr::new(127, 1, 2, 3)));
        assert!(!routes.is_hosts(Ipv4Addr::new(203, 0, 113, 77)));
    }
}
