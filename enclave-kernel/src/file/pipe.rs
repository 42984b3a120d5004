//! Pipes, with and without a name.

use linux_raw_sys::general::*;
use vmpl_outside::Request;

use super::{ByteQueue, READABLE, WRITABLE, when};
use crate::fs::{Body, Location, Volume};
use crate::prelude::*;

const DEFAULT_CAPACITY: usize = 64 << 10;
const MAX_CAPACITY: usize = 1 << 20;
/// A write of at most this is never split.
const ATOMIC: usize = 4096;

#[derive(Default)]
pub struct Pipe {
    bytes: RefCell<ByteQueue>,
    capacity: Cell<usize>,
    readers: Side,
    writers: Side,
    queue: WaitQueue,
}

#[derive(Default)]
struct Side {
    open: Cell<usize>,
    /// How often it has ever been opened.
    opens: Cell<u64>,
}

pub struct End {
    pipe: Rc<Pipe>,
    reads: bool,
    writes: bool,
    /// If the other side was closed when this was opened: how often it had been opened by then.
    awaited: Option<u64>,
}

impl End {
    fn sides(&self) -> impl Iterator<Item = &Side> {
        let sides = [
            (self.reads, &self.pipe.readers),
            (self.writes, &self.pipe.writers),
        ];
        sides.into_iter().filter(|it| it.0).map(|it| it.1)
    }

    fn has_met_peer(&self) -> bool {
        let other = if self.reads {
            &self.pipe.writers
        } else {
            &self.pipe.readers
        };
        self.awaited != Some(other.opens.get())
    }

    fn room(&self) -> usize {
        self.pipe.capacity.get() - self.pipe.bytes.borrow().len()
    }

    /// Returns the capacity, after setting it if one is `wanted`.
    pub fn resize(&self, wanted: Option<u32>) -> Result<usize> {
        if let Some(capacity) = wanted.map(|it| (it as usize).max(ATOMIC).next_power_of_two()) {
            require(capacity <= MAX_CAPACITY, EPERM)?;
            require(capacity >= self.pipe.bytes.borrow().len(), EBUSY)?;
            self.pipe.capacity.set(capacity);
            self.pipe.queue.wake(WRITABLE);
        }
        Ok(self.pipe.capacity.get())
    }
}

impl Drop for End {
    fn drop(&mut self) {
        self.sides().for_each(|side| side.open.update(|it| it - 1));
        self.pipe.queue.wake(POLLHUP | POLLERR);
    }
}

impl Object for End {
    fn read(&self, _: &Task, _: &File, into: &mut Buffer, _: Option<u64>) -> Result {
        let mut bytes = self.pipe.bytes.borrow_mut();
        if bytes.is_empty() {
            return require(
                into.left() == 0 || self.pipe.writers.open.get() == 0,
                EAGAIN,
            );
        }
        bytes
            .read(into, usize::MAX)
            .map(|_| self.pipe.queue.wake(WRITABLE))
    }

    fn write(&self, _: &Task, _: &File, from: &mut Buffer, _: Option<u64>) -> Result {
        while from.left() > 0 {
            require(self.pipe.readers.open.get() > 0, EPIPE)?;
            require(self.room() >= from.left().min(ATOMIC), EAGAIN)?;
            let chunk = from.take(self.room())?;
            self.pipe.bytes.borrow_mut().push(chunk);
            self.pipe.queue.wake(READABLE);
        }
        Ok(())
    }

    fn poll(&self, _: &Task) -> u32 {
        let Pipe {
            bytes,
            readers,
            writers,
            ..
        } = &*self.pipe;
        let is_deserted = writers.open.get() == 0 && self.has_met_peer();
        when(
            self.reads,
            when(!bytes.borrow().is_empty(), READABLE) | when(is_deserted, POLLHUP),
        ) | when(
            self.writes,
            when(self.room() >= ATOMIC, WRITABLE) | when(readers.open.get() == 0, POLLERR),
        )
    }

    fn queue(&self) -> Option<&WaitQueue> {
        Some(&self.pipe.queue)
    }

    fn unread(&self, _: &Task, _: &File) -> Result<u64> {
        Ok(self.pipe.bytes.borrow().len() as u64)
    }
}

impl Task<'_> {
    pub fn sys_pipe2(&self, into: Address, flags: u32) -> Result {
        only(flags, O_CLOEXEC | O_NONBLOCK)?;
        let node = self.new_inode(
            Volume::Unnamed as u64,
            S_IFIFO | 0o600,
            Body::Fifo(RefCell::default()),
        );
        let at = Location::nowhere(format!("pipe:[{}]", node.attributes.borrow().inode));
        let open = |access| self.open_fifo(node.clone(), at.clone(), access | flags & O_NONBLOCK);
        self.install_pair(
            [open(O_RDONLY)?, open(O_WRONLY)?],
            into,
            flags & O_CLOEXEC != 0,
        )
    }

    pub fn open_fifo(&self, node: Rc<Inode>, at: Location, flags: u32) -> Result<Rc<File>> {
        let Body::Fifo(slot) = &node.body else {
            return Err(ENXIO);
        };
        let existing = slot.borrow().upgrade();
        let pipe = existing.unwrap_or_else(|| {
            Rc::new(Pipe {
                capacity: Cell::new(DEFAULT_CAPACITY),
                ..Pipe::default()
            })
        });
        slot.replace(Rc::downgrade(&pipe));
        let (reads, writes) = (flags & O_ACCMODE != O_WRONLY, flags & O_ACCMODE != O_RDONLY);
        let other = if reads { &pipe.writers } else { &pipe.readers };
        let is_alone = other.open.get() == 0 && reads != writes && at.directory.is_some();
        require(!(is_alone && writes && flags & O_NONBLOCK != 0), ENXIO)?;
        let awaited = is_alone.then_some(other.opens.get());
        let end = End {
            pipe,
            reads,
            writes,
            awaited,
        };
        for side in end.sides() {
            side.open.update(|it| it + 1);
            side.opens.update(|it| it + 1);
        }
        end.pipe.queue.wake(0);
        Ok(File::new(node, at, flags, end))
    }

    /// Opening a FIFO waits for its other side.
    pub fn await_fifo_peer(&self, file: &Rc<File>) -> Result {
        if let Some(handle) = &file.at.handle
            && file.inode.kind() == S_IFIFO
            && file.at.is_outside()
            && file.is_blocking()
            && !file.can_write()
            && handle.link.order(Request::AwaitWriter(handle.id)) == Err(EAGAIN)
        {
            self.thread.call.borrow_mut().file = Some(file.clone());
            return Err(self.try_again_soon());
        }
        let is_alone =
            file.is_blocking() && file.object_as::<End>().is_some_and(|it| !it.has_met_peer());
        self.or_wait(file, None, require(!is_alone, EAGAIN))
    }
}
