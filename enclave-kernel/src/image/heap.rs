//! The allocator. Each enclave allocates from its own pages, and only while it has its lock.
//!
//! A page-aligned page comes straight from the pool, so that page tables can point to it. All else is
//! in a heap in the enclave's own area, which grows and is never unmapped.

use core::alloc::{GlobalAlloc, Layout};
use core::cell::Cell;
use core::ptr::null_mut;

use dlmalloc::{Allocator, Dlmalloc};
use vmpl_abi::enclave::{EXIT_FOOLED, EXIT_MEMORY, EXIT_OUT_OF_MEMORY, EXIT_RELEASED};
use vmpl_snp::PAGE_SIZE;

use crate::carrier::{Current, STACKS_END};
use crate::outcome;
use crate::pool::Pool;

const PAGE: Layout = Layout::new::<vmpl_shared::Page>();
/// The heap's own state has the page before it.
const STATE: u64 = STACKS_END + PAGE_SIZE;
/// With fewer free pages, an enclave that can get no more is out of memory.
const RESERVE: u64 = 96;
/// So many unused runs stay in any case.
const SPARE_RUNS: u64 = 4;
/// The others go back to Linux once they have been unused for so many nanoseconds.
pub const LINGER: u64 = 500_000_000;

struct State {
    heap: Dlmalloc<Growth>,
    /// The fewest unused runs that there have been since `since`.
    fewest_unused: u64,
    since: u64,
}

/// Where the heap ends.
struct Growth(Cell<u64>);

/// Gives `action` the enclave's pool. The carrier has the lock.
fn with_pool<T>(action: impl FnOnce(&mut Pool) -> T) -> T {
    // SAFETY: the lock makes it ours, and no action allocates.
    action(unsafe { &mut *Current::get().enclave().pool.get() })
}

fn state() -> *mut State {
    core::ptr::with_exposed_provenance_mut(STATE as usize)
}

/// Asks Linux for one more run.
fn grow() -> bool {
    let current = Current::get();
    let offered = current.leave(outcome(EXIT_MEMORY, 0));
    if offered != 0 {
        let Some(run) = current.with_cpu(|cpu| cpu.monitor.accept_run(offered)) else {
            current.abandon(
                EXIT_FOOLED,
                "memory was offered that was never donated, or is in use",
            );
        };
        // SAFETY: the monitor has just given it.
        with_pool(|pool| unsafe { pool.add(run, 0) });
    }
    offered != 0
}

/// It does not return without one.
pub fn take_page() -> *mut u8 {
    loop {
        if let Some(page) = with_pool(Pool::take) {
            return page;
        }
        if !grow() {
            Current::get().abandon(EXIT_OUT_OF_MEMORY, "");
        }
    }
}

pub fn has_memory() -> bool {
    while with_pool(|it| it.free_pages < RESERVE) {
        if !grow() {
            return false;
        }
    }
    true
}

pub fn memory_used() -> u64 {
    with_pool(|it| it.runs * vmpl_abi::enclave::RUN_SIZE - it.free_pages * PAGE_SIZE)
}

/// Gives back the runs that have not been needed lately. Returns whether more may follow.
pub fn shrink(now: u64) -> bool {
    let current = Current::get();
    // SAFETY: the carrier has the lock, and no reference to the state lives across a call.
    let surplus = unsafe {
        let (
            unused,
            State {
                fewest_unused,
                since,
                ..
            },
        ) = (with_pool(|it| it.unused_runs), &mut *state());
        *fewest_unused = unused.min(*fewest_unused);
        if now.abs_diff(*since) < LINGER {
            return unused > SPARE_RUNS;
        }
        let surplus = fewest_unused.saturating_sub(SPARE_RUNS);
        (*fewest_unused, *since) = (unused - surplus, now);
        surplus
    };
    for run in core::iter::from_fn(|| with_pool(Pool::remove_unused)).take(surplus as usize) {
        // SAFETY: no page of it is in use, and the pool has forgotten it.
        current.with_cpu(|cpu| unsafe { cpu.monitor.release_run(run) });
        current.leave(outcome(EXIT_RELEASED, run.0));
    }
    with_pool(|it| it.unused_runs > SPARE_RUNS)
}

/// # Safety
///
/// The first carrier must call it once, with the lock, before anything is allocated.
pub unsafe fn set_up() {
    const _: () = assert!(size_of::<State>() as u64 <= PAGE_SIZE);
    // SAFETY: the caller's promise.
    unsafe {
        Current::get()
            .enclave()
            .map_page(STATE, || Some(take_page()));
        let heap = Dlmalloc::new_with_allocator(Growth(Cell::new(STATE + PAGE_SIZE)));
        state().write(State {
            heap,
            fewest_unused: 0,
            since: 0,
        });
    }
}

// SAFETY: `alloc` gives fresh, mapped memory, and nothing is ever taken back.
unsafe impl Allocator for Growth {
    fn alloc(&self, size: usize) -> (*mut u8, usize, u32) {
        let (start, size) = (self.0.get(), size.next_multiple_of(PAGE_SIZE as usize));
        self.0.set(start + size as u64);
        for page in (start..self.0.get()).step_by(PAGE_SIZE as usize) {
            // SAFETY: the heap only grows, and its user has the lock. An enclave runs out of pages long
            // before the heap runs out of its slot.
            unsafe {
                Current::get()
                    .enclave()
                    .map_page(page, || Some(take_page()))
            };
        }
        (
            core::ptr::with_exposed_provenance_mut(start as usize),
            size,
            0,
        )
    }

    fn remap(&self, _: *mut u8, _: usize, _: usize, _: bool) -> *mut u8 {
        null_mut()
    }

    fn free_part(&self, _: *mut u8, _: usize, _: usize) -> bool {
        false
    }

    fn free(&self, _: *mut u8, _: usize) -> bool {
        false
    }

    fn can_release_part(&self, _: u32) -> bool {
        false
    }

    fn allocates_zeros(&self) -> bool {
        true
    }

    fn page_size(&self) -> usize {
        PAGE_SIZE as usize
    }
}

struct Heap;

#[global_allocator]
static HEAP: Heap = Heap;

// SAFETY: only the carrier that has its enclave's lock allocates, and no allocation is ever shared with
// another enclave. The same layout leads to the same place each time.
unsafe impl GlobalAlloc for Heap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if layout == PAGE {
            take_page()
        } else {
            // SAFETY: as above.
            unsafe { (*state()).heap.malloc(layout.size(), layout.align()) }
        }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: as above, and the caller's promise.
        unsafe {
            match layout == PAGE {
                true => with_pool(|pool| pool.give_back(memory)),
                false => (*state()).heap.free(memory, layout.size(), layout.align()),
            }
        }
    }
}
