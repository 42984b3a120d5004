//! A file of the kernel's own, which it reads and writes in bulk and believes nothing of.
//!
//! Once it is read in order, the next parts are asked for before they are needed. So Linux can fetch them
//! on another vCPU while the kernel checks the last.

use vmpl_outside::{MAX_PAYLOAD, OpenFlags, Position, Reply, Request, Target};

use super::{Handle, Link, Pending};
use crate::prelude::*;

/// So many parts are asked for beyond the one that is being read.
const DEPTH: usize = 2;
const PART: u64 = MAX_PAYLOAD as u64;

pub struct BulkFile {
    pub handle: Rc<Handle>,
    /// Each has [`PART`] bytes from its offset on, and they follow each other.
    ahead: RefCell<VecDeque<(u64, Rc<Pending>)>>,
    /// Where the last large read ended that was not among them.
    next: Cell<Option<u64>>,
}

impl Link {
    pub fn open(self: &Rc<Self>, path: &[u8], flags: OpenFlags) -> Result<BulkFile> {
        let request = Request::Open {
            target: Target::Path(path),
            flags: flags | OpenFlags::READ | OpenFlags::BULK,
            mode: 0o600,
            ahead: 0,
        };
        let Reply::Opened(handle, _) = self.call(request)? else {
            return Err(self.misfit());
        };
        Ok(BulkFile {
            handle: self.adopt(handle),
            ahead: RefCell::default(),
            next: Cell::new(None),
        })
    }
}

impl BulkFile {
    /// It is posted. A failure shows in the handle.
    pub fn write_at(&self, offset: u64, bytes: &[u8]) {
        self.ahead.take();
        for (at, part) in (offset..)
            .step_by(MAX_PAYLOAD)
            .zip(bytes.chunks(MAX_PAYLOAD))
        {
            let (handle, at) = (self.handle.id, Position::At(at));
            self.handle
                .link
                .post_with(Request::Write { handle, at }, part);
        }
    }

    /// It stops short only where Linux says that the file ends.
    pub fn read_at(&self, offset: u64, into: &mut [u8]) -> Result<usize> {
        let mut done = 0;
        while done < into.len() {
            let (at, rest) = (offset + done as u64, &mut into[done..]);
            match self
                .take_ahead(at, rest)
                .unwrap_or_else(|| self.fetch(at, rest))?
            {
                0 => break,
                more => done += more,
            }
        }
        Ok(done)
    }

    fn request(&self, offset: u64, len: usize) -> Request<'static> {
        let (handle, offset) = (self.handle.id, Some(offset));
        Request::Read {
            handle,
            offset,
            len,
        }
    }

    fn fetch(&self, offset: u64, into: &mut [u8]) -> Result<usize> {
        let (link, len) = (&self.handle.link, into.len().min(MAX_PAYLOAD));
        let got = link.exchange(self.request(offset, len), &[], len, |_, bytes| {
            bytes.read(&mut into[..bytes.len()]);
            Ok(bytes.len())
        })?;
        // Small reads, such as those of an index, neither start nor break a run.
        let end = offset + got as u64;
        if got >= MAX_PAYLOAD / 2 && self.next.replace(Some(end)) == Some(offset) {
            self.ahead.take();
            self.ask_ahead(end);
        }
        Ok(got)
    }

    /// `None` if `offset` has not been asked for.
    fn take_ahead(&self, offset: u64, into: &mut [u8]) -> Option<Result<usize>> {
        let mut ahead = self.ahead.borrow_mut();
        let passed = ahead
            .iter()
            .position(|it| (it.0..it.0 + PART).contains(&offset))?;
        ahead.drain(..passed);
        let (start, part) = ahead[0].clone();
        drop(ahead);
        self.ask_ahead(start);
        Some(self.handle.link.wait_for(&part).map(|bytes| {
            let rest = bytes.get((offset - start) as usize..).unwrap_or_default();
            let len = rest.len().min(into.len());
            into[..len].copy_from_slice(&rest[..len]);
            len
        }))
    }

    /// The first part is at `start`.
    fn ask_ahead(&self, start: u64) {
        let mut ahead = self.ahead.borrow_mut();
        for offset in (ahead.len()..=DEPTH).map(|it| start + it as u64 * PART) {
            let request = self.request(offset, MAX_PAYLOAD);
            ahead.push_back((offset, self.handle.link.call_early(request)));
        }
    }
}
