//! The pipes and the pseudo-terminal between the command and the streams to the host.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::fchown;

use rustix::io::{FdFlags, fcntl_setfd};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, InputModes, LocalModes, OutputModes, SpecialCodeIndex};
use vmpl_wire as wire;
use vmpl_wire::plan::{Outputs, Plan, TerminalSettings, Unreadable, User, WindowSize};
use vmpl_wire::streams::Streams;

/// The command's ends.
pub struct Theirs {
    pub stdio: [OwnedFd; 3],
    pub terminal: Option<OwnedFd>,
    /// For the supervisor, which inherits them.
    pub outputs: Option<Outputs<OwnedFd>>,
}

/// Init's ends.
pub struct Ours {
    input: File,
    sources: Vec<(u8, File)>,
    master: Option<File>,
    held_open: Option<OwnedFd>,
}

pub fn create(plan: &Plan, user: &User) -> io::Result<(Ours, Theirs)> {
    let wanted = &plan.stdio;
    let terminal = wanted.terminal.as_ref().map(|it| open_terminal(it, user));
    let (master, slave) = terminal.transpose()?.unzip();
    let terminal_at = |fd: u8| {
        let ends = master.as_ref().zip(slave.as_ref());
        ends.filter(|_| wanted.on_terminal[usize::from(fd)])
    };

    let (stdin, input) = match terminal_at(wire::STDIN) {
        Some((master, slave)) => (slave.try_clone()?, master.try_clone()?),
        None => pipe(user).map(|(reader, writer)| (reader, writer.into()))?,
    };
    let stdin = match plan.unreadable_stdin {
        Some(Unreadable::Directory) => File::open("/")?.into(),
        Some(Unreadable::WriteOnly) => File::options().write(true).open("/dev/null")?.into(),
        None => stdin,
    };
    let mut sources = Vec::new();
    let mut output = |id| match terminal_at(id) {
        Some((_, slave)) => slave.try_clone(),
        None => pipe(user).map(|(reader, writer)| {
            sources.push((id, reader.into()));
            writer
        }),
    };
    let stdout = output(wire::STDOUT)?;
    let stderr = match wanted.merged {
        true => stdout.try_clone()?,
        false => output(wire::STDERR)?,
    };

    if let Some(master) = &master {
        sources.push((wire::SCREEN, master.try_clone()?));
    }
    let held_open = slave.as_ref().map(OwnedFd::try_clone).transpose()?;
    let output = |&id: &u8| {
        let (reader, writer) = pipe(user)?;
        fcntl_setfd(&writer, FdFlags::empty())?;
        sources.push((id, reader.into()));
        io::Result::Ok(writer)
    };
    let outputs = plan
        .confinement
        .as_ref()
        .map(|it| it.outputs.try_map(output))
        .transpose()?;
    let ours = Ours {
        input,
        sources,
        master,
        held_open,
    };
    let theirs = Theirs {
        stdio: [stdin, stdout, stderr],
        terminal: slave,
        outputs,
    };
    Ok((ours, theirs))
}

impl Ours {
    /// Returns the terminal's two ends. The second keeps the screen's stream from ending, since the
    /// command can open the terminal again by name.
    pub fn connect(self, streams: &mut Streams) -> (Option<File>, Option<OwnedFd>) {
        streams.add_sink(wire::STDIN, self.input, |input| {
            // Closing does not end a terminal's input. The first key may only finish a line.
            if let Ok(mut input) = input
                && let Ok(settings) = termios::tcgetattr(&input)
            {
                let _ = input.write_all(&[settings.special_codes[SpecialCodeIndex::VEOF]; 2]);
            }
        });
        for (id, file) in self.sources {
            streams.add_source(id, file);
        }
        (self.master, self.held_open)
    }
}

/// Only the owner of a pipe or terminal can open it again, as `/dev/stdout` does.
fn give(fd: impl AsFd, user: &User) -> io::Result<()> {
    fchown(fd, Some(user.uid), Some(user.gid))
}

fn pipe(user: &User) -> io::Result<(OwnedFd, OwnedFd)> {
    let (reader, writer) = io::pipe()?;
    give(&reader, user)?;
    Ok((reader.into(), writer.into()))
}

fn open_terminal(wanted: &TerminalSettings, user: &User) -> io::Result<(File, OwnedFd)> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = File::from(pty::openpt(flags)?);
    pty::unlockpt(&master)?;
    let slave = pty::ioctl_tiocgptpeer(&master, flags)?;
    give(&slave, user)?;

    let mut settings = termios::tcgetattr(&slave)?;
    settings.input_modes = InputModes::from_bits_retain(wanted.input_modes);
    settings.output_modes = OutputModes::from_bits_retain(wanted.output_modes);
    settings.local_modes = LocalModes::from_bits_retain(wanted.local_modes);
    for (index, code) in wire::plan::SPECIAL_CODES
        .into_iter()
        .zip(wanted.special_codes)
    {
        settings.special_codes[index] = code;
    }
    termios::tcsetattr(&slave, termios::OptionalActions::Now, &settings)?;
    resize(&master, wanted.size)?;
    Ok((master, slave))
}

pub fn resize(terminal: &File, size: WindowSize) -> io::Result<()> {
    let size = termios::Winsize {
        ws_row: size.rows,
        ws_col: size.columns,
        ws_xpixel: size.width,
        ws_ypixel: size.height,
    };
    Ok(termios::tcsetwinsize(terminal, size)?)
}
