//! An open file or socket of the server's, and what has been heard of it.

use linux_raw_sys::general::{POLLERR, POLLIN, POLLOUT, POLLRDHUP};
use vmpl_outside::{
    Ancillary, Attributes, CONNECTION_COST, DATAGRAM_COST, Durability, Endpoint, HandleId,
    MAX_ANCILLARY, MAX_PAYLOAD, News, Position, RECEIVE_WINDOW, Request, SEND_WINDOW,
};

use super::Link;
use crate::file::ByteQueue;
use crate::prelude::*;

/// Dropping it closes it.
pub struct Handle {
    pub id: HandleId,
    pub link: Rc<Link>,
    pub queue: WaitQueue,
    pub inbox: RefCell<Inbox>,
    /// Why something has failed that the program was not waiting for.
    pub error: Cell<Option<Errno>>,
    /// Whether a write has been posted since the last flush.
    has_written: Cell<bool>,
    /// How much of the send window is in use.
    in_flight: Cell<usize>,
}

#[derive(Default)]
pub struct Inbox {
    pub bytes: ByteQueue,
    pub datagrams: VecDeque<Datagram>,
    pub connections: VecDeque<Connection>,
    pub is_at_end: bool,
    pub has_failed: bool,
    pub is_readable: bool,
    pub is_watched: bool,
    /// How the last attempt to connect has ended.
    pub is_connected: Option<bool>,
    /// How much of the receive window is in use, and how much of that the program has taken.
    received: usize,
    consumed: usize,
}

pub struct Datagram {
    pub data: Vec<u8>,
    pub from: Endpoint,
    pub ancillary: Vec<Ancillary>,
}

pub struct Connection {
    pub handle: Rc<Handle>,
    pub local: Endpoint,
    pub peer: Endpoint,
}

impl Link {
    /// Takes charge of a handle that the server has just given.
    pub fn adopt(self: &Rc<Self>, id: HandleId) -> Rc<Handle> {
        let handle = Rc::new(Handle {
            id,
            link: self.clone(),
            queue: WaitQueue::default(),
            inbox: RefCell::default(),
            error: Cell::new(None),
            has_written: Cell::new(false),
            in_flight: Cell::new(0),
        });
        self.handles.borrow_mut().insert(id, Rc::downgrade(&handle));
        handle
    }

    /// The next of those that the enclave was launched with.
    pub fn adopt_inherited(self: &Rc<Self>) -> Rc<Handle> {
        self.newest_handle
            .update(|HandleId(id)| HandleId(id.saturating_add(1)));
        self.adopt(self.newest_handle.get())
    }
}

impl Handle {
    pub fn write(&self, at: Position, pieces: &[crate::memory::Piece]) -> Result {
        self.has_written.set(true);
        self.link.write(self.id, at, pieces)
    }

    /// Waits for the posted writes, and returns the error of any that has failed.
    pub fn flush(&self, durability: Durability) -> Result {
        self.flush_and_look(durability).map(drop)
    }

    /// The same, with what the server then says of a watched file.
    pub fn flush_and_look(&self, durability: Durability) -> Result<Option<Attributes>> {
        if !self.has_written.take() && durability == Durability::None {
            return Ok(None);
        }
        let handle = self.id;
        self.link
            .order_on_file(Request::Flush { handle, durability })
    }

    pub fn send_room(&self) -> usize {
        SEND_WINDOW - self.in_flight.get()
    }

    /// Posts as much of `from` as the send window takes.
    pub fn send(&self, from: &mut Buffer) -> Result {
        self.link.check_not_severed()?;
        while from.left() > 0 {
            // A small write to a pipe must not be split.
            require(self.send_room() >= from.left().min(PAGE as usize), EAGAIN)?;
            let pieces = from.pin(self.send_room().min(MAX_PAYLOAD))?;
            self.in_flight
                .update(|it| it + pieces.iter().map(|piece| piece.len()).sum::<usize>());
            self.write(Position::Stream, &pieces)?;
        }
        Ok(())
    }

    /// Posts all of `bytes`, or none.
    pub fn send_bytes(&self, bytes: &[u8]) -> Result {
        require(bytes.len() <= self.send_room().min(MAX_PAYLOAD), ENOBUFS)?;
        self.in_flight.update(|it| it + bytes.len());
        let (handle, at) = (self.id, Position::Stream);
        self.link.post_with(Request::Write { handle, at }, bytes);
        Ok(())
    }

    pub fn can_send(&self) -> bool {
        self.send_room() >= SEND_WINDOW / 4
    }

    /// The program has taken this much of the receive window out of the inbox.
    pub fn consume(&self, amount: usize) {
        let mut inbox = self.inbox.borrow_mut();
        inbox.consumed += amount;
        if inbox.consumed >= RECEIVE_WINDOW / 4 {
            let (handle, amount) = (self.id, core::mem::take(&mut inbox.consumed));
            inbox.received -= amount;
            self.link.post(Request::Consumed { handle, amount });
        }
    }

    pub(super) fn hear(&self, news: News, payload: Vec<u8>) -> Result {
        let (link, mut inbox) = (&self.link, self.inbox.borrow_mut());
        let mut events = POLLIN;
        match news {
            News::Data => {
                link.believe(!inbox.is_at_end, "data came after the end of a stream")?;
                inbox.received += payload.len();
                inbox.bytes.push(payload);
            }
            News::End => (inbox.is_at_end, events) = (true, POLLIN | POLLRDHUP | POLLERR),
            News::Datagram(from, ancillary) => {
                let is_plain =
                    ancillary.len() <= MAX_ANCILLARY && ancillary.iter().all(Ancillary::is_plain);
                link.believe(is_plain, "a datagram has forged ancillary data")?;
                inbox.received += payload.len() + DATAGRAM_COST;
                inbox.datagrams.push_back(Datagram {
                    data: payload,
                    from,
                    ancillary,
                });
            }
            News::Accepted {
                handle,
                local,
                peer,
            } => {
                inbox.received += CONNECTION_COST;
                let handle = link.adopt(handle);
                inbox.connections.push_back(Connection {
                    handle,
                    local,
                    peer,
                });
            }
            News::Connected(result) => {
                self.error
                    .set(result.err().map(|errno| link.checked(errno)));
                (inbox.is_connected, events) = (Some(result.is_ok()), POLLOUT | POLLERR);
            }
            News::Readable => (inbox.is_readable, inbox.is_watched) = (true, false),
            News::Sent(amount) => {
                link.believe(
                    amount <= self.in_flight.get(),
                    "more was sent than was written",
                )?;
                self.in_flight.update(|it| it - amount);
                events = POLLOUT;
            }
            News::Failed(errno) => {
                self.error.set(Some(link.checked(errno)));
                (inbox.has_failed, events) = (true, POLLERR);
            }
        }
        link.believe(
            inbox.received <= RECEIVE_WINDOW,
            "more came than the window allows",
        )?;
        self.queue.wake(events);
        Ok(())
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        let (handle, reset) = (self.id, !self.inbox.get_mut().bytes.is_empty());
        self.link.handles.borrow_mut().remove(&handle);
        self.link.post(Request::Close { handle, reset });
    }
}
