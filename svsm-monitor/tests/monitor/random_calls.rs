//! Whatever Linux and the enclave kernel ask for, in whatever order, the monitor's invariants hold.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{RngSeed, TestCaseResult};
use svsm_monitor::layout;
use vmpl_abi::enclave::kernel_call::{ACCEPT, ACCEPT_RING, FLUSH, RELEASE};
use vmpl_snp::vmsa::Vmsa;
use vmpl_snp::{Gpa, Rights};

use crate::enclave_kernel::{Kernel, Ledger, Move};
use crate::guest::*;

#[derive(Clone, Debug)]
enum Step {
    Call(u64, [u64; 3]),
    Pvalidate(Vec<u64>),
    SetRights(u8, Vec<u64>),
    WriteVmsa(Gpa, u8),
    /// These two take a call, and the start and the pages of a run.
    Move(u64, u64, u64),
    KernelCall(u64, u64, u64),
}

fn free_page() -> impl Strategy<Value = Gpa> {
    select(vec![page(0), page(1), page(2), FREE_BLOCK])
}

fn address() -> impl Strategy<Value = u64> {
    let monitor = (0..0x140u64).prop_map(|n| layout::BASE.0 + n * 0x1000);
    prop_oneof![12 => free_page().prop_map(|page| page.0), 1 => monitor, 1 => any::<u64>()]
}

fn entries(bits: &'static [u64]) -> impl Strategy<Value = Vec<u64>> {
    vec(
        (address(), select(bits)).prop_map(|(page, bits)| page | bits),
        1..4,
    )
}

fn step() -> impl Strategy<Value = Step> {
    let call = select(vec![PVALIDATE, CREATE_VCPU, DELETE_VCPU, SET_RIGHTS]);
    prop_oneof![
        (call, address(), address())
            .prop_map(|(call, rcx, rdx)| Step::Call(call, [rcx, rdx, SECOND_APIC_ID])),
        entries(&[0, 1, 4, 5, 8, 12, 12, 12]).prop_map(Step::Pvalidate),
        (2..4u8, entries(&[0, 1, 2, 3, 4, 7, 15]))
            .prop_map(|(level, list)| Step::SetRights(level, list)),
        (free_page(), select(vec![0, 1, 1, 1, 2]))
            .prop_map(|(page, vmpl)| Step::WriteVmsa(page, vmpl)),
    ]
}

fn enclave_step() -> impl Strategy<Value = Step> {
    let run = || (address(), select(vec![0, 1, 1, 1, 1, 2, 3]));
    prop_oneof![
        (select(vec![DONATE, LEND, RECLAIM, RECLAIM]), run())
            .prop_map(|(rax, (start, pages))| Step::Move(rax, start, pages)),
        (
            select(vec![ACCEPT, ACCEPT_RING, RELEASE, RELEASE, FLUSH]),
            run()
        )
            .prop_map(|(call, (start, pages))| Step::KernelCall(call, start, pages)),
    ]
}

fn check(guest: Guest, mut cpu: Cpu, kernel: Option<Kernel>, steps: Vec<Step>) -> TestCaseResult {
    let monitor = guest.monitor_memory();
    let snapshot = || {
        let mut state = guest.state();
        // Its calls change its own VMSA and calling area.
        if let Some(kernel) = kernel {
            kernel.ask(&mut state, 0, 0, 0);
            state.poke(kernel.calling_area, &[0]);
        }
        let entries: Vec<_> = monitor.pages().map(|page| state.entry(page)).collect();
        (entries, state.peek(monitor.start(), monitor.len() as usize))
    };
    let before = snapshot();
    let mut ledger = Ledger::default();

    for step in steps {
        match step {
            Step::Call(rax, arguments) => _ = cpu.call(rax, arguments),
            // The boot's own pages follow the monitor's, and the test needs its calling area.
            Step::Pvalidate(list)
                if list
                    .iter()
                    .any(|entry| entry & !0xfff == cpu.calling_area.0) => {}
            Step::Pvalidate(list) => _ = cpu.pvalidate(&list),
            Step::SetRights(level, list) => _ = cpu.set_rights(level, &list),
            Step::WriteVmsa(page, vmpl) if guest.entry(page).rights[0].contains(Rights::WRITE) => {
                guest.write_vmsa(page, |vmsa| vmsa.vmpl = vmpl);
            }
            Step::WriteVmsa(..) => {}
            Step::Move(_, start, pages)
                if cpu.calling_area.0.wrapping_sub(start) < pages * 0x1000 => {}
            Step::Move(rax, start, pages) => {
                if cpu.call(rax, [start, pages, 0]) == OK {
                    prop_assert!(kernel.is_some());
                    ledger.record(
                        &mut guest.state(),
                        Move::of_linux(rax).unwrap(),
                        start,
                        pages,
                    );
                }
            }
            Step::KernelCall(call, start, pages) => {
                if let Some(kernel) = kernel
                    && cpu.kernel_call(kernel, call, start, pages) == OK
                    && let Some(call) = Move::of_kernel(call)
                {
                    ledger.record(&mut guest.state(), call, start, pages);
                }
            }
        }

        let state = guest.state();
        prop_assert!(state.stale.is_empty());
        ledger.check(&state);
        for page in [page(0), page(1), page(2), FREE_BLOCK] {
            if ledger.has(page) {
                continue;
            }
            let entry = state.entry(page);
            let [linux, two, three] = entry.rights;
            if entry.vmsa {
                prop_assert_eq!((linux, two | three), (Rights::READ, Rights::NONE));
                prop_assert_eq!(state.get::<Vmsa>(page).vmpl, 1);
            } else if entry.validated {
                prop_assert!(linux.is_all() && !(two | three).contains(Rights::SUPERVISOR_EXECUTE));
            } else {
                prop_assert_eq!(linux | two | three, Rights::NONE);
            }
        }
    }
    prop_assert!(snapshot() == before);
    Ok(())
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 16,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn invariants_hold(steps in vec(prop_oneof![15 => step(), 1 => enclave_step()], 320)) {
        let (guest, cpu) = with_levels();
        check(guest, cpu, None, steps)?;
    }

    #[test]
    fn invariants_hold_with_enclaves(steps in vec(prop_oneof![step(), enclave_step()], 600)) {
        let (guest, cpu, kernel) = with_enclave_kernel();
        check(guest, cpu, Some(kernel), steps)?;
    }
}
