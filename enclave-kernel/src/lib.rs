//! A small Linux-compatible kernel, which runs programs where the guest's Linux cannot see them.
//!
//! It has two enemies. The program may pass anything to any call. The outside, which is Linux, its
//! server and the host, may answer anything at any time. Whatever comes from either is copied once,
//! checked, and then used.
//!
//! One [`Kernel`] is one enclave, and shares nothing with another. Its *carriers* are its virtual CPUs:
//! each runs program code in parallel with the others, but only one at a time is in here. So there are
//! no locks. A call that has to wait returns, and is made again from the start when its thread wakes,
//! so threads need no kernel stacks either.
//!
//! This library is all of the logic, and runs on the host too. `src/image` is the machine under it.

#![no_std]
#![forbid(unsafe_code)]

extern crate alloc;

mod bundle;
mod exception;
mod file;
mod fs;
mod launch;
mod machine;
mod memory;
mod net;
mod outside;
mod policy;
mod process;
mod sched;
mod sealed;
mod signal;
mod syscall;
mod time;
mod worker;

pub use machine::{Extended, FIXED_FLAGS, Machine, xsave_size};
pub use memory::physical;
pub use sched::Next;
pub use sealed::{Progress, Turn};

use prelude::*;

/// What nearly every module needs.
mod prelude {
    pub use alloc::boxed::Box;
    pub use alloc::collections::{BTreeMap, VecDeque};
    pub use alloc::rc::{Rc, Weak};
    pub use alloc::vec::Vec;
    pub use alloc::{format, vec};
    pub use core::cell::{Cell, RefCell};

    pub use vmpl_outside::errno::*;
    pub use vmpl_shared::Bytes;
    pub use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

    pub use crate::Kernel;
    pub use crate::file::{File, Object};
    pub use crate::fs::Inode;
    pub use crate::memory::{Address, Buffer, Frame, PAGE};
    pub use crate::process::{Process, Thread};
    pub use crate::sched::{WAIT, WAIT_ONCE, WaitQueue};
    pub use crate::syscall::Task;

    pub type Result<T = ()> = core::result::Result<T, Errno>;

    pub fn require(condition: bool, errno: Errno) -> Result {
        if condition { Ok(()) } else { Err(errno) }
    }

    /// Refuses bits that are not `known`.
    pub fn only(flags: u32, known: u32) -> Result {
        require(flags & !known == 0, EINVAL)
    }
}

pub struct Kernel {
    machine: Rc<dyn Machine>,
    link: Rc<outside::Link>,
    clock: time::Clock,
    alarms: Rc<time::Alarms>,
    scheduler: sched::Scheduler,
    processes: process::Table,
    futexes: process::Futexes,
    fs: fs::Namespace,
    net: net::Network,
    terminal: file::Terminal,
    policy: vmpl_outside::Policy,
    system: launch::System,
    bundle: Option<bundle::Bundle>,
    /// For a sealed bundle.
    service: Option<sealed::Service>,
    /// In bytes. Only a worker's kernel keeps it up.
    peak_memory: Cell<u64>,
    /// Mapped wherever a program reads memory that it has never written.
    zeros: Frame,
    /// Set once. No program code starts to run afterwards.
    ending: Cell<Option<vmpl_outside::Ending>>,
}

impl Kernel {
    fn random<const N: usize>(&self) -> [u8; N] {
        machine::random(&*self.machine)
    }

    /// Ends the enclave as soon as the current call has returned.
    fn end(&self, ending: vmpl_outside::Ending) {
        self.ending.set(self.ending.get().or(Some(ending)));
    }
}
