//! Sets up a namespace's loopback and its TUN device.

use std::io;
use std::net::Ipv4Addr;
use std::os::fd::OwnedFd;

use vmpl_process::interfaces::{UP, Value, address, set};

/// Nearly the most that IPv4 allows. Each packet costs two syscalls, on cores that the guests need.
pub const MTU: usize = 65_000;
const DEVICE: &str = "line";

/// `device` is `/dev/net/tun`. It and `socket` were opened in the namespace.
#[expect(unsafe_code, reason = "interfaces are set up by ioctl")]
pub fn set_up(device: &OwnedFd, socket: &OwnedFd, own: Ipv4Addr, peer: Ipv4Addr) -> io::Result<()> {
    let ifru_flags = (libc::IFF_TUN | libc::IFF_NO_PI) as libc::c_short;
    let ifru_mtu = MTU.try_into().expect("it is small");
    let [own, peer] = [own, peer].map(|it| Value {
        ifru_addr: address(it),
    });
    // SAFETY: each of these requests takes an `ifreq`, and follows no pointer in it.
    unsafe {
        set(device, DEVICE, libc::TUNSETIFF, Value { ifru_flags })?;
        set(socket, DEVICE, libc::SIOCSIFMTU, Value { ifru_mtu })?;
        set(socket, DEVICE, libc::SIOCSIFADDR, own)?;
        set(socket, DEVICE, libc::SIOCSIFDSTADDR, peer)?;
        set(socket, DEVICE, libc::SIOCSIFFLAGS, UP)?;
        set(socket, "lo", libc::SIOCSIFFLAGS, UP)
    }
}
