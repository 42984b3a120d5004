//! A process that serves the sandbox beside the supervisor, and tells it what it finds.
//!
//! Tasks wait for its answers, and the supervisor stops whenever its program does. So it is a process
//! of its own, and however slow it is, it holds up no signal or time limit.

use std::ffi::CStr;
use std::io;
use std::marker::PhantomData;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use nix::sys::signal::SigSet;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};
use rustix::process::{self, Pid, Signal, WaitOptions};
use serde::Serialize;
use serde::de::DeserializeOwned;
use vmpl_error::Error;
use vmpl_process::message::say;
use vmpl_process::{exit, signals};

/// Each byte of a path may become a replacement character.
const MAX_MESSAGE: usize = 4 * libc::PATH_MAX as usize;

/// It sends messages of type `M`, and is killed when this is dropped.
pub struct Helper<M> {
    name: &'static CStr,
    pid: Pid,
    supervisor: Pid,
    socket: OwnedFd,
    message: PhantomData<M>,
}

/// The helper's way to the supervisor.
pub struct Outbox<M>(OwnedFd, PhantomData<M>);

impl<M: Serialize> Outbox<M> {
    /// Ends the helper if the supervisor has gone.
    pub fn send(&self, message: &M) {
        let bytes = postcard::to_stdvec(message).expect("it is plain data");
        if net::send(&self.0, &bytes, SendFlags::NOSIGNAL).is_err() {
            vmpl_process::exit_child(exit::FAILURE);
        }
    }
}

impl<M: DeserializeOwned> Helper<M> {
    pub fn start(
        name: &'static CStr,
        serve: impl FnOnce(&Outbox<M>) -> Result<(), Error>,
    ) -> io::Result<Self> {
        let (kind, flags) = (SocketType::SEQPACKET, SocketFlags::CLOEXEC);
        let (socket, theirs) = net::socketpair(AddressFamily::UNIX, kind, flags, None)?;
        let supervisor = process::getpid();
        let Some(pid) = vmpl_process::fork()? else {
            // It holds the sandbox too, and must not keep it alive.
            let bound = process::set_parent_process_death_signal(Some(Signal::KILL));
            if bound.is_ok() && process::getppid() == Some(supervisor) {
                let _ = rustix::thread::set_name(name);
                // It is a background job of the terminal, which may stop those that write to it.
                let _ = SigSet::all().thread_block();
                serve(&Outbox(theirs, PhantomData)).unwrap_or_else(say);
            }
            vmpl_process::exit_child(exit::FAILURE);
        };
        let helper = Self {
            name,
            pid,
            supervisor,
            socket,
            message: PhantomData,
        };
        // Out of reach of the signals to the job.
        process::setpgid(Some(pid), Some(pid))?;
        Ok(helper)
    }

    /// The next message, if one is waiting.
    pub fn receive(&self) -> Result<Option<M>, Error> {
        let mut buffer = [0; MAX_MESSAGE];
        let size = match net::recv(&self.socket, &mut buffer, RecvFlags::DONTWAIT) {
            Err(Errno::AGAIN) => return Ok(None),
            result => result.map_or(0, |(size, _)| size),
        };
        postcard::from_bytes(&buffer[..size])
            .map(Some)
            .map_err(|_| {
                let name = self.name.to_string_lossy().replace('-', " ");
                Error::new(libc::EIO, format!("the {name} has ended"))
            })
    }
}

/// Readable when there is something to receive.
impl<M> AsFd for Helper<M> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl<M> Drop for Helper<M> {
    fn drop(&mut self) {
        // The supervisor's other children drop their copies.
        if process::getpid() == self.supervisor {
            signals::send(self.pid.as_raw_pid(), libc::SIGKILL);
            let _ = process::waitpid(Some(self.pid), WaitOptions::empty());
        }
    }
}
