//! A Linux that writes and asks what the input says. A step is RAX, RCX, RDX and R8.

use std::mem::offset_of;

use svsm_monitor::{Vcpu, layout};
use vmpl_abi::enclave::kernel_call::{ACCEPT, ACCEPT_RING, FLUSH, RELEASE};
use vmpl_snp::vmsa::{EFER_SVME, EXIT_VMGEXIT, Vmsa};
use vmpl_snp::{Gpa, GpaRange, PageSize, Rights, Vmpl};
use zerocopy::{FromBytes, IntoBytes};

use crate::enclave_kernel::{Kernel, Ledger, Move};
use crate::machine::State;
use crate::replay::Replay;

const REMAP_CA: u64 = 0;
const PVALIDATE: u64 = 1;
const CREATE_VCPU: u64 = 2;
const DELETE_VCPU: u64 = 3;
const ATTEST: u64 = 1 << 32;
const QUERY: u64 = (vmpl_abi::monitor::PROTOCOL as u64) << 32;
const CREATE_LEVEL: u64 = QUERY + 1;
const START_VCPU: u64 = QUERY + 2;
const SET_RIGHTS: u64 = QUERY + 3;
const DONATE: u64 = QUERY + 4;
const LEND: u64 = QUERY + 5;
const RECLAIM: u64 = QUERY + 6;
/// No call: Linux stores RDX at RCX, if the RMP lets it.
const STORE: u64 = 0xff;
/// The enclave kernel, if it has started, makes call R8 for the RDX pages at RCX.
const KERNEL: u64 = 0xfe;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Image {
    Stock,
    Enclave,
}

pub fn every_call() -> Vec<u8> {
    let [list, page, window, vmsa, area] = [1, 2, 3, 4, 5].map(|n| (2 << 20) + n * 0x1000);
    let field = |offset: usize| vmsa + offset as u64;
    let steps = [
        [QUERY, 0, 0, 0],
        [CREATE_LEVEL, 2, window, 0],
        [START_VCPU, 2, 0, 0],
        [STORE, list, 2 << 32 | 1, 0],
        [STORE, list + 8, page | 7, 0],
        [SET_RIGHTS, list, 0, 0],
        [STORE, list, 2, 0],
        [STORE, list + 8, page, 0],
        [STORE, list + 16, page | 4, 0],
        [PVALIDATE, list, 0, 0],
        [STORE, field(offset_of!(Vmsa, vmpl)), 1, 0],
        [STORE, field(offset_of!(Vmsa, efer)), EFER_SVME, 0],
        [STORE, field(offset_of!(Vmsa, sev_features)), 0x21, 0],
        [CREATE_VCPU, vmsa, area, 4],
        [DELETE_VCPU, vmsa, 0, 0],
        [STORE, list, page, 0],
        [STORE, list + 8, 0x1000, 0],
        [STORE, list + 16, list, 0],
        [STORE, list + 24, 64, 0],
        [STORE, list + 32, page, 0],
        [STORE, list + 40, 0x1000, 0],
        [ATTEST, list, 0, 0],
        [REMAP_CA, area, 0, 0],
    ];
    steps.as_bytes().to_vec()
}

pub fn every_enclave_call() -> Vec<u8> {
    let [list, mailboxes, window, run, ring] = [1, 2, 3, 4, 6].map(|n| (2 << 20) + n * 0x1000);
    let steps = [
        [CREATE_LEVEL, 2, mailboxes, 0],
        [CREATE_LEVEL, 3, window, 0],
        [START_VCPU, 2, 0, 0],
        [STORE, list, 3 << 32 | 1, 0],
        [STORE, list + 8, run | 7, 0],
        [SET_RIGHTS, list, 0, 0],
        [STORE, run, !0, 0],
        [DONATE, run, 2, 0],
        [LEND, ring, 2, 0],
        [KERNEL, run, 2, ACCEPT],
        [KERNEL, ring, 2, ACCEPT_RING],
        [KERNEL, 0, 0, FLUSH],
        [KERNEL, run, 2, RELEASE],
        [KERNEL, ring, 2, RELEASE],
        [RECLAIM, run, 4, 0],
        [STORE, list, 1, 0],
        [STORE, list + 8, run, 0],
        [PVALIDATE, list, 0, 0],
    ];
    steps.as_bytes().to_vec()
}

/// Returns how many calls were refused.
pub fn run(image: Image, steps: &[u8]) -> usize {
    let (platform, shared) = (Replay::recording(), Default::default());
    if image == Image::Enclave {
        platform.machine.state().add_enclave_kernel();
    }
    let monitor = svsm_monitor::boot(&platform, &shared).unwrap();
    let mut vcpu = Vcpu::join(monitor, &platform, 0).unwrap();
    let state = || platform.machine.state();
    let vmsa = state().host.vmsas[&(0, Vmpl::One)];
    let (monitor_memory, mut calling_area) = read_secrets(&state(), vmsa);

    let (mut refused, mut ledger) = (0, Ledger::default());
    for step in steps.chunks_exact(size_of::<[u64; 4]>()) {
        let [rax, rcx, rdx, r8] = <[u64; 4]>::read_from_bytes(step).unwrap();
        if rax == STORE {
            store(&mut state(), Gpa(rcx), rdx.as_bytes());
            continue;
        }
        let (status, moved) = if rax == KERNEL {
            let Some(kernel) = Kernel::find(&state(), 0) else {
                refused += 1;
                continue;
            };
            kernel.ask(&mut state(), r8, rcx, rdx);
            vcpu.step().expect("no call stops the monitor");
            (kernel.status(&state()), Move::of_kernel(r8))
        } else {
            if !store(&mut state(), calling_area, &[1]) {
                break;
            }
            let mut registers: Vmsa = state().get(vmsa);
            (registers.rax, registers.rcx, registers.rdx, registers.r8) = (rax, rcx, rdx, r8);
            registers.exit_code = EXIT_VMGEXIT;
            state().poke(vmsa, registers.as_bytes());
            vcpu.step().expect("no call stops the monitor");
            (state().get::<Vmsa>(vmsa).rax, Move::of_linux(rax))
        };

        assert!(
            state().stale.is_empty(),
            "a right was taken without a flush"
        );
        match (status, moved) {
            (0, Some(call)) => {
                assert!(image == Image::Enclave, "the stock image served {call:?}");
                ledger.record(&mut state(), call, rcx, rdx);
            }
            (0, None) if rax == REMAP_CA => calling_area = Gpa(rcx),
            (0, None) => {}
            _ => refused += 1,
        }
        ledger.check(&state());
    }
    check_rmp(&state(), monitor_memory, &ledger);
    refused
}

/// Follows the boot parameters to the secrets page, as Linux does.
fn read_secrets(state: &State, vmsa: Gpa) -> (GpaRange, Gpa) {
    let setup_data: Gpa = state.get(Gpa(state.get::<Vmsa>(vmsa).rsi) + 0x250);
    let blob = Gpa(state.get::<u32>(setup_data + 16).into());
    let secrets: Gpa = state.get(blob + 8);
    let [base, size, calling_area]: [u64; 3] = state.get(secrets + 0x140);
    let memory = GpaRange::checked(Gpa(base), size).unwrap();
    (memory, Gpa(calling_area))
}

fn store(state: &mut State, to: Gpa, bytes: &[u8]) -> bool {
    let writable = |gpa: Gpa| {
        let entry = state.entry(gpa.align_down(PageSize::Small));
        entry.validated && entry.rights[0].contains(Rights::WRITE)
    };
    let allowed = writable(to) && writable(to + (bytes.len() as u64 - 1));
    if allowed {
        state.poke(to, bytes);
    }
    allowed
}

fn check_rmp(state: &State, monitor_memory: GpaRange, ledger: &Ledger) {
    for (&page, entry) in &state.rmp {
        let [linux, two, three] = entry.rights;
        let lower = two | three;
        let sound = if monitor_memory.contains(page) {
            let for_a_proxy = page >= layout::PROXY && !entry.vmsa;
            linux.is_empty()
                && entry.validated == entry.private
                && (for_a_proxy || lower.is_empty())
                && !(two & three).contains(Rights::WRITE)
                && !ledger.has(page)
        } else if ledger.has(page) {
            // The ledger has checked it after every call.
            true
        } else if entry.vmsa {
            linux == Rights::READ && lower.is_empty() && state.get::<Vmsa>(page).vmpl == 1
        } else if entry.validated {
            linux.is_all() && !lower.contains(Rights::SUPERVISOR_EXECUTE)
        } else {
            (linux | lower).is_empty()
        };
        assert!(sound, "{page:?} is {entry:?}");
    }
}
