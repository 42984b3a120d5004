//! How messages travel, in one direction.
//!
//! Both ends work in the transport's own memory, so a payload is copied once on its way in and once
//! on its way out.

use vmpl_shared::Bytes;

/// The other side has broken the framing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Garbled;

/// The other side may still be changing both parts. Their lengths are fixed, and within the limits.
pub struct Message<'a> {
    pub header: &'a Bytes,
    pub payload: &'a Bytes,
}

pub trait Sender {
    /// Room for a payload of `len` bytes, or `None` until the receiver has caught up. What is written
    /// there stays until [`Self::send`], if later calls ask for the same length.
    fn reserve(&mut self, len: usize) -> Result<Option<&Bytes>, Garbled>;

    /// Sends the first `len` bytes of the last reservation, with `header`.
    fn send(&mut self, header: &[u8], len: usize);

    /// Passes on what has been held back to travel with later messages. Returns whether there was room for
    /// all of it.
    fn flush(&mut self) -> Result<bool, Garbled> {
        Ok(true)
    }

    /// Whether the receiver says that it will find messages without being told.
    fn is_polled(&self) -> bool {
        false
    }
}

pub trait Receiver {
    /// The oldest message, if there is one.
    fn peek(&mut self) -> Result<Option<Message<'_>>, Garbled>;

    /// Drops the message that [`Self::peek`] has just returned.
    fn consume(&mut self);
}
