//! The pool's shadow entries and the pages behind them.

use proxy_kernel::pool::{Pages, Protection};
use vmpl_abi::pool::{ENTRIES_BASE, POOL_IN_USE, Pool};
use vmpl_snp::PAGE_SIZE;
use x86_64::VirtAddr;
use x86_64::instructions::tlb;

const PRESENT: u64 = 1 << 0;
const WRITABLE: u64 = 1 << 1;
const USER: u64 = 1 << 2;
const DIRTY: u64 = 1 << 6;

pub struct PoolPages(Pool);

impl PoolPages {
    /// # Safety
    ///
    /// While this lives, the task that has been given `pool` must be loaded. The module gives a pool
    /// only to a task that is alone in its memory, and does not touch it during the stay.
    pub unsafe fn new(pool: Pool) -> Self {
        Self(pool)
    }

    fn address(&self, page: usize) -> u64 {
        assert!(page < self.0.pages as usize);
        self.0.base + page as u64 * PAGE_SIZE
    }

    fn entry(&self, page: usize) -> *mut u64 {
        (ENTRIES_BASE + self.address(page) / PAGE_SIZE * 8) as *mut u64
    }

    fn read(&self, page: usize) -> u64 {
        // SAFETY: the page is the pool's, so its table exists, and the root maps it here.
        unsafe { self.entry(page).read_volatile() }
    }

    fn write(&mut self, page: usize, entry: u64) {
        let was_present = self.read(page) & PRESENT != 0;
        // SAFETY: as in `read`. No caller changes which frame the entry names.
        unsafe { self.entry(page).write_volatile(entry) };
        if was_present {
            tlb::flush(VirtAddr::new(self.address(page)));
        }
    }

    /// Makes the page ours, beyond the reach of SMAP and of the program's keys. Returns its entry.
    fn open(&mut self, page: usize) -> (*mut u8, u64) {
        let entry = self.read(page);
        self.write(page, entry & !USER | PRESENT | WRITABLE);
        // The compiler does not know that the entry governs the accesses that follow.
        core::sync::atomic::compiler_fence(core::sync::atomic::Ordering::SeqCst);
        (self.address(page) as *mut u8, entry)
    }

    fn close(&mut self, page: usize, entry: u64) {
        core::sync::atomic::compiler_fence(core::sync::atomic::Ordering::SeqCst);
        self.write(page, entry);
    }
}

impl Pages for PoolPages {
    fn protection(&self, page: usize) -> Option<Protection> {
        let entry = self.read(page);
        (entry & POOL_IN_USE != 0).then_some(match entry & (PRESENT | WRITABLE) {
            0 => Protection::None,
            PRESENT => Protection::Read,
            _ => Protection::ReadWrite,
        })
    }

    fn protect(&mut self, page: usize, protection: Protection) {
        let bits = match protection {
            Protection::None => 0,
            Protection::Read => PRESENT,
            Protection::ReadWrite => PRESENT | WRITABLE,
        };
        let entry = self.read(page) & !(PRESENT | WRITABLE);
        self.write(page, entry | POOL_IN_USE | bits);
    }

    fn free(&mut self, page: usize) {
        let entry = self.read(page);
        if entry & DIRTY != 0 {
            let (bytes, _) = self.open(page);
            // SAFETY: the page is open, and the level may write it.
            unsafe { bytes.write_bytes(0, PAGE_SIZE as usize) };
        }
        self.close(page, entry & !(POOL_IN_USE | PRESENT | WRITABLE | DIRTY));
    }

    fn copy(&mut self, from: usize, to: usize) {
        if self.read(from) & DIRTY == 0 {
            return;
        }
        let ((source, from_entry), (target, to_entry)) = (self.open(from), self.open(to));
        // SAFETY: both pages are open.
        unsafe { target.copy_from(source, PAGE_SIZE as usize) };
        self.close(from, from_entry);
        self.close(to, to_entry | DIRTY);
    }
}
