//! The transport within one guest: a ring of messages in pages that both sides can write.
//!
//! Each side keeps its own position to itself, and only publishes a copy. The other side's position,
//! and the lengths of a message, are read once and checked. So whatever the other side writes, this
//! one stays within the ring.

use alloc::vec::Vec;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use core::sync::atomic::fence;

use vmpl_shared::Bytes;

use crate::{Garbled, MAX_HEADER, MAX_PAYLOAD, Message, Receiver, Sender};

pub const SIZE: usize = 256 << 10;

// The two positions have a cache line each.
const WRITTEN: usize = 0;
const READ: usize = 64;
/// Beside the reader's position: not 0 while it keeps looking for messages.
const POLLED: usize = READ + 4;
const LAST_WORDS: core::ops::Range<usize> = 128..512;
const FIRST: usize = LAST_WORDS.end;

/// A message starts with the lengths of its payload and its header, which follow in that order.
const PREFIX: usize = 8;
/// In place of the lengths: the next message is at [`FIRST`].
const WRAP: u64 = u64::MAX;

// So an empty ring has room for any message, on one side of its position or the other.
const _: () = assert!(2 * (extent(MAX_PAYLOAD, MAX_HEADER) + PREFIX) <= SIZE - FIRST);

const fn extent(payload: usize, header: usize) -> usize {
    (PREFIX + payload + header).next_multiple_of(PREFIX)
}

/// Positions are published from 0, so that zeroed memory is an empty ring.
fn load(ring: &Bytes, which: usize) -> Result<usize, Garbled> {
    let position = FIRST + ring.u32_at(which).load(Acquire) as usize;
    let is_valid = position + PREFIX <= SIZE && position.is_multiple_of(PREFIX);
    is_valid.then_some(position).ok_or(Garbled)
}

fn publish(ring: &Bytes, which: usize, position: usize) {
    ring.u32_at(which).store((position - FIRST) as u32, Release);
}

pub struct Writer<'a> {
    ring: &'a Bytes,
    position: usize,
}

impl<'a> Writer<'a> {
    /// `ring` has [`SIZE`] bytes, and starts zeroed.
    pub fn new(ring: &'a Bytes) -> Self {
        let (ring, position) = (ring.part(..SIZE), FIRST);
        Self { ring, position }
    }
}

impl Sender for Writer<'_> {
    fn reserve(&mut self, len: usize) -> Result<Option<&Bytes>, Garbled> {
        assert!(len <= MAX_PAYLOAD);
        // The position must neither reach the reader's nor leave too little for `WRAP`.
        let needed = extent(len, MAX_HEADER) + PREFIX;
        let read = load(self.ring, READ)?;
        if read <= self.position && self.position + needed > SIZE {
            if FIRST + needed > read {
                return Ok(None);
            }
            self.ring.u64_at(self.position).store(WRAP, Relaxed);
            self.position = FIRST;
            publish(self.ring, WRITTEN, FIRST);
        }
        let is_full = read > self.position && self.position + needed > read;
        Ok((!is_full).then(|| self.ring.part(self.position + PREFIX..).part(..len)))
    }

    fn send(&mut self, header: &[u8], len: usize) {
        let lengths = len as u64 | (header.len() as u64) << 32;
        self.ring.u64_at(self.position).store(lengths, Relaxed);
        self.ring.part(self.position + PREFIX + len..).write(header);
        self.position += extent(len, header.len());
        publish(self.ring, WRITTEN, self.position);
    }

    fn is_polled(&self) -> bool {
        // Either the reader's last look finds what has been sent, or we find that it has stopped.
        fence(SeqCst);
        self.ring.u32_at(POLLED).load(Relaxed) != 0
    }
}

pub struct Reader<'a> {
    ring: &'a Bytes,
    position: usize,
    /// Where the message ends that was last returned.
    next: usize,
}

impl<'a> Reader<'a> {
    /// `ring` has [`SIZE`] bytes, and starts zeroed.
    pub fn new(ring: &'a Bytes) -> Self {
        Self {
            ring: ring.part(..SIZE),
            position: FIRST,
            next: FIRST,
        }
    }
}

impl Receiver for Reader<'_> {
    fn peek(&mut self) -> Result<Option<Message<'_>>, Garbled> {
        let written = load(self.ring, WRITTEN)?;
        if written < self.position && self.ring.u64_at(self.position).load(Relaxed) == WRAP {
            self.next = FIRST;
            self.consume();
        }
        if written == self.position {
            return Ok(None);
        }
        let lengths = self.ring.u64_at(self.position).load(Relaxed);
        let (payload, header) = (lengths as u32 as usize, (lengths >> 32) as usize);
        let end = self.position + extent(payload, header);
        let limit = if written > self.position {
            written
        } else {
            SIZE - PREFIX
        };
        if payload > MAX_PAYLOAD || header > MAX_HEADER || end > limit {
            return Err(Garbled);
        }
        self.next = end;
        let body = self.ring.part(self.position + PREFIX..);
        Ok(Some(Message {
            payload: body.part(..payload),
            header: body.part(payload..payload + header),
        }))
    }

    fn consume(&mut self) {
        self.position = self.next;
        publish(self.ring, READ, self.position);
    }
}

/// For the reader. It must look once more after it has cleared this.
pub fn set_polled(ring: &Bytes, is_polled: bool) {
    ring.u32_at(POLLED).store(is_polled.into(), SeqCst);
}

/// Leaves the reason why the writer has stopped. This needs neither room nor a heap.
pub fn set_last_words(ring: &Bytes, text: &[u8]) {
    ring.part(LAST_WORDS)
        .write(&text[..text.len().min(LAST_WORDS.len())]);
}

pub fn last_words(ring: &Bytes) -> Vec<u8> {
    let text = ring.part(LAST_WORDS).to_vec();
    text.into_iter().take_while(|&byte| byte != 0).collect()
}

#[cfg(test)]
mod tests {
    use alloc::collections::VecDeque;
    use alloc::vec;

    use proptest::prelude::*;

    use super::*;

    fn size() -> impl Strategy<Value = usize> {
        prop_oneof![0..100usize, 0..=MAX_PAYLOAD, Just(MAX_PAYLOAD)]
    }

    #[test]
    fn a_position_outside_the_ring_or_unaligned_is_garbled() {
        for position in [1, 4, (SIZE - FIRST) as u32, SIZE as u32, !7] {
            let mut memory = vec![0; SIZE];
            let ring = Bytes::from_mut(&mut memory);
            ring.u32_at(READ).store(position, Relaxed);
            assert_eq!(Writer::new(ring).reserve(0).err(), Some(Garbled));
            ring.u32_at(WRITTEN).store(position, Relaxed);
            assert_eq!(Reader::new(ring).peek().err(), Some(Garbled));
        }
    }

    #[test]
    fn a_message_that_is_too_long_or_not_all_written_is_garbled() {
        let all = SIZE - PREFIX;
        for (payload, header, written) in [
            (MAX_PAYLOAD + 1, 0, all),
            (0, MAX_HEADER + 1, all),
            (u32::MAX as usize, u32::MAX as usize, all),
            (8, 1, FIRST + PREFIX + 8),
        ] {
            let mut memory = vec![0; SIZE];
            let ring = Bytes::from_mut(&mut memory);
            ring.u64_at(FIRST)
                .store((payload | header << 32) as u64, Relaxed);
            publish(ring, WRITTEN, written);
            assert_eq!(Reader::new(ring).peek().err(), Some(Garbled));
        }
    }

    proptest! {
        #[test]
        fn messages_arrive_whole_and_in_order(steps in prop::collection::vec((size(), any::<bool>()), 0..60)) {
            let mut memory = vec![0; SIZE];
            let ring = Bytes::from_mut(&mut memory);
            let (mut writer, mut reader, mut sent) = (Writer::new(ring), Reader::new(ring), VecDeque::new());
            for (tag, (len, takes_one)) in (0u8..).zip(steps) {
                if let Some(room) = writer.reserve(len).unwrap() {
                    room.write(&vec![tag; len]);
                    writer.send(&[tag; 3], len);
                    sent.push_back((vec![tag; 3], vec![tag; len]));
                } else {
                    prop_assert!(!sent.is_empty());
                }
                if takes_one {
                    let found = reader.peek().unwrap().map(|it| (it.header.to_vec(), it.payload.to_vec()));
                    prop_assert!(found == sent.pop_front());
                    reader.consume();
                }
            }
        }

        #[test]
        fn scribbling_never_leads_out_of_the_ring(steps in prop::collection::vec((0..SIZE as u32, size(), size()), 0..60)) {
            let mut memory = vec![0; SIZE];
            let ring = Bytes::from_mut(&mut memory);
            let (mut writer, mut reader) = (Writer::new(ring), Reader::new(ring));
            for (position, len, forged) in steps {
                for which in [READ, WRITTEN] {
                    ring.u32_at(which).store(position & !7, Relaxed);
                }
                ring.u64_at(reader.position).store(forged as u64 * 2, Relaxed);
                if let Ok(Some(message)) = reader.peek() {
                    prop_assert!(message.payload.len() <= MAX_PAYLOAD);
                    reader.consume();
                }
                if let Ok(Some(_)) = writer.reserve(len) {
                    writer.send(&[0; MAX_HEADER], len);
                }
                prop_assert!(reader.position.max(writer.position) + PREFIX <= SIZE);
            }
        }
    }
}
