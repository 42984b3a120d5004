//! Sets up `lo` in a new network namespace.

#![expect(unsafe_code, reason = "the interface ioctls")]

use std::io;
use std::net::Ipv4Addr;
use std::os::fd::AsRawFd;

use rustix::net::{AddressFamily, SocketType};

type Value = libc::__c_anonymous_ifr_ifru;

/// Each of `aliases` is a further address, with no network around it.
pub fn bring_up(aliases: &[Ipv4Addr]) -> io::Result<()> {
    let ifru_flags = libc::IFF_UP as libc::c_short;
    set("lo", libc::SIOCSIFFLAGS, Value { ifru_flags })?;
    for (index, &alias) in aliases.iter().enumerate() {
        let label = format!("lo:{index}");
        set(&label, libc::SIOCSIFADDR, address(alias))?;
        set(&label, libc::SIOCSIFNETMASK, address(Ipv4Addr::BROADCAST))?;
    }
    Ok(())
}

fn address(ip: Ipv4Addr) -> Value {
    let [a, b, c, d] = ip.octets().map(u8::cast_signed);
    let ifru_addr = libc::sockaddr {
        sa_family: libc::AF_INET as libc::sa_family_t,
        sa_data: [0, 0, a, b, c, d, 0, 0, 0, 0, 0, 0, 0, 0],
    };
    Value { ifru_addr }
}

fn set(label: &str, request: libc::Ioctl, ifr_ifru: Value) -> io::Result<()> {
    let socket = rustix::net::socket(AddressFamily::INET, SocketType::DGRAM, None)?;
    let ifr_name =
        std::array::from_fn(|at| label.as_bytes().get(at).map_or(0, |it| it.cast_signed()));
    let argument = libc::ifreq { ifr_name, ifr_ifru };
    // SAFETY: each request that this file passes only reads an `ifreq` without pointers.
    match unsafe { libc::ioctl(socket.as_raw_fd(), request, &raw const argument) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
