//! The one seam between the kernel's logic and the processor.

use vmpl_abi::enclave::Service;

use crate::prelude::*;

/// What a program's RFLAGS always has: interrupts on, and the bit that cannot be cleared.
pub const FIXED_FLAGS: u64 = 0x202;

/// The machine, as the carrier sees it that is in the kernel.
pub trait Machine {
    /// A count of nanoseconds, by the host. It may stall, jump or run backwards.
    fn nanoseconds(&self) -> u64;
    /// From the processor.
    fn random(&self) -> u64;
    /// What the firmware has vouched for.
    fn cpuid(&self, leaf: u32, subleaf: u32) -> [u32; 4];
    /// The parts of the XSAVE state that are switched on: XCR0.
    fn xsave_features(&self) -> u64;

    fn save(&self, state: &mut Extended);
    fn load(&self, state: &Extended);

    /// The upper half of a page-table root, in which the kernel lives.
    fn kernel_half(&self) -> &Bytes;
    /// Loads CR3. The tables must stay until the next call on this carrier.
    fn switch_tables(&self, root: u64);
    /// Returns when none of `carriers`, a bit for each, has a translation left for `page`, or for
    /// any page.
    fn flush(&self, carriers: u64, page: Option<u64>);

    /// Whether there is memory to spare, if need be after asking Linux.
    fn has_memory(&self) -> bool;
    /// In bytes.
    fn memory_used(&self) -> u64;
    /// Gives Linux the vCPU if its time is up. For work that takes long.
    fn relax(&self);
    /// Gives the server a chance to catch up. Nothing says that it will.
    fn wait_for_server(&self);

    /// Has the monitor vouch for `bundle`, or note that a plain enclave runs. It refuses unless a bundle is
    /// the only enclave of its boot, and a worker's job the only one at present and among other jobs alone.
    fn claim(&self, bundle: Option<&Service>) -> bool;
    /// Keeps a copy of the heap, and sets memory aside for `clones` instances that start from it and write
    /// `memory` bytes each. Returns whether there was enough.
    fn take_snapshot(&self, clones: usize, memory: u64) -> bool;
    /// Whether this is a clone, and `page` is the snapshot's. It must then never be written.
    fn is_frozen(&self, page: &Bytes) -> bool;
}

pub(crate) fn random<const N: usize>(machine: &dyn Machine) -> [u8; N] {
    let mut bytes = [0; N];
    for part in bytes.chunks_mut(8) {
        part.copy_from_slice(&machine.random().as_bytes()[..part.len()]);
    }
    bytes
}

/// The x87 and SSE registers, and the header.
const LEGACY_SIZE: usize = 576;
const MAX_SIZE: usize = 2688;
const MXCSR: usize = 24;
/// The bytes that the processor leaves to software.
pub(crate) const SOFTWARE: core::ops::Range<usize> = 464..512;
const HEADER: usize = 512;

/// The size of the standard XSAVE form, for `features` up to AVX-512.
pub fn xsave_size(features: u64) -> usize {
    match features {
        ..4 => LEGACY_SIZE,
        4..8 => LEGACY_SIZE + 256,
        _ => MAX_SIZE,
    }
}

/// A thread's registers other than the general ones. They stay in the processor during a syscall.
#[derive(Clone)]
#[repr(C, align(64))]
pub struct Extended {
    /// Always fit for XRSTOR, which would fault in the kernel otherwise.
    pub xsave: [u8; MAX_SIZE],
    pub fs_base: u64,
    pub gs_base: u64,
    /// DS, ES, FS and GS.
    pub selectors: [u16; 4],
}

impl Default for Extended {
    fn default() -> Self {
        let mut state = Self {
            xsave: [0; MAX_SIZE],
            fs_base: 0,
            gs_base: 0,
            selectors: [0; 4],
        };
        state.reset_vectors();
        state
    }
}

impl Extended {
    pub(crate) fn reset_vectors(&mut self) {
        self.xsave[..LEGACY_SIZE].fill(0);
        self.xsave[..2].copy_from_slice(&0x37f_u16.to_le_bytes());
        self.xsave[MXCSR..][..2].copy_from_slice(&0x1f80_u16.to_le_bytes());
    }

    /// Takes an image from a signal frame, less every bit that XRSTOR would refuse. One that ends
    /// before the header has only the x87 and SSE registers.
    pub(crate) fn set_vectors(&mut self, image: &[u8], features: u64) -> Result {
        let reserved = image.get(HEADER + 2..HEADER + 24).unwrap_or_default();
        require(reserved.iter().all(|&it| it == 0), EINVAL)?;
        self.xsave[..image.len()].copy_from_slice(image);
        let present = image.get(HEADER).map_or(3, |&bits| bits & features as u8);
        self.xsave[MXCSR + 2..MXCSR + 4].fill(0);
        self.xsave[HEADER..LEGACY_SIZE].fill(0);
        self.xsave[HEADER] = present;
        Ok(())
    }

    /// For a signal frame. A handler may change the x87 and SSE registers there without marking them.
    pub(crate) fn vectors(&self, features: u64) -> Vec<u8> {
        let mut image = self.xsave[..xsave_size(features)].to_vec();
        image[HEADER] |= 3;
        image
    }
}
