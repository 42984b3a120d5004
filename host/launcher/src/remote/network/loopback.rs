//! The program's own loopback: a helper in a new network namespace makes sockets, and passes them out.
//!
//! A socket stays in the namespace that it was made in, whoever holds it. So the server keeps the caller's
//! namespaces and ids. All that the helper takes from it is the kind of socket.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::Ipv4Addr;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::time::Duration;

use nix::sched::{CloneFlags, unshare};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, Result, retry_on_intr};
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, Shutdown, SocketFlags, SocketType,
};
use rustix::process::{self, Pid, Signal, WaitOptions};
use vmpl_outside::Protocol;
use vmpl_process::interfaces::{bring_up, give_address};
use vmpl_wire::ELSEWHERE;
use vmpl_wire::slirp::GUEST;

/// A helper that takes longer is given up for good.
const PATIENCE: Duration = Duration::from_secs(10);
const PROTOCOLS: [Protocol; 3] = [Protocol::Tcp, Protocol::Udp, Protocol::UdpLite];
/// What Linux may grow each socket's buffers to, in place of several megabytes.
const BUFFERS: [(&str, &str); 2] = [
    ("/proc/sys/net/ipv4/tcp_rmem", "4096 131072 524288"),
    ("/proc/sys/net/ipv4/tcp_wmem", "4096 16384 524288"),
];

/// A child of ours. It ends by itself when every [`Source`] is closed.
pub struct Helper(Pid);

impl Helper {
    pub fn fork(work: impl FnOnce()) -> io::Result<Self> {
        vmpl_process::fork()?.map(Self).map(Ok).unwrap_or_else(|| {
            // Out of the terminal's reach: Ctrl-C is for the program.
            let _ = process::setsid();
            let _ = process::set_parent_process_death_signal(Some(Signal::KILL));
            work();
            vmpl_process::exit_child(0)
        })
    }

    pub fn end(self) {
        // Once someone else has reaped it, the ID may be another's.
        if let Ok(None) = process::waitpid(Some(self.0), WaitOptions::NOHANG) {
            let _ = process::kill_process(self.0, Signal::KILL);
            let _ = retry_on_intr(|| process::waitpid(Some(self.0), WaitOptions::empty()));
        }
    }
}

/// A line to the helper, for one thread at a time.
pub struct Source(OwnedFd);

/// With `is_on`, the loopback also has the address that a guest's card would.
pub fn start(is_on: bool) -> io::Result<(Helper, [Source; 2])> {
    let (kind, flags) = (SocketType::SEQPACKET, SocketFlags::CLOEXEC);
    let pair = || net::socketpair(AddressFamily::UNIX, kind, flags, None);
    let ((first, far_first), (second, far_second)) = (pair()?, pair()?);
    for near in [&first, &second] {
        set_socket_timeout(near, Timeout::Recv, Some(PATIENCE))?;
    }
    let helper = Helper::fork(|| {
        close_all_but(&far_first, &far_second);
        let entered = enter(is_on).map_err(|it| Errno::from_io_error(&it).unwrap_or(Errno::IO));
        if answer(&far_first, entered.map(|()| None)).is_ok() && entered.is_ok() {
            serve(vec![&far_first, &far_second]);
        }
    })?;
    drop((far_first, far_second));
    let sources = [Source(first), Source(second)];
    match sources[0].receive() {
        Ok(_) => Ok((helper, sources)),
        Err(errno) => {
            helper.end();
            Err(errno.into())
        }
    }
}

impl Source {
    /// It does not block.
    pub fn socket(&self, is_v6: bool, protocol: Protocol) -> Result<OwnedFd> {
        let request = [is_v6.into(), protocol as u8];
        retry_on_intr(|| net::send(&self.0, &request, SendFlags::NOSIGNAL))
            .or(Err(Errno::NETDOWN))?;
        // Linux drops a descriptor that we have no room for.
        self.receive()?.ok_or(Errno::MFILE)
    }

    fn receive(&self) -> Result<Option<OwnedFd>> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let (mut errno, mut control) = ([0], RecvAncillaryBuffer::new(&mut space));
        let received = retry_on_intr(|| {
            let parts = &mut [IoSliceMut::new(&mut errno)];
            net::recvmsg(&self.0, parts, &mut control, RecvFlags::CMSG_CLOEXEC)
        });
        if !received.is_ok_and(|it| it.bytes == 1) {
            // A late answer must not pass for that to another request.
            let _ = net::shutdown(&self.0, Shutdown::Both);
            return Err(Errno::NETDOWN);
        }
        match (errno, control.drain().next()) {
            ([0], Some(RecvAncillaryMessage::ScmRights(mut fds))) => Ok(fds.next()),
            ([0], _) => Ok(None),
            ([errno], _) => Err(Errno::from_raw_os_error(errno.into())),
        }
    }
}

/// The helper must keep no pipe, port or connection of its parent's open.
#[expect(unsafe_code, reason = "closes descriptors by number")]
fn close_all_but(one: &OwnedFd, other: &OwnedFd) {
    let open = std::fs::read_dir("/proc/self/fd").into_iter().flatten();
    let open = open.filter_map(|it| it.ok()?.file_name().to_str()?.parse().ok());
    for fd in Vec::from_iter(open) {
        if ![one, other].iter().any(|it| it.as_raw_fd() == fd) {
            // SAFETY: this process never returns to their owners.
            unsafe { libc::close(fd) };
        }
    }
}

fn enter(is_on: bool) -> io::Result<()> {
    // Root needs no user namespace, and may have forbidden them.
    unshare(CloneFlags::CLONE_NEWUSER | CloneFlags::CLONE_NEWNET)
        .or_else(|first| unshare(CloneFlags::CLONE_NEWNET).or(Err(first)))?;
    bring_up("lo")?;
    if is_on {
        give_address("lo:0", GUEST, Ipv4Addr::BROADCAST)?;
    }
    give_address("lo:1", ELSEWHERE, Ipv4Addr::BROADCAST)?;
    for (path, sizes) in BUFFERS {
        // A container may have made /proc/sys read-only.
        let _ = std::fs::write(path, sizes);
    }
    Ok(())
}

fn serve(mut lines: Vec<&OwnedFd>) {
    while !lines.is_empty() {
        let mut fds = Vec::from_iter(lines.iter().map(|&it| PollFd::new(it, PollFlags::IN)));
        if retry_on_intr(|| poll(&mut fds, None)).is_err() {
            return;
        }
        let mut fds = fds.iter();
        lines.retain(|line| {
            fds.next().is_some_and(|it| it.revents().is_empty()) || obey(line).is_ok()
        });
    }
}

fn obey(line: &OwnedFd) -> Result<()> {
    let mut request = [0; 2];
    let len = rustix::io::read(line, &mut request)?;
    let protocol = PROTOCOLS.into_iter().find(|&it| it as u8 == request[1]);
    let protocol = protocol.filter(|_| len == 2).ok_or(Errno::INVAL)?;
    let socket = vmpl_server::new_socket(request[0] != 0, protocol);
    answer(line, socket.map(Some))
}

fn answer(line: &OwnedFd, result: Result<Option<OwnedFd>>) -> Result<()> {
    let fds = Vec::from_iter(result.iter().flatten().map(AsFd::as_fd));
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&fds));
    let errno = [result
        .as_ref()
        .map_or_else(|it| it.raw_os_error().to_le_bytes()[0], |_| 0)];
    // Whoever asks and does not listen loses its line, and holds up no other.
    let flags = SendFlags::NOSIGNAL | SendFlags::DONTWAIT;
    net::sendmsg(line, &[IoSlice::new(&errno)], &mut control, flags).map(drop)
}
