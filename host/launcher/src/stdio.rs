//! Takes over this process's standard streams for the command in the guest.

use std::fs::File;
use std::io::{self, IsTerminal, Read};
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::Duration;

use rustix::event::PollFlags;
use rustix::fs::OFlags;
use rustix::stdio;
use vmpl_files::blocking::wait_for;
use vmpl_wire::plan::Unreadable;
use vmpl_wire::{self as wire, SCREEN, STDERR, STDOUT};

use super::link::Event;
use super::terminal::{Key, Terminal, in_background};

const FOREGROUND_POLL: Duration = Duration::from_millis(100);

pub struct Stdio {
    pub input: File,
    pub unreadable: Option<Unreadable>,
    /// Each with the stream that feeds it.
    pub outputs: Vec<(u8, File)>,
    pub terminal: Option<Terminal>,
}

impl Stdio {
    /// Returns the streams, and what init must set up to match them.
    pub fn take() -> io::Result<(Self, wire::plan::Stdio)> {
        let [input, output, errors] = [stdio::stdin(), stdio::stdout(), stdio::stderr()]
            .map(|fd| fd.try_clone_to_owned().map(File::from));
        let files = [input?, output?, errors?];
        // With the copies as our only hold on them, the command's close is seen outside at once.
        let null = File::options().read(true).write(true).open("/dev/null")?;
        stdio::dup2_stdin(&null)?;
        stdio::dup2_stdout(&null)?;

        let [input, output, errors] = &files;
        let device = [output, errors, input]
            .into_iter()
            .find(|f| f.is_terminal());
        let on_terminal = files.each_ref().map(|file| {
            device.is_some_and(|device| file.is_terminal() && same_terminal(file, device))
        });
        let terminal = device
            .map(|device| Terminal::new(device.try_clone()?, on_terminal[0] && on_terminal[1]))
            .transpose()?;
        let merged = same_file(output, errors);

        let [input, output, errors] = files;
        let mut outputs = Vec::new();
        if !on_terminal[1] {
            outputs.push((STDOUT, output));
        }
        if !on_terminal[2] && !merged {
            outputs.push((STDERR, errors));
        }
        if let Some(terminal) = &terminal {
            outputs.push((SCREEN, terminal.screen()?));
        }
        let plan = wire::plan::Stdio {
            on_terminal,
            merged,
            terminal: terminal.as_ref().map(Terminal::guest_settings),
        };
        let stdio = Self {
            unreadable: unreadable(&input)?,
            input,
            outputs,
            terminal,
        };
        Ok((stdio, plan))
    }
}

fn unreadable(input: &File) -> io::Result<Option<Unreadable>> {
    let flags = rustix::fs::fcntl_getfl(input)?;
    Ok(
        if flags & OFlags::RWMODE == OFlags::WRONLY || vmpl_process::inherited::stdin_was_closed() {
            Some(Unreadable::WriteOnly)
        } else {
            input.metadata()?.is_dir().then_some(Unreadable::Directory)
        },
    )
}

fn same_file(a: &File, b: &File) -> bool {
    let identity = |file: &File| file.metadata().ok().map(|meta| (meta.dev(), meta.ino()));
    identity(a) == identity(b)
}

/// `/dev/tty` is another file than the terminal that it stands for.
fn same_terminal(a: &File, b: &File) -> bool {
    let is_ours = |file| rustix::termios::tcgetsid(file).is_ok();
    same_file(a, b) || is_ours(a) && is_ours(b)
}

/// Reads stdin as if it were blocking and we were in the foreground, and reports special keys.
pub struct Input<F> {
    pub file: File,
    /// Nothing is read before it is set.
    pub gate: Arc<OnceLock<()>>,
    pub keys: Vec<(u8, Key)>,
    pub notify: F,
}

impl<F: Fn(Event)> Read for Input<F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.gate.wait();
        let is_terminal = self.file.is_terminal();
        let size = loop {
            match self.file.read(buffer) {
                Ok(size) => break size,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    wait_for(&self.file, PollFlags::IN)?;
                }
                Err(_) if in_background(&self.file) => thread::sleep(FOREGROUND_POLL),
                // It has hung up, which ends the input of a local command too.
                Err(_) if is_terminal => break 0,
                Err(error) => {
                    // A pipe carries no error, and the command must not take this for the end.
                    (self.notify)(Event::InputFailed(error));
                    loop {
                        thread::park();
                    }
                }
            }
        };
        for (byte, key) in &self.keys {
            if buffer[..size].contains(byte) {
                (self.notify)(Event::Key(*key));
            }
        }
        Ok(size)
    }
}
