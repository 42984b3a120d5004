//! Keeps a socket's two sides apart, and shows the program one socket.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::epoll;
use rustix::io::{Errno, Result};
use rustix::net::{self, sockopt};
use vmpl_outside::{HandleId, Protocol};

use super::datagrams::Datagrams;
use super::options::Options;
use super::{Aim, Network, Route, Slot};
use crate::sockets::{new_socket, own_address};

/// A longer queue would hold more connections, with their buffers, that no handle counts.
const MAX_BACKLOG: u32 = 512;

pub struct Guard {
    pub(super) is_v6: bool,
    pub(super) protocol: Protocol,
    /// Without one, the inside is a socket of this machine's. It must never get an address.
    pub(super) has_loopback: bool,
    /// The port that it has asked for.
    pub(super) bound: Option<u16>,
    /// The inside of a TCP socket, while its handle has the outside.
    pub(super) parked: Option<OwnedFd>,
    pub(super) options: Options,
    pub(super) datagrams: Datagrams,
    slot: Slot,
}

impl Guard {
    /// Returns the inside too.
    pub fn open(
        network: &mut dyn Network,
        slot: Slot,
        is_v6: bool,
        protocol: Protocol,
    ) -> Result<(OwnedFd, Self)> {
        let inside = network.socket(is_v6, protocol)?;
        let guard = Self::new(is_v6, protocol, inside.is_some(), slot);
        Ok((
            inside.map_or_else(|| new_socket(is_v6, protocol), Ok)?,
            guard,
        ))
    }

    fn new(is_v6: bool, protocol: Protocol, has_loopback: bool, slot: Slot) -> Self {
        Self {
            is_v6,
            protocol,
            has_loopback,
            bound: None,
            parked: None,
            options: Options::default(),
            datagrams: Datagrams::default(),
            slot,
        }
    }

    /// For a connection that this listener is about to accept.
    pub fn for_connection(&self) -> Result<Self> {
        let slot = self.slot.another()?;
        Ok(Self::new(self.is_v6, self.protocol, true, slot))
    }

    /// In the socket's own family.
    pub(super) fn shown(&self, address: Ipv4Addr) -> IpAddr {
        match self.is_v6 {
            true => address.to_ipv6_mapped().into(),
            false => address.into(),
        }
    }
}

/// A guard, with all that it works on.
pub struct Guarded<'a> {
    pub id: HandleId,
    /// The handle's, which the worker can read and write.
    pub fd: &'a mut OwnedFd,
    pub is_registered: &'a mut bool,
    /// It is TCP, and neither listens nor connects nor takes anything in.
    pub is_idle: bool,
    pub guard: &'a mut Guard,
    pub network: &'a mut dyn Network,
    pub epoll: BorrowedFd<'a>,
}

impl Guarded<'_> {
    pub(super) fn inside(&self) -> BorrowedFd<'_> {
        self.guard.parked.as_ref().unwrap_or(self.fd).as_fd()
    }

    pub(super) fn outside(&self) -> Option<BorrowedFd<'_>> {
        match self.guard.parked {
            Some(_) => Some(self.fd.as_fd()),
            None => self.guard.datagrams.outside.as_ref().map(AsFd::as_fd),
        }
    }

    /// What `getsockname` gives. This machine's addresses stay unknown.
    pub fn own_address(&self) -> Result<SocketAddr> {
        let mut address = own_address(self.inside())?;
        if let (0, Some(outside)) = (address.port(), self.outside()) {
            address.set_port(own_address(outside)?.port());
        }
        if self.guard.parked.is_some() || self.guard.datagrams.is_aimed_out() {
            address.set_ip(self.guard.shown(self.network.own_address()));
        }
        Ok(address)
    }

    pub fn bind(&mut self, to: SocketAddr) -> Result<()> {
        self.network.may_bind(self.guard.protocol, to)?;
        if self.outside().is_some() && !self.is_unused() {
            return Err(Errno::INVAL);
        }
        self.return_inside();
        // Many clients ask for any port before they send, and get one when they do.
        let is_any = to.ip().is_unspecified() && to.port() == 0;
        if self.guard.has_loopback || !is_any {
            self.require_loopback(Errno::ADDRNOTAVAIL)?;
            net::bind(&*self.fd, &to)?;
        }
        self.guard.bound = Some(to.port());
        Ok(())
    }

    pub fn listen(&mut self, backlog: u32) -> Result<()> {
        if self.guard.bound.is_none() {
            let any = (Ipv4Addr::UNSPECIFIED, 0).into();
            self.network.may_bind(self.guard.protocol, any)?;
        }
        if self.outside().is_some() && !self.is_unused() {
            return Err(Errno::INVAL);
        }
        self.return_inside();
        self.require_loopback(Errno::ADDRNOTAVAIL)?;
        net::listen(&*self.fd, backlog.min(MAX_BACKLOG).cast_signed())
    }

    /// For TCP: gives the handle the side that leads to `to`, and returns what to connect that to. `None`
    /// stands for a refusal by the peer.
    pub fn aim_stream(&mut self, to: SocketAddr) -> Result<Option<SocketAddr>> {
        if !self.is_unused() {
            return Err(Errno::ISCONN);
        }
        self.return_inside();
        Ok(match self.route(to, true, None)? {
            Route::Inside => Some(to),
            Route::Closed => None,
            Route::Outside(real) => {
                let outside = self.new_outside()?;
                self.guard.parked = Some(self.replace(outside));
                Some(real.into())
            }
        })
    }

    /// The only way to an address for a packet.
    pub(super) fn route(
        &mut self,
        to: SocketAddr,
        sends: bool,
        answers_from: Option<u16>,
    ) -> Result<Route> {
        let Guard {
            is_v6, protocol, ..
        } = *self.guard;
        // As in Linux, a datagram socket of IPv6 takes either form.
        if to.is_ipv6() != is_v6 && (to.is_ipv6() || protocol == Protocol::Tcp) {
            return Err(Errno::AFNOSUPPORT);
        }
        let route = self.network.route(Aim {
            protocol,
            to,
            sends,
            answers_from,
        })?;
        let target = to.ip().to_canonical();
        match route {
            Route::Inside if target.is_loopback() || target.is_unspecified() => {
                self.require_loopback(Errno::NETUNREACH)?;
            }
            Route::Inside if !self.guard.has_loopback => return Err(Errno::NETUNREACH),
            Route::Inside => {}
            _ if is_v6 && sockopt::ipv6_v6only(self.inside())? => return Err(Errno::NETUNREACH),
            _ if own_address(self.inside())?
                .ip()
                .to_canonical()
                .is_loopback() =>
            {
                return Err(Errno::INVAL);
            }
            _ => {}
        }
        Ok(route)
    }

    /// It is of IPv4 whatever the inside is, so no address of IPv6 can leave.
    pub(super) fn new_outside(&self) -> Result<OwnedFd> {
        let outside = new_socket(false, self.guard.protocol)?;
        self.guard.options.replay(outside.as_fd());
        Ok(outside)
    }

    fn require_loopback(&mut self, otherwise: Errno) -> Result<()> {
        if !self.guard.has_loopback {
            self.network.miss_loopback();
            return Err(otherwise);
        }
        Ok(())
    }

    /// A connection whose peer has finished is idle, but can still be written to.
    fn is_unused(&self) -> bool {
        self.is_idle && net::getpeername(&*self.fd).is_err()
    }

    /// An outside serves for one attempt to connect, and is closed here.
    fn return_inside(&mut self) {
        if let Some(inside) = self.guard.parked.take() {
            self.replace(inside);
        }
    }

    fn replace(&mut self, new: OwnedFd) -> OwnedFd {
        if std::mem::take(self.is_registered) {
            let _ = epoll::delete(self.epoll, &*self.fd);
        }
        std::mem::replace(self.fd, new)
    }
}
