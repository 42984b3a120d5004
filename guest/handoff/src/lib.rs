//! How one of our programs in the guest starts another, and tells it what to do.
//!
//! It runs `vmpl SUBCOMMAND FD`, and sends one typed request down the socket FD. The subcommands are
//! hidden and have no options. A request carries no authority: whoever can send one could as well
//! run `vmpl` itself.

pub mod attester;
pub mod descriptor;
pub mod library;
pub mod toolchains;

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;

use rustix::io::{FdFlags, fcntl_dupfd_cloexec, fcntl_setfd};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use vmpl_wire::plan::{Confinement, Outputs};

pub trait Request: Serialize + DeserializeOwned {
    const SUBCOMMAND: &str;
}

/// From init: run the plan's command confined.
#[derive(Serialize, Deserialize)]
pub struct RunPlan {
    pub command: Vec<OsString>,
    pub confinement: Confinement,
    /// Inherited pipes. Unlike a FIFO, they are out of the sandbox's reach.
    pub outputs: Outputs<RawFd>,
    /// Inherited too, for a bundle.
    pub sockets: Option<attester::Sockets<RawFd>>,
}

impl Request for RunPlan {
    const SUBCOMMAND: &str = "run-plan";
}

/// A request that waits for its process to be started.
pub struct Handoff<R> {
    request: R,
    ours: UnixStream,
    theirs: OwnedFd,
}

impl<R: Request> Handoff<R> {
    pub fn new(request: R) -> io::Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        let theirs = above_stdio(theirs)?;
        Ok(Self {
            request,
            ours,
            theirs,
        })
    }

    /// What follows `vmpl`.
    pub fn arguments(&self) -> [OsString; 2] {
        [R::SUBCOMMAND.into(), self.descriptor().to_string().into()]
    }

    /// The new process must inherit it. It starts out closed on exec.
    pub fn descriptor(&self) -> RawFd {
        self.theirs.as_raw_fd()
    }

    /// Has every exec keep the descriptor, which suits a caller that starts nothing else meanwhile.
    pub fn inheritable(self) -> io::Result<Self> {
        fcntl_setfd(&self.theirs, FdFlags::empty())?;
        Ok(self)
    }

    /// Call it once the process has started. If that has died, its status says more than we could.
    pub fn send(self) {
        self.send_and_keep();
    }

    /// The same, for a process that has more to say.
    pub fn send_and_keep(self) -> UnixStream {
        drop(self.theirs);
        let _ = write(&self.ours, &self.request);
        self.ours
    }
}

/// If the caller has closed a standard descriptor, a new one may have its number.
pub fn above_stdio(fd: impl AsFd) -> io::Result<OwnedFd> {
    Ok(fcntl_dupfd_cloexec(fd, 3)?)
}

/// Takes over a descriptor that this process has inherited.
///
/// # Safety
///
/// Nothing in this process may own `fd`.
#[expect(unsafe_code, reason = "a descriptor that is known by its number")]
pub unsafe fn adopt(fd: RawFd) -> io::Result<File> {
    // SAFETY: the descriptor is only marked.
    if fd < 3 || unsafe { libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC) } == -1 {
        return Err(io::Error::from_raw_os_error(libc::EBADF));
    }
    // SAFETY: it is open, and the caller promises the rest.
    Ok(unsafe { File::from_raw_fd(fd) })
}

/// The size comes first, since the sender's end may stay open.
pub fn write(mut to: impl Write, message: &impl Serialize) -> io::Result<()> {
    let bytes = postcard::to_stdvec(message).map_err(io::Error::other)?;
    to.write_all(&[&bytes.len().to_ne_bytes(), &bytes[..]].concat())?;
    to.flush()
}

pub fn read<T: DeserializeOwned>(mut from: impl Read) -> io::Result<T> {
    let mut size = [0; size_of::<usize>()];
    from.read_exact(&mut size)?;
    let mut bytes = Vec::new();
    from.take(u64::from_ne_bytes(size))
        .read_to_end(&mut bytes)?;
    postcard::from_bytes(&bytes).map_err(io::Error::other)
}
