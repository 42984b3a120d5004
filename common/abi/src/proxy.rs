//! The address space and the first state that the monitor gives the proxy.
//!
//! The image is text and read-only data, nothing writable, so both levels run the same measured
//! pages. All that the proxy writes is in a block for each vCPU and level.
//!
//! The proxy starts at the first byte of its text, in 64-bit mode at CPL0, with interrupts off,
//! restricted injection and DebugSwap on, EFER.NXE and CR0.WP set, and CS = 0x10, SS = 0x18. CR3 is the
//! level's idle root, RDI is the vCPU's block, and RSP is the end of that block.

use core::ops::Range;

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// Where the text is mapped. Read-only data follows at the next page boundary.
pub const IMAGE_BASE: u64 = 0xffff_ffff_8000_0000;
pub const IMAGE_LIMIT: u64 = 2 << 20;

/// The block of the vCPU in slot `n` is at `BLOCKS_BASE + n * BLOCK_SIZE`.
pub const BLOCKS_BASE: u64 = IMAGE_BASE + IMAGE_LIMIT;
pub const BLOCK_SIZE: u64 = 0x1_0000;

/// Offsets in a block. All parts start zeroed and are writable and not executable. The gaps are
/// unmapped, and guard the stacks.
pub mod block {
    use super::{BLOCK_SIZE, Range};

    /// Private. Begins with a [`super::Boot`].
    pub const STATE: Range<u64> = 0..0x1000;
    /// Shared with the host.
    pub const GHCB: Range<u64> = 0x2000..0x3000;
    /// Shared with the host.
    pub const DOORBELL: Range<u64> = 0x3000..0x4000;
    /// Private.
    pub const TRAP_STACKS: Range<u64> = 0x5000..0x6000;
    /// Private, and only in the enclave kernel's. Begins with a [`crate::enclave::KernelCall`].
    pub const CALLING_AREA: Range<u64> = 0x7000..0x8000;
    /// Private.
    pub const STACK: Range<u64> = 0xc000..BLOCK_SIZE;
}

/// What the monitor tells the proxy about its vCPU.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Boot {
    pub slot: u64,
    pub ghcb_gpa: u64,
    pub doorbell_gpa: u64,
    /// CR3 for a root in the proxy's own memory that maps the window and the proxy, and no program.
    pub idle_root: u64,
}

/// Why a proxy ends the guest: its termination codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Fatal {
    Panic = 1,
    Exception = 2,
    HostRefused = 3,
    UnvalidatedPage = 4,
    NestedDoorbell = 5,
    MachineCheck = 6,
}

impl Fatal {
    const EXPLAINED: [(Self, &str); 6] = [
        (Self::Panic, "the proxy failed one of its own checks"),
        (Self::Exception, "the proxy caused an exception"),
        (Self::HostRefused, "the host refused a request of the proxy"),
        (
            Self::UnvalidatedPage,
            "the host replaced a page of a confined program or of the proxy",
        ),
        (
            Self::NestedDoorbell,
            "the host injected #HV while it was masked",
        ),
        (Self::MachineCheck, "the host reported a machine check"),
    ];

    pub fn explain(code: u8) -> Option<&'static str> {
        let found = Self::EXPLAINED
            .iter()
            .find(|(fatal, _)| *fatal as u8 == code);
        found.map(|&(_, text)| text)
    }
}
