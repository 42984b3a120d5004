//! The allocator. It knows which pages are in use, and counts for each thread, and so for each test.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::Mutex;

use enclave_kernel::physical;
use vmpl_shared::{Bytes, PAGE_SIZE, Page};

struct Heap;

#[global_allocator]
static HEAP: Heap = Heap;
/// The address of each page in use, by what a page-table entry has for it.
static PAGES: Mutex<BTreeMap<u64, usize>> = Mutex::new(BTreeMap::new());

thread_local! {
    static FRAMES: Cell<isize> = const { Cell::new(0) };
    static BYTES: Cell<isize> = const { Cell::new(0) };
}

// SAFETY: the system's allocator does the work. The map allocates no page, so it is not re-entered.
unsafe impl GlobalAlloc for Heap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise is passed on.
        let start = unsafe { System.alloc(layout) };
        BYTES.set(BYTES.get() + layout.size().cast_signed());
        if layout == Layout::new::<Page>() {
            FRAMES.set(FRAMES.get() + 1);
            let mut pages = PAGES.lock().unwrap();
            pages.insert(physical(start), start.expose_provenance());
        }
        start
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        BYTES.set(BYTES.get() - layout.size().cast_signed());
        if layout == Layout::new::<Page>() {
            FRAMES.set(FRAMES.get() - 1);
            if PAGES.lock().unwrap().remove(&physical(start)).is_none() {
                // It was freed twice, and an allocator must not unwind.
                std::process::abort();
            }
        }
        // SAFETY: the caller's promise is passed on.
        unsafe { System.dealloc(start, layout) }
    }
}

/// How many pages this thread holds.
pub fn frames() -> isize {
    FRAMES.get()
}

pub fn bytes() -> isize {
    BYTES.get()
}

/// Lends the page that a page-table entry names. `act` must not enter the kernel.
pub fn with_page<T>(entry: u64, act: impl FnOnce(&Bytes) -> T) -> T {
    const ADDRESS: u64 = (1 << 52) - PAGE_SIZE as u64;
    let start = PAGES.lock().unwrap().get(&(entry & ADDRESS)).copied();
    let start = start.expect("the program can reach only pages that are in use");
    // SAFETY: the page is allocated, and only this thread's kernel can free it.
    act(unsafe { Bytes::from_raw(std::ptr::with_exposed_provenance_mut(start), PAGE_SIZE) })
}
