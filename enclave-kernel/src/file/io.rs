//! The syscalls that move bytes, and the waiting that they share.

use linux_raw_sys::general::*;
use vmpl_outside::Durability;

use crate::memory::Piece;
use crate::prelude::*;
use crate::signal::Signal;

/// How much of a transfer between two files passes through the kernel at once, in pages.
const BOUNCE: usize = 16;

/// A transfer that has moved anything has succeeded.
pub fn transferred(buffer: &Buffer, result: Result) -> Result<usize> {
    result
        .or_else(|errno| require(buffer.done() > 0, errno))
        .map(|()| buffer.done())
}

fn position(offset: i64) -> Result<Option<u64>> {
    offset.try_into().map(Some).map_err(|_| EINVAL)
}

impl Task<'_> {
    /// Turns EAGAIN into a wait on `file`, if the file blocks and `timeout` is not over.
    pub fn or_wait<T>(
        &self,
        file: &Rc<File>,
        timeout: Option<u64>,
        result: Result<T>,
    ) -> Result<T> {
        match (result, file.object.queue()) {
            (Err(EAGAIN), Some(queue)) if file.is_blocking() && !self.has_timed_out(timeout) => {
                queue.add(self.thread);
                self.thread.call.borrow_mut().file = Some(file.clone());
                Err(if timeout.is_some() { WAIT_ONCE } else { WAIT })
            }
            (result, _) => result,
        }
    }

    /// Runs `transfer` on what earlier attempts have left of `buffer`. After EAGAIN it waits, even if
    /// some has been moved.
    pub fn transfer(
        &self,
        file: &Rc<File>,
        buffer: &mut Buffer,
        timeout: Option<u64>,
        transfer: impl FnOnce(&mut Buffer) -> Result,
    ) -> Result<usize> {
        let done = self.thread.call.borrow().done;
        buffer.skip(done);
        match self.or_wait(file, timeout, transfer(buffer)) {
            Err(wait @ (WAIT | WAIT_ONCE)) => {
                self.thread.call.borrow_mut().done = buffer.done();
                Err(wait)
            }
            result => transferred(buffer, result),
        }
    }

    /// SIGPIPE comes even after part of a write.
    pub fn or_sigpipe<T>(&self, result: Result<T>) -> Result<T> {
        result.inspect_err(|&errno| {
            if errno == EPIPE {
                self.raise(Signal::of(SIGPIPE));
            }
        })
    }

    fn read(&self, fd: u32, into: Result<Buffer>, offset: Option<u64>) -> Result<usize> {
        let file = self.file_to_wait_on(fd)?;
        require(offset.is_none() || file.object.has_offsets(), ESPIPE)?;
        require(file.can_read(), EBADF)?;
        let timeout = file
            .object
            .socket()
            .and_then(|it| it.options().receive_timeout.get());
        self.transfer(&file, &mut into?, timeout, |into| {
            file.object.read(self, &file, into, offset)
        })
    }

    fn write(&self, fd: u32, from: Result<Buffer>, offset: Option<u64>) -> Result<usize> {
        let file = self.file_to_wait_on(fd)?;
        require(offset.is_none() || file.object.has_offsets(), ESPIPE)?;
        require(file.can_write(), EBADF)?;
        let timeout = file
            .object
            .socket()
            .and_then(|it| it.options().send_timeout.get());
        self.transfer(&file, &mut from?, timeout, |from| {
            self.or_sigpipe(file.object.write(self, &file, from, offset))
        })
    }

    pub fn sys_read(&self, fd: u32, address: Address, len: usize) -> Result<usize> {
        self.read(fd, self.buffer(address, len), None)
    }

    pub fn sys_write(&self, fd: u32, address: Address, len: usize) -> Result<usize> {
        self.write(fd, self.buffer(address, len), None)
    }

    pub fn sys_pread64(&self, fd: u32, address: Address, len: usize, offset: i64) -> Result<usize> {
        self.read(fd, self.buffer(address, len), position(offset)?)
    }

    pub fn sys_pwrite64(
        &self,
        fd: u32,
        address: Address,
        len: usize,
        offset: i64,
    ) -> Result<usize> {
        self.write(fd, self.buffer(address, len), position(offset)?)
    }

    /// An offset of -1 stands for the file's own position.
    pub fn sys_preadv2(
        &self,
        fd: u32,
        array: Address,
        count: usize,
        offset: i64,
        flags: u32,
    ) -> Result<usize> {
        require(flags & !RWF_HIPRI == 0, EOPNOTSUPP)?;
        self.read(
            fd,
            self.buffers(array, count),
            if offset == -1 {
                None
            } else {
                position(offset)?
            },
        )
    }

    pub fn sys_pwritev2(
        &self,
        fd: u32,
        array: Address,
        count: usize,
        offset: i64,
        flags: u32,
    ) -> Result<usize> {
        require(flags & !(RWF_HIPRI | RWF_DSYNC | RWF_SYNC) == 0, EOPNOTSUPP)?;
        let written = self.write(
            fd,
            self.buffers(array, count),
            if offset == -1 {
                None
            } else {
                position(offset)?
            },
        )?;
        if flags & (RWF_DSYNC | RWF_SYNC) != 0 {
            self.file(fd)?.sync(self.kernel, Durability::All)?;
        }
        Ok(written)
    }

    pub fn sys_lseek(&self, fd: u32, offset: i64, whence: u32) -> Result<u64> {
        let file = self.file(fd)?;
        file.object.seek(self, &file, offset, whence)
    }

    pub fn sys_fsync(&self, fd: u32, durability: Durability) -> Result {
        let file = self.file(fd)?;
        require(file.inode.is_regular() || file.inode.is_directory(), EINVAL)?;
        file.sync(self.kernel, durability)
    }

    pub fn sys_fadvise64(&self, fd: u32, _offset: u64, len: i64, advice: u32) -> Result {
        require(self.file(fd)?.inode.kind() != S_IFIFO, ESPIPE)?;
        require(len >= 0 && advice <= 5, EINVAL)
    }

    pub fn sys_sendfile(&self, to: u32, from: u32, offset: Address, len: usize) -> Result<usize> {
        require(len.cast_signed() >= 0, EINVAL)?;
        self.copy(
            &*self.file(from)?,
            offset,
            &self.file_to_wait_on(to)?,
            Address::NULL,
            len,
        )
    }

    pub fn sys_copy_file_range(
        &self,
        from: u32,
        from_offset: Address,
        to: u32,
        to_offset: Address,
        len: usize,
        flags: u32,
    ) -> Result<usize> {
        let (from, to) = (self.file(from)?, self.file(to)?);
        require(
            !from.inode.is_directory() && !to.inode.is_directory(),
            EISDIR,
        )?;
        require(
            flags == 0 && from.inode.is_regular() && to.inode.is_regular(),
            EINVAL,
        )?;
        require(to.flags.get() & O_APPEND == 0, EBADF)?;
        self.copy(&from, from_offset, &to, to_offset, len)
    }

    /// An offset is the address of one, or null for the file's own position.
    fn copy(
        &self,
        from: &File,
        from_offset: Address,
        to: &Rc<File>,
        to_offset: Address,
        len: usize,
    ) -> Result<usize> {
        require(from.can_read() && to.can_write(), EBADF)?;
        require(
            from.inode.is_regular() && to.flags.get() & O_APPEND == 0,
            EINVAL,
        )?;
        let get = |address| {
            self.get_optional::<i64>(address)?
                .map_or(Ok(None), position)
        };
        let start =
            get(from_offset)?.map_or_else(|| from.object.seek(self, from, 0, SEEK_CUR), Ok)?;
        let target = get(to_offset)?;
        // Or it would go on to read what it has just written.
        let len = match Rc::ptr_eq(&from.inode, &to.inode) {
            true => {
                let size = self.kernel.attributes(&from.inode, &from.at)?.size;
                let len = size.saturating_sub(start).min(len as u64);
                let place = target.map_or_else(|| to.object.seek(self, to, 0, SEEK_CUR), Ok)?;
                require(place.abs_diff(start) >= len, EINVAL)?;
                len as usize
            }
            false => len,
        };
        let frames =
            Vec::from_iter((0..len.div_ceil(PAGE as usize).min(BOUNCE)).map(|_| Frame::zeroed()));
        let pieces = Vec::from_iter(
            frames
                .into_iter()
                .map(|it| Piece::new(it, 0, PAGE as usize)),
        );
        let (len, mut done) = (len.min(i32::MAX as usize) as u64, 0);
        let result = (|| {
            while done < len {
                let (mut into, mut out) =
                    (self.kernel_buffer(&pieces), self.kernel_buffer(&pieces));
                into.limit(len - done);
                let read = from.object.read(self, from, &mut into, Some(start + done));
                out.limit(transferred(&into, read)? as u64);
                if out.left() == 0 {
                    break;
                }
                let written = self.or_sigpipe(to.object.write(
                    self,
                    to,
                    &mut out,
                    target.map(|it| it + done),
                ));
                done += out.done() as u64;
                written?;
            }
            Ok(())
        })();
        if done == 0 {
            self.or_wait(to, None, result)?;
        }
        self.put_optional(to_offset, &(target.unwrap_or(0) + done))?;
        match from_offset.non_null() {
            Some(address) => self.put(address, &(start + done))?,
            None => drop(
                from.object
                    .seek(self, from, (start + done).cast_signed(), SEEK_SET)?,
            ),
        }
        Ok(done as usize)
    }
}
