//! Starts the supervisor so that the program gets neither a child nor a SIGCHLD.
//!
//! As in a daemon's double fork, an intermediate child starts it and exits, which leaves it to init.
//! That child is cloned with no exit signal, so `wait` does not see it. It cannot be `vmpl` itself:
//! exec brings SIGCHLD back.

use std::ffi::{CString, OsString};
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::ffi::OsStrExt;

use nix::errno::Errno;
use nix::sched::{CloneFlags, clone};
use nix::spawn::{PosixSpawnAttr, PosixSpawnFileActions, PosixSpawnFlags, posix_spawn};
use nix::sys::signal::{SigSet, SigmaskHow};
use nix::sys::wait::{WaitPidFlag, waitpid};
use rustix::process::{PidfdFlags, getpid, pidfd_open};
use vmpl_error::Error;
use vmpl_handoff::library::{Answer, Supervise};
use vmpl_handoff::{Handoff, above_stdio};

use crate::location::LOCATION;

const INTERMEDIATE_STACK: usize = 64 << 10;

pub fn supervisor(request: Supervise) -> Result<Answer, Error> {
    let lost = || Error::new(libc::ENOEXEC, "cannot find where libvmpl.so is installed");
    let command = LOCATION.command().ok_or_else(lost)?;
    let start = || {
        let (answer, output) = io::pipe()?;
        let output = above_stdio(output)?;
        let client = above_stdio(pidfd_open(getpid(), PidfdFlags::empty())?)?;
        let handoff = Handoff::new(request)?;
        let argv = [&[command.clone().into()][..], &handoff.arguments()].concat();
        let socket = handoff.descriptor();
        spawn_detached(
            &argv,
            [
                (client.as_raw_fd(), 0),
                (output.as_raw_fd(), 1),
                (socket, socket),
            ],
        )?;
        handoff.send();
        io::Result::Ok(answer)
    };
    let answer = start().map_err(|error| {
        let mut error = Error::os(format_args!("start {}", command.display()), error);
        // These two would seem to be about the policy.
        if let libc::ENOENT | libc::EACCES = error.errno {
            error.errno = libc::ENOEXEC;
        }
        error
    })?;
    vmpl_handoff::read(answer)
        .map_err(|_| Error::new(libc::EIO, "the supervisor ended without an answer"))
}

/// Runs `argv` in a new session, with no signal blocked and no variable but HOME, which `~` in a policy
/// stands for. Each of `descriptors` gives one of ours, and its number there.
fn spawn_detached(argv: &[OsString], descriptors: [(RawFd, RawFd); 3]) -> io::Result<()> {
    let argv = argv.iter().map(|arg| CString::new(arg.as_bytes()));
    let argv = argv.collect::<Result<Vec<_>, _>>()?;
    let home = crate::variable("HOME").map(|it| CString::new([b"HOME=", it.as_bytes()].concat()));
    let environment = Vec::from_iter(home.transpose()?);
    let mut attributes = PosixSpawnAttr::init()?;
    let new_session = PosixSpawnFlags::from_bits_retain(libc::POSIX_SPAWN_SETSID.into());
    attributes.set_flags(new_session | PosixSpawnFlags::POSIX_SPAWN_SETSIGMASK)?;
    let mut actions = PosixSpawnFileActions::init()?;
    for (from, to) in descriptors {
        actions.add_dup2(from, to)?;
    }

    let mut spawned = Err(Errno::EINTR);
    let intermediate = Box::new(|| {
        spawned = posix_spawn(&*argv[0], &actions, &attributes, &argv, &environment);
        0
    });
    let mut stack = vec![0; INTERMEDIATE_STACK];
    let flags = CloneFlags::CLONE_VM | CloneFlags::CLONE_VFORK;
    let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
    // SAFETY: CLONE_VFORK suspends this thread until the child has exited, so the stack, the closure
    // and our thread-local storage are the child's alone. With signals blocked, none of the
    // program's handlers runs in it.
    let cloned = unsafe { clone(intermediate, &mut stack, flags, None) };
    let cloned = cloned.map(|pid| waitpid(pid, Some(WaitPidFlag::__WCLONE)));
    mask.thread_set_mask()?;
    Ok(cloned.and(spawned).map(drop)?)
}
