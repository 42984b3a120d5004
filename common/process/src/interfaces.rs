//! Sets up the network interfaces of a new guest or namespace, as `ip` would.

#![expect(unsafe_code, reason = "the interface ioctls")]

use std::io;
use std::net::Ipv4Addr;
use std::os::fd::{AsFd, AsRawFd};

use rustix::net::{AddressFamily, SocketType};

pub type Value = libc::__c_anonymous_ifr_ifru;

pub const UP: Value = Value {
    ifru_flags: libc::IFF_UP as libc::c_short,
};

/// Makes `request` of the interface `name`, through a socket or a TUN device.
///
/// # Safety
///
/// `request` must take an `ifreq`, and follow no pointer in it.
pub unsafe fn set(
    fd: impl AsFd,
    name: &str,
    request: libc::Ioctl,
    ifr_ifru: Value,
) -> io::Result<()> {
    let ifr_name =
        std::array::from_fn(|at| name.as_bytes().get(at).map_or(0, |it| it.cast_signed()));
    let mut argument = libc::ifreq { ifr_name, ifr_ifru };
    // SAFETY: the caller's promise.
    match unsafe { libc::ioctl(fd.as_fd().as_raw_fd(), request, &raw mut argument) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

pub fn address(ip: Ipv4Addr) -> libc::sockaddr {
    let mut sa_data = [0; 14];
    // The port comes first.
    sa_data[2..6].copy_from_slice(&ip.octets().map(u8::cast_signed));
    let sa_family = libc::AF_INET as libc::sa_family_t;
    libc::sockaddr { sa_family, sa_data }
}

pub fn bring_up(name: &str) -> io::Result<()> {
    let socket = rustix::net::socket(AddressFamily::INET, SocketType::DGRAM, None)?;
    // SAFETY: it takes only the flags.
    unsafe { set(socket, name, libc::SIOCSIFFLAGS, UP) }
}

/// A name such as `lo:1` gives `lo` a further address.
pub fn give_address(name: &str, ip: Ipv4Addr, mask: Ipv4Addr) -> io::Result<()> {
    let socket = rustix::net::socket(AddressFamily::INET, SocketType::DGRAM, None)?;
    for (request, value) in [(libc::SIOCSIFADDR, ip), (libc::SIOCSIFNETMASK, mask)] {
        // SAFETY: both take only an address.
        unsafe {
            set(
                &socket,
                name,
                request,
                Value {
                    ifru_addr: address(value),
                },
            )
        }?;
    }
    Ok(())
}
