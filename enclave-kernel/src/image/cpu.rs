//! One vCPU: how it is set up, and how a program gets on and off it.
//!
//! Nothing is inherited from Linux. The kernel is built without floating point and uses no segment
//! base, so all but the general registers stay the program's until they are saved.

use core::arch::asm;

use enclave_kernel::{Extended, FIXED_FLAGS};
use vmpl_abi::enclave::CPUID;
use vmpl_abi::run::Regs;
use vmpl_bare_metal::exception::{Exception, GENERAL_PROTECTION, Stop};
use vmpl_bare_metal::kernel::{Host, UserMode, Vcpu};
use x86_64::VirtAddr;
use x86_64::registers::control::{Cr4, Cr4Flags};
use x86_64::registers::segmentation::{DS, ES, FS, GS, Segment, Segment64, SegmentSelector};
use x86_64::registers::xcontrol::XCr0;

use crate::monitor::Monitor;

/// The flags that a program could set for itself. IOPL is not among them.
const PROGRAM_FLAGS: u64 = 0x25_4dd5;

pub struct Cpu {
    pub host: Host,
    pub monitor: Monitor,
    pub idle_root: u64,
    user: UserMode,
}

/// An entry of the firmware's CPUID page.
#[repr(C)]
struct Leaf {
    leaf: u32,
    subleaf: u32,
    _state: [u64; 2],
    answer: [u32; 4],
    _reserved: u64,
}

#[repr(C)]
struct CpuidPage {
    count: u32,
    _reserved: [u32; 3],
    leaves: [Leaf; 64],
}

/// The firmware lets the host hide a feature. Every processor with SNP has these, and without them the kernel
/// would drop two guards, and programs would take to ciphers that leak through the caches.
pub fn cpuid(leaf: u32, subleaf: u32) -> [u32; 4] {
    /// With SSE3, SSSE3, SSE4.1, SSE4.2 and RDRAND.
    const AES_AND_CLMUL: u32 = 0x4218_0203;
    const FXSR_SSE_AND_SSE2: u32 = 7 << 24;
    const SMEP_AND_SMAP: u32 = 1 << 7 | 1 << 20;
    let [eax, ebx, ecx, edx] = offered(leaf, subleaf);
    match (leaf, subleaf) {
        (0, _) => [eax.max(7), ebx, ecx, edx],
        (1, _) => [eax, ebx, ecx | AES_AND_CLMUL, edx | FXSR_SSE_AND_SSE2],
        (7, 0) => [eax, ebx | SMEP_AND_SMAP, ecx, edx],
        _ => [eax, ebx, ecx, edx],
    }
}

/// Zeros for a leaf that the firmware has not checked.
fn offered(leaf: u32, subleaf: u32) -> [u32; 4] {
    // SAFETY: the monitor has mapped a copy of the page, which nobody writes.
    let page: &CpuidPage = unsafe { &*core::ptr::with_exposed_provenance(CPUID as usize) };
    let has_subleaves = matches!(
        leaf,
        4 | 7 | 0xb | 0xd | 0xf | 0x10 | 0x8000_001d | 0x8000_0020 | 0x8000_0026
    );
    let mut leaves = page.leaves.iter().take(page.count as usize);
    leaves
        .find(|it| it.leaf == leaf && (it.subleaf == subleaf || !has_subleaves))
        .map_or([0; 4], |it| it.answer)
}

/// x87 and SSE, with AVX and then AVX-512 if the processor has them.
pub fn xsave_features() -> u64 {
    let supported = u64::from(cpuid(0xd, 0)[0]);
    [0xe7, 7]
        .into_iter()
        .find(|set| supported & set == *set)
        .unwrap_or(3)
}

/// # Safety
///
/// The tables must map the kernel, and the stack that it is on, as the present ones do.
pub unsafe fn write_cr3(root: u64) {
    // SAFETY: the caller's promise.
    unsafe { asm!("mov cr3, {}", in(reg) root, options(nostack, preserves_flags)) };
}

pub fn save(state: &mut Extended) {
    (state.fs_base, state.gs_base) = (FS::read_base().as_u64(), GS::read_base().as_u64());
    state.selectors = [DS::get_reg(), ES::get_reg(), FS::get_reg(), GS::get_reg()].map(|it| it.0);
    // SAFETY: the area is aligned, and large enough for all that XCR0 can have.
    unsafe {
        asm!("xsave64 [{}]", in(reg) state.xsave.as_mut_ptr(), in("eax") u32::MAX, in("edx") u32::MAX)
    };
}

/// Leaves nothing of the program that ran before.
pub fn load(state: &Extended) {
    let [ds, es, fs, gs] = state.selectors;
    // SAFETY: the kernel depends on none of these registers. Each selector is null, or one that a
    // program has loaded from a GDT like this one. `Extended` keeps its area fit for XRSTOR.
    unsafe {
        load_selector::<DS>(ds);
        load_selector::<ES>(es);
        load_selector::<FS>(fs);
        load_selector::<GS>(gs);
        FS::write_base(VirtAddr::new_truncate(state.fs_base));
        GS::write_base(VirtAddr::new_truncate(state.gs_base));
        // On AMD's processors, XRSTOR can leave the last x87 instruction's addresses in place.
        asm!("fninit", "xrstor64 [{}]", in(reg) state.xsave.as_ptr(), in("eax") u32::MAX, in("edx") u32::MAX);
    }
}

/// # Safety
///
/// `selector` must be null, or name a user segment.
unsafe fn load_selector<S: Segment>(selector: u16) {
    if S::get_reg().0 != selector {
        // SAFETY: the caller's promise.
        unsafe { S::set_reg(SegmentSelector(selector)) };
    }
}

impl Cpu {
    pub fn new(vcpu: Vcpu) -> Self {
        let [_, extensions, more, _] = cpuid(7, 0);
        let mut guards = Cr4Flags::empty();
        guards.set(
            Cr4Flags::SUPERVISOR_MODE_EXECUTION_PROTECTION,
            extensions & 1 << 7 != 0,
        );
        guards.set(
            Cr4Flags::SUPERVISOR_MODE_ACCESS_PREVENTION,
            extensions & 1 << 20 != 0,
        );
        guards.set(
            Cr4Flags::USER_MODE_INSTRUCTION_PREVENTION,
            more & 1 << 2 != 0,
        );
        // SAFETY: the firmware has vouched for each feature, and the kernel never touches a program's
        // addresses. The block is this vCPU's.
        unsafe {
            Cr4::update(|flags| flags.insert(guards));
            XCr0::write_raw(xsave_features());
            Self {
                monitor: Monitor::new(vcpu.block),
                idle_root: vcpu.boot.idle_root,
                host: vcpu.host,
                user: vcpu.user,
            }
        }
    }

    /// Runs the program whose tables and extended state are loaded, until it stops.
    pub fn run(&mut self, regs: &mut Regs) -> Stop {
        // IRETQ would fault in the kernel.
        if VirtAddr::try_new(regs.rip).is_err() {
            return Stop::Exception(Exception {
                vector: GENERAL_PROTECTION,
                error_code: 0,
                address: 0,
            });
        }
        regs.rflags = regs.rflags & PROGRAM_FLAGS | FIXED_FLAGS;
        // SAFETY: IOPL is 0, and no root gives user mode anything in its upper half.
        unsafe { self.user.run(regs) }
    }
}
