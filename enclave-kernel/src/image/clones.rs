//! The clones of a sealed service.
//!
//! A clone is an [`Enclave`] of its own, with one carrier, that Linux does not know of. Its heap is a copy of
//! the snapshot's, at the same addresses, so it goes on where that stopped. It has no rings, its memory is
//! set aside beforehand, and its carrier comes back to one of the original's, never to Linux.

use alloc::boxed::Box;
use alloc::vec::Vec;
use core::cell::Cell;
use core::sync::atomic::Ordering::Relaxed;

use enclave_kernel::{Kernel, Next, Progress, Turn};
use vmpl_abi::enclave::{EXIT_CALL, EXIT_DONE, EXIT_OUT_OF_MEMORY, EXIT_TICK, RUN_PAGES};
use vmpl_shared::Bytes;
use vmpl_snp::{Gpa, PAGE_SIZE};

use crate::carrier::Current;
use crate::enclave::Enclave;
use crate::pool::{FIRST_PAGE, Pool};
use crate::{heap, outcome};

/// In pages, besides its heap: for a clone's stack, its own tables and the allocator's reserve.
const OVERHEAD: u64 = 256;
/// A clone copies the program's page tables, each of which maps up to this many pages.
const PAGES_PER_TABLE: u64 = 256;

/// It lies in the original's heap, and only the original uses it.
pub struct Snapshot {
    /// The pages of the heap as they were, in order. Nobody writes them again.
    heap: Vec<*mut u8>,
    clones: Vec<Place>,
}

/// The cells are for the carrier that it is lent to.
struct Place {
    runs: Vec<Gpa>,
    /// How many of them are zeroed, since the last clone.
    wiped: Cell<usize>,
    /// Null while there is none.
    clone: Cell<*const Enclave>,
    progress: Cell<Progress>,
}

fn page_at<'a>(start: *mut u8) -> &'a Bytes {
    // SAFETY: callers pass only pages of the enclave's, and use the result at once.
    unsafe { Bytes::from_raw(start, PAGE_SIZE as usize) }
}

/// Sets `memory` bytes aside for each of `count` clones to write, and keeps a copy of the heap.
pub fn take_snapshot(count: usize, memory: u64) -> Option<()> {
    let tables = heap::memory_used() / PAGE_SIZE / PAGES_PER_TABLE;
    let pages = heap::pages().count() as u64 + tables + OVERHEAD + memory / PAGE_SIZE;
    let place = |_| {
        let runs = (0..pages.div_ceil(RUN_PAGES - FIRST_PAGE)).map(|_| heap::set_run_aside());
        let runs = runs.collect::<Option<Vec<_>>>()?;
        Some(Place {
            // They come zeroed.
            wiped: Cell::new(runs.len()),
            runs,
            clone: Cell::new(core::ptr::null()),
            progress: Cell::new(Progress::Unfinished),
        })
    };
    let clones = (0..count).map(place).collect::<Option<_>>()?;
    let (heap, enclave) = (Vec::new(), Current::get().enclave());
    let snapshot = Box::leak(Box::new(Snapshot { heap, clones }));
    // The list is in the heap too, which must not change while it is copied.
    while snapshot.heap.len() < heap::pages().count() {
        heap::has_memory().then(|| snapshot.heap.push(heap::take_page()))?;
    }
    for (from, &to) in heap::pages().zip(&snapshot.heap) {
        page_at(to).copy_from(page_at(core::ptr::with_exposed_provenance_mut(
            from as usize,
        )));
    }
    heap::freeze();
    enclave.snapshot.store(snapshot, Relaxed);
    Some(())
}

/// Spends the carrier's slice on a clone. The carrier does not have the lock.
pub fn lend(current: &Current, number: usize, turn: Turn) -> Progress {
    // SAFETY: the kernel lends only after the snapshot, which is never freed, and each place to one
    // carrier at a time.
    let snapshot = unsafe { &*current.enclave().snapshot.load(Relaxed) };
    let place = &snapshot.clones[number];
    if turn == Turn::Renew {
        return place.renew(current, snapshot, number);
    }
    // No PAUSE in here: the host can count those, and would see that the clone has ended.
    while !current.is_slice_over() {
        if place.progress.get() == Progress::Unfinished {
            place.progress.set(match place.run(current) {
                EXIT_TICK => Progress::Unfinished,
                exit => ending(exit),
            });
        }
    }
    place.progress.get()
}

fn ending(exit: u32) -> Progress {
    match exit {
        EXIT_DONE => Progress::Ended,
        EXIT_OUT_OF_MEMORY => Progress::OutOfMemory,
        _ => Progress::Failed,
    }
}

impl Place {
    /// Returns the clone's exit.
    fn run(&self, current: &Current) -> u32 {
        // SAFETY: `renew` has made it, and it is lent to this carrier alone.
        unsafe { current.run_clone(self.clone.get()) }.exit
    }

    fn renew(&self, current: &Current, snapshot: &Snapshot, number: usize) -> Progress {
        if !self.clone.replace(core::ptr::null()).is_null() {
            self.wiped.set(0);
        }
        for &run in &self.runs[self.wiped.get()..] {
            // SAFETY: the run is set aside for this place, whose clone will never run again.
            unsafe { Pool::wipe(run) };
            self.wiped.update(|it| it + 1);
            if current.is_slice_over() {
                return Progress::Unfinished;
            }
        }

        let (started, original) = (current.enclave().nanoseconds(), current.enclave());
        // SAFETY: the runs are zeroed and this place's alone. They have room for all of this, which is
        // mapped nowhere else.
        unsafe {
            let clone = &mut *original.make_clone(number, &self.runs, snapshot.heap.len() as u64);
            let pool = clone.pool.get();
            for (address, &from) in (heap::START..)
                .step_by(PAGE_SIZE as usize)
                .zip(&snapshot.heap)
            {
                let page = clone.map_page(address, || (*pool).take());
                page_at(page.expect("its runs have room")).copy_from(page_at(from));
                current.give_way();
            }
            self.clone.set(clone);
        }
        self.progress.set(Progress::Unfinished);
        loop {
            match self.run(current) {
                EXIT_TICK => current.give_way(),
                EXIT_CALL => {
                    return Progress::Renewed(original.nanoseconds().saturating_sub(started));
                }
                exit => return ending(exit),
            }
        }
    }
}

/// What a clone's carrier does first. It returns once the request has come.
pub fn prepare(current: &Current, kernel: &Kernel, number: usize) {
    kernel.become_clone(number);
    current.leave(outcome(EXIT_CALL, 0));
    kernel.start_clone();
}

/// What it does when it has no program code to run.
pub fn pause(current: &Current, next: Next) {
    let (enclave, since) = (current.enclave(), current.enclave().nanoseconds());
    let exit = match next {
        Next::Idle(timeout) => {
            while !current.is_slice_over() {
                if timeout.is_some_and(|it| enclave.nanoseconds().saturating_sub(since) >= it) {
                    return;
                }
            }
            EXIT_TICK
        }
        Next::Yield { .. } => EXIT_TICK,
        _ => EXIT_DONE,
    };
    current.leave(outcome(exit, 0));
}
