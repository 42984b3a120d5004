//! An enclave whose server is on another machine. This process moves frames between the rings and the
//! connection, and can read none of them.

use std::convert::Infallible;
use std::io;
use std::net::TcpStream;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::buffer::spare_capacity;
use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};
use vmpl_abi::enclave::EXIT_DONE;
use vmpl_device::Enclave;
use vmpl_outside::ring::{self, Reader, Writer};
use vmpl_outside::{Ending, Garbled, Receiver, Reply, Sender, ToKernel};
use vmpl_remote::{Connection, PATIENCE};

use crate::carriers::{self, Conclusion, Outside};

/// The handshake's first message, and the first frame that shows that it was no replay.
const OPENING_FRAMES: u64 = 2;
const GARBLED: &str = "a ring is garbled";

struct Relay<N, F> {
    from_kernel: Reader<'static>,
    to_kernel: Writer<'static>,
    epoll: OwnedFd,
    /// Until the kernel is ready.
    next: Option<N>,
    job: Option<Job>,
    /// How much has left the kernel's ring since the kernel was last given reason to look.
    freed: usize,
    /// The kernel has ended the job.
    is_done: bool,
    conclude: F,
}

struct Job {
    connection: Connection,
    sender: Box<dyn Sender + Send>,
    receiver: Box<dyn Receiver + Send>,
    /// For the opening frames.
    deadline: Instant,
    watched: EventFlags,
    /// Frames wait for room in the kernel's ring.
    has_backlog: bool,
}

/// Runs one job in `enclave`, and then exits with the status that `conclude` gives. That learns whether the job
/// has run to its end, or else why not. `next` is called once the monitor vouches for the enclave. It waits for a
/// connection that has had evidence since, and returns that and the key whose turn it is.
pub fn relay(
    enclave: Enclave,
    next: impl FnOnce() -> io::Result<(TcpStream, [u8; 32])> + Send + 'static,
    conclude: impl Fn(Result<(), String>) -> u8 + Send + 'static,
) -> io::Result<Infallible> {
    let mut to_kernel = Writer::new(enclave.rings[1]);
    let work = ToKernel::Reply {
        call: 1,
        result: Ok(Reply::Work),
        has_changed: false,
    };
    let work = postcard::to_stdvec(&work).map_err(io::Error::other)?;
    to_kernel
        .reserve(0)
        .map_err(|_| io::Error::other(GARBLED))?;
    to_kernel.send(&work, 0);
    let relay = Relay {
        from_kernel: Reader::new(enclave.rings[0]),
        to_kernel,
        epoll: epoll::create(epoll::CreateFlags::CLOEXEC)?,
        next: Some(next),
        job: None,
        freed: 0,
        is_done: false,
        conclude,
    };
    carriers::run(enclave, relay)
}

/// Moves payloads for as long as there are any, and room. Returns how many bytes, with one more for each.
fn forward(from: &mut dyn Receiver, to: &mut dyn Sender) -> Result<usize, Garbled> {
    let mut moved = 0;
    while let Some(payload) = from.peek()?.map(|it| it.payload)
        && let Some(room) = to.reserve(payload.len())?
    {
        room.copy_from(payload);
        to.send(&[], payload.len());
        moved += payload.len() + 1;
        from.consume();
    }
    to.flush().map(|_| moved)
}

impl Job {
    fn time_left(&self) -> Option<Duration> {
        let is_opening = self.connection.frames_taken() < OPENING_FRAMES;
        is_opening.then(|| self.deadline.saturating_duration_since(Instant::now()))
    }

    /// Has `epoll` watch for what the connection waits for.
    fn watch(&mut self, epoll: &OwnedFd) -> io::Result<()> {
        let mut wanted = EventFlags::from_bits_truncate(self.connection.interest().bits().into());
        // The kernel does not say when it has made room. This brings a carrier back at its next tick.
        if self.has_backlog {
            wanted |= EventFlags::OUT;
        }
        if std::mem::replace(&mut self.watched, wanted) != wanted {
            epoll::modify(epoll, &self.connection, EventData::new_u64(0), wanted)?;
        }
        Ok(())
    }
}

impl<N: FnOnce() -> io::Result<(TcpStream, [u8; 32])>, F> Relay<N, F> {
    /// Takes what the kernel says before the job: its request for the launch, and then that it is ready.
    fn prepare(&mut self) -> io::Result<()> {
        let garbled = |Garbled| io::Error::other(GARBLED);
        let message = self.from_kernel.peek().map_err(garbled)?;
        let Some(is_ready) = message.map(|it| it.header.is_empty()) else {
            return Ok(());
        };
        self.from_kernel.consume();
        let Some(next) = self.next.take_if(|_| is_ready) else {
            return Ok(());
        };
        let (stream, key) = next()?;
        let room = self.to_kernel.reserve(key.len()).map_err(garbled)?;
        room.ok_or_else(|| garbled(Garbled))?.write(&key);
        self.to_kernel.send(&[], key.len());
        let (connection, watched) = (Connection::new(stream)?, EventFlags::IN);
        epoll::add(&self.epoll, &connection, EventData::new_u64(0), watched)?;
        let ((sender, receiver), deadline) = (connection.frames(), Instant::now() + PATIENCE);
        self.job = Some(Job {
            connection,
            sender,
            receiver,
            deadline,
            watched,
            has_backlog: false,
        });
        Ok(())
    }
}

impl<N, F> Outside for Relay<N, F>
where
    N: FnOnce() -> io::Result<(TcpStream, [u8; 32])> + Send + 'static,
    F: Fn(Result<(), String>) -> u8 + Send + 'static,
{
    const IS_PROMPT: bool = false;

    fn news(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }

    fn collect_news(&mut self, timeout: Option<Duration>) {
        let Some(job) = &self.job else {
            return;
        };
        if timeout != Some(Duration::ZERO) {
            let timeout = timeout.into_iter().chain(job.time_left()).min();
            let (timeout, mut found) = (
                timeout.and_then(|it| Timespec::try_from(it).ok()),
                Vec::with_capacity(1),
            );
            // It fails only if it is interrupted, which is as good as no news.
            let _ = epoll::wait(&self.epoll, spare_capacity(&mut found), timeout.as_ref());
        }
        job.connection.receive();
    }

    fn serve(&mut self) -> Result<bool, String> {
        let Some(job) = &mut self.job else {
            return self.prepare().map(|()| true).map_err(|it| it.to_string());
        };
        self.freed += forward(&mut self.from_kernel, &mut *job.sender).map_err(|_| GARBLED)?;
        let delivered = forward(&mut *job.receiver, &mut self.to_kernel).map_err(|_| GARBLED)?;
        job.has_backlog = job.receiver.peek().is_ok_and(|it| it.is_some());
        job.watch(&self.epoll).map_err(|it| it.to_string())?;
        if let Some(failure) = job.connection.take_failure() {
            return Err(failure.to_string());
        }
        if job.time_left() == Some(Duration::ZERO) {
            return Err(format!(
                "the handshake was not finished within {PATIENCE:?}"
            ));
        }
        // A ring that has refused the kernel a frame has held more than this.
        let has_room = self.freed >= ring::SIZE / 8;
        self.freed *= usize::from(!has_room);
        Ok(has_room || delivered > 0 || job.has_backlog)
    }

    fn follow(&mut self, exit: u32) -> Option<Conclusion> {
        self.is_done = exit == EXIT_DONE;
        // Only the server is told the real one.
        self.is_done
            .then_some(Conclusion::Ended(Ending::Exited(0), None))
    }

    fn has_backlog(&self) -> bool {
        self.job.as_ref().is_some_and(|it| it.has_backlog)
    }

    fn conclude(&mut self, conclusion: Conclusion) -> u8 {
        let mut result = match conclusion {
            _ if self.is_done => Ok(()),
            Conclusion::Ended(..) => Err("its enclave ran out of memory".to_owned()),
            Conclusion::Fooled(reason) | Conclusion::Failed(reason) => Err(reason),
        };
        if let Some(job) = self.job.take() {
            let rest = std::iter::from_fn(|| {
                let frame = self.from_kernel.peek().ok()??.payload.to_vec();
                self.from_kernel.consume();
                Some(frame)
            });
            let closed = job
                .connection
                .close(rest, result.as_ref().err().map(|it| &it[..]));
            result =
                result.and(closed.map_err(|error| format!("the connection was lost: {error}")));
        }
        (self.conclude)(result)
    }
}
