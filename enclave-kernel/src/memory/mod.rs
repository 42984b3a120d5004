//! A program's memory: its page tables, its areas, its faults, and the kernel's copies to and from it.
//!
//! A page is an ordinary allocation with a count of its users, so it is freed when the last mapping or
//! cache drops it, and it may be written in place exactly when there is no other user.

mod buffer;
mod calls;
mod fault;
mod space;
mod tables;
mod user;

use core::ops::{Add, Deref};

use vmpl_abi::enclave::DIRECT_MAP_SIZE;
use vmpl_outside::Ending;
use vmpl_shared::Page;

pub use buffer::{Buffer, Piece};
pub use fault::Fault;
pub use space::{Area, Space, TOP};
pub use user::Memory;

use crate::prelude::*;

pub const PAGE: u64 = vmpl_shared::PAGE_SIZE as u64;

/// Where a program says that something is. Having one proves nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub struct Address(pub u64);

impl Address {
    pub const NULL: Self = Self(0);

    pub fn non_null(self) -> Option<Self> {
        (self != Self::NULL).then_some(self)
    }

    pub fn page(self) -> u64 {
        self.0 & !(PAGE - 1)
    }

    pub fn offset(self) -> usize {
        (self.0 % PAGE) as usize
    }
}

/// It wraps, as the processor's arithmetic does.
impl Add<u64> for Address {
    type Output = Self;

    fn add(self, bytes: u64) -> Self {
        Self(self.0.wrapping_add(bytes))
    }
}

bitflags::bitflags! {
    /// The bits of `mmap`'s protection.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Rights: u32 {
        const READ = 1;
        const WRITE = 2;
        const EXECUTE = 4;
    }
}

impl Rights {
    pub const DATA: Self = Self::READ.union(Self::WRITE);

    /// The processor lets a page be read that it lets be used at all.
    fn allow(self, access: Self) -> bool {
        !self.is_empty() && (self | Self::READ).contains(access)
    }
}

struct Allocation(Box<Page>);

#[derive(Clone)]
pub struct Frame(Rc<Allocation>);

impl Frame {
    pub fn zeroed() -> Self {
        Self(Rc::new(Allocation(Page::zeroed())))
    }

    pub fn with(contents: &Bytes) -> Self {
        Self(Rc::new(Allocation(Page::with(contents))))
    }

    pub fn is_shared(&self) -> bool {
        Rc::strong_count(&self.0) > 1
    }
}

impl Deref for Frame {
    type Target = Bytes;

    fn deref(&self) -> &Bytes {
        &self.0.0
    }
}

/// The address of a page as a page-table entry has it. Pages lie in the direct map, and are private.
pub fn physical(page: *const u8) -> u64 {
    const C_BIT: u64 = 1 << 51;
    (page.addr() as u64 % DIRECT_MAP_SIZE) | C_BIT
}

impl Kernel {
    /// Whether more can be allocated, if need be after the caches are dropped. If not, the enclave
    /// ends. The allocator has a reserve, so that it can do so in good order.
    pub(crate) fn check_memory(&self) -> bool {
        let fits = || self.machine.has_memory() && (!self.link.is_remote || self.is_within_limit());
        let has_memory = fits() || {
            self.fs.cache.shrink(0);
            self.fs.ahead.clear();
            fits()
        };
        if !has_memory {
            self.end(Ending::OutOfMemory);
        }
        has_memory
    }

    /// Call it before each allocation whose number the program chooses.
    pub(crate) fn reserve_memory(&self) -> Result {
        self.relax();
        require(self.check_memory(), ENOMEM)
    }
}
