//! Whatever can make a reader or a writer wait: sockets, pipes and terminals.
//!
//! What cannot be written at once is queued, up to the send window. Readiness is edge-triggered, so an
//! idle channel costs nothing.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, Result};
use rustix::net::{self, Shutdown};
use rustix::pipe::{self, PipeFlags, SpliceFlags};
use vmpl_outside::{Event, HandleId, News, SEND_WINDOW, ToKernel};
use vmpl_shared::Bytes;

use crate::handles::Handles;
use crate::limits::MAX_QUEUED;
use crate::sockets::Socket;
use crate::{Breach, Outbox, errno, raw};

/// In place of a handle: the descriptor that the caller has us watch too.
const OTHER: u64 = 0;
/// The same, for the watcher of a worker's files.
const WATCHER: u64 = u64::MAX;
const CHUNK: usize = 64 << 10;
/// At the end, a socket's peer that takes nothing for this long gets no more.
const LINGER: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Channel {
    /// `None` for a stream, which is read only on demand.
    pub socket: Option<Socket>,
    pub is_registered: bool,
    /// The kernel waits to hear that the stream is readable.
    is_watched: bool,
    output: VecDeque<u8>,
    /// How much has left the queue that the kernel has not been told of.
    sent: usize,
    /// Nothing more can be written.
    pub is_broken: bool,
    /// What is to happen when the queue is empty.
    pub shuts_down: bool,
    closes: bool,
}

impl Channel {
    pub fn stream() -> Self {
        Self::default()
    }

    pub fn of(socket: Socket) -> Self {
        Self {
            socket: Some(socket),
            ..Self::default()
        }
    }
}

fn is_readable(fd: BorrowedFd) -> bool {
    poll(
        &mut [PollFd::new(&fd, PollFlags::IN)],
        Some(&Timespec::default()),
    ) != Ok(0)
}

/// Writes what it can without waiting.
fn write_some(fd: BorrowedFd, bytes: &Bytes, is_ours: bool) -> Result<usize> {
    // An inherited descriptor may block, and its flags are not ours to change. A terminal does not know
    // the flag, and holds us up only as long as its user wants.
    let written = match raw::write(fd, bytes, None, if is_ours { 0 } else { libc::RWF_NOWAIT }) {
        Err(Errno::OPNOTSUPP) => raw::write(fd, bytes, None, 0),
        written => written,
    };
    written.or_else(|error| {
        matches!(error, Errno::AGAIN | Errno::INTR)
            .then_some(0)
            .ok_or(error)
    })
}

impl Handles {
    pub fn channel(&mut self, id: HandleId) -> Result<(BorrowedFd<'_>, &mut Channel)> {
        let handle = self.get(id)?;
        Ok((
            handle.fd.as_fd(),
            handle.channel.as_mut().ok_or(Errno::BADF)?,
        ))
    }

    pub fn register(&mut self, id: HandleId) -> Result<()> {
        let handle = self.all.get_mut(&id).ok_or(Errno::BADF)?;
        if let Some(channel) = handle.channel.as_mut().filter(|it| !it.is_registered) {
            let flags = EventFlags::IN | EventFlags::OUT | EventFlags::RDHUP | EventFlags::ET;
            epoll::add(&self.epoll, &handle.fd, EventData::new_u64(id.0), flags)?;
            channel.is_registered = true;
        }
        Ok(())
    }

    pub fn also_watch(&self, other: BorrowedFd) -> Result<()> {
        epoll::add(
            &self.epoll,
            other,
            EventData::new_u64(OTHER),
            EventFlags::IN,
        )
    }

    pub fn watch_files(&self, watcher: BorrowedFd) -> Result<()> {
        let data = EventData::new_u64(WATCHER);
        epoll::add(&self.epoll, watcher, data, EventFlags::IN)
    }

    pub fn await_input(&mut self, id: HandleId) {
        // What epoll refuses never makes anyone wait.
        let _ = self
            .register(id)
            .and_then(|()| self.channel(id).map(|it| it.1.is_watched = true));
    }

    pub fn watch(&mut self, id: HandleId) -> Result<()> {
        self.check_keyboard(id)?;
        if self.channel(id).is_ok_and(|(fd, _)| !is_readable(fd)) {
            self.await_input(id);
            return Err(Errno::AGAIN);
        }
        Ok(())
    }

    pub fn await_writer(&mut self, id: HandleId) -> Result<()> {
        let (fd, _) = self.channel(id)?;
        // It takes nothing out, and finds the end only where there is no writer.
        let scratch = pipe::pipe_with(PipeFlags::CLOEXEC)?;
        let has_writer = pipe::tee(fd, &scratch.1, 1, SpliceFlags::NONBLOCK) != Ok(0);
        (has_writer || is_readable(fd))
            .then_some(())
            .ok_or(Errno::AGAIN)
    }

    pub fn send(&mut self, id: HandleId, bytes: &Bytes) -> std::result::Result<(), Breach> {
        let (fd, channel) = self.channel(id).expect("the caller has checked");
        if channel.output.len() + bytes.len() > SEND_WINDOW {
            return Err(Breach("it wrote more than the window allows"));
        }
        let written = match channel.is_broken {
            true => Ok(bytes.len()),
            false if channel.output.is_empty() => write_some(fd, bytes, channel.socket.is_some()),
            false => Ok(0),
        };
        let written = written.and_then(|len| self.enqueue(id, bytes.part(len..)).map(|()| len));
        // What is dropped must open the window again, like the rest of the queue.
        if let (Err(_), Ok((_, channel))) = (written, self.channel(id)) {
            channel.sent += bytes.len();
        }
        self.after_write(id, written);
        Ok(())
    }

    fn enqueue(&mut self, id: HandleId, bytes: &Bytes) -> Result<()> {
        let output = &self.channel(id)?.1.output;
        if output.len() + bytes.len() > output.capacity() && self.namespace.is_some() {
            let channels = self.all.values().filter_map(|it| it.channel.as_ref());
            let held: usize = channels.map(|it| it.output.capacity()).sum();
            // A queue doubles when it grows.
            (held + 2 * SEND_WINDOW <= MAX_QUEUED)
                .then_some(())
                .ok_or(Errno::NOBUFS)?;
        }
        self.channel(id)?.1.output.extend(bytes.to_vec());
        Ok(())
    }

    /// Writes what is queued, as far as it can.
    pub fn drain(&mut self, id: HandleId) {
        while let Ok((fd, channel)) = self.channel(id) {
            let queued = Bytes::from_mut(channel.output.as_mut_slices().0);
            let written = if queued.is_empty() {
                Ok(0)
            } else {
                write_some(fd, queued, channel.socket.is_some())
            };
            channel.output.drain(..written.unwrap_or(0));
            self.after_write(id, written);
            if !written.is_ok_and(|it| it > 0) {
                return;
            }
        }
    }

    fn after_write(&mut self, id: HandleId, written: Result<usize>) {
        let is_bounded = self.namespace.is_some();
        let Ok((fd, channel)) = self.channel(id) else {
            return;
        };
        if is_bounded && channel.output.is_empty() {
            channel.output.shrink_to_fit();
        }
        channel.sent += written.unwrap_or_else(|_| std::mem::take(&mut channel.output).len());
        let (is_socket, is_empty, closes) = (
            channel.socket.is_some(),
            channel.output.is_empty(),
            channel.closes,
        );
        channel.is_broken |= written.is_err_and(|it| is_socket || it == Errno::PIPE);
        if is_empty && std::mem::take(&mut channel.shuts_down) {
            // It fails if the connection is gone, which the reading side reports.
            let _ = net::shutdown(fd, Shutdown::Write);
        }
        if channel.sent >= SEND_WINDOW / 4 {
            let sent = News::Sent(std::mem::take(&mut channel.sent));
            self.events.push_back(Event::Handle(id, sent));
        }
        match written {
            // A reader that has left has not lost anything that it wanted.
            Err(error) if is_socket || error == Errno::PIPE => self
                .events
                .push_back(Event::Handle(id, News::Failed(errno(error)))),
            Err(error) => self.note_failure(id, error),
            Ok(_) => {}
        }
        if !is_empty {
            let _ = self
                .register(id)
                .inspect_err(|&error| self.note_failure(id, error));
        } else if closes {
            self.remove(id);
        }
    }

    pub fn close(&mut self, id: HandleId, reset: bool) -> Result<()> {
        match self.channel(id) {
            Ok((
                fd,
                Channel {
                    socket: Some(_), ..
                },
            )) if reset => drop(net::sockopt::set_socket_linger(fd, Some(Duration::ZERO))),
            Ok((_, channel)) if !channel.output.is_empty() => {
                channel.closes = true;
                return Ok(());
            }
            _ => {}
        }
        self.remove(id);
        Ok(())
    }

    /// Returns whether the caller's own descriptor is readable.
    pub fn collect_news(&mut self, timeout: Option<Duration>) -> bool {
        let (mut found, timeout) = (
            Vec::with_capacity(256),
            timeout.and_then(|it| Timespec::try_from(it).ok()),
        );
        // It fails only if it is interrupted, which is as good as no news.
        let _ = epoll::wait(&self.epoll, spare_capacity(&mut found), timeout.as_ref());
        for event in &found {
            let (id, flags) = (HandleId(event.data.u64()), event.flags);
            if let Some(namespace) = self.namespace.as_mut().filter(|_| id.0 == WATCHER) {
                namespace.watcher.drain();
            }
            self.drain(id);
            match self.channel(id) {
                Ok((
                    _,
                    Channel {
                        socket: Some(socket),
                        closes: false,
                        ..
                    },
                )) => {
                    let is_new = socket.note(flags);
                    self.active.extend(is_new.then_some(id));
                }
                Ok((fd, channel)) if channel.is_watched && is_readable(fd) => {
                    channel.is_watched = false;
                    self.events.push_back(Event::Handle(id, News::Readable));
                }
                _ => {}
            }
        }
        found.iter().any(|event| event.data.u64() == OTHER)
    }

    pub fn has_backlog(&self) -> bool {
        !self.events.is_empty()
            || !self.visitors.is_empty()
            || !self.active.is_empty()
            || self
                .namespace
                .as_ref()
                .is_some_and(|it| it.watcher.has_news())
    }

    /// Whether the kernel must now be told that someone else has changed a watched file.
    pub fn take_change(&mut self) -> bool {
        self.namespace.as_mut().is_some_and(|it| {
            it.watcher.drain();
            it.watcher.take_news()
        })
    }

    pub fn send_news(&mut self, outbox: &mut Outbox) -> std::result::Result<(), Breach> {
        while outbox.send_held()?
            && self.has_backlog()
            && let Some(room) = outbox.sender.reserve(CHUNK)?
        {
            let next = match self.events.pop_front().or_else(|| self.admit()) {
                Some(event) => Some((event, 0)),
                None => self.take_in(room),
            };
            // Only now, since what has been taken in may be the effect of a change.
            if self.take_change() {
                outbox.held = next.map(|(event, len)| (event, room.part(..len).to_vec()));
                outbox.send(&ToKernel::Event(Event::Changed), 0);
            } else if let Some((event, len)) = next {
                outbox.send(&ToKernel::Event(event), len);
            }
        }
        Ok(())
    }

    /// How much is queued for the channels that we wait for as long as it takes, or else for the others: sockets,
    /// and the FIFOs and devices that a worker has opened, which may have no reader but itself.
    fn queued(&self, is_awaited: bool) -> usize {
        let lens = self.all.iter().filter_map(|(&id, handle)| {
            let channel = handle.channel.as_ref()?;
            let is_opened = self.namespace.as_ref().is_some_and(|it| it.has_opened(id));
            (is_awaited != (channel.socket.is_some() || is_opened)).then_some(channel.output.len())
        });
        lens.sum()
    }

    pub fn finish(&mut self) -> Result<()> {
        let mut progress = (self.queued(false), Instant::now());
        while self.queued(true) > 0 || progress.0 > 0 && progress.1.elapsed() < LINGER {
            self.collect_news(Some(LINGER));
            if self.queued(false) < progress.0 {
                progress = (self.queued(false), Instant::now());
            }
        }
        let mut channels = self.all.values().filter_map(|it| it.channel.as_ref());
        if channels.any(|it| it.socket.is_none() && !it.output.is_empty()) {
            self.lost_write.get_or_insert(Errno::TIMEDOUT);
        }
        Vec::from_iter(self.all.keys().copied())
            .into_iter()
            .for_each(|id| self.remove(id));
        self.lost_write.map_or(Ok(()), Err)
    }
}
