//! Takes the lines of a log, a trace or a report, and lets only whole ones reach the file.

use std::fs::File;
use std::io::{self, Seek, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};

use vmpl_error::Error;

use super::{Destination, cannot_write};
use crate::blocking::Blocking;

/// Above the largest report, so only a guest that has been taken over gets here.
const MAX_LINE: usize = 256 << 20;

/// The file is emptied when the first line is ready for it. Clones write to the same file.
#[derive(Clone)]
pub struct Sink(Arc<Mutex<State>>);

struct State {
    destination: Destination,
    is_one_line: bool,
    is_held: bool,
    has_begun: bool,
    pending: Vec<u8>,
    /// The first write that failed.
    failure: Option<String>,
}

impl Sink {
    /// For a file that grows while the program runs.
    pub fn lines(destination: Destination) -> Self {
        Self(Arc::new(Mutex::new(State {
            destination,
            is_one_line: false,
            is_held: false,
            has_begun: false,
            pending: Vec::new(),
            failure: None,
        })))
    }

    /// For a file that is replaced in one step, once its only line is complete.
    pub fn one_line(destination: Destination) -> Self {
        let sink = Self::lines(destination);
        sink.state().is_one_line = true;
        sink
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().expect("nothing panics under this lock")
    }

    /// As the user wrote it.
    pub fn name(&self) -> PathBuf {
        self.state().destination.name.clone()
    }

    pub fn is_stdout(&self) -> bool {
        let identity = |fd| rustix::fs::fstat(fd).map(|stat| (stat.st_dev, stat.st_ino));
        let state = self.state();
        let mut ours = state.destination.descriptors().into_iter().map(identity);
        ours.any(|it| it == identity(rustix::stdio::stdout()))
    }

    pub fn descriptors(&self) -> Vec<RawFd> {
        let state = self.state();
        let descriptors = state.destination.descriptors();
        descriptors.iter().map(AsRawFd::as_raw_fd).collect()
    }

    /// Keeps lines back until [`Sink::release`], so that the last run's file outlives a failed
    /// set-up. The file exists from now on, so a sandbox can be kept from it.
    pub fn hold(&self) -> Result<(), Error> {
        self.change(|state| {
            state.is_held = state.destination.is_emptied();
            state.destination.reserve().map(drop)
        })
    }

    pub fn release(&self) -> Result<(), Error> {
        self.change(|state| {
            state.is_held = false;
            state.pass_on(0)
        })
    }

    /// Completes the last line. Fails if any write has, for writers that go on regardless.
    pub fn finish(mut self) -> Result<(), Error> {
        if !self.state().pending.is_empty() {
            let _ = self.write_all(b"\n");
        }
        self.change(|state| {
            state
                .failure
                .take()
                .map_or(Ok(()), |it| Err(io::Error::other(it)))
        })
    }

    fn change(&self, change: impl FnOnce(&mut State) -> io::Result<()>) -> Result<(), Error> {
        let mut state = self.state();
        change(&mut state).map_err(|error| cannot_write(&state.destination.name, error))
    }
}

impl State {
    /// Writes the lines that are complete. None ends before `start`.
    fn pass_on(&mut self, start: usize) -> io::Result<()> {
        let last = self.pending[start..].iter().rposition(|&it| it == b'\n');
        let Some(last) = last.filter(|_| !self.is_held) else {
            return Ok(());
        };
        let lines = Vec::from_iter(self.pending.drain(..=start + last));
        let has_begun = std::mem::replace(&mut self.has_begun, true);
        match (self.is_one_line, has_begun) {
            (true, true) => return Err(io::Error::other("it would have a second line")),
            (true, false) => return self.destination.put(&lines),
            (false, false) => self.destination.empty()?,
            (false, true) => {}
        }
        let is_entry = self.destination.real_path().is_some();
        let file = self.destination.reserve()?;
        match is_entry {
            true => append_or_undo(file, &lines),
            false => share(file, &lines),
        }
    }
}

/// The program may write to the same pipe, where only a write of up to `PIPE_BUF` stays in one piece.
fn share(file: &File, mut lines: &[u8]) -> io::Result<()> {
    while !lines.is_empty() {
        let most = &lines[..lines.len().min(libc::PIPE_BUF)];
        let last = most.iter().rposition(|&it| it == b'\n');
        let piece;
        (piece, lines) = lines.split_at(last.map_or(most.len(), |last| last + 1));
        Blocking(file).write_all(piece)?;
    }
    Ok(())
}

/// A full disk takes part of a write.
fn append_or_undo(mut file: &File, lines: &[u8]) -> io::Result<()> {
    let start = file.stream_position()?;
    file.write_all(lines).inspect_err(|_| {
        let taken = file.stream_position().map_or(0, |end| end - start);
        let whole = lines[..taken as usize].iter().rposition(|&it| it == b'\n');
        let end = start + whole.map_or(0, |last| last as u64 + 1);
        let _ = (file.set_len(end), file.seek(io::SeekFrom::Start(end)));
    })
}

impl Write for Sink {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let mut state = self.state();
        let start = state.pending.len();
        if start + bytes.len() > MAX_LINE {
            return Err(io::Error::other("a line is too long"));
        }
        state.pending.extend_from_slice(bytes);
        let passed = state.pass_on(start);
        if let Err(error) = &passed {
            state.failure.get_or_insert_with(|| error.to_string());
        }
        passed.map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl From<File> for Sink {
    fn from(file: File) -> Self {
        Self::lines(file.into())
    }
}
