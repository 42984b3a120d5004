//! Memory that someone else may change at any moment: a program's pages, or a ring.
//!
//! Nothing here gives out a reference to the contents. They can only be copied, by instructions that
//! the compiler can neither repeat nor leave out, so what was checked is what gets used.

#![no_std]
#![expect(unsafe_code, reason = "copies memory that others write meanwhile")]

extern crate alloc;

use alloc::boxed::Box;
use alloc::vec::Vec;
use core::arch::asm;
use core::cell::UnsafeCell;
use core::ops::Deref;
use core::slice::SliceIndex;
use core::sync::atomic::{AtomicU32, AtomicU64};

pub const PAGE_SIZE: usize = 4096;

/// Each method panics where the same use of a slice would.
#[repr(transparent)]
pub struct Bytes([UnsafeCell<u8>]);

// SAFETY: every access is atomic, or is a copy that has the effect of relaxed atomic bytes.
unsafe impl Sync for Bytes {}

impl Bytes {
    #[inline]
    pub fn from_mut(bytes: &mut [u8]) -> &Self {
        // SAFETY: the result borrows `bytes`.
        unsafe { Self::from_raw(bytes.as_mut_ptr(), bytes.len()) }
    }

    /// # Safety
    ///
    /// The memory must stay readable and writable for `'a`, and hold no Rust object.
    #[inline]
    pub unsafe fn from_raw<'a>(start: *mut u8, len: usize) -> &'a Self {
        // SAFETY: the caller's promise. `Self` is a slice of bytes.
        unsafe { &*(core::ptr::slice_from_raw_parts_mut(start, len) as *const Self) }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.0.len()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// For a syscall that copies.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        UnsafeCell::raw_get(self.0.as_ptr())
    }

    #[inline]
    pub fn part(
        &self,
        range: impl SliceIndex<[UnsafeCell<u8>], Output = [UnsafeCell<u8>]>,
    ) -> &Self {
        let cells = &self.0[range];
        // SAFETY: it lies within `self`, which it borrows.
        unsafe { Self::from_raw(UnsafeCell::raw_get(cells.as_ptr()), cells.len()) }
    }

    /// Fills `into` from the start.
    #[inline]
    pub fn read(&self, into: &mut [u8]) {
        let from = self.part(..into.len());
        Self::from_mut(into).copy_from(from);
    }

    /// Puts `from` at the start.
    #[inline]
    pub fn write(&self, from: &[u8]) {
        // SAFETY: both have that many bytes.
        unsafe { copy(from.as_ptr(), self.part(..from.len()).as_ptr(), from.len()) }
    }

    /// Puts `from` at the start.
    #[inline]
    pub fn copy_from(&self, from: &Self) {
        // SAFETY: both have that many bytes.
        unsafe { copy(from.as_ptr(), self.part(..from.len()).as_ptr(), from.len()) }
    }

    pub fn append_to(&self, vector: &mut Vec<u8>) {
        vector.reserve(self.len());
        // SAFETY: the room is there, and the copy initializes it.
        unsafe {
            copy(
                self.as_ptr(),
                vector.as_mut_ptr().add(vector.len()),
                self.len(),
            );
            vector.set_len(vector.len() + self.len());
        }
    }

    pub fn to_vec(&self) -> Vec<u8> {
        let mut vector = Vec::new();
        self.append_to(&mut vector);
        vector
    }

    pub fn zero(&self) {
        static ZEROS: [u8; PAGE_SIZE] = [0; PAGE_SIZE];
        for at in (0..self.len()).step_by(PAGE_SIZE) {
            self.part(at..)
                .write(&ZEROS[..PAGE_SIZE.min(self.len() - at)]);
        }
    }

    #[inline]
    pub fn u32_at(&self, offset: usize) -> &AtomicU32 {
        let word = self.part(offset..).part(..4).as_ptr().cast::<u32>();
        assert!(word.is_aligned());
        // SAFETY: it is aligned and within `self`, whose other accesses count as atomic.
        unsafe { AtomicU32::from_ptr(word) }
    }

    #[inline]
    pub fn u64_at(&self, offset: usize) -> &AtomicU64 {
        let word = self.part(offset..).part(..8).as_ptr().cast::<u64>();
        assert!(word.is_aligned());
        // SAFETY: as above.
        unsafe { AtomicU64::from_ptr(word) }
    }
}

/// In the enclave kernel, the allocator gives exactly this layout a physical page of its own.
#[repr(C, align(4096))]
pub struct Page([UnsafeCell<u8>; PAGE_SIZE]);

impl Page {
    pub fn zeroed() -> Box<Self> {
        // SAFETY: any bytes are a page.
        unsafe { Box::new_zeroed().assume_init() }
    }

    /// Starts with `contents`, and has zeros after them.
    pub fn with(contents: &Bytes) -> Box<Self> {
        let mut page = Box::<Self>::new_uninit();
        // SAFETY: the page is only written, and all of it.
        unsafe {
            let bytes = Bytes::from_raw(page.as_mut_ptr().cast(), PAGE_SIZE);
            bytes.copy_from(contents);
            bytes.part(contents.len()..).zero();
            page.assume_init()
        }
    }
}

impl Deref for Page {
    type Target = Bytes;

    #[inline]
    fn deref(&self) -> &Bytes {
        // SAFETY: the result borrows the page, which is nothing but bytes.
        unsafe { Bytes::from_raw(UnsafeCell::raw_get(self.0.as_ptr()), PAGE_SIZE) }
    }
}

/// It uses no vector register, since in a kernel those hold a program's values.
///
/// # Safety
///
/// `from` must be readable and `to` writable, for `len` bytes.
#[inline]
unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: the caller's promise.
    unsafe {
        asm!(
            "jmp 3f",
            "2:",
            ".irp at, 0, 8, 16, 24, 32, 40, 48, 56",
            "mov rax, [rsi + \\at]",
            "mov [rdi + \\at], rax",
            ".endr",
            "add rsi, 64",
            "add rdi, 64",
            "3: sub rcx, 64",
            "jae 2b",
            "add rcx, 64",
            "jmp 5f",
            "4: mov rax, [rsi]",
            "mov [rdi], rax",
            "add rsi, 8",
            "add rdi, 8",
            "5: sub rcx, 8",
            "jae 4b",
            "add rcx, 8",
            "jz 7f",
            "6: mov al, [rsi + rcx - 1]",
            "mov [rdi + rcx - 1], al",
            "dec rcx",
            "jnz 6b",
            "7:",
            inout("rsi") from => _,
            inout("rdi") to => _,
            inout("rcx") len => _,
            out("rax") _,
            options(nostack),
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_of_any_length_moves_those_bytes_and_no_others() {
        let pattern = Vec::from_iter(1..=200);
        for len in 0..pattern.len() {
            let page = Page::zeroed();
            page.part(3..).write(&pattern[..len]);
            let expected = [&[0; 3], &pattern[..len], &[0; 70]].concat();
            assert_eq!(
                Page::with(page.part(..len + 3)).part(..len + 73).to_vec(),
                expected
            );
            assert_eq!(page.part(..len + 73).to_vec(), expected);
        }
    }

    #[test]
    #[should_panic = "out of range"]
    fn a_copy_cannot_run_over() {
        Page::zeroed().part(PAGE_SIZE - 1..).write(b"ab");
    }
}
