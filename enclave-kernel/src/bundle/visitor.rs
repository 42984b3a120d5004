//! A connection of an owner's or a client's. Anybody can make one, so each has a deadline.

use vmpl_channel::{Answer, Greeting, MAX_FRAME, PREFIX, Session, frame_len};

use crate::outside::Handle;
use crate::prelude::*;
use crate::time::SECOND;

/// For any step that a visitor has to take, besides the time for its bytes.
const PATIENCE: u64 = 30 * SECOND;
const BYTES_PER_SECOND: u64 = 128 << 10;

/// An error means that it has gone or broken the protocol, and is to be dropped.
pub struct Visitor {
    handle: Rc<Handle>,
    /// `None` while it waits for us.
    pub deadline: Option<u64>,
    session: Option<Session>,
}

impl Visitor {
    pub(super) fn new(handle: Rc<Handle>, now: u64) -> Self {
        Self {
            handle,
            deadline: Some(now + PATIENCE),
            session: None,
        }
    }

    /// Gives it the time to send or take `len` bytes.
    pub fn allow(&mut self, now: u64, len: usize) {
        self.deadline = Some(now + PATIENCE + len as u64 / BYTES_PER_SECOND * SECOND);
    }

    /// Whether it is still worth serving.
    pub fn check(&self, now: u64) -> Result {
        let inbox = self.handle.inbox.borrow();
        let is_out_of_turn = self.deadline.is_none() && !inbox.bytes.is_empty();
        let is_late = self.deadline.is_some_and(|it| it <= now);
        require(
            !(inbox.is_at_end || inbox.has_failed || is_out_of_turn || is_late),
            ECONNRESET,
        )
    }

    /// The body of the next frame, once it has all come.
    pub(super) fn take_frame(&self, limit: usize) -> Result<Option<Vec<u8>>> {
        let mut inbox = self.handle.inbox.borrow_mut();
        let Some(len) = inbox.bytes.first::<PREFIX>().map(frame_len) else {
            return Ok(None);
        };
        require(len <= limit, EMSGSIZE)?;
        let body = (inbox.bytes.len() >= PREFIX + len).then(|| {
            inbox.bytes.take(PREFIX);
            inbox.bytes.take(len)
        });
        drop(inbox);
        Ok(body.inspect(|_| self.handle.consume(PREFIX + len)))
    }

    /// Ends the handshake.
    pub fn answer(&mut self, greeting: Greeting, answer: Answer) -> Result {
        let (session, frame) = greeting.answer(answer);
        self.session = Some(session);
        self.handle.send_bytes(&frame)
    }

    pub fn receive(&mut self) -> Result<Option<Vec<u8>>> {
        let (frame, session) = (self.take_frame(MAX_FRAME - PREFIX)?, self.session.as_mut());
        let opened = frame.map(|it| session.and_then(|session| session.open(&it).ok()));
        opened.map(|it| it.ok_or(EIO)).transpose()
    }

    pub fn can_send(&self) -> bool {
        self.handle.send_room() >= MAX_FRAME
    }

    pub fn send(&mut self, plain: &[u8]) -> Result {
        let session = self.session.as_mut().ok_or(EIO)?;
        self.handle.send_bytes(&session.seal(plain))
    }
}
