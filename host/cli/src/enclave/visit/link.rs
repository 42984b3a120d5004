//! The connection to a guest. Each step has a deadline, which a peer cannot put off by sending a byte at a time.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use vmpl_channel::{MAX_PLAIN, PREFIX, Session, frame_len};
use vmpl_evidence::Timed;

pub struct Link {
    stream: TcpStream,
    deadline: Instant,
}

impl Link {
    /// Takes the first of `peers` that accepts.
    pub fn connect(peers: &[SocketAddr], limit: Duration) -> io::Result<Self> {
        let none = Err(ErrorKind::AddrNotAvailable.into());
        let stream = peers.iter().fold(none, |made, peer| {
            made.or_else(|_| TcpStream::connect_timeout(peer, limit))
        })?;
        stream.set_nodelay(true)?;
        let deadline = Instant::now() + limit;
        Ok(Self { stream, deadline })
    }

    /// Sets the time for all that follows.
    pub fn allow(&mut self, limit: Duration) {
        self.deadline = Instant::now() + limit;
    }

    pub fn send_frame(&mut self, frame: &[u8]) -> io::Result<()> {
        self.write_all(frame)
    }

    pub fn receive_body(&mut self) -> io::Result<Vec<u8>> {
        let mut prefix = [0; PREFIX];
        self.read_exact(&mut prefix)?;
        let mut body = vec![0; frame_len(prefix)];
        self.read_exact(&mut body).map(|()| body)
    }

    pub fn stream(&mut self) -> &mut TcpStream {
        &mut self.stream
    }

    fn timed(&self) -> Timed<'_> {
        Timed::new(
            &self.stream,
            self.deadline.saturating_duration_since(Instant::now()),
        )
    }
}

/// The protocol says how long everything is, so the end of the stream is always too early.
fn explain(result: io::Result<usize>) -> io::Result<usize> {
    match result {
        Ok(0) => Err(io::Error::new(
            ErrorKind::UnexpectedEof,
            "it closed the connection",
        )),
        other => other,
    }
}

impl Read for Link {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        explain(self.timed().read(into))
    }
}

impl Write for Link {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        explain(self.timed().write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// A link after its handshake. It is never half closed: the kernel would take that for a visitor that has gone.
pub struct Channel {
    link: Link,
    session: Session,
}

impl Channel {
    pub(super) fn new(link: Link, session: Session) -> Self {
        Self { link, session }
    }

    pub fn allow(&mut self, limit: Duration) {
        self.link.allow(limit);
    }

    pub(super) fn into_parts(self) -> (TcpStream, Session) {
        (self.link.stream, self.session)
    }

    /// In full frames, but for the last.
    pub fn send(&mut self, plain: &[u8]) -> io::Result<()> {
        (plain.chunks(MAX_PLAIN)).try_for_each(|it| self.link.send_frame(&self.session.seal(it)))
    }

    pub fn receive_frame(&mut self) -> Result<Vec<u8>> {
        let plain = self.session.open(&self.link.receive_body()?).ok();
        plain.context("a man in the middle has changed, dropped or replayed a message")
    }

    /// What the other side has sent as [`Self::send`] does.
    pub fn receive(&mut self, len: usize) -> Result<Vec<u8>> {
        let mut whole = Vec::with_capacity(len);
        while whole.len() < len {
            let plain = self.receive_frame()?;
            let due = MAX_PLAIN.min(len - whole.len());
            ensure!(
                plain.len() == due,
                "a frame has {} bytes, and not {due}",
                plain.len()
            );
            whole.extend(plain);
        }
        Ok(whole)
    }
}
