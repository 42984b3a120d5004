//! Enclaves: what the monitor, the enclave kernel, the module and the server agree on.
//!
//! In the enclave image, VMPL2 runs the enclave kernel in place of a proxy. It starts as
//! [`crate::proxy`] describes, but with no window: it sees no page of Linux's but rings.
//!
//! Memory changes hands in two steps, so that each side has the monitor's word for it:
//!
//! ```text
//!         CALL_DONATE            ACCEPT
//! Linux  ------------>  Donated  ------>  Enclave
//!        <------------  (zeros)  <------
//!         CALL_RECLAIM           RELEASE
//! ```
//!
//! A ring goes the same way, by `CALL_LEND` and `ACCEPT_RING`, but stays open to Linux.

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::device::{IN, OUT, ioctl};
use crate::proxy::{BLOCK_SIZE, BLOCKS_BASE};

/// Where the kernel has all of private memory.
pub const DIRECT_MAP: u64 = 0xffff_8000_0000_0000;
pub const DIRECT_MAP_SIZE: u64 = 512 << 30;
/// Read-only: a copy of the firmware's CPUID page.
pub const CPUID: u64 = BLOCKS_BASE + crate::monitor::MAX_VCPUS as u64 * BLOCK_SIZE;
/// Read-only: the [`Facts`].
pub const FACTS: u64 = CPUID + 0x1000;
/// A zeroed page, the only one that the kernel's vCPUs share.
pub const SLOTS: u64 = FACTS + 0x1000;

#[derive(IntoBytes, Immutable)]
#[repr(C)]
pub struct Facts {
    /// The address of a page with a [`Mailbox`] for each slot.
    pub mailboxes: u64,
}

/// The start of a vCPU's calling area. The kernel sets `pending` last, and the monitor clears it last.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct KernelCall {
    pub pending: u64,
    pub call: u64,
    pub start: u64,
    /// At most `RUN_PAGES`. A call changes all of them, or none.
    pub pages: u64,
    /// An SVSM result.
    pub status: u64,
}

/// What the enclave kernel can ask of the monitor.
pub mod kernel_call {
    pub const ACCEPT: u64 = 1;
    pub const ACCEPT_RING: u64 = 2;
    /// For either kind.
    pub const RELEASE: u64 = 3;
    /// Empties every vCPU's TLB.
    pub const FLUSH: u64 = 4;
    /// A plain enclave is about to start. Refused once a bundle has been vouched for.
    pub const CLAIM_PLAIN: u64 = 5;
    /// Has the monitor vouch for the [`Service`](super::Service) in the calling area. Refused after any
    /// claim that has succeeded, so a kernel that a program takes over cannot pose as another bundle.
    /// Only a worker's next job can follow a worker's.
    pub const CLAIM_BUNDLE: u64 = 6;
}

/// Where the argument of `CLAIM_BUNDLE` lies in the calling area.
pub const SERVICE_OFFSET: u64 = 64;
/// That of the protocol between a bundle and its visitors, from the preamble on.
pub const CHANNEL_VERSION: u32 = 1;

/// The bundle of this boot, and the keys that its kernel has made.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Service {
    pub version: u32,
    pub flags: u32,
    pub identity: [u8; 32],
    /// Ed25519, for statements.
    pub signing_key: [u8; 32],
    /// X25519, for handshakes.
    pub channel_key: [u8; 32],
}

impl Service {
    pub const VERSION: u32 = 1;
    /// Linux may trace the program.
    pub const DEBUG: u32 = 1 << 0;
    /// The identity of an enclave that runs a job for another machine. No bundle hashes to it.
    pub const WORKER: [u8; 32] = *b"the identity of all vmpl workers";
}

const _: () = assert!(size_of::<KernelCall>() as u64 <= SERVICE_OFFSET);

shared! {
    /// Memory moves in aligned runs of this size. The first page of a donated one stays Linux's.
    pub const RUN_PAGES: u64 = 64;
    pub const RUN_SIZE: u64 = RUN_PAGES << 12;
    pub const MAX_ENCLAVES: usize = 256;

    /// `carrier` is the number of carriers, and `value` the first run.
    pub const WORK_CREATE: u32 = 3;
    /// Runs a carrier until it exits. `value` answers its last exit.
    pub const WORK_RUN_CARRIER: u32 = 4;
    /// Releases one run or ring, until there is none left.
    pub const WORK_DESTROY: u32 = 5;

    /// The work is done, or the program has ended.
    pub const EXIT_DONE: u32 = 16;
    /// The order makes no sense.
    pub const EXIT_REFUSED: u32 = 17;
    /// Another vCPU is in the enclave.
    pub const EXIT_BUSY: u32 = 18;
    /// The carrier wants a donated run, or zero.
    pub const EXIT_MEMORY: u32 = 19;
    /// It wants ring number `value`: 0 leads to the server, and 1 back.
    pub const EXIT_RING: u32 = 20;
    /// The run or ring at `value` can be reclaimed.
    pub const EXIT_RELEASED: u32 = 21;
    /// Its slice is over.
    pub const EXIT_TICK: u32 = 22;
    /// It needs the enclave's lock, which a carrier has that is out in Linux.
    pub const EXIT_CONTENDED: u32 = 23;
    /// It waits for the server.
    pub const EXIT_CALL: u32 = 24;
    /// It has nothing to do for `value` nanoseconds, unless the server has news.
    pub const EXIT_IDLE: u32 = 25;
    /// With these three the enclave is over. The last two leave their reason in ring 0.
    pub const EXIT_OUT_OF_MEMORY: u32 = 26;
    pub const EXIT_FOOLED: u32 = 27;
    pub const EXIT_FAILED: u32 = 28;
    /// Another carrier has had one of those.
    pub const EXIT_STOPPED: u32 = 29;

    pub const FOR_EVER: u64 = u64::MAX;

    pub const FLAG_HOLDS_LOCK: u32 = 1 << 0;
    /// The server has requests to serve.
    pub const FLAG_POSTED: u32 = 1 << 1;
    /// Threads are waiting for a carrier that is idle.
    pub const FLAG_WANTS_CARRIER: u32 = 1 << 2;
    /// From the module: [`Carry::news`] is readable.
    pub const FLAG_NEWS: u32 = 1 << 3;

    /// On `/dev/vmpl`: returns a descriptor for an enclave, which has no memory yet. The enclave is
    /// destroyed with the last copy of that. EOPNOTSUPP unless this is the enclave image.
    pub const IOC_OPEN_ENCLAVE: u32 = ioctl::<()>(0, 32);
    /// On that descriptor, once: makes the enclave, with so many carriers. Its memory is charged to the
    /// cgroups of the threads that run it. Afterwards `mmap` gives the two rings, one after the other.
    pub const IOC_START: u32 = ioctl::<u32>(IN, 33);
    /// Lends the calling thread to a carrier, until the server is needed. A signal gives EINTR.
    pub const IOC_CARRY: u32 = ioctl::<Carry>(IN | OUT, 34);

    ---

    pub struct Order as "vmpl_order" {
        /// A `WORK_*` value.
        pub work: u32,
        pub enclave: u32,
        pub carrier: u32,
        pub slice_ns: u32,
        pub tsc_aux: u32,
        pub tsc_khz: u32,
        pub value: u64,
    }

    pub struct Outcome as "vmpl_outcome" {
        /// An `EXIT_*` value.
        pub exit: u32,
        /// `FLAG_*` bits.
        pub flags: u32,
        pub value: u64,
    }

    /// The module fills `order`, raises `request`, and switches to the level until `done` equals it.
    pub struct Mailbox as "vmpl_mailbox" {
        pub request: u64,
        pub done: u64,
        pub order: Order,
        pub outcome: Outcome,
    }

    pub struct Carry as "vmpl_carry" {
        pub carrier: u32,
        /// A descriptor. The call also returns at the end of a slice in which it is readable.
        pub news: u32,
        /// Out.
        pub outcome: Outcome,
    }
}

const _: () = assert!(size_of::<Mailbox>() * crate::monitor::MAX_VCPUS <= 4096);
