//! The pages of one enclave.
//!
//! They come from Linux in aligned runs, and go back only as whole runs. The first page of a run stays
//! Linux's, as a guard. The second says which of the rest are free.
//!
//! A run that is set aside for a clone is full to the original, and has a second header for the clone's pool.

use core::ptr::null_mut;

use vmpl_abi::enclave::{DIRECT_MAP, RUN_PAGES, RUN_SIZE};
use vmpl_shared::Bytes;
use vmpl_snp::{Gpa, PAGE_SIZE};

use crate::direct;

/// The guard and the header are never free.
pub const FIRST_PAGE: u64 = 2;
const ALL_FREE: u64 = u64::MAX << FIRST_PAGE;

const _: () = assert!(RUN_PAGES == u64::BITS as u64);

struct Run {
    /// A bit for each page.
    free: u64,
    previous: *mut Run,
    next: *mut Run,
    /// Null in a header that no pool uses.
    pool: *const Pool,
}

/// Zeroed memory is an empty pool. Each run is in one list, by how much of it is free.
pub struct Pool {
    lists: [*mut Run; 3],
    pub runs: u64,
    pub unused_runs: u64,
    pub free_pages: u64,
    /// It uses the second headers.
    pub is_clones: bool,
    /// Clones may be using any page that it has given, so it takes none back.
    pub is_frozen: bool,
}

const FULL: usize = 0;
const PARTIAL: usize = 1;
const UNUSED: usize = 2;

fn list_for(free: u64) -> usize {
    match free {
        0 => FULL,
        ALL_FREE => UNUSED,
        _ => PARTIAL,
    }
}

fn start_of(run: *mut Run) -> Gpa {
    Gpa((run.addr() as u64 - DIRECT_MAP) & !(RUN_SIZE - 1))
}

impl Pool {
    /// This pool's header in the run of `page`.
    fn header(&self, page: *const u8) -> *mut Run {
        let first: *mut Run = direct(start_of(page.cast_mut().cast()) + PAGE_SIZE);
        first.wrapping_add(self.is_clones.into())
    }

    /// # Safety
    ///
    /// `page` must be from a pool of this enclave's.
    pub unsafe fn has(&self, page: *const u8) -> bool {
        // SAFETY: its run has both headers, and an unused one is zeros.
        core::ptr::eq(unsafe { (*self.header(page)).pool }, self)
    }

    /// Zeroes all that a clone can have written to `run`.
    ///
    /// # Safety
    ///
    /// `run` must be set aside for a clone that will never run again.
    pub unsafe fn wipe(run: Gpa) {
        let len = (RUN_PAGES - FIRST_PAGE) * PAGE_SIZE;
        // SAFETY: the caller's promise.
        unsafe {
            direct::<Run>(run + PAGE_SIZE).add(1).write_bytes(0, 1);
            Bytes::from_raw(direct(run + FIRST_PAGE * PAGE_SIZE), len as usize).zero();
        }
    }

    /// # Safety
    ///
    /// `start` must be this enclave's, and in no list of this pool's. Its first `taken` pages are not handed out.
    pub unsafe fn add(&mut self, start: Gpa, taken: u64) {
        // SAFETY: the header is ours, by the caller's promise.
        unsafe { self.link(self.header(direct(start)), ALL_FREE << taken) };
    }

    /// A page with any contents. Runs that are in use are filled first, so that others can go back.
    pub fn take(&mut self) -> Option<*mut u8> {
        let run = [PARTIAL, UNUSED]
            .map(|it| self.lists[it])
            .into_iter()
            .find(|it| !it.is_null())?;
        // SAFETY: it is in a list.
        unsafe {
            let index = (*run).free.trailing_zeros();
            self.set_free(run, (*run).free & !(1 << index));
            Some(direct(start_of(run) + u64::from(index) * PAGE_SIZE))
        }
    }

    /// # Safety
    ///
    /// `page` must be from a pool of this enclave's, and the caller must use it no more.
    pub unsafe fn give_back(&mut self, page: *mut u8) {
        let (run, index) = (self.header(page), page.addr() as u64 % RUN_SIZE / PAGE_SIZE);
        // SAFETY: the run of a page that was taken from this pool is in a list.
        unsafe {
            // A page of the snapshot's stays, whoever drops it.
            if !self.is_frozen && self.has(page) {
                self.set_free(run, (*run).free | 1 << index);
            }
        }
    }

    /// Forgets a run of which no page is in use.
    pub fn remove_unused(&mut self) -> Option<Gpa> {
        self.remove_from(&[UNUSED], Gpa(0))
    }

    /// Forgets any run but `kept`, although its pages may be in use.
    pub fn remove_any(&mut self, kept: Gpa) -> Option<Gpa> {
        self.remove_from(&[FULL, PARTIAL, UNUSED], kept)
    }

    fn remove_from(&mut self, lists: &[usize], kept: Gpa) -> Option<Gpa> {
        let non_null = |run: *mut Run| (!run.is_null()).then_some(run);
        // SAFETY: every run in a list has a valid header.
        unsafe {
            let mut runs = lists.iter().flat_map(|&it| {
                core::iter::successors(non_null(self.lists[it]), |&it| non_null((*it).next))
            });
            let run = runs.find(|&it| start_of(it) != kept)?;
            self.unlink(run);
            Some(start_of(run))
        }
    }

    /// # Safety
    ///
    /// `run` must be in a list.
    unsafe fn set_free(&mut self, run: *mut Run, free: u64) {
        // SAFETY: the caller's promise.
        unsafe {
            if list_for(free) == list_for((*run).free) {
                self.free_pages = if free < (*run).free {
                    self.free_pages - 1
                } else {
                    self.free_pages + 1
                };
                (*run).free = free;
            } else {
                self.unlink(run);
                self.link(run, free);
            }
        }
    }

    /// # Safety
    ///
    /// `run` must be the header of a run of ours that is in no list.
    unsafe fn link(&mut self, run: *mut Run, free: u64) {
        let next = core::mem::replace(&mut self.lists[list_for(free)], run);
        // SAFETY: the caller's promise, and `next` was in a list.
        unsafe {
            run.write(Run {
                free,
                previous: null_mut(),
                next,
                pool: self,
            });
            next.as_mut().into_iter().for_each(|it| it.previous = run);
        }
        self.runs += 1;
        self.unused_runs += u64::from(free == ALL_FREE);
        self.free_pages += u64::from(free.count_ones());
    }

    /// # Safety
    ///
    /// `run` must be in a list.
    unsafe fn unlink(&mut self, run: *mut Run) {
        // SAFETY: the caller's promise, which holds for its neighbours too.
        let free = unsafe {
            let Run {
                free,
                previous,
                next,
                ..
            } = run.read();
            *previous
                .as_mut()
                .map_or(&mut self.lists[list_for(free)], |it| &mut it.next) = next;
            next.as_mut()
                .into_iter()
                .for_each(|it| it.previous = previous);
            free
        };
        self.runs -= 1;
        self.unused_runs -= u64::from(free == ALL_FREE);
        self.free_pages -= u64::from(free.count_ones());
    }
}
