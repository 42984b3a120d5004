//! Wipes the copies of a secret that libraries leave on the stack and in freed memory.

#![expect(unsafe_code, reason = "wraps the allocator")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::hint::black_box;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// Several times what a handshake takes.
const STACK: usize = 256 << 10;

static WIPES: AtomicBool = AtomicBool::new(false);

#[global_allocator]
static ALLOCATOR: Wiping = Wiping;

/// Of all the memory that `work` has used, only what it returns is left.
pub fn after<T>(work: impl FnOnce() -> T) -> T {
    WIPES.store(true, Relaxed);
    let result = in_own_frame(work);
    WIPES.store(false, Relaxed);
    wipe_stack();
    result
}

#[inline(never)]
fn in_own_frame<T>(work: impl FnOnce() -> T) -> T {
    work()
}

#[inline(never)]
fn wipe_stack() {
    black_box(&mut [0u8; STACK]);
}

struct Wiping;

// SAFETY: each block is `System`'s, and is written only while it is still the caller's.
unsafe impl GlobalAlloc for Wiping {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller gives up a block of that size.
        unsafe {
            if WIPES.load(Relaxed) {
                libc::explicit_bzero(block.cast(), layout.size());
            }
            System.dealloc(block, layout);
        }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller promises a block of `layout`, and a `size` that is valid with its alignment.
        unsafe {
            if !WIPES.load(Relaxed) {
                return System.realloc(block, layout, size);
            }
            let new = self.alloc(Layout::from_size_align_unchecked(size, layout.align()));
            if !new.is_null() {
                new.copy_from_nonoverlapping(block, size.min(layout.size()));
                self.dealloc(block, layout);
            }
            new
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::os::unix::fs::FileExt;

    use super::*;

    const SECRET: u8 = 0xa5;
    /// Later calls reuse the top of the stack.
    const SIZE: usize = 32 << 10;

    fn address(bytes: &[u8]) -> u64 {
        black_box(bytes).as_ptr().expose_provenance() as u64
    }

    #[test]
    fn nothing_is_left_on_the_stack_or_in_a_freed_block() {
        let memory = File::open("/proc/self/mem").unwrap();
        let places = after(|| {
            let (stack, heap) = ([black_box(SECRET); SIZE], vec![SECRET; 256]);
            [address(&stack), address(&heap)]
        });
        for place in places {
            let mut left = [0; 32];
            // The allocator writes to the start of a freed block.
            memory.read_exact_at(&mut left, place + 64).unwrap();
            assert_ne!(left, [SECRET; 32]);
        }
    }
}
