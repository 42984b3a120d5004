//! The parts of requests and replies that are about TCP and UDP.

use alloc::vec::Vec;
use core::net::IpAddr;

use linux_raw_sys::net::*;
use serde::{Deserialize, Serialize};

/// Of an option's value, or of one item of ancillary data.
pub const MAX_OPTION: usize = 256;
pub const MAX_ANCILLARY: usize = 8;

const IP: u32 = IPPROTO_IP as u32;
const IPV6: u32 = IPPROTO_IPV6 as u32;
const TCP: u32 = IPPROTO_TCP as u32;
const UDP_LITE: u32 = IPPROTO_UDPLITE as u32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[repr(u32)]
pub enum Protocol {
    Tcp = TCP,
    Udp = IPPROTO_UDP as u32,
    UdpLite = UDP_LITE,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Endpoint {
    pub address: IpAddr,
    pub port: u16,
    /// The interface, for IPv6.
    pub scope: u32,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Attach {
    Bind(Endpoint),
    Listen(u32),
    /// For TCP, [`crate::News::Connected`] follows.
    Connect(Endpoint),
    /// For UDP: take datagrams from anyone again.
    Disconnect,
    /// Sends the end of the stream, after all that was written.
    Shutdown,
}

/// What goes with a datagram.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ancillary {
    pub level: u32,
    pub kind: u32,
    pub data: Vec<u8>,
}

impl Ancillary {
    /// Any other kind could pass for descriptors or credentials.
    pub fn is_plain(&self) -> bool {
        self.data.len() <= MAX_OPTION
            && matches!(
                (self.level, self.kind),
                (IP, IP_TOS | IP_TTL | IP_PKTINFO)
                    | (IPV6, IPV6_TCLASS | IPV6_HOPLIMIT | IPV6_PKTINFO)
            )
    }
}

/// The options that may cross. Their values are plain data, with no pointer or descriptor.
#[rustfmt::skip]
pub fn is_socket_option(level: u32, name: u32) -> bool {
    matches!(
        (level, name),
        (SOL_SOCKET, SO_REUSEADDR | SO_REUSEPORT | SO_KEEPALIVE | SO_BROADCAST | SO_LINGER | SO_SNDBUF
            | SO_RCVBUF | SO_OOBINLINE | SO_PRIORITY | SO_DONTROUTE | SO_BINDTODEVICE)
        | (TCP, TCP_NODELAY | TCP_CORK | TCP_MAXSEG | TCP_KEEPIDLE | TCP_KEEPINTVL | TCP_KEEPCNT
            | TCP_QUICKACK | TCP_DEFER_ACCEPT | TCP_FASTOPEN | TCP_USER_TIMEOUT | TCP_INFO
            | TCP_CONGESTION | TCP_SYNCNT | TCP_LINGER2 | TCP_NOTSENT_LOWAT)
        | (IP, IP_TOS | IP_TTL | IP_RECVTOS | IP_RECVTTL | IP_PKTINFO | IP_RECVERR | IP_MTU
            | IP_MTU_DISCOVER | IP_FREEBIND | IP_MULTICAST_IF | IP_MULTICAST_TTL | IP_MULTICAST_LOOP
            | IP_MULTICAST_ALL | IP_ADD_MEMBERSHIP | IP_DROP_MEMBERSHIP | IP_BIND_ADDRESS_NO_PORT)
        | (IPV6, IPV6_V6ONLY | IPV6_TCLASS | IPV6_UNICAST_HOPS | IPV6_RECVTCLASS | IPV6_RECVHOPLIMIT
            | IPV6_RECVPKTINFO | IPV6_RECVERR | IPV6_MTU | IPV6_MTU_DISCOVER | IPV6_MULTICAST_IF
            | IPV6_MULTICAST_HOPS | IPV6_MULTICAST_LOOP | IPV6_ADD_MEMBERSHIP | IPV6_DROP_MEMBERSHIP)
        // How much of a datagram the checksum covers, each way.
        | (UDP_LITE, 10 | 11)
    )
}
