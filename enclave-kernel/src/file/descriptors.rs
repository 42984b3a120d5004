//! A process's table of descriptors.

use linux_raw_sys::general::{O_CLOEXEC, O_PATH, RLIMIT_NOFILE};
use vmpl_outside::{Durability, Span};

use crate::prelude::*;

/// The most that `RLIMIT_NOFILE` can be.
pub const MAX_DESCRIPTORS: u64 = 1 << 20;

#[derive(Clone)]
struct Slot {
    file: Rc<File>,
    close_on_exec: bool,
}

#[derive(Clone, Default)]
pub struct Descriptors {
    slots: RefCell<BTreeMap<u32, Slot>>,
    /// All below it are taken.
    first_free: Cell<u32>,
}

impl Descriptors {
    /// It owns the process's locks.
    pub fn id(&self) -> usize {
        core::ptr::from_ref(self).addr()
    }

    pub fn get(&self, fd: u32) -> Option<Rc<File>> {
        self.slots.borrow().get(&fd).map(|it| it.file.clone())
    }

    pub fn numbers(&self) -> Vec<u32> {
        self.slots.borrow().keys().copied().collect()
    }

    fn free_from(&self, least: u32) -> u32 {
        let (slots, start) = (self.slots.borrow(), least.max(self.first_free.get()));
        let taken = slots
            .range(start..)
            .zip(start..=u32::MAX)
            .take_while(|((fd, _), expected)| *fd == expected);
        let free = start.saturating_add(taken.count() as u32);
        self.first_free
            .update(|it| if least <= it { free } else { it });
        free
    }

    /// Closing any descriptor of a file drops the process's locks on it.
    fn remove(&self, fd: u32) -> Option<Rc<File>> {
        let file = self.slots.borrow_mut().remove(&fd)?.file;
        self.first_free.update(|it| it.min(fd));
        if file.flags.get() & O_PATH == 0 {
            file.unlock(self.id(), Span::ALL);
        }
        Some(file)
    }

    pub fn close_on_exec(&self) {
        let marked = Vec::from_iter(
            self.slots
                .borrow()
                .iter()
                .filter(|it| it.1.close_on_exec)
                .map(|it| *it.0),
        );
        marked.into_iter().for_each(|fd| drop(self.remove(fd)));
    }
}

impl Drop for Descriptors {
    fn drop(&mut self) {
        self.numbers()
            .into_iter()
            .for_each(|fd| drop(self.remove(fd)));
    }
}

impl Task<'_> {
    /// Also one that was opened with `O_PATH`.
    pub fn any_file(&self, fd: u32) -> Result<Rc<File>> {
        self.process.descriptors.borrow().get(fd).ok_or(EBADF)
    }

    pub fn file(&self, fd: u32) -> Result<Rc<File>> {
        self.any_file(fd)
            .and_then(|it| require(it.flags.get() & O_PATH == 0, EBADF).map(|()| it))
    }

    /// For a call that may wait on the file.
    pub fn file_to_wait_on(&self, fd: u32) -> Result<Rc<File>> {
        self.thread
            .call
            .borrow()
            .file
            .clone()
            .map_or_else(|| self.file(fd), Ok)
    }

    fn free_descriptor(&self, least: u32) -> Result<u32> {
        let fd = self.process.descriptors.borrow().free_from(least);
        require(u64::from(fd) < self.process.limit(RLIMIT_NOFILE), EMFILE).map(|()| fd)
    }

    /// For a call that could not be undone if there were none.
    pub fn check_free_descriptor(&self) -> Result {
        self.free_descriptor(0).map(drop)
    }

    pub fn install(&self, file: Rc<File>, close_on_exec: bool) -> Result<u64> {
        self.install_from(0, file, close_on_exec)
    }

    pub(super) fn install_from(
        &self,
        least: u32,
        file: Rc<File>,
        close_on_exec: bool,
    ) -> Result<u64> {
        self.install_at(self.free_descriptor(least)?, file, close_on_exec)
    }

    pub fn install_at(&self, fd: u32, file: Rc<File>, close_on_exec: bool) -> Result<u64> {
        require(u64::from(fd) < MAX_DESCRIPTORS, EBADF)?;
        let table = self.process.descriptors.borrow();
        table.remove(fd);
        table.slots.borrow_mut().insert(
            fd,
            Slot {
                file,
                close_on_exec,
            },
        );
        Ok(fd.into())
    }

    /// Installs both, and writes their numbers to `into`, or does neither.
    pub fn install_pair(&self, files: [Rc<File>; 2], into: Address, close_on_exec: bool) -> Result {
        let first = self.free_descriptor(0)?;
        let fds = [first, self.free_descriptor(first + 1)?];
        self.put(into, &fds)?;
        fds.into_iter()
            .zip(files)
            .try_for_each(|(fd, file)| self.install_at(fd, file, close_on_exec).map(drop))
    }

    /// Returns the flag, and replaces it with `new`.
    pub fn close_on_exec(&self, fd: u32, new: Option<bool>) -> Result<bool> {
        let table = self.process.descriptors.borrow();
        let mut slots = table.slots.borrow_mut();
        let flag = &mut slots.get_mut(&fd).ok_or(EBADF)?.close_on_exec;
        Ok(core::mem::replace(flag, new.unwrap_or(*flag)))
    }

    pub fn sys_close(&self, fd: u32) -> Result {
        let file = self.process.descriptors.borrow().remove(fd).ok_or(EBADF)?;
        match file.inode.is_regular() {
            true => file.flush(self.kernel, Durability::None),
            false => Ok(()),
        }
    }

    pub fn sys_close_range(&self, first: u32, last: u32, flags: u32) -> Result {
        const UNSHARE: u32 = 2;
        const MARK: u32 = 4;
        only(flags, UNSHARE | MARK)?;
        require(first <= last, EINVAL)?;
        if flags & UNSHARE != 0 {
            self.process.unshare_descriptors();
        }
        let table = self.process.descriptors.borrow();
        for fd in table
            .numbers()
            .into_iter()
            .filter(|it| (first..=last).contains(it))
        {
            match flags & MARK {
                0 => drop(table.remove(fd)),
                _ => drop(self.close_on_exec(fd, Some(true))?),
            }
        }
        Ok(())
    }

    pub fn sys_dup(&self, fd: u32) -> Result<u64> {
        self.install(self.any_file(fd)?, false)
    }

    pub fn sys_dup2(&self, old: u32, new: u32) -> Result<u64> {
        if old == new {
            self.any_file(old).map(|_| new.into())
        } else {
            self.sys_dup3(old, new, 0)
        }
    }

    pub fn sys_dup3(&self, old: u32, new: u32, flags: u32) -> Result<u64> {
        only(flags, O_CLOEXEC)?;
        require(old != new, EINVAL)?;
        require(u64::from(new) < self.process.limit(RLIMIT_NOFILE), EBADF)?;
        self.install_at(new, self.any_file(old)?, flags != 0)
    }
}

impl Process {
    pub fn unshare_descriptors(&self) {
        let mut table = self.descriptors.borrow_mut();
        if Rc::strong_count(&table) > 1 {
            *table = Rc::new((**table).clone());
        }
    }
}
