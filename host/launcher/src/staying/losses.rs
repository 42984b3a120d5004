//! Hears of the writes that the file servers lose, while they keep running.
//!
//! A server writes its line before it answers the guest. So whoever looks after a run has flushed its
//! writes finds every loss of that run.

use std::io::{self, PipeReader, PipeWriter, Read};

use rustix::io::ioctl_fionbio;

use crate::diagnosis::last_line;

/// What a pipe holds. A guest can keep it from ever being empty.
const CAPACITY: usize = 64 << 10;

pub struct Losses {
    pipe: PipeReader,
    count: u64,
    last: String,
}

impl Losses {
    /// Returns the servers' end too.
    pub fn new() -> io::Result<(Self, PipeWriter)> {
        let (pipe, writer) = io::pipe()?;
        ioctl_fionbio(&pipe, true)?;
        ioctl_fionbio(&writer, true)?;
        let (count, last) = Default::default();
        Ok((Self { pipe, count, last }, writer))
    }

    /// A number that grows with the losses, and the latest of them.
    pub fn look(&mut self) -> (u64, String) {
        let mut text = vec![0; CAPACITY];
        if let Ok(size @ 1..) = self.pipe.read(&mut text) {
            self.count += 1;
            self.last = last_line(&String::from_utf8_lossy(&text[..size]));
        }
        (self.count, self.last.clone())
    }
}
