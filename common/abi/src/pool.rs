//! The memory pool, from which the proxy serves anonymous mappings.
//!
//! It is a range of the task's addresses that Linux does not use. Each of its shadow entries holds a
//! zeroed page that the level may write, and is not present. The proxy maps memory by changing those
//! entries alone, and reaches them through the root's slot for itself. Before the task next enters
//! Linux, the module turns what is still in use into mappings of Linux's.

shared! {
    /// In a root with a pool, this top-level slot points to the root.
    pub const SELF_SLOT: usize = 509;
    /// Through that slot, the entry for page `n` of the address space is word `n` from here.
    pub const ENTRIES_BASE: u64 = 0xffff_fe80_0000_0000;
    /// In an entry: the program has mapped the page. Present and writable are its protection, and a
    /// page that is not dirty is still zero.
    pub const POOL_IN_USE: u64 = 1 << 56;

    ---

    pub struct Pool as "vmpl_pool_range" {
        pub base: u64,
        /// Zero if the task has no pool for this entry.
        pub pages: u32,
        /// No page from this one on is in use.
        pub top: u32,
    }
}

const _: () = assert!(ENTRIES_BASE == 0xffff << 48 | (SELF_SLOT as u64) << 39);
