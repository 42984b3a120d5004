//! What `vmpl` and the guest's init say to each other, over one virtio-serial port.
//!
//! A frame is a little-endian `u32` length and that many bytes of postcard. Init says
//! [`ToHost::Hello`], the host answers [`ToGuest::Launch`], and from then on either may speak.

use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::User;

/// Raise it with any change to this file, and only add variants at the end: `--image` can bring the
/// init of any release, and a stored image must keep booting.
pub const VERSION: u32 = 2;

/// How long init or a file server may take to answer after a signal, before the guest is given up.
pub const ANSWER_LIMIT: Duration = Duration::from_secs(10);

/// The most bytes that one message of a stream or of the kernel log carries.
pub const CHUNK: usize = 32 * 1024 - 16;

pub const STDIN: u8 = 0;
pub const STDOUT: u8 = 1;
pub const STDERR: u8 = 2;
/// What the guest's terminal displays.
pub const SCREEN: u8 = 3;
pub const FIRST_OUTPUT: u8 = 4;

/// The addresses that QEMU's user-mode network uses.
pub mod slirp {
    use std::net::Ipv4Addr;

    pub const GUEST: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 15);
    pub const NETMASK: Ipv4Addr = Ipv4Addr::new(255, 255, 255, 0);
    pub const GATEWAY: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 2);
    pub const RESOLVER: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 3);
}

pub const HOSTNAME: &str = "vmpl";

pub trait Message: Serialize + DeserializeOwned {
    const MAX_SIZE: usize;
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum ToHost {
    /// Stays the first variant, so that every version can read it.
    Hello(u32),
    Stream(Packet),
    /// Part of what the kernel logged before its console was turned up.
    KernelLog(#[serde(with = "serde_bytes")] Vec<u8>),
    Started,
    /// The errno of the exec.
    CannotRun(i32),
    /// SIGTSTP has stopped the command.
    Suspended,
    Pong,
    /// Every process is gone and its writes have reached the host. Streams may still be draining.
    Exited(u8),
    Failed(String),
    /// Like `Exited`, for a command that died of SIGINT.
    Interrupted,
    /// Part of a tar archive of the files that the command left in the guest's memory.
    Leftovers(#[serde(with = "serde_bytes")] Vec<u8>),
    /// For want of memory, Linux has killed this many processes.
    OutOfMemory(u32),
}

impl Message for ToHost {
    const MAX_SIZE: usize = CHUNK + 12;
}

#[derive(Debug, Serialize, Deserialize)]
pub enum ToGuest {
    Launch(Box<Launch>),
    Stream(Packet),
    Signal {
        number: i32,
        whole_group: bool,
    },
    Resize(WindowSize),
    Ping,
    /// Comes before `Launch`, from version 2 on.
    UnreadableInput(Unreadable),
}

/// A stdin on which every read fails. The command gets the like, and so the error only if it reads.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Unreadable {
    Directory,
    /// As `nohup` leaves it, or closed.
    WriteOnly,
}

impl Message for ToGuest {
    const MAX_SIZE: usize = 64 << 20;
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Packet {
    Data(u8, #[serde(with = "serde_bytes")] Vec<u8>),
    /// The source has reached its end.
    End(u8),
    /// The sink has written this many more bytes.
    Written(u8, u32),
    /// The sink can write no more.
    Refused(u8),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Launch {
    pub argv: Vec<OsString>,
    pub inner_program: Option<OsString>,
    pub environment: Vec<(OsString, OsString)>,
    pub directory: OsString,
    pub user: User,
    pub home: OsString,
    pub umask: u32,
    /// Parents come first. The virtiofs tag of each is [`tag`] of its index.
    pub mounts: Vec<Mount>,
    /// Absolute paths, parents first.
    pub nodes: Vec<(OsString, Node)>,
    pub outputs: u8,
    pub stdio: Stdio,
    pub network: bool,
    pub kernel_log: bool,
    /// Since the Unix epoch.
    pub now: Duration,
}

pub fn tag(index: usize) -> String {
    format!("share{index}")
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Mount {
    pub path: OsString,
    pub writable: bool,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Node {
    Directory,
    File(#[serde(with = "serde_bytes")] Vec<u8>),
    Link(OsString),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Stdio {
    /// Which of stdin, stdout and stderr are the terminal. The others are pipes.
    pub on_terminal: [bool; 3],
    /// stderr leads where stdout does, so one pipe serves both and keeps their order.
    pub merged: bool,
    pub terminal: Option<TerminalSettings>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct TerminalSettings {
    pub input_modes: u32,
    pub output_modes: u32,
    pub local_modes: u32,
    /// The values of [`SPECIAL_CODES`].
    pub special_codes: [u8; SPECIAL_CODES.len()],
    pub size: WindowSize,
}

pub const SPECIAL_CODES: [rustix::termios::SpecialCodeIndex; 15] = {
    use rustix::termios::SpecialCodeIndex as I;
    [
        I::VINTR,
        I::VQUIT,
        I::VERASE,
        I::VKILL,
        I::VEOF,
        I::VTIME,
        I::VMIN,
        I::VSTART,
        I::VSTOP,
        I::VSUSP,
        I::VEOL,
        I::VREPRINT,
        I::VWERASE,
        I::VLNEXT,
        I::VEOL2,
    ]
};

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct WindowSize {
    pub rows: u16,
    pub columns: u16,
    pub width: u16,
    pub height: u16,
}

/// The sending half of the port. Any thread may use a clone.
#[derive(Clone)]
pub struct Sender(Arc<Mutex<dyn Write + Send>>);

impl Sender {
    pub fn new(port: impl Write + Send + 'static) -> Self {
        Self(Arc::new(Mutex::new(port)))
    }

    /// Blocks while the peer is not reading.
    pub fn send<M: Message>(&self, message: &M) -> io::Result<()> {
        let mut frame = postcard::to_extend(message, vec![0; 4]).map_err(io::Error::other)?;
        let size = checked_size::<M>(frame.len() - 4)? as u32;
        frame[..4].copy_from_slice(&size.to_le_bytes());
        self.0.lock().expect("writer panicked").write_all(&frame)
    }
}

/// Reads one message. A frame that breaks the protocol is an `InvalidData` error.
pub fn receive<M: Message>(port: &mut impl Read) -> io::Result<M> {
    let mut size = [0; 4];
    port.read_exact(&mut size)?;
    let mut frame = vec![0; checked_size::<M>(u32::from_le_bytes(size) as usize)?];
    port.read_exact(&mut frame)?;
    match postcard::take_from_bytes(&frame) {
        Ok((message, [])) => Ok(message),
        _ => Err(violation("a malformed message")),
    }
}

fn checked_size<M: Message>(size: usize) -> io::Result<usize> {
    if size > M::MAX_SIZE {
        return Err(violation(format!("an oversized message ({size} bytes)")));
    }
    Ok(size)
}

pub(super) fn violation(what: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, what.into())
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixStream;

    use proptest::prelude::*;

    use super::*;

    fn framed(body: &[u8]) -> Vec<u8> {
        [&(body.len() as u32).to_le_bytes(), body].concat()
    }

    fn refusal(mut bytes: &[u8]) -> io::ErrorKind {
        receive::<ToHost>(&mut bytes).unwrap_err().kind()
    }

    #[test]
    fn the_largest_chunk_fits_a_frame() {
        let (near, mut far) = UnixStream::pair().unwrap();
        let message = ToHost::Stream(Packet::Data(u8::MAX, vec![0xff; CHUNK]));
        Sender::new(near).send(&message).unwrap();
        assert_eq!(receive::<ToHost>(&mut far).unwrap(), message);
    }

    #[test]
    fn bad_frames_are_refused() {
        use io::ErrorKind::{InvalidData, UnexpectedEof};
        assert_eq!(refusal(&[0xff; 4]), InvalidData, "too long");
        assert_eq!(refusal(&framed(&[])), InvalidData, "empty");
        assert_eq!(refusal(&framed(&[99])), InvalidData, "unknown kind");
        assert_eq!(refusal(&framed(&[0, 1, 0])), InvalidData, "trailing byte");
        let boast = framed(&[2, 0xff, 0xff, 0xff, 0xff, 0x0f]);
        assert_eq!(
            refusal(&boast),
            InvalidData,
            "inner length beyond the frame"
        );
        assert_eq!(refusal(&framed(&[0, 1])[..5]), UnexpectedEof);
    }

    proptest! {
        #[test]
        fn any_frame_is_consumed_whole(body in prop::collection::vec(0..12u8, 0..8)) {
            let bytes = framed(&body);
            let mut rest = &bytes[..];
            let _ = receive::<ToHost>(&mut rest);
            prop_assert!(rest.is_empty());
        }
    }
}
