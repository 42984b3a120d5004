//! Bytes that wait to be read.

use crate::prelude::*;

/// Smaller chunks are joined, so that their bookkeeping never outweighs them.
const SMALL: usize = 512;

#[derive(Default)]
pub struct ByteQueue {
    chunks: VecDeque<Vec<u8>>,
    /// How much of the first chunk has been read.
    taken: usize,
    len: usize,
}

impl ByteQueue {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn push(&mut self, chunk: Vec<u8>) {
        self.len += chunk.len();
        match self.chunks.back_mut() {
            Some(last) if last.len().max(chunk.len()) < SMALL => last.extend(chunk),
            _ if chunk.is_empty() => {}
            _ => self.chunks.push_back(chunk),
        }
    }

    /// Copies at most `limit` bytes, and leaves them queued. Returns how many.
    pub fn peek(&self, into: &mut Buffer, limit: usize) -> Result<usize> {
        let (mut count, mut start) = (0, self.taken);
        for chunk in &self.chunks {
            let part = &chunk[core::mem::take(&mut start)..];
            let copied = match into.put(&part[..part.len().min(limit - count)]) {
                Err(errno) if count == 0 => return Err(errno),
                copied => copied.unwrap_or(0),
            };
            count += copied;
            if copied < part.len() {
                break;
            }
        }
        Ok(count)
    }

    /// Moves at most `limit` bytes. Returns how many.
    pub fn read(&mut self, into: &mut Buffer, limit: usize) -> Result<usize> {
        self.peek(into, limit).inspect(|&it| self.skip(it))
    }

    /// The first bytes, which stay queued.
    pub fn first<const N: usize>(&self) -> Option<[u8; N]> {
        let bytes = self.chunks.iter().flatten().skip(self.taken).take(N);
        Vec::from_iter(bytes.copied()).try_into().ok()
    }

    /// Moves `len` bytes, which it has.
    pub fn take(&mut self, len: usize) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(len);
        while bytes.len() < len {
            let part = &self.chunks[0][self.taken..];
            let count = part.len().min(len - bytes.len());
            bytes.extend_from_slice(&part[..count]);
            self.skip(count);
        }
        bytes
    }

    fn skip(&mut self, count: usize) {
        (self.len, self.taken) = (self.len - count, self.taken + count);
        while let Some(first) = self.chunks.pop_front_if(|it| it.len() <= self.taken) {
            self.taken -= first.len();
        }
    }
}
