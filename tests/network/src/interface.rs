//! Sets up a namespace's loopback and its TUN device, as `ip` would.

#![expect(unsafe_code, reason = "interfaces are set up by ioctl")]

use std::io;
use std::net::Ipv4Addr;
use std::os::fd::{AsRawFd, OwnedFd};

use libc::{__c_anonymous_ifr_ifru as Value, Ioctl, c_char, c_short};

/// Nearly the most that IPv4 allows. Each packet costs two syscalls, on cores that the guests need.
pub const MTU: usize = 65_000;
const DEVICE: &str = "line";

/// `device` is `/dev/net/tun`. It and `socket` were opened in the namespace.
pub fn set_up(device: &OwnedFd, socket: &OwnedFd, own: Ipv4Addr, peer: Ipv4Addr) -> io::Result<()> {
    let flags = |flags: i32| Value {
        ifru_flags: flags as c_short,
    };
    let ifru_mtu = MTU.try_into().expect("it is small");
    let kind = flags(libc::IFF_TUN | libc::IFF_NO_PI);
    set(device, DEVICE, libc::TUNSETIFF, kind)?;
    set(socket, DEVICE, libc::SIOCSIFMTU, Value { ifru_mtu })?;
    set(socket, DEVICE, libc::SIOCSIFADDR, address(own))?;
    set(socket, DEVICE, libc::SIOCSIFDSTADDR, address(peer))?;
    set(socket, DEVICE, libc::SIOCSIFFLAGS, flags(libc::IFF_UP))?;
    set(socket, "lo", libc::SIOCSIFFLAGS, flags(libc::IFF_UP))
}

fn address(address: Ipv4Addr) -> Value {
    let mut sa_data = [0; 14];
    // After the port.
    sa_data[2..6].copy_from_slice(&address.octets().map(u8::cast_signed));
    let sa_family = libc::AF_INET as libc::sa_family_t;
    Value {
        ifru_addr: libc::sockaddr { sa_family, sa_data },
    }
}

fn set(fd: &OwnedFd, name: &str, request: Ioctl, ifr_ifru: Value) -> io::Result<()> {
    let mut ifr_name: [c_char; _] = [0; libc::IFNAMSIZ];
    for (to, from) in ifr_name.iter_mut().zip(name.bytes()) {
        *to = from.cast_signed();
    }
    let mut argument = libc::ifreq { ifr_name, ifr_ifru };
    // SAFETY: each of our requests takes an `ifreq`, and follows no pointer in it.
    match unsafe { libc::ioctl(fd.as_raw_fd(), request, &raw mut argument) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
