//! The ring through which a worker on another vCPU serves calls while the caller stays in its level.
//!
//! A sandbox has one, in the window. The module gives a task an idle slot for each entry to the level.
//!
//! | From | To | By | Means |
//! |---|---|---|---|
//! | `IDLE` | `POSTED` | proxy | the call is in the slot |
//! | `POSTED` | `IDLE` | proxy, by exchange | withdrawn: it goes the ordinary way |
//! | `POSTED` | `TAKEN` | worker, by exchange | it can no longer be withdrawn |
//! | `TAKEN` | `DONE` | worker | `result` is the call's |
//! | `TAKEN` | `DECLINED` | worker | nothing has happened: it goes the ordinary way |
//! | `DONE`, `DECLINED` | `IDLE` | proxy or module | |

use syscalls::x86_64::Sysno;

const fn bit(call: Sysno) -> u64 {
    1 << call as u32
}

shared! {
    pub const HOT_IDLE: u32 = 0;
    pub const HOT_POSTED: u32 = 1;
    pub const HOT_TAKEN: u32 = 2;
    pub const HOT_DONE: u32 = 3;
    pub const HOT_DECLINED: u32 = 4;

    /// A bit for each call that may be posted.
    pub const HOT_CALLS: u64 = bit(Sysno::read) | bit(Sysno::write) | bit(Sysno::lseek)
        | bit(Sysno::pread64) | bit(Sysno::pwrite64) | bit(Sysno::readv) | bit(Sysno::writev);
    pub const HOT_SLOTS: usize = 32;

    ---

    /// One cache line.
    pub struct HotSlot as "vmpl_hot_slot" {
        /// A `HOT_*` state.
        pub state: u32,
        /// The caller's, since Linux obeys it when it copies.
        pub pkru: u32,
        pub number: u64,
        pub args: [u64; 4],
        pub result: u64,
        pub reserved: u64,
    }

    pub struct HotRing as "vmpl_hot_ring" {
        pub slots: [HotSlot; HOT_SLOTS],
        /// Not zero while the worker looks at the slots. Only a hint, which the proxy may clear.
        pub polling: u64,
    }
}

const _: () = assert!(size_of::<HotSlot>() == 64 && size_of::<HotRing>() <= 4096);
