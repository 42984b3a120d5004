//! Starts a process that outlives the command, which still reports whether it has come up.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::thread;

use rustix::process::{WaitOptions, setsid, waitpid};
use rustix::stdio;

use crate::exit;

pub enum Side {
    /// With the status to exit with: 0 once the other has released it, and otherwise the other's own.
    Caller(u8),
    Background(Caller),
}

/// The command that waits. Until it is released, the background process has its standard streams.
pub struct Caller(UnixStream);

/// This process must have one thread, and own no descriptor: the child closes all but the first three.
pub fn fork() -> io::Result<Side> {
    let (mut waiting, link) = UnixStream::pair()?;
    let Some(child) = crate::fork()? else {
        drop(waiting);
        setsid()?;
        close_inherited(link.as_raw_fd())?;
        return Ok(Side::Background(Caller(link)));
    };
    drop(link);
    if waiting.read_exact(&mut [0]).is_ok() {
        return Ok(Side::Caller(0));
    }
    // There is no status if our own caller ignores SIGCHLD.
    let ended = waitpid(Some(child), WaitOptions::empty()).ok().flatten();
    match ended.map(|(_, status)| ExitStatus::from_raw(status.as_raw())) {
        Some(status) if status.signal().is_some() => Err(io::Error::other(status.to_string())),
        _ => Ok(Side::Caller(exit::FAILURE)),
    }
}

/// One of them may be a pipe whose reader waits for its end, or a lock.
#[expect(unsafe_code, reason = "closes descriptors by number")]
fn close_inherited(but: RawFd) -> io::Result<()> {
    let entries = fs::read_dir("/proc/self/fd")?.flatten();
    let open = Vec::from_iter(entries.filter_map(|it| it.file_name().to_str()?.parse().ok()));
    for fd in open.into_iter().filter(|&fd: &RawFd| fd > 2 && fd != but) {
        // SAFETY: nothing in this process owns it. That of the listing is closed already.
        unsafe { libc::close(fd) };
    }
    Ok(())
}

impl Caller {
    /// Calls `gone` on a new thread, once the command has ended for whatever reason.
    pub fn watch(&self, gone: impl FnOnce() + Send + 'static) -> io::Result<()> {
        let mut link = self.0.try_clone()?;
        thread::spawn(move || {
            let _ = link.read_exact(&mut [0]);
            gone();
        });
        Ok(())
    }

    /// Lets go of the command's streams and directory, and has it succeed.
    pub fn release(mut self) -> io::Result<()> {
        let null = File::options().read(true).write(true).open("/dev/null")?;
        stdio::dup2_stdin(&null)?;
        stdio::dup2_stdout(&null)?;
        stdio::dup2_stderr(&null)?;
        std::env::set_current_dir("/")?;
        self.0.write_all(&[0])
    }
}
