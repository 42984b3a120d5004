//! Frames over TCP, with bounded buffers. Nothing here waits.
//!
//! An empty frame is followed by a complaint of the worker's Linux, in clear, and ends the job.

use std::io::{self, ErrorKind};
use std::net::{Shutdown, TcpStream};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use rustix::buffer::spare_capacity;
use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags, sockopt};
use vmpl_channel::{MAX_FRAME, PREFIX, frame_len};
use vmpl_outside::{Garbled, Message, Receiver, Sender};
use vmpl_shared::Bytes;

/// A worker gives up on a machine that has acknowledged nothing for so long.
pub const PATIENCE: Duration = Duration::from_secs(30);
/// It is not worth holding up the next job for.
const COMPLAINT_PATIENCE: Duration = Duration::from_secs(2);
/// In each direction.
const BUFFER: usize = 4 * MAX_FRAME;
const MAX_COMPLAINT: usize = 512;

/// Why a job has ended before its program did.
#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("the other side closed the connection")]
    Closed,
    #[error("the connection was lost: {0}")]
    Lost(io::Error),
    #[error("nothing has come for {0:?}: the link is down, or the worker has stalled")]
    Silent(Duration),
    /// Anyone on the way may have written it.
    #[error("the worker gave up, and says (unverified): {0}")]
    Complaint(String),
    #[error(transparent)]
    Breach(#[from] vmpl_server::Breach),
}

/// Has Linux find out within [`PATIENCE`] that the peer's machine is gone. A process that is only stopped, as by
/// Ctrl-Z, keeps its connection.
pub fn keep_alive(socket: impl AsFd) -> io::Result<()> {
    sockopt::set_socket_keepalive(&socket, true)?;
    sockopt::set_tcp_keepidle(&socket, PATIENCE / 6)?;
    sockopt::set_tcp_keepintvl(&socket, PATIENCE / 6)?;
    Ok(sockopt::set_tcp_user_timeout(
        &socket,
        // Linux's timers fire late.
        (PATIENCE * 5 / 6).as_millis() as u32,
    )?)
}

#[derive(Clone)]
pub struct Connection(Arc<(TcpStream, Mutex<Buffers>)>);

#[derive(Default)]
struct Buffers {
    unsent: Vec<u8>,
    /// From `start` on.
    received: Vec<u8>,
    start: usize,
    frames_taken: u64,
    /// Once `received` is used up, this is why no more comes.
    end: Option<Failure>,
}

impl Buffers {
    /// The body of the frame at `start`, if all of it has come.
    fn body_at(&self, start: usize) -> Option<&[u8]> {
        let (prefix, rest) = self.received[start..].split_first_chunk()?;
        rest.get(..frame_len(*prefix))
    }

    fn push(&mut self, body: &[u8]) {
        self.unsent.extend((body.len() as u16).to_le_bytes());
        self.unsent.extend(body);
    }
}

impl Connection {
    pub fn new(stream: TcpStream) -> io::Result<Self> {
        stream.set_nonblocking(true)?;
        stream.set_nodelay(true)?;
        Ok(Self(Arc::new((stream, Mutex::default()))))
    }

    fn buffers(&self) -> MutexGuard<'_, Buffers> {
        self.0.1.lock().expect("a panic ends the process")
    }

    /// A transport whose payloads are the bodies of frames. It needs calls of [`Self::receive`].
    pub fn frames(&self) -> (Box<dyn Sender + Send>, Box<dyn Receiver + Send>) {
        let sender = Frames(self.clone(), vec![0; MAX_FRAME - PREFIX]);
        (Box::new(sender), Box::new(Frames(self.clone(), Vec::new())))
    }

    /// What there is reason to wait for.
    pub fn interest(&self) -> PollFlags {
        let (it, mut flags) = (self.buffers(), PollFlags::empty());
        let has_room = it.received.len() - it.start < BUFFER;
        flags.set(PollFlags::IN, has_room && it.end.is_none());
        flags.set(PollFlags::OUT, !it.unsent.is_empty());
        flags
    }

    /// Takes in one batch of what has come, so that a flood delays nothing else.
    pub fn receive(&self) {
        let it = &mut *self.buffers();
        if it.received.len() - it.start >= BUFFER || it.end.is_some() {
            return;
        }
        it.received.drain(..std::mem::take(&mut it.start));
        it.received.reserve_exact(2 * BUFFER - it.received.len());
        it.end = match net::recv(self, spare_capacity(&mut it.received), RecvFlags::empty()) {
            Ok((0, _)) => Some(Failure::Closed),
            Ok(_) | Err(Errno::AGAIN | Errno::INTR) => None,
            Err(errno) => Some(Failure::Lost(errno.into())),
        };
    }

    /// Returns whether nothing is left to send.
    pub fn transmit(&self) -> bool {
        let it = &mut *self.buffers();
        if !it.unsent.is_empty() {
            match net::send(self, &it.unsent, SendFlags::NOSIGNAL) {
                Ok(len) => drop(it.unsent.drain(..len)),
                Err(Errno::AGAIN | Errno::INTR) => {}
                // What the peer sent before it went can still be read, and the end follows that.
                Err(Errno::PIPE | Errno::CONNRESET) => it.unsent.clear(),
                Err(errno) => (it.end, it.unsent) = (Some(Failure::Lost(errno.into())), Vec::new()),
            }
        }
        it.unsent.is_empty()
    }

    pub fn frames_taken(&self) -> u64 {
        self.buffers().frames_taken
    }

    /// Lets the worker go on to its next job.
    pub fn hang_up(&self) {
        // It fails if the connection is gone already.
        let _ = self.0.0.shutdown(Shutdown::Both);
    }

    /// Why no other frame will come, if that is so.
    pub fn take_failure(&self) -> Option<Failure> {
        let it = &mut *self.buffers();
        match it
            .body_at(it.start)
            .map(|body| (body, it.body_at(it.start + PREFIX)))
        {
            Some(([_, ..], _)) => None,
            Some((_, Some(text))) => {
                let text = String::from_utf8_lossy(&text[..text.len().min(MAX_COMPLAINT)]);
                Some(Failure::Complaint(text.into()))
            }
            _ => it.end.take(),
        }
    }

    /// For the worker: sends what is left, the `last` frames and `complaint`, and waits for the other side to close. To close
    /// first, with bytes unread, would be a reset, which could overtake the last frames.
    pub fn close(
        self,
        last: impl Iterator<Item = Vec<u8>>,
        complaint: Option<&str>,
    ) -> io::Result<()> {
        let (mut stream, mut it) = (&self.0.0, self.buffers());
        last.for_each(|body| it.push(&body));
        if let Some(text) = complaint {
            it.push(&[]);
            it.push(&text.as_bytes()[..text.floor_char_boundary(MAX_COMPLAINT)]);
        }
        stream.set_nonblocking(false)?;
        let patience = complaint.map_or(PATIENCE, |_| COMPLAINT_PATIENCE);
        stream.set_write_timeout(Some(patience))?;
        stream.set_read_timeout(Some(patience))?;
        io::Write::write_all(&mut stream, &it.unsent)?;
        stream.shutdown(Shutdown::Write)?;
        let deadline = Instant::now() + patience;
        while io::Read::read(&mut stream, &mut [0; 4096])? > 0 {
            if Instant::now() > deadline {
                return Err(ErrorKind::TimedOut.into());
            }
        }
        Ok(())
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.0.as_fd()
    }
}

/// With room for one body.
struct Frames(Connection, Vec<u8>);

impl Sender for Frames {
    fn reserve(&mut self, len: usize) -> Result<Option<&Bytes>, Garbled> {
        let is_full = || self.0.buffers().unsent.len() >= BUFFER;
        if is_full() && !self.0.transmit() && is_full() {
            return Ok(None);
        }
        Ok(Some(Bytes::from_mut(self.1.get_mut(..len).ok_or(Garbled)?)))
    }

    fn send(&mut self, _: &[u8], len: usize) {
        self.0.buffers().push(&self.1[..len]);
    }

    fn flush(&mut self) -> Result<bool, Garbled> {
        Ok(self.0.transmit())
    }
}

impl Receiver for Frames {
    fn peek(&mut self) -> Result<Option<Message<'_>>, Garbled> {
        let it = self.0.buffers();
        let Some(body @ [_, ..]) = it.body_at(it.start) else {
            return Ok(None);
        };
        body.clone_into(&mut self.1);
        let payload = Bytes::from_mut(&mut self.1);
        let header = payload.part(..0);
        Ok(Some(Message { header, payload }))
    }

    fn consume(&mut self) {
        let mut it = self.0.buffers();
        it.start += PREFIX + self.1.len();
        it.frames_taken += 1;
    }
}
