//! Runs one file server for each shared directory. Its source is in `host/file-server/`.

use std::io::{self, PipeReader, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use vmpl_wire::plan::User;

use super::diagnosis::last_line;
use super::helper::{Helper, Tail};
use super::options::Access;
use super::shares::Shares;

/// How long a server may take to come up. No signal can end the wait.
const START_LIMIT: Duration = Duration::from_secs(20);

pub struct Daemon {
    pub process: Helper,
    pub stderr: PipeReader,
    /// The vhost-user connection, for QEMU.
    pub socket: UnixStream,
}

/// Starts the daemons in the order of `shares`, in the best sandbox that this host allows.
pub fn start_all(
    program: &Path,
    shares: &Shares,
    losses: Option<BorrowedFd>,
) -> Result<Vec<Daemon>> {
    let mut sandboxes = sandboxes(&User::caller()?);
    let mut start_one = |path: &Path, access| {
        let mut reasons = Vec::new();
        // What has failed for one directory is not tried for the next.
        while let [sandbox, rest @ ..] = sandboxes {
            match start(command(program, shares, path, access, sandbox), losses)? {
                Ok(daemon) => return Ok(daemon),
                Err(reason) => reasons.push(reason),
            }
            sandboxes = rest;
        }
        reasons.dedup();
        Err(anyhow!("virtiofsd: {}", reasons.join("; ")))
    };
    let served = shares.served();
    served
        .map(|(path, access)| {
            start_one(path, access).with_context(|| format!("cannot share {}", path.display()))
        })
        .collect()
}

/// The ways to shut a server into its directory, the best first.
fn sandboxes(caller: &User) -> &'static [&'static str] {
    if caller.uid == 0 {
        &["namespace", "chroot", "landlock"]
    } else if caller.groups.iter().all(|&group| group == caller.gid) {
        &["namespace", "landlock"]
    } else {
        // A user namespace would hide the caller's other groups.
        &["landlock", "namespace"]
    }
}

fn command(program: &Path, shares: &Shares, root: &Path, access: Access, sandbox: &str) -> Command {
    let mut command = Command::new(program);
    command.arg("--shared-dir").arg(root);
    command.args(["--sandbox", sandbox]);
    command.arg(match access {
        Access::Static => "--access=static",
        Access::ReadOnly | Access::Scratch => "--access=read-only",
        Access::ReadWrite => "--access=read-write",
    });
    // The guest could unmount a read-only share, and write its files through the share around it.
    let read_only = shares.exposed_by(root).into_iter();
    // Those outside this share can have hard links in it.
    for path in read_only.chain(shares.protected.iter().map(AsRef::as_ref)) {
        command.arg("--protect").arg(path);
    }
    for path in shares.hidden.iter().filter(|path| path.starts_with(root)) {
        command.arg("--hide").arg(path);
    }
    for path in shares.only.iter().filter(|path| path.starts_with(root)) {
        command.arg("--only").arg(path);
    }
    for path in &shares.work_trees {
        command.arg("--work-tree").arg(path);
    }
    if shares.protect_git {
        command.arg("--protect-git");
        // A directory that is named may be a `.git`, or a cache of repositories.
        command.args((!shares.is_named(root)).then_some("--protect-bare"));
    }
    command
}

/// The inner error is the last word of a server that has ended.
fn start(mut command: Command, losses: Option<BorrowedFd>) -> Result<Result<Daemon, String>> {
    let (listener, mut socket) = pending_connection()?;
    command.arg(format!("--fd={}", listener.as_raw_fd()));
    command.args(losses.map(|fd| format!("--losses={}", fd.as_raw_fd())));
    let inherited = Vec::from_iter(losses.into_iter().chain([listener.as_fd()]));
    let (process, stderr) = Helper::start(command, &inherited).context("cannot start virtiofsd")?;
    drop(listener);
    match greet(&mut socket) {
        Ok(()) => Ok(Ok(Daemon {
            process,
            stderr,
            socket,
        })),
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
            Err(anyhow!("virtiofsd did not start within {START_LIMIT:?}"))
        }
        Err(_) => {
            process.finish();
            Ok(Err(last_line(&Tail::follow(stderr, None, || ()).text())))
        }
    }
}

/// A listener, which the vhost-user library insists on, with our connection already waiting.
///
/// Its address is abstract, so there is no file to clean up. Anybody could connect to it, but
/// virtiofsd accepts once and the queue holds one connection: if ours is not first, it fails.
fn pending_connection() -> io::Result<(OwnedFd, UnixStream)> {
    let socket = |flags| {
        let flags = flags | SocketFlags::CLOEXEC;
        net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)
    };
    let (listener, client) = (
        socket(SocketFlags::empty())?,
        socket(SocketFlags::NONBLOCK)?,
    );
    net::bind(&listener, &SocketAddrUnix::new_unnamed())?;
    net::listen(&listener, 0)?;
    net::connect(&client, &net::getsockname(&listener)?)?;
    let client = UnixStream::from(client);
    client.set_nonblocking(false)?;
    Ok((listener, client))
}

/// Asks for the vhost-user features, which changes nothing, to see that the daemon has come up.
fn greet(socket: &mut UnixStream) -> io::Result<()> {
    let (get_features, version, payload_size) = (1, 1, 0);
    let header = [get_features, version, payload_size].map(u32::to_ne_bytes);
    socket.write_all(header.as_flattened())?;
    socket.set_read_timeout(Some(START_LIMIT))?;
    socket.read_exact(&mut [0; 20])?;
    socket.set_read_timeout(None)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_is_shared_if_every_sandbox_fails() {
        let mut shares = Shares::default();
        shares.directories.insert("/usr".into(), Access::Static);
        let error = start_all("/bin/false".as_ref(), &shares, None)
            .err()
            .unwrap();
        assert_eq!(error.to_string(), "cannot share /usr");
    }

    #[test]
    fn the_listener_has_room_for_our_connection_only() {
        let (listener, _ours) = pending_connection().unwrap();
        let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
        let other = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None).unwrap();
        let result = net::connect(&other, &net::getsockname(&listener).unwrap());
        assert_eq!(result, Err(rustix::io::Errno::AGAIN));
    }
}
