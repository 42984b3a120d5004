//! Futexes. No thread has a priority, so one with priority inheritance is a plain lock.

use core::sync::atomic::Ordering::SeqCst;

use linux_raw_sys::general::*;

use crate::memory::Rights;
use crate::prelude::*;

const ANY: u32 = u32::MAX;
const MAX_ROBUST: usize = 2048;

/// The address space or the file that has the word, and where in it.
type Key = (usize, u64);
/// With the order of arrival.
type Place = (Key, u64);
type Waiters = RefCell<BTreeMap<Place, Rc<Waiter>>>;

#[derive(Default)]
pub struct Futexes {
    waiters: Rc<Waiters>,
    arrivals: Cell<u64>,
}

struct Waiter {
    thread: Weak<Thread>,
    bits: u32,
    /// `None` once it has been woken.
    place: Cell<Option<Place>>,
}

/// Dropping it leaves the queue.
pub struct FutexWait(Rc<Waiters>, Rc<Waiter>);

impl Drop for FutexWait {
    fn drop(&mut self) {
        self.1
            .place
            .get()
            .and_then(|it| self.0.borrow_mut().remove(&it));
    }
}

impl Thread {
    /// For one that stops, and would take wake-ups from those that can use them.
    pub fn leave_futex_queue(&self) {
        self.call
            .borrow_mut()
            .futex
            .take_if(|it| it.1.place.get().is_some());
    }
}

impl Futexes {
    fn enqueue(&self, key: Key, waiter: Rc<Waiter>) {
        self.arrivals.update(|it| it + 1);
        waiter.place.set(Some((key, self.arrivals.get())));
        self.waiters
            .borrow_mut()
            .insert((key, self.arrivals.get()), waiter);
    }

    fn dequeue(&self, key: Key, count: u32, bits: u32) -> Vec<Rc<Waiter>> {
        let mut waiters = self.waiters.borrow_mut();
        let chosen = waiters.extract_if((key, 0)..=(key, u64::MAX), |_, it| it.bits & bits != 0);
        chosen.take(count as usize).map(|it| it.1).collect()
    }

    fn wake(&self, key: Key, count: u32, bits: u32) -> u64 {
        let woken = self.dequeue(key, count, bits);
        for waiter in &woken {
            waiter.place.set(None);
            waiter.thread.upgrade().inspect(|it| it.wake());
        }
        woken.len() as u64
    }
}

impl Task<'_> {
    fn futex_key(&self, address: Address, is_private: bool) -> Result<Key> {
        require(address.0.is_multiple_of(4), EINVAL)?;
        let space = self.memory().space;
        let shared = if is_private {
            None
        } else {
            space.shared_place(address)?
        };
        Ok(shared.unwrap_or((Rc::as_ptr(&space).addr(), address.0)))
    }

    /// Changes the word atomically, since other carriers are running. Returns the old value.
    fn update_word(&self, address: Address, change: impl FnMut(u32) -> Option<u32>) -> Result<u32> {
        require(address.0.is_multiple_of(4), EINVAL)?;
        let piece = self.memory().pin(address, 4, Rights::WRITE)?;
        Ok(piece
            .u32_at(0)
            .fetch_update(SeqCst, SeqCst, change)
            .unwrap_or_else(|old| old))
    }

    pub fn sys_futex(
        &self,
        address: Address,
        operation: u32,
        value: u32,
        argument: u64,
        other: Address,
        third: u32,
    ) -> Result<u64> {
        let (futexes, is_private) = (&self.kernel.futexes, operation & FUTEX_PRIVATE_FLAG != 0);
        let clock = if operation & FUTEX_CLOCK_REALTIME == 0 {
            CLOCK_MONOTONIC
        } else {
            CLOCK_REALTIME
        };
        let (key, time) = (self.futex_key(address, is_private)?, Address(argument));
        match operation & !(FUTEX_PRIVATE_FLAG | FUTEX_CLOCK_REALTIME) {
            FUTEX_WAIT => self.futex_wait(address, key, value, ANY, self.get_timeout(time)?),
            FUTEX_WAIT_BITSET | FUTEX_WAKE_BITSET if third == 0 => Err(EINVAL),
            FUTEX_WAIT_BITSET => {
                self.futex_wait(address, key, value, third, self.get_deadline(time, clock)?)
            }
            FUTEX_WAKE => Ok(futexes.wake(key, value.max(1), ANY)),
            FUTEX_WAKE_BITSET => Ok(futexes.wake(key, value.max(1), third)),
            command @ (FUTEX_REQUEUE | FUTEX_CMP_REQUEUE) => {
                let target = self.futex_key(other, is_private)?;
                require(
                    command == FUTEX_REQUEUE || self.get::<u32>(address)? == third,
                    EAGAIN,
                )?;
                let (woken, moved) = (
                    futexes.wake(key, value, ANY),
                    futexes.dequeue(key, argument as u32, ANY),
                );
                let count = moved.len() as u64;
                moved.into_iter().for_each(|it| futexes.enqueue(target, it));
                Ok(woken + count)
            }
            FUTEX_WAKE_OP => {
                let (target, holds) = (
                    self.futex_key(other, is_private)?,
                    self.futex_operate(other, third)?,
                );
                Ok(futexes.wake(key, value, ANY)
                    + futexes.wake(target, if holds { argument as u32 } else { 0 }, ANY))
            }
            FUTEX_LOCK_PI => {
                self.futex_lock(address, key, self.get_deadline(time, CLOCK_REALTIME)?)
            }
            FUTEX_LOCK_PI2 => self.futex_lock(address, key, self.get_deadline(time, clock)?),
            FUTEX_TRYLOCK_PI => self
                .futex_lock(address, key, Some(0))
                .map_err(|it| if it == ETIMEDOUT { EAGAIN } else { it }),
            FUTEX_UNLOCK_PI => {
                let is_ours = |word| word & FUTEX_TID_MASK == self.thread.tid.get();
                require(
                    is_ours(self.update_word(address, |it| is_ours(it).then_some(0))?),
                    EPERM,
                )?;
                futexes.wake(key, 1, ANY);
                Ok(0)
            }
            _ => Err(ENOSYS),
        }
    }

    /// Whether an earlier attempt has queued the thread, and it has been woken since.
    fn is_woken(&self) -> Option<bool> {
        self.thread
            .call
            .borrow()
            .futex
            .as_ref()
            .map(|it| it.1.place.get().is_none())
    }

    fn queue_on(&self, key: Key, bits: u32) {
        let futexes = &self.kernel.futexes;
        let waiter = Rc::new(Waiter {
            thread: Rc::downgrade(self.thread),
            bits,
            place: Cell::new(None),
        });
        futexes.enqueue(key, waiter.clone());
        self.thread.call.borrow_mut().futex = Some(FutexWait(futexes.waiters.clone(), waiter));
    }

    /// Whoever changes the word after the comparison needs the kernel to wake us, and so comes later.
    fn futex_wait(
        &self,
        address: Address,
        key: Key,
        expected: u32,
        bits: u32,
        timeout: Option<u64>,
    ) -> Result<u64> {
        match self.is_woken() {
            Some(true) => return Ok(0),
            Some(false) => {}
            None => require(self.get::<u32>(address)? == expected, EAGAIN)
                .map(|()| self.queue_on(key, bits))?,
        }
        require(!self.has_timed_out(timeout), ETIMEDOUT)?;
        Err(if timeout.is_some() { WAIT_ONCE } else { WAIT })
    }

    fn futex_lock(&self, address: Address, key: Key, timeout: Option<u64>) -> Result<u64> {
        let tid = self.thread.tid.get();
        let taken = |word: u32| word & FUTEX_OWNER_DIED | tid | FUTEX_WAITERS;
        let old = self.update_word(address, |it| {
            Some(if it & FUTEX_TID_MASK == 0 {
                taken(it)
            } else {
                it | FUTEX_WAITERS
            })
        })?;
        match old & FUTEX_TID_MASK {
            0 => return Ok(0),
            owner => require(owner != tid, EDEADLK)?,
        }
        require(!self.has_timed_out(timeout), ETIMEDOUT)?;
        self.queue_on(key, ANY);
        Err(crate::sched::WAIT_ALWAYS)
    }

    /// The change and the comparison of `FUTEX_WAKE_OP`.
    fn futex_operate(&self, address: Address, encoded: u32) -> Result<bool> {
        let signed = |shift: u32| (encoded << shift).cast_signed() >> 20;
        let operand = if encoded >> 31 == 0 {
            signed(8).cast_unsigned()
        } else {
            1 << (signed(8) & 31)
        };
        let changes: [fn(u32, u32) -> u32; 5] = [
            |_, b| b,
            u32::wrapping_add,
            |a, b| a | b,
            |a, b| a & !b,
            |a, b| a ^ b,
        ];
        let tests = [i32::eq, i32::ne, i32::lt, i32::le, i32::gt, i32::ge];
        let (change, test) = changes
            .get(encoded as usize >> 28 & 7)
            .zip(tests.get(encoded as usize >> 24 & 15))
            .ok_or(ENOSYS)?;
        let old = self.update_word(address, |it| Some(change(it, operand)))?;
        Ok(test(&old.cast_signed(), &signed(20)))
    }

    pub fn sys_set_robust_list(&self, head: Address, size: usize) -> Result {
        require(size == size_of::<[u64; 3]>(), EINVAL).map(|()| self.thread.robust_list.set(head))
    }

    /// For a thread that ends or execs: marks the robust locks that it holds, and tells its joiner.
    pub(super) fn release_futexes(&self) {
        let wake = |address| {
            self.futex_key(address, false)
                .map(|key| self.kernel.futexes.wake(key, 1, ANY))
        };
        let head = self.thread.robust_list.take();
        if let Ok(Some([first, offset, pending])) = self.get_optional::<[u64; 3]>(head) {
            let next = |entry: &u64| self.get::<u64>(Address(entry & !1)).ok();
            let entries = core::iter::successors(Some(first), next)
                .take_while(|it| it & !1 != head.0)
                .take(MAX_ROBUST);
            for word in entries
                .chain([pending])
                .filter(|&it| it != 0)
                .map(|it| Address(it & !1) + offset)
            {
                let is_ours = |it| it & FUTEX_TID_MASK == self.thread.tid.get();
                // The list is the program's, and may lead anywhere.
                let _ = self
                    .update_word(word, |it| {
                        is_ours(it).then_some(it & FUTEX_WAITERS | FUTEX_OWNER_DIED)
                    })
                    .and_then(|_| wake(word));
            }
        }
        let has_company =
            self.process.threads.borrow().len() > 1 || self.process.space.borrow().users.get() > 1;
        if let Some(address) = self
            .thread
            .clear_on_exit
            .take()
            .non_null()
            .filter(|_| has_company)
        {
            let _ = self.put(address, &0_u32).and_then(|()| wake(address));
        }
    }
}
