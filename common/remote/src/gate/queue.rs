//! Who runs and who waits. Nothing here waits for a client, so one lock can cover it all.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use vmpl_channel::Session;
use vmpl_evidence::Timed;

use super::{NOTICE_INTERVAL, Notice};

pub struct Client {
    pub stream: TcpStream,
    pub key: [u8; 32],
    pub session: Session,
    /// When it is next told of its position.
    pub due: Instant,
}

impl Client {
    /// It fails for a client that has left thousands of notices unread.
    pub fn tell(&mut self, notice: &Notice) -> io::Result<()> {
        let plain = postcard::to_stdvec(notice).expect("it is plain data");
        Timed::new(&self.stream, Duration::ZERO).write_all(&self.session.seal(&plain))
    }
}

#[derive(Default)]
pub struct Queue {
    waiting: VecDeque<Client>,
    /// The connection of the client whose turn it is.
    running: Option<TcpStream>,
}

/// Whether one of `events` has come, or an error.
fn has(stream: &TcpStream, events: PollFlags) -> bool {
    let now = Timespec::default();
    poll(&mut [PollFd::new(stream, events)], Some(&now)) == Ok(1)
}

impl Queue {
    /// A job counts only until its client closes, though its enclave lasts a moment longer. So a user's next job
    /// never finds the last one ahead of it.
    fn running(&self) -> usize {
        let is_open = |it: &&TcpStream| !has(it, PollFlags::RDHUP);
        self.running.iter().filter(is_open).count()
    }

    /// A client that waits has nothing to say, so whatever comes from it is its end.
    fn drop_the_gone(&mut self) {
        self.waiting.retain(|it| !has(&it.stream, PollFlags::IN));
    }

    /// How many jobs a new client would have ahead.
    pub fn count(&mut self) -> usize {
        self.drop_the_gone();
        self.running() + self.waiting.len()
    }

    pub fn has_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }

    pub fn join(&mut self, client: Client) {
        self.waiting.push_back(client);
    }

    /// Tells those that are due how many jobs they have ahead.
    pub fn tell_positions(&mut self) {
        self.drop_the_gone();
        let (mut ahead, now) = (self.running() as u32, Instant::now());
        self.waiting.retain_mut(|client| {
            let mut stays = true;
            if client.due <= now {
                client.due = now + NOTICE_INTERVAL;
                stays = client.tell(&Notice::Waiting { ahead }).is_ok();
            }
            ahead += u32::from(stays);
            stays
        });
    }

    pub fn start_turn(&mut self) -> Option<Client> {
        self.drop_the_gone();
        let client = self.waiting.pop_front()?;
        self.running = Some(client.stream.try_clone().ok()?);
        Some(client)
    }

    pub fn end_turn(&mut self) {
        self.running = None;
    }
}
