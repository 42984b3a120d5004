//! `--publish`: joins each peer to a port of the program's loopback.
//!
//! Both ends of each channel are in this process. So half-closes, resets and limits are those of a guest's.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV4};
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::thread;
use std::time::Duration;

use rustix::net;
use vmpl_outside::Protocol;
use vmpl_wire::ELSEWHERE;
use vmpl_wire::channels::{Channels, Visit};

use super::loopback::Source;
use crate::helper::within;
use crate::publish::Listeners;

/// How long peers have, at the end, to take what the program has sent.
const LINGER: Duration = Duration::from_secs(10);

/// The peers' ends.
pub struct Visitors(Channels);

impl Visitors {
    pub fn serve(listeners: Listeners, source: Source) -> Self {
        // The channels' windows bound what waits in these.
        let [(to_near, near_inbox), (to_far, far_inbox)] = [(); 2].map(|()| mpsc::channel());
        let ends = [to_far, to_near].map(|to| Channels::new(move |id, it| drop(to.send((id, it)))));
        for (end, inbox) in ends.clone().into_iter().zip([near_inbox, far_inbox]) {
            thread::spawn(move || inbox.iter().try_for_each(|(id, it)| end.receive(id, it)));
        }
        let ([near, far], source) = (ends, Arc::new(Mutex::new(source)));
        let (visitors, next) = (Self(near.clone()), Arc::new(AtomicU32::new(0)));
        listeners.accept(move |visit, socket, slot| {
            let id = next.fetch_add(1, Ordering::Relaxed);
            let (far, source) = (far.clone(), Arc::clone(&source));
            let announce = move || {
                far.add(id, move || connect(&source, visit), ());
                Ok(socket.into())
            };
            near.add(id, announce, slot);
        });
        visitors
    }

    pub fn drain(&self) {
        within(LINGER, || self.0.are_drained().then_some(()));
    }
}

/// Servers trust localhost, so only a peer that is on this machine's seems to be on the program's.
fn connect(source: &Mutex<Source>, visit: Visit) -> io::Result<OwnedFd> {
    let reach = |to: IpAddr| {
        let source = source.lock().unwrap_or_else(PoisonError::into_inner);
        let socket = source.socket(to.is_ipv6(), Protocol::Tcp)?;
        drop(source);
        rustix::io::ioctl_fionbio(&socket, false)?;
        if !visit.peer_is_local {
            net::bind(&socket, &SocketAddrV4::new(ELSEWHERE, 0))?;
        }
        net::connect(&socket, &SocketAddr::new(to, visit.port))?;
        // The peer's system has gathered small writes already.
        net::sockopt::set_tcp_nodelay(&socket, true)?;
        Ok(socket)
    };
    match reach(Ipv4Addr::LOCALHOST.into()) {
        Err(_) if visit.peer_is_local => reach(Ipv6Addr::LOCALHOST.into()),
        result => result,
    }
}
