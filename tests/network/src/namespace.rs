//! A network namespace, and how to get commands and sockets into it.
//!
//! A process with threads cannot enter a user namespace, so children do all that must be done inside.

#![expect(unsafe_code, reason = "a child enters the namespace before its exec")]

use std::ffi::CStr;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::{SocketAddrV4, TcpListener, TcpStream};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixDatagram;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::Arc;

use rustix::fs::{Mode, OFlags};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags, SocketType,
};
use rustix::process::{getegid, geteuid};
use rustix::thread::{UnshareFlags, move_into_link_name_space, unshare_unsafe};

use crate::{Side, interface};

const MAX_FDS: usize = 4;
/// Every kernel has Reno, so figures do not follow the host's choice. The usual first receive buffer would
/// hold only two of our large packets, and Linux is slow to grow it from there.
const TCP: [(&CStr, &str); 2] = [
    (c"/proc/sys/net/ipv4/tcp_congestion_control", "reno"),
    (c"/proc/sys/net/ipv4/tcp_rmem", "4096 4194304 6291456"),
];

/// The namespaces to enter, in order: the user's, unless we are root, and then the network's.
pub struct Namespace(Arc<[OwnedFd]>);

impl Namespace {
    /// Also returns its TUN device, which leads to `peer`.
    pub(crate) fn new(side: Side, peer: Side) -> io::Result<(Self, OwnedFd)> {
        let (uid, gid) = (geteuid(), getegid().as_raw());
        let is_root = uid.is_root();
        // The user keeps their own ids, and so has no capability after an exec.
        let maps = [
            (c"/proc/self/setgroups", "deny".into()),
            (c"/proc/self/uid_map", format!("{0} {0} 1", uid.as_raw())),
            (c"/proc/self/gid_map", format!("{gid} {gid} 1")),
        ];
        let make = move || {
            let mut flags = UnshareFlags::NEWNET;
            flags.set(UnshareFlags::NEWUSER, !is_root);
            // SAFETY: the table of descriptors stays as it is.
            unsafe { unshare_unsafe(flags) }?;
            for (file, text) in maps.iter().filter(|_| !is_root) {
                rustix::io::write(open(file, OFlags::WRONLY)?, text.as_bytes())?;
            }
            for (file, text) in TCP {
                rustix::io::write(open(file, OFlags::WRONLY)?, text.as_bytes())?;
            }
            Ok([
                open(c"/proc/self/ns/user", OFlags::RDONLY)?,
                open(c"/proc/self/ns/net", OFlags::RDONLY)?,
                open(c"/dev/net/tun", OFlags::RDWR | OFlags::NONBLOCK)?,
                tcp_socket()?,
            ])
        };
        // SAFETY: `make` makes only syscalls.
        let made = unsafe { opened_by_child(&mut Command::new("true"), make) };
        let [user, network, device, socket] = made.map_err(|error| {
            let needs = "root, or user namespaces and access to /dev/net/tun";
            let text = format!("cannot make a test network, which needs {needs}: {error}");
            io::Error::new(error.kind(), text)
        })?;
        // The maker of a user namespace has every capability in it, also from outside.
        interface::set_up(&device, &socket, side.address(), peer.address())?;
        let namespaces = [(!is_root).then_some(user), Some(network)];
        Ok((Self(namespaces.into_iter().flatten().collect()), device))
    }

    /// Has `command` run in this namespace.
    pub fn enter<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        let namespaces = Arc::clone(&self.0);
        let enter = move || {
            for namespace in &*namespaces {
                move_into_link_name_space(namespace.as_fd(), None)?;
            }
            Ok(())
        };
        // SAFETY: `enter` makes only syscalls.
        unsafe { command.pre_exec(enter) }
    }

    pub fn listen(&self, address: SocketAddrV4) -> io::Result<TcpListener> {
        let socket = self.socket()?;
        net::bind(&socket, &address)?;
        net::listen(&socket, 16)?;
        Ok(socket.into())
    }

    pub fn connect(&self, address: SocketAddrV4) -> io::Result<TcpStream> {
        let socket = self.socket()?;
        net::connect(&socket, &address)?;
        Ok(socket.into())
    }

    fn socket(&self) -> io::Result<OwnedFd> {
        let mut child = Command::new("true");
        // SAFETY: the closure makes only a syscall.
        let [socket] = unsafe { opened_by_child(self.enter(&mut child), || Ok([tcp_socket()?])) }?;
        Ok(socket)
    }
}

fn open(path: &CStr, flags: OFlags) -> io::Result<OwnedFd> {
    let flags = flags | OFlags::CLOEXEC;
    Ok(rustix::fs::open(path, flags, Mode::empty())?)
}

fn tcp_socket() -> io::Result<OwnedFd> {
    let (family, kind) = (AddressFamily::INET, SocketType::STREAM);
    Ok(net::socket_with(family, kind, SocketFlags::CLOEXEC, None)?)
}

/// Runs `command`, which calls `open` before its exec, and returns what that has opened.
///
/// # Safety
///
/// `open` runs after a fork, so it must neither allocate nor take a lock.
unsafe fn opened_by_child<const N: usize>(
    command: &mut Command,
    open: impl Fn() -> io::Result<[OwnedFd; N]> + Send + Sync + 'static,
) -> io::Result<[OwnedFd; N]> {
    let room = || [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS))];
    let (ours, theirs) = UnixDatagram::pair()?;
    let send = move || {
        let opened = open()?;
        let (fds, mut room) = (opened.each_ref().map(AsFd::as_fd), room());
        let mut control = SendAncillaryBuffer::new(&mut room);
        control.push(SendAncillaryMessage::ScmRights(&fds));
        let byte = [IoSlice::new(&[0])];
        net::sendmsg(&theirs, &byte, &mut control, SendFlags::empty())?;
        Ok(())
    };
    // SAFETY: besides `open`, for which the caller vouches, `send` makes only a syscall.
    unsafe { command.pre_exec(send) }.status()?;

    let (mut room, mut byte) = (room(), [0]);
    let mut control = RecvAncillaryBuffer::new(&mut room);
    let flags = RecvFlags::CMSG_CLOEXEC | RecvFlags::DONTWAIT;
    net::recvmsg(ours, &mut [IoSliceMut::new(&mut byte)], &mut control, flags)?;
    let fds = match control.drain().next() {
        Some(RecvAncillaryMessage::ScmRights(fds)) => Vec::from_iter(fds),
        _ => Vec::new(),
    };
    let fds = fds.try_into();
    fds.map_err(|_| io::Error::other("a child's descriptors did not arrive"))
}
