//! A datagram socket uses both of its sides at once.
//!
//! Linux gives the outside a port on all this machine's addresses, to which anyone can send. So it is never
//! the handle's descriptor, and only this file reads it.

use std::collections::VecDeque;
use std::net::{SocketAddr, SocketAddrV4};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::{Errno, Result};
use rustix::net;
use vmpl_outside::Ancillary;
use vmpl_shared::Bytes;

use super::{Guarded, Route};
use crate::raw;
use crate::sockets::{Datagram, receive_datagram};

/// Of those that a socket has sent to outside, and of those that have sent to it inside. The oldest is forgotten.
const MAX_PEERS: usize = 1024;
/// How many strangers' datagrams are dropped before others have their turn.
const MAX_DROPPED: usize = 64;
const INTEREST: EventFlags = EventFlags::IN.union(EventFlags::ET);

#[derive(Default)]
pub struct Datagrams {
    pub outside: Option<OwnedFd>,
    /// What it is connected to.
    peer: Option<(SocketAddr, Route)>,
    /// Each as this machine knows it, and as the program does.
    addressees: VecDeque<(SocketAddrV4, SocketAddr)>,
    senders: VecDeque<SocketAddr>,
    /// The sides take turns, so that neither starves the other.
    is_outsides_turn: bool,
}

impl Datagrams {
    pub fn is_aimed_out(&self) -> bool {
        self.peer.is_some_and(|it| it.1 != Route::Inside)
    }

    /// Whether the socket, if it is connected, is so to `address`.
    fn hears(&self, address: SocketAddr) -> bool {
        self.peer.is_none_or(|it| canonical(it.0) == address)
    }
}

fn canonical(address: SocketAddr) -> SocketAddr {
    SocketAddr::new(address.ip().to_canonical(), address.port())
}

fn remember<T>(list: &mut VecDeque<T>, new: T, is_same: impl Fn(&T) -> bool) {
    let oldest = (list.len() == MAX_PEERS).then_some(0);
    if let Some(index) = list.iter().rposition(is_same).or(oldest) {
        list.remove(index);
    }
    list.push_back(new);
}

impl Guarded<'_> {
    pub fn connect_datagrams(&mut self, to: SocketAddr) -> Result<()> {
        let route = self.route_datagram(to, false)?;
        match route {
            Route::Inside => net::connect(&*self.fd, &to)?,
            Route::Outside(real) => net::connect(self.open_outside()?, &real)?,
            Route::Closed => {}
        }
        if !matches!(route, Route::Outside(_)) {
            self.guard.datagrams.outside = None;
        }
        self.guard.datagrams.peer = Some((to, route));
        Ok(())
    }

    pub fn disconnect(&mut self) -> Result<()> {
        self.guard.datagrams.peer = None;
        if let Some(outside) = &self.guard.datagrams.outside {
            net::connect_unspec(outside)?;
        }
        net::connect_unspec(&*self.fd)
    }

    /// Returns whether the socket is to hear of a refusal, as a connected one does by ICMP.
    pub fn send(
        &mut self,
        to: Option<SocketAddr>,
        ancillary: &[Ancillary],
        bytes: &Bytes,
    ) -> Result<bool> {
        let peer = self.guard.datagrams.peer.map(|it| it.0);
        let to = to.or(peer).ok_or(Errno::DESTADDRREQ)?;
        match self.route_datagram(to, true)? {
            Route::Inside => raw::send_message(self.fd.as_fd(), Some(to.into()), ancillary, bytes)?,
            Route::Outside(real) => {
                // Ancillary data could choose the interface and the sender's address.
                raw::send_message(self.open_outside()?, Some(real.into()), &[], bytes)?;
                let addressees = &mut self.guard.datagrams.addressees;
                remember(addressees, (real, canonical(to)), |it| it.0 == real);
            }
            Route::Closed => return Ok(peer.map(canonical) == Some(canonical(to))),
        }
        Ok(false)
    }

    pub fn receive(&mut self, room: &Bytes) -> Result<Datagram> {
        for _ in 0..MAX_DROPPED {
            self.guard.datagrams.is_outsides_turn ^= true;
            let is_outside = self.guard.datagrams.is_outsides_turn;
            let taken = match self.receive_on(is_outside, room) {
                Err(Errno::AGAIN) => self.receive_on(!is_outside, room),
                taken => taken,
            };
            if let Some(datagram) = taken? {
                return Ok(datagram);
            }
        }
        // This has epoll tell again of what is left.
        for side in [Some(self.inside()), self.outside()].into_iter().flatten() {
            epoll::modify(self.epoll, side, EventData::new_u64(self.id.0), INTEREST)?;
        }
        Err(Errno::AGAIN)
    }

    /// `None` for one that is dropped.
    fn receive_on(&mut self, is_outside: bool, room: &Bytes) -> Result<Option<Datagram>> {
        let state = &mut self.guard.datagrams;
        if !is_outside {
            let datagram = receive_datagram(self.fd.as_fd(), room)?;
            let from = canonical(datagram.from);
            remember(&mut state.senders, from, |it| *it == from);
            return Ok((!state.is_aimed_out()).then_some(datagram));
        }
        let outside = state.outside.as_ref().ok_or(Errno::AGAIN)?;
        let Datagram { len, from, .. } = receive_datagram(outside.as_fd(), room)?;
        let known = state.addressees.iter().rfind(|it| from == it.0.into());
        Ok(match known.map(|it| it.1).filter(|&it| state.hears(it)) {
            Some(SocketAddr::V4(from)) => Some(Datagram {
                len,
                from: SocketAddr::new(self.guard.shown(*from.ip()), from.port()),
                ancillary: Vec::new(),
            }),
            _ => None,
        })
    }

    fn route_datagram(&mut self, to: SocketAddr, sends: bool) -> Result<Route> {
        let is_answer = self.guard.datagrams.senders.contains(&canonical(to));
        self.route(to, sends, is_answer.then(|| self.guard.bound.unwrap_or(0)))
    }

    fn open_outside(&mut self) -> Result<BorrowedFd<'_>> {
        let outside = match self.guard.datagrams.outside.take() {
            Some(outside) => outside,
            None => {
                let outside = self.new_outside()?;
                let data = EventData::new_u64(self.id.0);
                epoll::add(self.epoll, &outside, data, INTEREST)?;
                outside
            }
        };
        let outside: &OwnedFd = self.guard.datagrams.outside.insert(outside);
        Ok(outside.as_fd())
    }
}
