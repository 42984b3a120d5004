//! The sockets of a worker that may be hostile, where Linux confines us to no policy of the program's.
//!
//! A socket has an *inside*, in a network namespace that holds only the program's loopback, and gets an
//! *outside*, in this machine's, when it is first aimed elsewhere. The worker can bind, listen and set
//! options only inside. Outside it can only connect and send, over IPv4, to where a [`Network`] leads each
//! address that it names.

mod datagrams;
mod guard;
mod options;

use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustix::io::{Errno, Result};
use vmpl_outside::Protocol;

pub(crate) use self::guard::{Guard, Guarded};

/// Open at one time. Each has two descriptors at most.
pub const MAX_SOCKETS: usize = 2048;

/// Decides what a worker's sockets may do. Addresses are the program's, unless they are in a [`Route`].
pub trait Network: Send {
    /// A new socket of the program's own namespace, which does not block. `None` if there is no such namespace.
    fn socket(&mut self, is_v6: bool, protocol: Protocol) -> Result<Option<OwnedFd>>;

    /// To listen without a bind counts as binding port 0.
    fn may_bind(&mut self, protocol: Protocol, address: SocketAddr) -> Result<()>;

    /// Is asked for every connection and every datagram.
    fn route(&mut self, aim: Aim) -> Result<Route>;

    /// Is told when something fails because there is no namespace.
    fn miss_loopback(&mut self);

    /// What the program takes for its own address, outside.
    fn own_address(&self) -> Ipv4Addr;
}

#[derive(Clone, Copy, Debug)]
pub struct Aim {
    pub protocol: Protocol,
    pub to: SocketAddr,
    /// A packet would leave. None does when a datagram socket connects.
    pub sends: bool,
    /// `to` has sent this socket a datagram. The port is the one that the socket asked to be bound to, or 0.
    pub answers_from: Option<u16>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Route {
    Inside,
    /// To this address, as this machine knows it.
    Outside(SocketAddrV4),
    /// It is to look like a port on which nobody listens.
    Closed,
}

pub(crate) enum Sockets {
    /// Linux has confined this process to the program's policy.
    Plain,
    /// From `Server::show` on, until there is a network.
    Refused,
    Guarded(Box<dyn Network>, Slot),
}

/// Counts a socket for as long as it is open.
#[derive(Default)]
pub(crate) struct Slot(Arc<()>);

impl Slot {
    /// One slot, in [`Sockets`], stands for no socket.
    pub fn another(&self) -> Result<Self> {
        (Arc::strong_count(&self.0) <= MAX_SOCKETS)
            .then(|| Self(Arc::clone(&self.0)))
            .ok_or(Errno::MFILE)
    }
}
