//! Sealed blocks on the disk, and the order of writes that makes a commit atomic.

use alloc::boxed::Box;
use alloc::vec::Vec;
use core::mem::take;
use core::slice;

use vmpl_crypto::Cipher;
use vmpl_outside::Errno;
use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::root::{Header, Root};
use crate::space::{Owner, Space};
use crate::{BLOCK, Disk, Error, Result};

const QUEUE: usize = 64 * BLOCK;
/// So many free blocks may stay at the end of the file, or else every other commit would cut it.
const SLACK: u64 = 16;

/// Where a block is, and what it must be. Block 0 means a hole.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Pointer {
    block: U32,
    nonce: [u8; 12],
    tag: [u8; 16],
}

impl Pointer {
    pub fn block(&self) -> u64 {
        self.block.get().into()
    }

    pub fn is_hole(&self) -> bool {
        self.block == 0
    }
}

pub struct Blocks<D> {
    pub disk: D,
    pub space: Space,
    /// The copy of the root that a crash left behind or torn, and what the other holds.
    pub stale: Option<(u64, Box<[u8; BLOCK]>)>,
    header: Header,
    cipher: Cipher,
    /// Starts at random at each opening, since the disk may have been rolled back or copied.
    nonce: u128,
    /// Single blocks that go to the disk in one write, at `queue_start`.
    queue: Vec<u8>,
    queue_start: u64,
    /// The file has at most so many blocks.
    length: u64,
    /// A write may have been lost, and nobody knows which. So nothing is ever committed again.
    failure: Option<Error>,
}

impl<D: Disk> Blocks<D> {
    pub fn new(disk: D, header: Header, secret: &[u8], random: &[u8]) -> Result<Self> {
        let mut nonce = [0; 16];
        nonce[..12].copy_from_slice(random);
        Ok(Self {
            disk,
            space: Space::default(),
            stale: None,
            header,
            cipher: header.cipher(secret)?,
            nonce: u128::from_le_bytes(nonce),
            queue: Vec::new(),
            queue_start: 0,
            length: u64::MAX,
            failure: None,
        })
    }

    fn next_nonce(&mut self) -> [u8; 12] {
        let bytes = self.nonce.to_le_bytes();
        self.nonce += 1;
        core::array::from_fn(|index| bytes[index])
    }

    /// Fills one block of `into` for each pointer.
    pub fn read(&mut self, pointers: &[Pointer], mut into: &mut [u8]) -> Result<()> {
        let follows = |a: &Pointer, b: &Pointer| !a.is_hole() && a.block() + 1 == b.block();
        for run in pointers.chunk_by(follows) {
            let bytes;
            (bytes, into) = into.split_at_mut(run.len() * BLOCK);
            if run[0].is_hole() {
                bytes.fill(0);
                continue;
            }
            let length = self.disk.read(run[0].block() * BLOCK as u64, bytes);
            let is_whole = length.map_err(Error::Io)? == bytes.len()
                && (run.iter().zip(bytes.chunks_mut(BLOCK)))
                    .all(|(it, block)| self.cipher.open(&it.nonce, &[], block, &it.tag));
            if !is_whole {
                return Err(self.failure.unwrap_or(Error::Damaged));
            }
        }
        Ok(())
    }

    /// Seals `bytes` in place, for the blocks from `first` on, and replaces what `pointers` held.
    fn seal(&mut self, first: u64, pointers: &mut [Pointer], bytes: &mut [u8]) {
        for ((block, pointer), bytes) in (first..).zip(pointers).zip(bytes.chunks_mut(BLOCK)) {
            self.clear(pointer);
            let nonce = self.next_nonce();
            *pointer = Pointer {
                block: (block as u32).into(),
                nonce,
                tag: self.cipher.seal(&nonce, &[], bytes),
            };
        }
    }

    pub fn clear(&mut self, pointer: &mut Pointer) {
        if !pointer.is_hole() {
            self.space.retire(take(pointer).block());
        }
    }

    /// Writes a node's contents, one block for each pointer.
    pub fn write(&mut self, pointers: &mut [Pointer], from: &mut [u8]) -> Result<()> {
        let mut done = 0;
        while done < pointers.len() {
            self.check()?;
            let wanted = (pointers.len() - done) as u64;
            let run = self.space.allocate(wanted, Owner::Node)?;
            let end = done + (run.end - run.start) as usize;
            let bytes = &mut from[done * BLOCK..end * BLOCK];
            self.seal(run.start, &mut pointers[done..end], bytes);
            self.send(run.start, bytes)?;
            done = end;
        }
        Ok(())
    }

    /// Writes a block of an index or a table, by the next `drain`. Zeros become a hole.
    pub fn queue(&mut self, pointer: &mut Pointer, bytes: &[u8], owner: Owner) -> Result<()> {
        if bytes == [0; BLOCK] {
            self.clear(pointer);
            return Ok(());
        }
        let run = self.space.allocate(1, owner);
        let block = run.inspect_err(|error| self.failure = Some(*error))?.start;
        let queued = self.queue.len();
        if block != self.queue_start + (queued / BLOCK) as u64 || queued == QUEUE {
            self.drain()?;
            self.queue_start = block;
        }
        let mut queue = take(&mut self.queue);
        let at = queue.len();
        queue.extend_from_slice(bytes);
        self.seal(block, slice::from_mut(pointer), &mut queue[at..]);
        self.queue = queue;
        Ok(())
    }

    pub fn drain(&mut self) -> Result<()> {
        match take(&mut self.queue) {
            queue if queue.is_empty() => Ok(()),
            queue => self.send(self.queue_start, &queue),
        }
    }

    pub fn check(&self) -> Result<()> {
        self.failure.map_or(Ok(()), Err)
    }

    /// Every change to the disk goes through here.
    fn change(&mut self, change: impl FnOnce(&mut D) -> Result<(), Errno>) -> Result<()> {
        self.check()?;
        self.failure = change(&mut self.disk).map_err(Error::Io).err();
        self.check()
    }

    pub fn sync(&mut self) -> Result<()> {
        self.change(D::sync)
    }

    fn send(&mut self, block: u64, bytes: &[u8]) -> Result<()> {
        // The stale copy may be the only durable one, and it refers to blocks that now count as free.
        if let Some((copy, root)) = self.stale.take() {
            self.sync()?;
            self.send(copy, &*root)?;
            self.sync()?;
        }
        self.length = self.length.max(block + (bytes.len() / BLOCK) as u64);
        self.change(|disk| disk.write(block * BLOCK as u64, bytes))
    }

    /// At every moment, one copy of the root is durable, and so is all that it refers to. The second
    /// copy becomes durable by the next commit's first sync, before the first is touched again.
    pub fn commit(&mut self, root: &Root) -> Result<()> {
        self.drain()?;
        let nonce = self.next_nonce();
        let sealed = root.seal(self.header, &self.cipher, nonce);
        for copy in [0, 1] {
            self.sync()?;
            self.send(copy, &sealed)?;
        }
        let needed = self.space.committed();
        if self.length > needed + SLACK {
            self.length = needed;
            self.change(|disk| disk.set_len(needed * BLOCK as u64))?;
        }
        Ok(())
    }
}
