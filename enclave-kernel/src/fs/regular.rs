//! An open regular file.

use linux_raw_sys::general::*;
use vmpl_outside::{Durability, MAX_PAYLOAD, Position, Stability};

use super::ahead;
use super::contents::MAX_FILL;
use crate::prelude::*;
use crate::signal::Signal;

const MAX_SIZE: u64 = i64::MAX as u64;
/// What a read that follows no other brings into the cache at least, in pages.
const MIN_FILL: u64 = 4;
/// Of a larger file that is read in order, only the last pages stay cached.
const STREAMED_SIZE: u64 = 1 << 20;

#[derive(Default)]
pub struct Regular {
    position: Cell<u64>,
    /// An append has left the position at the end, which only the outside knows.
    is_at_end: Cell<bool>,
    /// Where the last read ended.
    next_read: Cell<u64>,
    /// How many fills in a row have been in order.
    streak: Cell<u64>,
}

impl Kernel {
    pub(super) fn note_write(&self, node: &Inode) {
        self.note_change(node);
        if !node.is_outside() {
            let mut attributes = node.attributes.borrow_mut();
            attributes.modified = self.clock.date();
            attributes.changed = attributes.modified;
        }
    }
}

impl Task<'_> {
    /// How large the process may make a file, if that is more than `size`.
    pub(super) fn size_limit(&self, size: u64) -> Result<u64> {
        let limit = self.process.limit(RLIMIT_FSIZE);
        if size >= limit {
            self.raise(Signal::of(SIGXFSZ));
        }
        require(size < limit.min(MAX_SIZE), EFBIG).map(|()| limit.min(MAX_SIZE))
    }
}

impl Regular {
    fn position(&self, task: &Task, file: &File) -> Result<u64> {
        if self.is_at_end.take() {
            self.position
                .set(task.kernel.attributes(&file.inode, &file.at)?.size);
        }
        Ok(self.position.get())
    }

    /// Brings the page at `offset` into the cache, with those that `len` bytes or read-ahead call for.
    fn fill(&self, kernel: &Kernel, file: &File, offset: u64, len: usize) -> Result {
        let (node, backing) = (&file.inode, kernel.fs.stored.backing(&file.inode));
        let (first, is_in_order) = (offset / PAGE, offset > 0 && offset == self.next_read.get());
        let wanted = (offset % PAGE + len as u64)
            .div_ceil(PAGE)
            .clamp(MIN_FILL, MAX_FILL);
        let pages = first..first + if is_in_order { MAX_FILL } else { wanted };
        let pages = backing.as_ref().map_or(pages.clone(), |it| it.widen(pages));
        self.streak
            .update(|it| if is_in_order { it + 1 } else { 0 });
        let reads_ahead = is_in_order && kernel.link.is_remote && kernel.has_lease(node);
        let pages = if reads_ahead {
            ahead::part_around(first)
        } else {
            pages
        };
        if is_in_order && node.size() > STREAMED_SIZE {
            node.contents()
                .evict(pages.start.saturating_sub(2 * MAX_FILL)..pages.start);
        } else {
            kernel.fs.cache.add_pages(node, pages.clone());
        }
        match (&file.at.handle, backing) {
            (Some(handle), _)
                if reads_ahead
                    && kernel.fill_ahead(node, handle, first, 0, 4 * self.streak.get())? =>
            {
                Ok(())
            }
            (Some(handle), _) => kernel.fill(node, handle, pages, !kernel.has_lease(node)),
            (_, backing) => kernel.load_pages(&backing.ok_or(EIO)?, node, pages),
        }
    }

    fn read_at(&self, kernel: &Kernel, file: &File, into: &mut Buffer, start: u64) -> Result {
        let (node, contents) = (&file.inode, file.inode.contents());
        let mut has_asked = false;
        let has_holes = file.at.handle.is_none() && kernel.fs.stored.backing(node).is_none();
        if file.at.handle.is_some() && !kernel.has_lease(node) {
            // Where the cached page would not outlive a look at the times, one request does for both.
            has_asked = node.attributes.borrow().stability == Stability::Changing
                || contents.get(start / PAGE).is_none();
            match has_asked {
                true => self.fill(kernel, file, start, into.left())?,
                false => drop(kernel.attributes(node, &file.at)?),
            }
        }
        let mut offset = start;
        while into.left() > 0 && offset < node.size() {
            let frame = match contents.get(offset / PAGE) {
                Some(frame) => frame,
                None if has_holes => kernel.zeros.clone(),
                None if has_asked => return Err(EIO),
                None => {
                    self.fill(kernel, file, offset, into.left())?;
                    has_asked = true;
                    continue;
                }
            };
            let within = offset % PAGE;
            let end = PAGE.min(within + node.size() - offset);
            offset += into.put_shared(frame.part(within as usize..end as usize))? as u64;
            self.next_read.set(offset);
            has_asked = false;
        }
        Ok(())
    }

    /// Writes to a private file, up to the end of the page.
    fn write_page(kernel: &Kernel, node: &Inode, from: &mut Buffer, offset: u64) -> Result {
        let (index, within, contents) = (offset / PAGE, (offset % PAGE) as usize, node.contents());
        if let Some(vault) = kernel.fs.stored.vault(node) {
            require(offset < vmpl_store::MAX_SIZE, EFBIG)?;
            vault.make_room(kernel)?;
            // What is replaced whole need not be fetched, but must not be lost to a fault half way.
            if within == 0 && from.left() >= PAGE as usize && contents.get(index).is_none() {
                kernel.reserve_memory()?;
                vault.check_writable(kernel, node, index)?;
                let (frame, before) = (Frame::zeroed(), from.done());
                if from.take_into(&frame)? < frame.len() {
                    from.sent(before);
                    return Err(EFAULT);
                }
                // Reading `from` may have mapped that very page.
                let mut pages = contents.pages.borrow_mut();
                let entry = pages.entry(index).and_modify(|it| it.copy_from(&frame));
                entry.or_insert(frame);
                vault.note_dirty(kernel, node, index);
                return Ok(());
            }
        }
        let frame = kernel.page_to_write(node, index)?;
        from.take_into(frame.part(within..)).map(drop)
    }

    /// With no `start`, it appends wherever the outside has the end.
    fn write_at(kernel: &Kernel, file: &File, from: &mut Buffer, start: Option<u64>) -> Result {
        let (node, contents) = (&file.inode, file.inode.contents());
        let grow = |end: u64| {
            let mut attributes = node.attributes.borrow_mut();
            attributes.size = attributes.size.max(end);
        };
        while from.left() > 0 {
            let offset = start.map(|it| it + from.done() as u64);
            match (&file.at.handle, offset) {
                (Some(handle), None) => {
                    node.end_lease();
                    handle.write(Position::End, &from.pin(MAX_PAYLOAD)?)?;
                    if contents.mappings.get() > 0 {
                        contents.forget(kernel, node);
                    }
                }
                (Some(handle), Some(offset)) => {
                    let pieces = from.pin(MAX_PAYLOAD)?;
                    handle.write(Position::At(offset), &pieces)?;
                    contents.overwrite(offset, &pieces);
                    let len: usize = pieces.iter().map(|it| it.len()).sum();
                    kernel.fs.ahead.forget(node, offset..offset + len as u64);
                }
                (None, offset) => {
                    let offset = offset.expect("a private file's end is known");
                    Self::write_page(kernel, node, from, offset)?;
                }
            }
            start.inspect(|it| grow(it + from.done() as u64));
        }
        Ok(())
    }
}

impl Object for Regular {
    fn has_offsets(&self) -> bool {
        true
    }

    fn read(&self, task: &Task, file: &File, into: &mut Buffer, offset: Option<u64>) -> Result {
        let start = offset.map_or_else(|| self.position(task, file), Ok)?;
        into.limit((MAX_SIZE - MAX_PAYLOAD as u64).saturating_sub(start));
        if into.left() == 0 {
            return Ok(());
        }
        let result = self.read_at(task.kernel, file, into, start);
        if offset.is_none() {
            self.position.set(start + into.done() as u64);
        }
        result
    }

    fn write(&self, task: &Task, file: &File, from: &mut Buffer, offset: Option<u64>) -> Result {
        let (node, flags) = (&file.inode, file.flags.get());
        if from.left() == 0 {
            return Ok(());
        }
        if node.is_outside() {
            task.kernel.link.check_not_severed()?;
        }
        // Otherwise a program that fills a disk would never hear of it.
        if let Some(handle) = file
            .at
            .handle
            .as_ref()
            .filter(|it| it.error.take().is_some())
        {
            node.end_lease();
            handle.flush(Durability::None)?;
        }
        let start = match flags & O_APPEND {
            0 => Some(offset.map_or_else(|| self.position(task, file), Ok)?),
            _ if node.is_claimed() => {
                // Mappings must see the bytes at once, so they need an offset, and that must be the end.
                let size = node.size();
                node.end_lease();
                require(task.kernel.attributes(node, &file.at)?.size == size, EBUSY)?;
                Some(size)
            }
            _ => (!node.is_outside()).then(|| node.size()),
        };
        let known = start.unwrap_or(node.size());
        from.limit(task.size_limit(known)? - known);
        let result = Self::write_at(task.kernel, file, from, start);
        task.kernel.note_write(node);
        if offset.is_none() {
            self.is_at_end.set(start.is_none());
            self.position.set(known + from.done() as u64);
        }
        if flags & O_DSYNC != 0 {
            let durability = if flags & O_SYNC == O_SYNC {
                Durability::All
            } else {
                Durability::Data
            };
            file.sync(task.kernel, durability)
                .inspect_err(|_| from.sent(0))?;
        }
        result
    }

    fn seek(&self, task: &Task, file: &File, offset: i64, whence: u32) -> Result<u64> {
        let size = || {
            task.kernel
                .attributes(&file.inode, &file.at)
                .map(|it| it.size)
        };
        let (base, offset) = match whence {
            SEEK_SET => (0, offset),
            SEEK_CUR => (self.position(task, file)?, offset),
            SEEK_END => (size()?, offset),
            SEEK_DATA | SEEK_HOLE if offset.cast_unsigned() >= size()? => return Err(ENXIO),
            // No hole is shown but the one at the end.
            SEEK_DATA => (0, offset),
            SEEK_HOLE => (size()?, 0),
            _ => return Err(EINVAL),
        };
        let position = base
            .checked_add_signed(offset)
            .filter(|&it| it <= MAX_SIZE)
            .ok_or(EINVAL)?;
        self.is_at_end.set(false);
        self.position.set(position);
        Ok(position)
    }

    fn unread(&self, task: &Task, file: &File) -> Result<u64> {
        let size = task.kernel.attributes(&file.inode, &file.at)?.size;
        Ok(size.saturating_sub(self.position(task, file)?))
    }
}

impl File {
    pub fn sync(&self, kernel: &Kernel, durability: Durability) -> Result {
        // An outside file is synced once, below.
        let own = self
            .at
            .handle
            .as_ref()
            .map_or(durability, |_| Durability::None);
        kernel.write_back(&self.inode, own)?;
        self.flush(kernel, durability)
    }

    /// Waits for the writes to an outside file.
    pub fn flush(&self, kernel: &Kernel, durability: Durability) -> Result {
        let handle = self.at.handle.as_ref();
        let flushed = handle.map_or(Ok(None), |it| it.flush_and_look(durability));
        // The cache has bytes that the file has not.
        let attributes = flushed.inspect_err(|_| self.inode.end_lease())?;
        kernel.renew(&self.inode, attributes).map(drop)
    }
}
