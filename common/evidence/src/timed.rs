//! A connection with a deadline, which the peer cannot put off by sending a byte at a time.

use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags};

/// It changes no setting of the socket, and reads no more than it is asked for.
///
/// What needs no waiting succeeds even after the deadline, so a process that was stopped, as by Ctrl-Z, does not
/// take its own pause for the peer's silence.
pub struct Timed<'a> {
    stream: &'a TcpStream,
    deadline: Instant,
}

impl<'a> Timed<'a> {
    pub fn new(stream: &'a TcpStream, limit: Duration) -> Self {
        let deadline = Instant::now() + limit;
        Self { stream, deadline }
    }

    fn retry(
        &self,
        event: PollFlags,
        mut attempt: impl FnMut() -> Result<usize, Errno>,
    ) -> io::Result<usize> {
        loop {
            match attempt() {
                Err(Errno::AGAIN) => {}
                result => return Ok(result?),
            }
            let left = self.deadline.checked_duration_since(Instant::now());
            let left = Timespec::try_from(left.ok_or(ErrorKind::TimedOut)?).ok();
            match poll(&mut [PollFd::new(self.stream, event)], left.as_ref()) {
                Ok(_) | Err(Errno::INTR) => {}
                Err(errno) => return Err(errno.into()),
            }
        }
    }
}

impl Read for Timed<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let receive = || Ok(net::recv(self.stream, &mut *into, RecvFlags::DONTWAIT)?.0);
        self.retry(PollFlags::IN, receive)
    }
}

impl Write for Timed<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        self.retry(PollFlags::OUT, || net::send(self.stream, bytes, flags))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;
    use std::thread;

    use super::*;

    #[test]
    fn dribbling_puts_off_no_deadline_and_what_has_come_is_read_after_it() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mut peer = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let (stream, _) = listener.accept().unwrap();
        thread::spawn(move || {
            while peer.write_all(&[1]).is_ok() {
                thread::sleep(Duration::from_millis(20));
            }
        });
        let mut timed = Timed::new(&stream, Duration::from_millis(200));
        let error = timed.read_exact(&mut [0; 500]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::TimedOut);
        stream.peek(&mut [0]).unwrap();
        timed.read_exact(&mut [0]).unwrap();
    }
}
