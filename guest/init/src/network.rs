//! Brings up loopback and, on request, the fixed addresses of QEMU's user-mode network.

#![expect(unsafe_code, reason = "the interface and route ioctls")]

use std::ffi::{c_char, c_short};
use std::io;
use std::net::Ipv4Addr;
use std::os::fd::{AsRawFd, OwnedFd};

use nix::errno::Errno;
use rustix::net::{AddressFamily, SocketType};
use vmpl_wire::slirp;

type Value = libc::__c_anonymous_ifr_ifru;

pub fn configure(external: bool) -> io::Result<()> {
    let socket = rustix::net::socket(AddressFamily::INET, SocketType::DGRAM, None)?;
    let ifru_flags = libc::IFF_UP as c_short;
    set(&socket, "lo", libc::SIOCSIFFLAGS, Value { ifru_flags })?;
    // As systemd does, so that `ping` needs no raw socket.
    std::fs::write("/proc/sys/net/ipv4/ping_group_range", "0 2147483647")?;
    if external {
        for (request, value) in [
            (libc::SIOCSIFADDR, slirp::GUEST),
            (libc::SIOCSIFNETMASK, slirp::NETMASK),
        ] {
            let ifru_addr = address(value);
            set(&socket, "eth0", request, Value { ifru_addr })?;
        }
        set(&socket, "eth0", libc::SIOCSIFFLAGS, Value { ifru_flags })?;
        add_default_route(&socket)?;
    }
    Ok(())
}

/// Gives the loopback a further address, and no other with it.
pub fn add_alias(ip: Ipv4Addr) -> io::Result<()> {
    let socket = rustix::net::socket(AddressFamily::INET, SocketType::DGRAM, None)?;
    for (request, value) in [
        (libc::SIOCSIFADDR, ip),
        (libc::SIOCSIFNETMASK, Ipv4Addr::BROADCAST),
    ] {
        let ifru_addr = address(value);
        set(&socket, "lo:1", request, Value { ifru_addr })?;
    }
    Ok(())
}

fn address(ip: Ipv4Addr) -> libc::sockaddr {
    let mut sa_data = [0; 14];
    // The port comes first.
    sa_data[2..6].copy_from_slice(&ip.octets().map(u8::cast_signed));
    let sa_family = libc::AF_INET as libc::sa_family_t;
    libc::sockaddr { sa_family, sa_data }
}

fn set(socket: &OwnedFd, name: &str, request: libc::Ioctl, value: Value) -> io::Result<()> {
    let mut ifr_name: [c_char; libc::IFNAMSIZ] = Default::default();
    for (to, from) in ifr_name.iter_mut().zip(name.bytes()) {
        *to = from.cast_signed();
    }
    let argument = libc::ifreq {
        ifr_name,
        ifr_ifru: value,
    };
    // SAFETY: each request that this file passes only reads an `ifreq` without pointers.
    Errno::result(unsafe { libc::ioctl(socket.as_raw_fd(), request, &raw const argument) })?;
    Ok(())
}

fn add_default_route(socket: &OwnedFd) -> io::Result<()> {
    // SAFETY: all zeros is a valid `rtentry`, with no device name.
    let mut route: libc::rtentry = unsafe { std::mem::zeroed() };
    route.rt_dst = address(Ipv4Addr::UNSPECIFIED);
    route.rt_genmask = address(Ipv4Addr::UNSPECIFIED);
    route.rt_gateway = address(slirp::GATEWAY);
    route.rt_flags = libc::RTF_UP | libc::RTF_GATEWAY;
    // SAFETY: the request only reads an `rtentry`.
    Errno::result(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCADDRT, &raw const route) })?;
    Ok(())
}
