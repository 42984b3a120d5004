//! The pages of one enclave.
//!
//! They come from Linux in aligned runs, and go back only as whole runs. The first page of a run stays
//! Linux's, as a guard. The second says which of the rest are free.

use core::ptr::null_mut;

use vmpl_abi::enclave::{DIRECT_MAP, RUN_PAGES, RUN_SIZE};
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
}

/// Zeroed memory is an empty pool. Each run is in one list, by how much of it is free.
pub struct Pool {
    lists: [*mut Run; 3],
    pub runs: u64,
    pub unused_runs: u64,
    pub free_pages: u64,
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
    Gpa(run.addr() as u64 - DIRECT_MAP - PAGE_SIZE)
}

impl Pool {
    /// # Safety
    ///
    /// The monitor must have just given `start` to this enclave. Its first `taken` pages are not handed out.
    pub unsafe fn add(&mut self, start: Gpa, taken: u64) {
        // SAFETY: the header is ours, by the caller's promise.
        unsafe { self.link(direct(start + PAGE_SIZE), ALL_FREE << taken) };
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
    /// `page` must be from [`Self::take`], and in use no more.
    pub unsafe fn give_back(&mut self, page: *mut u8) {
        let offset = page.addr() as u64 % RUN_SIZE;
        let run: *mut Run = direct(Gpa(page.addr() as u64 - DIRECT_MAP - offset + PAGE_SIZE));
        // SAFETY: the run of a page that was taken is in a list.
        unsafe { self.set_free(run, (*run).free | 1 << (offset / PAGE_SIZE)) };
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
