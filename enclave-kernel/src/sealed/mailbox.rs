//! One client's request and reply, in the form in which they travel.
//!
//! These are the only pages that both a clone and the original write, and they take turns. The original
//! handles them whole, so nothing that it does depends on what they hold.

use vmpl_bundle::Sealed;
use vmpl_channel::{REQUEST_HEADER, ReplyHeader, ending};

use crate::prelude::*;

const REPLY_HEADER: usize = size_of::<ReplyHeader>();

pub struct Area {
    frames: Vec<Frame>,
    pub len: usize,
}

impl Area {
    fn new(kernel: &Kernel, len: usize) -> Result<Self> {
        let frames = (0..len.div_ceil(PAGE as usize))
            .map(|_| kernel.reserve_memory().map(|()| Frame::zeroed()))
            .collect::<Result<_>>()?;
        Ok(Self { frames, len })
    }

    /// Gives `visit` each part of the `len` bytes from `start` on, with the count so far.
    fn each(&self, start: usize, len: usize, mut visit: impl FnMut(&Bytes, usize)) {
        assert!(start + len <= self.len);
        let (page, mut done) = (PAGE as usize, 0);
        while done < len {
            let part = self.frames[(start + done) / page].part((start + done) % page..);
            let part = part.part(..part.len().min(len - done));
            visit(part, done);
            done += part.len();
        }
    }

    pub fn read(&self, start: usize, len: usize) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(len);
        self.each(start, len, |part, _| part.append_to(&mut bytes));
        bytes
    }

    pub fn write(&self, start: usize, bytes: &[u8]) {
        self.each(start, bytes.len(), |part, done| {
            part.write(&bytes[done..][..part.len()])
        });
    }

    pub fn wipe(&self, kernel: &Kernel) {
        for frame in &self.frames {
            frame.zero();
            kernel.machine.relax();
        }
    }
}

pub struct Mailbox {
    pub request: Area,
    pub reply: Area,
}

impl Mailbox {
    pub fn new(kernel: &Kernel, terms: Sealed) -> Result<Self> {
        Ok(Self {
            request: Area::new(kernel, REQUEST_HEADER + terms.request as usize)?,
            reply: Area::new(kernel, REPLY_HEADER + terms.reply as usize)?,
        })
    }

    /// What the client says that it has sent. `None` if that cannot be.
    pub fn request_len(&self) -> Option<usize> {
        let len = u32::read_from_bytes(&self.request.read(0, REQUEST_HEADER)).ok()? as usize;
        (REQUEST_HEADER + len <= self.request.len).then_some(len)
    }

    fn header(&self) -> ReplyHeader {
        ReplyHeader::read_from_bytes(&self.reply.read(0, REPLY_HEADER)).expect("it has that size")
    }

    /// Adds as much of `bytes` as fits to stream 1 or 2. Returns whether that was all.
    pub fn append(&self, fd: u32, bytes: &[u8]) -> bool {
        let mut header = self.header();
        let free = REPLY_HEADER + header.stdout as usize..self.reply.len - header.stderr as usize;
        let part = &bytes[..bytes.len().min(free.len())];
        if fd == 1 {
            self.reply.write(free.start, part);
            header.stdout += part.len() as u32;
        } else {
            let reversed = Vec::from_iter(part.iter().rev().copied());
            self.reply.write(free.end - part.len(), &reversed);
            header.stderr += part.len() as u32;
        }
        self.reply.write(0, header.as_bytes());
        part.len() == bytes.len()
    }

    /// The first ending counts. A reply that has none says that the time ran out.
    pub fn conclude(&self, ending: u32, status: u8) {
        let mut header = self.header();
        if header.ending == ending::OVER_TIME {
            (header.ending, header.status) = (ending, status.into());
        }
        self.reply.write(0, header.as_bytes());
    }
}
