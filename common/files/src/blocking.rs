//! Streams that we share with others, any of whom may have made them non-blocking.

use std::io::{self, Write};
use std::os::fd::AsFd;

use rustix::event::{PollFd, PollFlags, poll};

/// Writes as if the file were blocking.
pub struct Blocking<F>(pub F);

impl<F: AsFd> Write for Blocking<F> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        loop {
            match rustix::io::write(&self.0, bytes) {
                Err(rustix::io::Errno::AGAIN) => wait_for(&self.0, PollFlags::OUT)?,
                result => return Ok(result?),
            }
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub fn wait_for(fd: impl AsFd, readiness: PollFlags) -> io::Result<()> {
    poll(&mut [PollFd::new(&fd, readiness)], None)?;
    Ok(())
}
