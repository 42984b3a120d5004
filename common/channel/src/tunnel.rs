//! The [outside protocol](vmpl_outside) between two machines, within a [`Session`].
//!
//! A message is the lengths of its header and its payload, of 32 bits each, and then those two. Messages lie end
//! to end, and are cut into frames wherever one is full or the sender has to wait. The transport underneath has
//! the body of a frame as each payload, and is trusted for nothing.

use alloc::boxed::Box;
use alloc::vec;
use alloc::vec::Vec;

use vmpl_outside::{Garbled, MAX_HEADER, MAX_PAYLOAD, Message, Receiver, Sender};
use vmpl_shared::Bytes;

use crate::noise::{Direction, TAG};
use crate::{MAX_PLAIN, PREFIX, Session};

const LENGTHS: usize = 8;

pub fn over<S: ?Sized, R: ?Sized>(
    Session(outwards, inwards): Session,
    sender: Box<S>,
    receiver: Box<R>,
) -> (Writer<S>, Reader<R>) {
    let writer = Writer {
        frames: sender,
        direction: outwards,
        room: vec![0; MAX_PAYLOAD].into(),
        plain: Vec::new(),
    };
    let reader = Reader {
        frames: receiver,
        direction: inwards,
        plain: Vec::new(),
        start: 0,
        next: 0,
    };
    (writer, reader)
}

pub struct Writer<S: ?Sized> {
    frames: Box<S>,
    direction: Direction,
    room: Box<[u8]>,
    /// What is in no frame yet.
    plain: Vec<u8>,
}

impl<S: Sender + ?Sized> Writer<S> {
    /// Returns whether there was room for so many frames that at most `kept` bytes are left.
    fn seal_down_to(&mut self, kept: usize) -> Result<bool, Garbled> {
        while self.plain.len() > kept {
            let len = self.plain.len().min(MAX_PLAIN);
            let Some(room) = self.frames.reserve(len + TAG)? else {
                return Ok(false);
            };
            room.write(&self.direction.seal(&self.plain[..len])[PREFIX..]);
            self.frames.send(&[], len + TAG);
            self.plain.drain(..len);
        }
        Ok(true)
    }
}

impl<S: Sender + ?Sized> Sender for Writer<S> {
    fn reserve(&mut self, len: usize) -> Result<Option<&Bytes>, Garbled> {
        let has_room = self.seal_down_to(MAX_PLAIN)?;
        Ok(has_room.then(|| Bytes::from_mut(&mut self.room[..len])))
    }

    fn send(&mut self, header: &[u8], len: usize) {
        let lengths = header.len() as u64 | (len as u64) << 32;
        for part in [&lengths.to_le_bytes(), header, &self.room[..len]] {
            self.plain.extend_from_slice(part);
        }
    }

    fn flush(&mut self) -> Result<bool, Garbled> {
        Ok(self.seal_down_to(0)? & self.frames.flush()?)
    }
}

pub struct Reader<R: ?Sized> {
    frames: Box<R>,
    direction: Direction,
    /// From `start` on, it has less than a message and a frame.
    plain: Vec<u8>,
    start: usize,
    /// Where the message ends that was last returned.
    next: usize,
}

impl<R: Receiver + ?Sized> Reader<R> {
    /// The lengths of the next message, if all of it has come.
    fn lengths(&self) -> Result<Option<(usize, usize)>, Garbled> {
        let Some((lengths, rest)) = self.plain[self.start..].split_first_chunk::<LENGTHS>() else {
            return Ok(None);
        };
        let lengths = u64::from_le_bytes(*lengths);
        match (lengths as u32 as usize, (lengths >> 32) as usize) {
            (header, payload) if header > MAX_HEADER || payload > MAX_PAYLOAD => Err(Garbled),
            (header, payload) => Ok((header + payload <= rest.len()).then_some((header, payload))),
        }
    }
}

impl<R: Receiver + ?Sized> Receiver for Reader<R> {
    fn peek(&mut self) -> Result<Option<Message<'_>>, Garbled> {
        loop {
            if let Some((header, payload)) = self.lengths()? {
                self.next = self.start + LENGTHS + header + payload;
                let body = Bytes::from_mut(&mut self.plain[self.start + LENGTHS..self.next]);
                return Ok(Some(Message {
                    header: body.part(..header),
                    payload: body.part(header..),
                }));
            }
            let Some(frame) = self.frames.peek()? else {
                return Ok(None);
            };
            let opened = self.direction.open(&frame.payload.to_vec());
            self.plain.drain(..core::mem::take(&mut self.start));
            self.plain.extend(opened.map_err(|_| Garbled)?);
            self.frames.consume();
        }
    }

    fn consume(&mut self) {
        self.start = self.next;
    }
}
