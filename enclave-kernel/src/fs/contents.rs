//! The pages of a regular file: all of a private one, and a cache of an outside one.
//!
//! Reads, writes and mappings share the same frames, so they always agree. A write to an outside file
//! is posted at once, and only updates the pages that are there. Bytes past the end are zero.

use alloc::collections::BTreeSet;
use core::ops::Range;

use vmpl_outside::{MAX_PAYLOAD, Position, Reply, Request, Span};

use super::Body;
use super::mapping::Claim;
use crate::memory::Piece;
use crate::outside::Handle;
use crate::prelude::*;

/// The most pages that one request reads.
pub const MAX_FILL: u64 = MAX_PAYLOAD as u64 / PAGE;

#[derive(Default)]
pub struct Contents {
    pub(super) pages: RefCell<BTreeMap<u64, Frame>>,
    /// Those that must be written back: of an outside file, those that a shared mapping may have changed.
    pub(super) dirty: RefCell<BTreeSet<u64>>,
    pub(super) mappings: Cell<usize>,
    pub(super) claim: RefCell<Weak<Claim>>,
    /// Goes up whenever the outside's copy may have changed as a whole, which outdates what is being read ahead.
    pub(super) version: Cell<u64>,
}

impl Inode {
    /// Of a file that is open as a regular one.
    pub(super) fn contents(&self) -> &Contents {
        match &self.body {
            Body::File(contents) => contents,
            _ => unreachable!("it was opened as a regular file"),
        }
    }

    pub(super) fn is_claimed(&self) -> bool {
        matches!(&self.body, Body::File(it) if it.claim.borrow().strong_count() > 0)
    }
}

impl Contents {
    pub fn get(&self, index: u64) -> Option<Frame> {
        self.pages.borrow().get(&index).cloned()
    }

    /// The same for the kernel to write to. A clone gets a copy, which takes the place of the snapshot's.
    pub fn get_own(&self, kernel: &Kernel, node: &Inode, index: u64) -> Option<Frame> {
        let mut frame = self.get(index)?;
        if kernel.machine.is_frozen(&frame) {
            frame = Frame::with(&frame);
            self.pages.borrow_mut().insert(index, frame.clone());
            self.unmap(kernel, node, index * PAGE..(index + 1) * PAGE, false);
        }
        Some(frame)
    }

    /// At most [`MAX_FILL`] pages.
    pub fn first_dirty_run(&self) -> Option<Range<u64>> {
        let dirty = self.dirty.borrow();
        let first = *dirty.first()?;
        let run = dirty.iter().zip(first..first + MAX_FILL);
        Some(first..first + run.take_while(|(it, next)| *it == next).count() as u64)
    }

    /// Drops the pages in `range` that can be read again. Returns whether that was all of them.
    pub fn evict(&self, range: Range<u64>) -> bool {
        let (mut pages, dirty) = (self.pages.borrow_mut(), self.dirty.borrow());
        pages
            .extract_if(range.clone(), |index, frame| {
                !frame.is_shared() && !dirty.contains(index)
            })
            .for_each(drop);
        pages.range(range).next().is_none()
    }

    /// The outside's copy may have changed. A private mapping keeps what it has.
    pub fn forget(&self, kernel: &Kernel, node: &Inode) {
        self.version.update(|it| it + 1);
        if !node.is_claimed() && !self.pages.take().is_empty() {
            self.unmap(kernel, node, 0..u64::MAX, false);
        }
    }

    pub fn unmap(&self, kernel: &Kernel, node: &Inode, bytes: Range<u64>, all: bool) {
        if self.mappings.get() > 0 {
            for process in kernel.processes.all() {
                process.space.borrow().unmap_file(node, &bytes, all);
            }
        }
    }

    /// The file's size has been set to `size`, from `old`.
    pub fn truncate(&self, kernel: &Kernel, node: &Inode, old: u64, size: u64) {
        self.version.update(|it| it + 1);
        let kept = size.div_ceil(PAGE);
        self.pages.borrow_mut().split_off(&kept);
        self.dirty.borrow_mut().split_off(&kept);
        self.unmap(kernel, node, kept * PAGE..u64::MAX, true);
        let end = old.min(size);
        if let Some(last) = self.get_own(kernel, node, end / PAGE) {
            last.part((end % PAGE) as usize..).zero();
        }
    }

    /// For a private file.
    pub fn punch_hole(&self, kernel: &Kernel, node: &Inode, Span { start, end }: Span) {
        let whole = start.div_ceil(PAGE)..(end / PAGE).max(start.div_ceil(PAGE));
        self.pages
            .borrow_mut()
            .extract_if(whole.clone(), |_, _| true)
            .for_each(drop);
        self.unmap(kernel, node, whole.start * PAGE..whole.end * PAGE, false);
        for index in [start / PAGE, end / PAGE] {
            let within = |at: u64| at.saturating_sub(index * PAGE).min(PAGE) as usize;
            if let Some(frame) = self.get_own(kernel, node, index) {
                frame.part(within(start)..within(end)).zero();
            }
        }
    }

    /// Makes cached pages match a write at `offset`.
    pub fn overwrite(&self, mut offset: u64, pieces: &[Piece]) {
        let pages = self.pages.borrow();
        for mut rest in pieces.iter().map(|it| &**it).filter(|_| !pages.is_empty()) {
            while !rest.is_empty() {
                let within = (offset % PAGE) as usize;
                let len = rest.len().min(PAGE as usize - within);
                if let Some(frame) = pages.get(&(offset / PAGE)) {
                    frame.part(within..).copy_from(rest.part(..len));
                }
                (rest, offset) = (rest.part(len..), offset + len as u64);
            }
        }
    }

    /// Posts what shared mappings have changed.
    pub fn write_back(&self, size: u64, handle: &Handle) -> Result {
        self.version.update(|it| it + 1);
        self.dirty.take().into_iter().try_for_each(|index| {
            let len = size.saturating_sub(index * PAGE) as usize;
            match self.get(index).filter(|_| len > 0) {
                Some(frame) => {
                    handle.write(Position::At(index * PAGE), &[Piece::new(frame, 0, len)])
                }
                None => Ok(()),
            }
        })
    }
}

pub fn frames_of(bytes: &Bytes) -> Vec<Frame> {
    let starts = (0..bytes.len()).step_by(PAGE as usize);
    starts
        .map(|at| Frame::with(bytes.part(at..bytes.len().min(at + PAGE as usize))))
        .collect()
}

impl Kernel {
    /// Page `index` of a private file, in which a missing one is a hole unless it is stored.
    pub(super) fn private_page(&self, node: &Inode, index: u64) -> Result<Frame> {
        self.reserve_memory()?;
        let contents = node.contents();
        if let Some(backing) = self.fs.stored.backing(node)
            && contents.get(index).is_none()
        {
            self.load_pages(&backing, node, backing.widen(index..index + 1))?;
        }
        let mut pages = contents.pages.borrow_mut();
        Ok(pages.entry(index).or_insert_with(Frame::zeroed).clone())
    }

    /// The same, for a page that is about to change.
    pub(super) fn page_to_write(&self, node: &Inode, index: u64) -> Result<Frame> {
        let frame = self.private_page(node, index)?;
        if let Some(vault) = self.fs.stored.vault(node) {
            vault.check_writable(self, node, index)?;
            vault.note_dirty(self, node, index);
        }
        Ok(node.contents().get_own(self, node, index).unwrap_or(frame))
    }

    /// Reads at most [`MAX_FILL`] `pages` of an outside file, and adds those that the cache lacks. It
    /// renews the lease if asked to, or if the file's size is not what it was.
    pub(super) fn fill(
        &self,
        node: &Inode,
        handle: &Handle,
        pages: Range<u64>,
        renews: bool,
    ) -> Result {
        self.reserve_memory()?;
        let (offset, len) = (
            pages.start * PAGE,
            ((pages.end - pages.start) * PAGE) as usize,
        );
        let request = Request::Read {
            handle: handle.id,
            offset: Some(offset),
            len,
        };
        let (reply, got, frames) = self.link.exchange(request, &[], len, |reply, it| {
            Ok((reply, it.len(), frames_of(it)))
        })?;
        let Reply::Attributes(attributes) = reply else {
            return Err(self.link.misfit());
        };
        let is_expected = got as u64 == node.size().saturating_sub(offset).min(len as u64);
        if renews || !is_expected {
            let mut attributes = self.checked(attributes)?;
            // The file may have changed between the server's two looks at it.
            if got < len {
                attributes.size = attributes.size.min(offset + got as u64);
            }
            self.link.believe(
                self.update(node, attributes),
                "an open file has become another",
            )?;
        }
        self.add_pages(node, pages.start, frames);
        Ok(())
    }

    pub(super) fn add_pages(&self, node: &Inode, first: u64, frames: Vec<Frame>) {
        let mut pages = node.contents().pages.borrow_mut();
        for (index, frame) in (first..node.size().div_ceil(PAGE)).zip(frames) {
            pages.entry(index).or_insert(frame);
        }
    }
}
