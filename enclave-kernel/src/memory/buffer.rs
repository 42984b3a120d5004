//! The bytes that a read or a write is about, wherever they lie.

use core::ops::{Deref, Range};

use super::{Memory, Rights, TOP};
use crate::prelude::*;

/// As in Linux.
const MAX_TRANSFER: usize = 0x7fff_f000;
const MAX_PARTS: usize = 1024;

/// Part of a frame, which stays for as long as this does.
#[derive(Clone)]
pub struct Piece {
    frame: Frame,
    range: Range<usize>,
}

impl Piece {
    /// It ends with the frame at the latest.
    pub fn new(frame: Frame, offset: usize, len: usize) -> Self {
        let range = offset..offset + len.min(frame.len() - offset);
        Self { frame, range }
    }
}

impl Deref for Piece {
    type Target = Bytes;

    fn deref(&self) -> &Bytes {
        self.frame.part(self.range.clone())
    }
}

#[derive(Clone)]
enum Part {
    Program(Address, usize),
    Kernel(Piece),
}

/// A transfer that fails after some bytes has still made those, and [`Self::done`] counts them.
pub struct Buffer<'a> {
    memory: Memory<'a>,
    current: Part,
    rest: vec::IntoIter<Part>,
    left: usize,
    done: usize,
}

impl Task<'_> {
    pub fn buffer(&self, address: Address, len: usize) -> Result<Buffer<'_>> {
        require(address.0.saturating_add(len as u64) <= TOP, EFAULT)?;
        Ok(self.buffer_of(Part::Program(address, len), Vec::new(), len))
    }

    /// From an array of `iovec`.
    pub fn buffers(&self, array: Address, count: usize) -> Result<Buffer<'_>> {
        require(count <= MAX_PARTS, EINVAL)?;
        let (mut parts, mut total) = (Vec::new(), 0_usize);
        for [address, len] in self.get_array::<[u64; 2]>(array, count)? {
            require(len.cast_signed() >= 0, EINVAL)?;
            require(len == 0 || address.saturating_add(len) <= TOP, EFAULT)?;
            total = total.saturating_add(len as usize);
            parts.push(Part::Program(Address(address), len as usize));
        }
        Ok(self.buffer_of(Part::Program(Address::NULL, 0), parts, total))
    }

    /// For a transfer between two files.
    pub fn kernel_buffer(&self, pieces: &[Piece]) -> Buffer<'_> {
        let parts = pieces.iter().cloned().map(Part::Kernel).collect();
        self.buffer_of(
            Part::Program(Address::NULL, 0),
            parts,
            pieces.iter().map(|it| it.len()).sum(),
        )
    }

    fn buffer_of(&self, current: Part, rest: Vec<Part>, len: usize) -> Buffer<'_> {
        Buffer {
            memory: self.memory(),
            current,
            rest: rest.into_iter(),
            left: len.min(MAX_TRANSFER),
            done: 0,
        }
    }
}

impl Buffer<'_> {
    pub fn left(&self) -> usize {
        self.left
    }

    pub fn done(&self) -> usize {
        self.done
    }

    /// Leaves at most `len` more bytes.
    pub fn limit(&mut self, len: u64) {
        self.left = self.left.min(len as usize);
    }

    /// How much of the current part is left, after moving on to one of which some is.
    fn part_len(&mut self) -> usize {
        loop {
            match &self.current {
                Part::Program(_, len @ 1..) => return *len,
                Part::Kernel(piece) if !piece.is_empty() => return piece.len(),
                _ => self.current = self.rest.next().expect("the parts have all that is left"),
            }
        }
    }

    /// Counts `len` bytes as done.
    pub fn skip(&mut self, len: usize) {
        let end = self.done + len.min(self.left);
        while self.done < end {
            let step = self.part_len().min(end - self.done);
            match &mut self.current {
                Part::Program(address, len) => {
                    (*address, *len) = (*address + step as u64, *len - step)
                }
                Part::Kernel(piece) => piece.range.start += step,
            }
            (self.left, self.done) = (self.left - step, self.done + step);
        }
    }

    /// Gives `visit` the next `len` bytes, or fewer, piece by piece, each with the count so far.
    /// Returns how many. It fails only if it can reach none.
    fn each(
        &mut self,
        len: usize,
        access: Rights,
        mut visit: impl FnMut(Piece, usize),
    ) -> Result<usize> {
        let (len, mut count) = (len.min(self.left), 0);
        while count < len {
            let most = self.part_len().min(len - count);
            let piece = match &self.current {
                Part::Program(address, _) => self.memory.pin(*address, most, access),
                Part::Kernel(piece) => Ok(Piece::new(piece.frame.clone(), piece.range.start, most)),
            };
            let Ok(piece) = piece else {
                return require(count > 0, EFAULT).map(|()| count);
            };
            self.skip(piece.len());
            let before = count;
            count += piece.len();
            visit(piece, before);
            self.memory.kernel.relax();
        }
        Ok(count)
    }

    pub fn put(&mut self, from: &[u8]) -> Result<usize> {
        self.each(from.len(), Rights::WRITE, |piece, at| {
            piece.write(&from[at..][..piece.len()])
        })
    }

    pub fn put_shared(&mut self, from: &Bytes) -> Result<usize> {
        self.each(from.len(), Rights::WRITE, |piece, at| {
            piece.copy_from(from.part(at..at + piece.len()))
        })
    }

    pub fn take_into(&mut self, into: &Bytes) -> Result<usize> {
        self.each(into.len(), Rights::READ, |piece, at| {
            into.part(at..).copy_from(&piece)
        })
    }

    /// A copy of at most `len` bytes.
    pub fn take(&mut self, len: usize) -> Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(len.min(self.left));
        self.each(len, Rights::READ, |piece, _| piece.append_to(&mut bytes))?;
        Ok(bytes)
    }

    /// A copy of all of it, which must fit in `limit`, for a message that is sent whole or not at all.
    pub fn take_whole(&mut self, limit: usize) -> Result<Vec<u8>> {
        require(self.left <= limit, EMSGSIZE)?;
        let bytes = self.take(limit);
        self.done = 0;
        bytes.and_then(|bytes| require(self.left == 0, EFAULT).map(|()| bytes))
    }

    /// Counts a message from [`Self::take_whole`] as sent.
    pub fn sent(&mut self, len: usize) {
        self.done = len;
    }

    /// At most `len` bytes, in place. Reading them can cause no fault, and so no request.
    pub fn pin(&mut self, len: usize) -> Result<Vec<Piece>> {
        let mut pieces = Vec::new();
        self.each(len, Rights::READ, |piece, _| pieces.push(piece))?;
        Ok(pieces)
    }
}
