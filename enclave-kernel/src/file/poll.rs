//! `poll` and `select`.

use linux_raw_sys::general::*;

use super::{READABLE, WRITABLE};
use crate::prelude::*;
use crate::time::{Timespec, Timeval, milliseconds};

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct PollFd {
    fd: i32,
    wanted: u16,
    found: u16,
}

impl Task<'_> {
    /// A signal comes before the timeout, even if that is zero.
    fn gives_up(&self, timeout: Option<u64>) -> bool {
        timeout.is_some_and(|it| self.time_left(it) == 0) && !self.is_interrupted()
    }

    /// Sets what is found of each, and waits unless that is anything. Returns how many are ready.
    fn poll(&self, list: &mut [PollFd], timeout: Option<u64>) -> Result<usize> {
        let mut files = Vec::new();
        for entry in list.iter_mut() {
            self.kernel.machine.relax();
            let file = u32::try_from(entry.fd).ok().map(|fd| self.file(fd));
            entry.found = match &file {
                None => 0,
                Some(Ok(file)) => {
                    file.object.poll(self) as u16 & (entry.wanted | (POLLERR | POLLHUP) as u16)
                }
                Some(Err(_)) => POLLNVAL as u16,
            };
            files.extend(file.and_then(Result::ok));
        }
        let ready = list.iter().filter(|it| it.found != 0).count();
        if ready > 0 || self.gives_up(timeout) {
            return Ok(ready);
        }
        files
            .iter()
            .filter_map(|it| it.object.queue())
            .for_each(|queue| queue.add(self.thread));
        Err(WAIT_ONCE)
    }

    fn poll_array(&self, array: Address, count: u32, timeout: Option<u64>) -> Result<usize> {
        require(
            u64::from(count) <= self.process.limit(RLIMIT_NOFILE),
            EINVAL,
        )?;
        let mut list = self.get_array::<PollFd>(array, count as usize)?;
        let ready = self.poll(&mut list, timeout)?;
        self.put(array, &list[..]).map(|()| ready)
    }

    pub fn sys_poll(&self, array: Address, count: u32, timeout: i32) -> Result<usize> {
        self.poll_array(array, count, milliseconds(timeout))
    }

    pub fn sys_ppoll(
        &self,
        array: Address,
        count: u32,
        time: Address,
        mask: Address,
        size: usize,
    ) -> Result<usize> {
        let timeout = self.get_timeout(time)?;
        self.mask_for_call(mask, size)?;
        self.with_time_left(time, timeout, Timespec::from, || {
            self.poll_array(array, count, timeout)
        })
    }

    /// Afterwards, `time` says how much is left of `timeout`.
    fn with_time_left<T: IntoBytes + Immutable>(
        &self,
        time: Address,
        timeout: Option<u64>,
        form: fn(u64) -> T,
        call: impl FnOnce() -> Result<usize>,
    ) -> Result<usize> {
        let timeout = timeout
            .filter(|&it| it > 0)
            .inspect(|&it| _ = self.time_left(it));
        let result = call();
        if let Some(timeout) = timeout.filter(|_| result != Err(WAIT_ONCE) || self.is_interrupted())
        {
            // Linux lets a timeout lie in read-only memory.
            let _ = self.put(time, &form(self.time_left(timeout)));
        }
        result
    }

    pub fn sys_select(
        &self,
        count: i32,
        read: Address,
        write: Address,
        except: Address,
        time: Address,
    ) -> Result<usize> {
        let timeout = self
            .get_optional::<Timeval>(time)?
            .map(Timeval::carried)
            .transpose()?;
        self.with_time_left(time, timeout, Timeval::from, || {
            self.select(count, [read, write, except], timeout)
        })
    }

    pub fn sys_pselect6(
        &self,
        count: i32,
        read: Address,
        write: Address,
        except: Address,
        time: Address,
        mask: Address,
    ) -> Result<usize> {
        let timeout = self.get_timeout(time)?;
        let [mask, size] = self.get_optional::<[u64; 2]>(mask)?.unwrap_or_default();
        self.mask_for_call(Address(mask), size as usize)?;
        self.with_time_left(time, timeout, Timespec::from, || {
            self.select(count, [read, write, except], timeout)
        })
    }

    fn select(&self, count: i32, addresses: [Address; 3], timeout: Option<u64>) -> Result<usize> {
        const EVENTS: [u32; 3] = [READABLE | POLLHUP | POLLERR, WRITABLE | POLLERR, POLLPRI];
        require(count >= 0, EINVAL)?;
        // Linux reads no further than its table is long, and programs rely on that.
        let highest = self
            .process
            .descriptors
            .borrow()
            .numbers()
            .last()
            .map_or(0, |&it| it + 1);
        let count = count
            .cast_unsigned()
            .min(highest.max(1024).next_multiple_of(64)) as usize;
        let get = |at: Address| {
            self.get_array::<u64>(
                at,
                if at == Address::NULL {
                    0
                } else {
                    count.div_ceil(64)
                },
            )
        };
        let mut sets = [get(addresses[0])?, get(addresses[1])?, get(addresses[2])?];
        let (mut ready, mut files) = (0, Vec::new());
        for (set, events) in sets.iter_mut().zip(EVENTS) {
            for (index, word) in set.iter_mut().enumerate() {
                let asked = core::mem::take(word);
                for bit in (0..64 - asked.leading_zeros() as usize)
                    .filter(|it| asked >> it & 1 != 0 && index * 64 + it < count)
                {
                    self.kernel.machine.relax();
                    let file = self.file((index * 64 + bit) as u32)?;
                    *word |= u64::from(file.object.poll(self) & events != 0) << bit;
                    files.push(file);
                }
                ready += word.count_ones() as usize;
            }
        }
        if ready == 0 && !self.gives_up(timeout) {
            files
                .iter()
                .filter_map(|it| it.object.queue())
                .for_each(|queue| queue.add(self.thread));
            return Err(WAIT_ONCE);
        }
        addresses
            .into_iter()
            .zip(&sets)
            .try_for_each(|(at, set)| self.put(at, &set[..]))
            .map(|()| ready)
    }
}
