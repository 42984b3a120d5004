//! Socket options. Inside, none can widen a socket's reach. Outside, only those that tune a connection apply.

use std::collections::BTreeMap;
use std::os::fd::BorrowedFd;

use libc::{
    IP_MTU, IPPROTO_IP, IPPROTO_IPV6, IPPROTO_TCP, IPV6_V6ONLY, SO_KEEPALIVE, SO_LINGER,
    SO_OOBINLINE, SO_RCVBUF, SO_SNDBUF, SOL_SOCKET, TCP_CONGESTION, TCP_CORK, TCP_INFO,
    TCP_KEEPCNT, TCP_KEEPIDLE, TCP_KEEPINTVL, TCP_MAXSEG, TCP_NODELAY, TCP_NOTSENT_LOWAT,
    TCP_QUICKACK, TCP_SYNCNT, TCP_USER_TIMEOUT,
};
use rustix::io::{Errno, Result};
use vmpl_outside::{MAX_OPTION, RECEIVE_WINDOW};
use vmpl_shared::Bytes;

use super::Guarded;
use crate::raw;

/// Linux doubles it.
const MAX_BUFFER: u32 = RECEIVE_WINDOW as u32;
/// Any other name could have Linux load a module.
const CONGESTION_CONTROLS: [&[u8]; 2] = [b"cubic", b"reno"];

/// A level, and a name there.
type Name = (i32, i32);

#[derive(Default)]
pub struct Options {
    /// For an outside that comes later.
    carried: BTreeMap<Name, Vec<u8>>,
    /// What the program has set, which Linux may not have been told.
    linger: Option<[u8; 8]>,
}

impl Options {
    pub fn replay(&self, outside: BorrowedFd) {
        for (&name, value) in &self.carried {
            // The inside has taken it, so the program has been told that it holds.
            let _ = set(outside, name, value);
        }
    }
}

#[rustfmt::skip]
fn is_carried(name: Name) -> bool {
    matches!(
        name,
        (SOL_SOCKET, SO_KEEPALIVE | SO_LINGER | SO_SNDBUF | SO_RCVBUF | SO_OOBINLINE)
        | (IPPROTO_TCP, TCP_NODELAY | TCP_CORK | TCP_MAXSEG | TCP_KEEPIDLE | TCP_KEEPINTVL | TCP_KEEPCNT
            | TCP_QUICKACK | TCP_USER_TIMEOUT | TCP_SYNCNT | TCP_NOTSENT_LOWAT)
    )
}

fn set(fd: BorrowedFd, (level, name): Name, value: &[u8]) -> Result<()> {
    let (level, name) = (level.cast_unsigned(), name.cast_unsigned());
    raw::set_option(fd, level, name, Bytes::from_mut(&mut value.to_vec()))
}

/// What Linux is told when the worker asks for `value`.
fn tamed(name: Name, value: &[u8]) -> Result<Vec<u8>> {
    Ok(match name {
        // With a time, `close` waits for the peer, even on a socket that does not block.
        (SOL_SOCKET, SO_LINGER) => match value.get(..8).ok_or(Errno::INVAL)? {
            resets @ [.., 0, 0, 0, 0] => resets.into(),
            _ => vec![0; 8],
        },
        (SOL_SOCKET, SO_SNDBUF | SO_RCVBUF) => {
            let size = u32::from_ne_bytes(*value.first_chunk().ok_or(Errno::INVAL)?);
            size.min(MAX_BUFFER).to_ne_bytes().into()
        }
        (IPPROTO_TCP, TCP_CONGESTION) => {
            let wanted = value.split(|&byte| byte == 0).next();
            let known = wanted.filter(|it| CONGESTION_CONTROLS.contains(it));
            known.ok_or(Errno::NOENT)?.into()
        }
        _ => value.into(),
    })
}

impl Guarded<'_> {
    pub fn set_option(&mut self, level: u32, name: u32, value: &Bytes) -> Result<()> {
        let name = (level.cast_signed(), name.cast_signed());
        let asked = value.part(..value.len().min(MAX_OPTION)).to_vec();
        let value = tamed(name, &asked)?;
        // Without a namespace, to join a group would be to do so on this machine's network.
        if self.guard.has_loopback || is_carried(name) || name == (IPPROTO_IPV6, IPV6_V6ONLY) {
            set(self.inside(), name, &value)?;
        }
        if is_carried(name) {
            self.outside().map_or(Ok(()), |it| set(it, name, &value))?;
            self.guard.options.carried.insert(name, value);
        }
        if name == (SOL_SOCKET, SO_LINGER) {
            self.guard.options.linger = asked.first_chunk().copied();
        }
        Ok(())
    }

    pub fn option(&self, level: u32, name: u32, room: &Bytes) -> Result<usize> {
        let key = (level.cast_signed(), name.cast_signed());
        if let (Some(linger), (SOL_SOCKET, SO_LINGER)) = (self.guard.options.linger, key) {
            let len = linger.len().min(room.len());
            room.write(&linger[..len]);
            return Ok(len);
        }
        let is_of_path = matches!(key, (IPPROTO_TCP, TCP_INFO) | (IPPROTO_IP, IP_MTU));
        let outside = self.outside().filter(|_| is_of_path || is_carried(key));
        raw::get_option(outside.unwrap_or(self.inside()), level, name, room)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_value_makes_the_server_wait_or_spend_without_bound() {
        let ints = |ints: &[i32]| Vec::from_iter(ints.iter().flat_map(|it| it.to_ne_bytes()));
        for (name, asked, told) in [
            (SO_LINGER, &[1, 600][..], &[0, 0][..]),
            (SO_LINGER, &[1, -1], &[0, 0]),
            (SO_LINGER, &[1, 600, 0], &[0, 0]),
            (SO_LINGER, &[1, 0], &[1, 0]),
            (SO_RCVBUF, &[4096], &[4096]),
            (SO_RCVBUF, &[i32::MAX], &[256 << 10]),
            (SO_SNDBUF, &[-1], &[256 << 10]),
        ] {
            assert_eq!(tamed((SOL_SOCKET, name), &ints(asked)), Ok(ints(told)));
            assert_eq!(tamed((SOL_SOCKET, name), &[1]), Err(Errno::INVAL));
        }
        let control = |name: &[u8]| tamed((IPPROTO_TCP, TCP_CONGESTION), name);
        assert_eq!(control(b"reno\0\0"), Ok(b"reno".into()));
        assert_eq!(control(b"vegas"), Err(Errno::NOENT));
    }
}
