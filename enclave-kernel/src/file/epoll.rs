//! `epoll`. One may watch another, which may watch no third.

use linux_raw_sys::general::*;

use super::{READABLE, when};
use crate::prelude::*;
use crate::time::milliseconds;

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
struct Event {
    events: u32,
    data: u64,
}

/// One file in one epoll.
pub struct Watch {
    file: Weak<File>,
    /// With no events once a one-shot watch has fired.
    wanted: Cell<Event>,
    is_listed: Cell<bool>,
    ready: Weak<Ready>,
}

/// The watches whose files may have an event.
#[derive(Default)]
struct Ready {
    list: RefCell<VecDeque<Weak<Watch>>>,
    queue: WaitQueue,
}

#[derive(Default)]
struct Epoll {
    /// By file and descriptor.
    watches: RefCell<BTreeMap<(usize, u32), Rc<Watch>>>,
    /// At this many, those of closed files are swept out.
    sweep_at: Cell<usize>,
    ready: Rc<Ready>,
    is_inner: Cell<bool>,
    is_outer: Cell<bool>,
}

impl Watch {
    pub fn notify(self: &Rc<Self>, events: u32) {
        if let Some(ready) = self
            .ready
            .upgrade()
            .filter(|_| self.wanted.get().events & events != 0)
        {
            self.list(&ready);
            ready.queue.wake(READABLE);
        }
    }

    fn list(self: &Rc<Self>, ready: &Ready) {
        if !self.is_listed.replace(true) {
            ready.list.borrow_mut().push_back(Rc::downgrade(self));
        }
    }

    fn poll(&self, task: &Task) -> u32 {
        task.kernel.machine.relax();
        self.file
            .upgrade()
            .map_or(0, |it| it.object.poll(task) & self.wanted.get().events)
    }
}

impl Epoll {
    /// Writes at most `limit` events. One that cannot be written stays.
    fn collect(&self, task: &Task, into: Address, limit: usize) -> Result<usize> {
        let (mut found, listed) = (0, self.ready.list.borrow().len());
        let next = || self.ready.list.borrow_mut().pop_front();
        for watch in core::iter::from_fn(next)
            .take(listed)
            .filter_map(|it| it.upgrade())
        {
            watch.is_listed.set(false);
            let (wanted, events) = (watch.wanted.get(), watch.poll(task));
            if events == 0 {
                continue;
            }
            if let Err(errno) = task.put(
                into + (found * size_of::<Event>()) as u64,
                &Event { events, ..wanted },
            ) {
                watch.list(&self.ready);
                return require(found > 0, errno).map(|()| found);
            }
            found += 1;
            if wanted.events & EPOLLONESHOT != 0 {
                watch.wanted.set(Event {
                    events: 0,
                    ..wanted
                });
            } else if wanted.events & EPOLLET == 0 {
                watch.list(&self.ready);
            }
            if found == limit {
                break;
            }
        }
        Ok(found)
    }
}

impl Object for Epoll {
    fn poll(&self, task: &Task) -> u32 {
        self.ready
            .list
            .borrow_mut()
            .retain(|it| it.strong_count() > 0);
        let list = self.ready.list.borrow().clone();
        when(
            list.iter()
                .filter_map(Weak::upgrade)
                .any(|it| it.poll(task) != 0),
            READABLE,
        )
    }

    fn queue(&self) -> Option<&WaitQueue> {
        Some(&self.ready.queue)
    }
}

impl Task<'_> {
    pub fn sys_epoll_create1(&self, flags: u32) -> Result<u64> {
        only(flags, EPOLL_CLOEXEC)?;
        self.install_object("eventpoll", flags, Epoll::default())
    }

    pub fn sys_epoll_ctl(&self, epoll: u32, operation: u32, fd: u32, event: Address) -> Result {
        let mut wanted = if operation == EPOLL_CTL_DEL {
            Event::new_zeroed()
        } else {
            self.get(event)?
        };
        wanted.events |= POLLERR | POLLHUP;
        let (outer, file) = (self.file(epoll)?, self.file(fd)?);
        let queue = file.object.queue().ok_or(EPERM)?;
        let epoll = outer
            .object_as::<Epoll>()
            .filter(|_| !Rc::ptr_eq(&outer, &file))
            .ok_or(EINVAL)?;
        let (mut watches, key) = (epoll.watches.borrow_mut(), (file.id(), fd));
        let watch = match operation {
            EPOLL_CTL_DEL => return watches.remove(&key).map(drop).ok_or(ENOENT),
            EPOLL_CTL_MOD => {
                let watch = watches.get(&key).ok_or(ENOENT)?;
                require(
                    (watch.wanted.get().events | wanted.events) & EPOLLEXCLUSIVE == 0,
                    EINVAL,
                )?;
                watch.clone()
            }
            EPOLL_CTL_ADD => {
                require(!watches.contains_key(&key), EEXIST)?;
                if let Some(inner) = file.object_as::<Epoll>() {
                    require(wanted.events & EPOLLEXCLUSIVE == 0, EINVAL)?;
                    require(!inner.is_outer.get() && !epoll.is_inner.get(), ELOOP)?;
                    inner.is_inner.set(true);
                    epoll.is_outer.set(true);
                }
                if watches.len() >= epoll.sweep_at.get() {
                    watches.retain(|_, it| it.file.strong_count() > 0);
                    epoll.sweep_at.set(2 * watches.len() + 16);
                }
                let watch = Rc::new(Watch {
                    file: Rc::downgrade(&file),
                    wanted: Cell::new(wanted),
                    is_listed: Cell::new(false),
                    ready: Rc::downgrade(&epoll.ready),
                });
                queue.watch(&watch);
                watches.entry(key).or_insert(watch).clone()
            }
            _ => return Err(EINVAL),
        };
        watch.wanted.set(wanted);
        watch.notify(watch.poll(self));
        Ok(())
    }

    pub fn sys_epoll_pwait(
        &self,
        fd: u32,
        into: Address,
        limit: i32,
        timeout: i32,
        mask: Address,
        size: usize,
    ) -> Result<usize> {
        self.mask_for_call(mask, size)?;
        self.epoll_wait(fd, into, limit, milliseconds(timeout))
    }

    pub fn sys_epoll_pwait2(
        &self,
        fd: u32,
        into: Address,
        limit: i32,
        time: Address,
        mask: Address,
        size: usize,
    ) -> Result<usize> {
        self.mask_for_call(mask, size)?;
        self.epoll_wait(fd, into, limit, self.get_timeout(time)?)
    }

    fn epoll_wait(
        &self,
        fd: u32,
        into: Address,
        limit: i32,
        timeout: Option<u64>,
    ) -> Result<usize> {
        let limit = usize::try_from(limit)
            .ok()
            .filter(|&it| it > 0)
            .ok_or(EINVAL)?;
        let file = self.file_to_wait_on(fd)?;
        let epoll = file.object_as::<Epoll>().ok_or(EINVAL)?;
        let found = epoll.collect(self, into, limit)?;
        if found == 0 && !self.has_timed_out(timeout) {
            epoll.ready.queue.add(self.thread);
            self.thread.call.borrow_mut().file = Some(file.clone());
            return Err(WAIT_ONCE);
        }
        Ok(found)
    }
}
