//! `eventfd`.

use super::{READABLE, WRITABLE, when};
use crate::prelude::*;

const SEMAPHORE: u32 = 1;

struct Counter {
    count: Cell<u64>,
    is_semaphore: bool,
    queue: WaitQueue,
}

impl Object for Counter {
    fn read(&self, _: &Task, _: &File, into: &mut Buffer, _: Option<u64>) -> Result {
        require(into.left() >= size_of::<u64>(), EINVAL)?;
        require(self.count.get() > 0, EAGAIN)?;
        let taken = if self.is_semaphore {
            1
        } else {
            self.count.get()
        };
        self.count.update(|it| it - taken);
        self.queue.wake(WRITABLE);
        into.put(taken.as_bytes()).map(drop)
    }

    fn write(&self, _: &Task, _: &File, from: &mut Buffer, _: Option<u64>) -> Result {
        require(from.left() >= size_of::<u64>(), EINVAL)?;
        from.limit(size_of::<u64>() as u64);
        let added =
            u64::read_from_bytes(&from.take_whole(size_of::<u64>())?).map_err(|_| EFAULT)?;
        require(added != u64::MAX, EINVAL)?;
        require(added < u64::MAX - self.count.get(), EAGAIN)?;
        self.count.update(|it| it + added);
        self.queue.wake(READABLE);
        from.sent(size_of::<u64>());
        Ok(())
    }

    fn poll(&self, _: &Task) -> u32 {
        when(self.count.get() > 0, READABLE) | when(self.count.get() < u64::MAX - 1, WRITABLE)
    }

    fn queue(&self) -> Option<&WaitQueue> {
        Some(&self.queue)
    }
}

impl Task<'_> {
    pub fn sys_eventfd2(&self, count: u32, flags: u32) -> Result<u64> {
        let counter = Counter {
            count: Cell::new(count.into()),
            is_semaphore: flags & SEMAPHORE != 0,
            queue: WaitQueue::default(),
        };
        self.install_object("eventfd", flags & !SEMAPHORE, counter)
    }
}
