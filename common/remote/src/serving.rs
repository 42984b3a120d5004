//! Runs a [`Server`] for a worker's enclave, and finds out when that is gone.
//!
//! The server sends the date every second, and the kernel answers. Only its requests count as signs of life, so
//! neither the worker's Linux nor the network can feign them.

use std::io;
use std::net::TcpStream;
use std::os::fd::{AsFd, OwnedFd, RawFd};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use vmpl_channel::{Session, tunnel};
use vmpl_outside::{Ending, Launch};
use vmpl_server::{Server, Supervisor};

use crate::{Connection, Failure};

pub const SILENCE_LIMIT: Duration = Duration::from_secs(15);
/// The longest wait, after which the date may be due.
const PAUSE: Duration = Duration::from_millis(250);

pub struct Serving {
    pub server: Server,
    connection: Connection,
    /// How long we have waited since the last request. The time in which we were stopped or busy is not the
    /// worker's fault.
    silence: Duration,
}

impl Serving {
    /// `session` is with the attested kernel, at the other end of `stream`. The rest is for [`Server::new`].
    pub fn new(
        stream: TcpStream,
        session: Session,
        launch: Launch,
        streams: Vec<(RawFd, OwnedFd)>,
        supervisor: Box<dyn Supervisor>,
    ) -> io::Result<Self> {
        let connection = Connection::new(stream)?;
        let (sender, receiver) = connection.frames();
        let (sender, receiver) = tunnel::over(session, sender, receiver);
        let (sender, receiver) = (Box::new(sender), Box::new(receiver));
        Ok(Self {
            server: Server::new(sender, receiver, launch, streams, supervisor)?,
            connection,
            silence: Duration::ZERO,
        })
    }

    /// Serves until the program has ended. `tend` gets the server after each round, and whether what
    /// [`Server::also_watch`] was given is readable. [`Server::finish`] is left to the caller.
    pub fn run(&mut self, tend: impl FnMut(&mut Server, bool)) -> Result<Ending, Failure> {
        let result = self.serve(tend);
        self.connection.hang_up();
        result
    }

    fn serve(&mut self, mut tend: impl FnMut(&mut Server, bool)) -> Result<Ending, Failure> {
        loop {
            let obeyed = self.server.obeyed();
            self.connection.receive();
            let has_other = self.server.collect_news(Some(Duration::ZERO));
            self.server.serve()?;
            if let Some(ending) = self.server.ending() {
                return Ok(ending);
            }
            tend(&mut self.server, has_other);
            if self.server.obeyed() > obeyed {
                self.silence = Duration::ZERO;
            } else if self.silence >= SILENCE_LIMIT {
                return Err(Failure::Silent(SILENCE_LIMIT));
            }
            let is_stuck = self.connection.interest().contains(PollFlags::OUT);
            match self.connection.take_failure() {
                Some(failure) => return Err(failure),
                None if is_stuck || !self.server.has_work() => self.wait()?,
                None => {}
            }
        }
    }

    fn wait(&mut self) -> Result<(), Failure> {
        let mut fds = [
            PollFd::from_borrowed_fd(self.connection.as_fd(), self.connection.interest()),
            PollFd::from_borrowed_fd(self.server.news(), PollFlags::IN),
        ];
        let (start, timeout) = (Instant::now(), Timespec::try_from(PAUSE).ok());
        match poll(&mut fds, timeout.as_ref()) {
            Ok(_) | Err(rustix::io::Errno::INTR) => self.silence += start.elapsed().min(PAUSE),
            Err(errno) => return Err(Failure::Lost(errno.into())),
        }
        Ok(())
    }
}
