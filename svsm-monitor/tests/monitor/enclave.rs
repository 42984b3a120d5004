//! The enclave image: its VMPL2, and the pages that pass between Linux and the enclave kernel.

use svsm_monitor::launch::Parameters;
use svsm_monitor::layout;
use vmpl_abi::enclave::kernel_call::{ACCEPT, ACCEPT_RING, CLAIM_BUNDLE, FLUSH, RELEASE};
use vmpl_abi::enclave::{CPUID, DIRECT_MAP, FACTS, KernelCall, RUN_PAGES, SLOTS};
use vmpl_abi::monitor::{FEATURE_ENCLAVES, LIST_FLUSH};
use vmpl_abi::proxy::IMAGE_BASE;
use vmpl_abi::run::PROXY_SLOT;
use vmpl_snp::vmsa::EXIT_VMGEXIT;
use vmpl_snp::{Gpa, PAGE_SIZE, Rights, Vmpl};
use zerocopy::IntoBytes;

use crate::enclave_kernel::{ENCLAVE_RIGHTS, Kernel, SECRETS, UNANSWERED, ZEROS, holds};
use crate::guest::*;
use crate::host::RAM_END;
use crate::machine::{ADDRESS, Moment, NO_EXECUTE, PRIVATE, State, USER, WRITABLE};

const NONE: Rights = Rights::NONE;
const CLOSED: [Rights; 3] = [NONE; 3];
const ENCLAVE: [Rights; 3] = [NONE, ENCLAVE_RIGHTS, NONE];
const RING: [Rights; 3] = [Rights::all(), Rights::READ_WRITE, NONE];

/// An enclave image, with both lower levels started on its first vCPU.
struct Rig {
    guest: Guest,
    cpu: Cpu,
    kernel: Kernel,
}

/// A page in each state that the enclave image adds.
struct Given {
    donated: Gpa,
    enclave: Gpa,
    lent: Gpa,
    ring: Gpa,
    mailboxes: Gpa,
}

impl Given {
    fn all(&self) -> [Gpa; 5] {
        [
            self.donated,
            self.enclave,
            self.lent,
            self.ring,
            self.mailboxes,
        ]
    }
}

impl Rig {
    fn boot() -> Self {
        let (guest, cpu, kernel) = with_enclave_kernel();
        Self { guest, cpu, kernel }
    }

    fn linux(&mut self, rax: u64, start: Gpa, pages: u64) -> u64 {
        self.cpu.call(rax, [start.0, pages, 0])
    }

    fn kernel(&mut self, call: u64, start: Gpa, pages: u64) -> u64 {
        self.cpu.kernel_call(self.kernel, call, start.0, pages)
    }

    /// Gives the kernel a run, which it fills.
    fn give(&mut self, start: Gpa, pages: u64) {
        assert_eq!(self.linux(DONATE, start, pages), OK);
        assert_eq!(self.kernel(ACCEPT, start, pages), OK);
        fill(&mut self.guest.state(), start, pages);
    }

    fn give_one_of_each(&mut self) -> Given {
        let [donated, enclave, lent, ring] = [20, 30, 40, 50].map(page);
        assert_eq!(self.linux(DONATE, donated, 1), OK);
        self.give(enclave, 1);
        assert_eq!([lent, ring].map(|it| self.linux(LEND, it, 1)), [OK; 2]);
        assert_eq!(self.kernel(ACCEPT_RING, ring, 1), OK);
        Given {
            donated,
            enclave,
            lent,
            ring,
            mailboxes: Cpu::window(2),
        }
    }

    fn translate(&self, level: Vmpl, address: u64) -> Option<(Gpa, u64)> {
        let root = self.guest.vmsa(0, level).cr3;
        self.guest.state().translate(level, root, address)
    }

    #[track_caller]
    fn expect(&self, start: Gpa, pages: u64, rights: [Rights; 3], contents: &[u8]) {
        let state = self.guest.state();
        assert!(state.stale.is_empty());
        for page in run(start, pages) {
            assert_eq!(state.entry(page).rights, rights, "{page:?}");
            assert!(holds(&state, page, contents), "{page:?} has other contents");
        }
    }

    /// Checks that `calls` leave the RMP and the contents of `pages` as they were.
    #[track_caller]
    fn unchanged(&mut self, pages: &[Gpa], calls: impl FnOnce(&mut Self)) {
        let guest = self.guest;
        let snapshot = || {
            let contents = |&page| guest.state().peek(page, PAGE_SIZE as usize);
            (guest.rmp(), pages.iter().map(contents).collect::<Vec<_>>())
        };
        let before = snapshot();
        calls(self);
        assert!(snapshot() == before);
    }
}

fn run(start: Gpa, pages: u64) -> impl Iterator<Item = Gpa> {
    (0..pages).map(move |n| start + n * PAGE_SIZE)
}

fn fill(state: &mut State, start: Gpa, pages: u64) {
    run(start, pages).for_each(|page| state.poke(page, &SECRETS));
}

/// What RMPADJUST does, run by a level that has these rights itself. The monitor does not hear of it.
fn pass_down(state: &mut State, page: Gpa, from: Vmpl, rights: Rights) {
    let entry = state.rmp.get_mut(&page).unwrap();
    if entry.rights[from as usize - 1].contains(rights) {
        entry.rights[from as usize..].fill(rights);
    }
}

#[test]
fn vmpl2_runs_its_own_text_and_vmpl3_the_proxy() {
    let mut rig = Rig::boot();
    assert_eq!(rig.cpu.call(QUERY, [0; 3]), OK);
    assert_ne!(rig.cpu.registers().rcx & FEATURE_ENCLAVES, 0);
    assert_eq!(rig.guest.vmsa(0, Vmpl::Two).rip, IMAGE_BASE);

    let parameters: Parameters = rig.guest.state().get(layout::PARAMETERS);
    for (level, text, rodata) in [
        (
            Vmpl::Two,
            parameters.enclave_text(),
            parameters.enclave_rodata(),
        ),
        (
            Vmpl::Three,
            parameters.proxy_text(),
            parameters.proxy_rodata(),
        ),
    ] {
        let text = text
            .pages()
            .map(|it| (it, PRIVATE, Rights::SUPERVISOR_EXECUTE));
        let rodata = rodata
            .pages()
            .map(|it| (it, PRIVATE | NO_EXECUTE, Rights::READ));
        let mut address = IMAGE_BASE;
        for (page, bits, granted) in text.chain(rodata) {
            let mut rights = CLOSED;
            rights[level as usize - 1] = granted;
            assert_eq!(rig.translate(level, address), Some((page, bits)));
            assert_eq!(rig.guest.entry(page).rights, rights);
            address += PAGE_SIZE;
        }
        assert_eq!(rig.translate(level, address), None);
    }
}

#[test]
fn vmpl2_has_no_window_and_shares_only_the_mailboxes() {
    let rig = Rig::boot();
    let root = Gpa(rig.guest.vmsa(0, Vmpl::Two).cr3 & ADDRESS);
    let root: [u64; 512] = rig.guest.state().get(root);
    let used: Vec<_> = (0..512).filter(|&slot| root[slot] != 0).collect();
    assert_eq!(used, [(DIRECT_MAP >> 39) as usize % 512, PROXY_SLOT]);

    let shared: Vec<_> = (rig.guest.rmp().into_iter())
        .map(|(page, entry)| (page, entry.rights))
        .filter(|&(_, [linux, two, three])| !two.is_empty() && !(linux | three).is_empty())
        .collect();
    assert_eq!(shared, [(Cpu::window(2), RING)]);
    assert_eq!(rig.guest.entry(rig.kernel.vmsa).rights, CLOSED);
}

#[test]
fn the_direct_map_is_private_data_for_the_kernel_alone() {
    let rig = Rig::boot();
    for gpa in (0..layout::RAM_LIMIT.0).step_by(1 << 30) {
        let gpa = gpa + page(0).0;
        let (page, bits) = rig.translate(Vmpl::Two, DIRECT_MAP + gpa).unwrap();
        assert_eq!(bits & USER, 0);
        assert_eq!((page, bits), (Gpa(gpa), PRIVATE | WRITABLE | NO_EXECUTE));
    }
    assert_eq!(rig.translate(Vmpl::Three, DIRECT_MAP), None);
}

#[test]
fn the_kernel_gets_cpuid_and_the_facts_where_linux_cannot_write() {
    let rig = Rig::boot();
    let cpuid = rig.guest.state().peek(layout::CPUID, PAGE_SIZE as usize);
    assert_ne!(cpuid, ZEROS);
    for (address, writable, contents) in [
        (CPUID, 0, &cpuid[..]),
        (FACTS, 0, Cpu::window(2).as_bytes()),
        (SLOTS, WRITABLE, &ZEROS),
    ] {
        let (page, bits) = rig.translate(Vmpl::Two, address).unwrap();
        assert_eq!(bits, PRIVATE | NO_EXECUTE | writable);
        assert!(page != layout::CPUID && rig.guest.monitor_memory().contains(page));
        rig.expect(page, 1, [NONE, Rights::READ_WRITE, NONE], contents);
        assert_eq!(rig.translate(Vmpl::Three, address), None);
    }
}

#[test]
fn the_mailboxes_are_named_once_and_have_no_grants() {
    let guest = Guest::try_boot(State::add_enclave_kernel).unwrap();
    let mut cpu = guest.first_cpu();
    assert_eq!(cpu.call(CREATE_LEVEL, [3, page(0).0, 0]), OK);
    assert_eq!(cpu.call(DONATE, [page(1).0, 1, 0]), OK);
    let results = [0, 1, 2, 3].map(|n| cpu.call(CREATE_LEVEL, [2, page(n).0, 0]));
    assert_eq!(
        results,
        [INVALID_PARAMETER, INVALID_ADDRESS, OK, INVALID_REQUEST]
    );
    assert_eq!(
        (guest.entry(page(2)).rights, guest.entry(page(3))),
        (RING, LINUX)
    );
    assert_eq!(cpu.call(DONATE, [page(3).0, 1, 0]), OK);
}

#[test]
fn a_run_goes_there_and_back_without_its_contents() {
    // The second lies in a page with one RMP entry.
    for start in [page(1), FREE_BLOCK + PAGE_SIZE] {
        let mut rig = Rig::boot();
        let (before, end) = (rig.guest.rmp(), start + RUN_PAGES * PAGE_SIZE);
        let neighbours = [Gpa(start.0 - PAGE_SIZE), end];
        fill(&mut rig.guest.state(), neighbours[0], RUN_PAGES + 2);

        assert_eq!(rig.linux(DONATE, start, RUN_PAGES), OK);
        rig.expect(start, RUN_PAGES, CLOSED, &ZEROS);
        assert_eq!(rig.kernel(ACCEPT, start, RUN_PAGES), OK);
        rig.expect(start, RUN_PAGES, ENCLAVE, &ZEROS);
        fill(&mut rig.guest.state(), start, RUN_PAGES);
        assert_eq!(rig.kernel(RELEASE, start, RUN_PAGES), OK);
        rig.expect(start, RUN_PAGES, CLOSED, &ZEROS);
        assert_eq!(rig.linux(RECLAIM, start, RUN_PAGES), OK);
        rig.expect(start, RUN_PAGES, LINUX.rights, &ZEROS);

        for page in neighbours {
            rig.expect(page, 1, LINUX.rights, &SECRETS);
        }
        assert!(rig.guest.rmp() == before);
        assert_eq!(rig.cpu.set_rights(3, &[start.0 | 1]), OK);
    }
}

#[test]
fn a_ring_goes_there_and_back_and_stays_open_to_linux() {
    let mut rig = Rig::boot();
    fill(&mut rig.guest.state(), page(0), 2);
    assert_eq!(rig.linux(LEND, page(0), 2), OK);
    rig.expect(page(0), 2, LINUX.rights, &SECRETS);
    assert_eq!(rig.kernel(ACCEPT_RING, page(0), 2), OK);
    rig.expect(page(0), 2, RING, &SECRETS);
    pass_down(&mut rig.guest.state(), page(1), Vmpl::Two, Rights::READ);
    assert_eq!(rig.kernel(RELEASE, page(0), 2), OK);
    rig.expect(page(0), 2, LINUX.rights, &SECRETS);
    assert_eq!(rig.linux(RECLAIM, page(0), 2), OK);
    rig.expect(page(0), 2, LINUX.rights, &SECRETS);

    assert_eq!(rig.cpu.set_rights(3, &[page(1).0 | 1]), OK);
    assert_eq!(rig.linux(LEND, page(0), 2), INVALID_ADDRESS);
}

#[test]
fn donating_takes_grants_and_the_rights_that_linux_passed_down() {
    let mut rig = Rig::boot();
    assert_eq!(rig.cpu.set_rights(3, &[page(0).0 | 7]), OK);
    pass_down(&mut rig.guest.state(), page(1), Vmpl::One, Rights::all());
    assert_eq!(rig.linux(DONATE, page(0), 2), OK);
    rig.expect(page(0), 2, CLOSED, &ZEROS);

    assert_eq!(rig.kernel(ACCEPT, page(0), 2), OK);
    rig.expect(page(0), 2, ENCLAVE, &ZEROS);
    assert!(!ENCLAVE[1].contains(Rights::SUPERVISOR_EXECUTE));
}

#[test]
fn a_right_passed_down_in_the_middle_of_a_donation_goes_too() {
    for (from, next) in [
        (Vmpl::One, Vmpl::One),
        (Vmpl::One, Vmpl::Two),
        (Vmpl::Two, Vmpl::Two),
        (Vmpl::Two, Vmpl::Three),
    ] {
        let mut rig = Rig::boot();
        pass_down(&mut rig.guest.state(), page(0), Vmpl::One, Rights::all());
        rig.guest
            .machine
            .on(Moment::BeforeSetRights(next), move |machine| {
                pass_down(&mut machine.state(), page(0), from, Rights::all());
            });
        assert_eq!(rig.linux(DONATE, page(0), 1), OK);
        rig.expect(page(0), 1, CLOSED, &ZEROS);
    }
}

#[test]
fn a_write_through_a_stale_tlb_is_zeroed_too() {
    let mut rig = Rig::boot();
    let write_late = |guest: Guest| {
        guest.machine.on(Moment::BeforeFlush, |machine| {
            let mut state = machine.state();
            assert!(run(page(0), 3).all(|page| state.entry(page).rights == CLOSED));
            fill(&mut state, page(0), 3);
        });
        guest.state().flushes + 1
    };
    let flushes = write_late(rig.guest);
    assert_eq!(rig.linux(DONATE, page(0), 3), OK);
    rig.expect(page(0), 3, CLOSED, &ZEROS);
    assert_eq!(rig.guest.state().flushes, flushes);

    assert_eq!(rig.kernel(ACCEPT, page(0), 3), OK);
    pass_down(&mut rig.guest.state(), page(1), Vmpl::Two, Rights::READ);
    let flushes = write_late(rig.guest);
    assert_eq!(rig.kernel(RELEASE, page(0), 3), OK);
    rig.expect(page(0), 3, CLOSED, &ZEROS);
    assert_eq!(rig.guest.state().flushes, flushes);
}

#[test]
fn a_call_changes_all_of_a_run_or_none() {
    // Each call takes the first two pages. The third is unvalidated.
    let mut rig = Rig::boot();
    assert_eq!(rig.cpu.pvalidate(&[page(2).0]), OK);
    fill(&mut rig.guest.state(), page(0), 2);
    type Caller = fn(&mut Rig, u64, Gpa, u64) -> u64;
    let (linux, kernel): (Caller, Caller) = (Rig::linux, Rig::kernel);
    for (caller, call) in [
        (linux, LEND),
        (kernel, ACCEPT_RING),
        (kernel, RELEASE),
        (linux, RECLAIM),
        (linux, DONATE),
        (kernel, ACCEPT),
        (kernel, RELEASE),
        (linux, RECLAIM),
    ] {
        rig.unchanged(&[page(0), page(1)], |rig| {
            assert_eq!(caller(rig, call, page(0), 3), INVALID_ADDRESS, "{call:#x}");
            for pages in [0, RUN_PAGES + 1, 1 << 32 | 1, 1 << 52 | 1, !0] {
                assert_eq!(caller(rig, call, page(0), pages), INVALID_PARAMETER);
            }
            assert_eq!(caller(rig, call, page(0) + 8, 1), INVALID_PARAMETER);
            for start in [RAM_END - PAGE_SIZE, !0xfff] {
                assert_eq!(caller(rig, call, Gpa(start), 2), INVALID_ADDRESS);
            }
        });
        assert_eq!(caller(&mut rig, call, page(0), 2), OK, "{call:#x}");
    }
}

#[test]
fn the_kernel_takes_a_page_once_and_only_for_what_it_was_given() {
    let mut rig = Rig::boot();
    let given = rig.give_one_of_each();
    assert_eq!(rig.cpu.pvalidate(&[page(1).0]), OK);
    // Access proves nothing.
    pass_down(&mut rig.guest.state(), page(2), Vmpl::One, Rights::all());
    let others = [page(0), page(1), page(2), Cpu::window(3)];
    let pages = [&rig.guest.forbidden_pages()[..], &others, &given.all()].concat();
    rig.unchanged(&given.all(), |rig| {
        for (call, allowed) in [
            (ACCEPT, &[given.donated][..]),
            (ACCEPT_RING, &[given.lent]),
            (RELEASE, &[given.enclave, given.ring]),
        ] {
            for &page in pages.iter().filter(|page| !allowed.contains(page)) {
                assert_eq!(
                    rig.kernel(call, page, 1),
                    INVALID_ADDRESS,
                    "{call} {page:?}"
                );
            }
        }
    });
}

#[test]
fn a_run_of_memory_and_ring_is_not_released_as_either() {
    let mut rig = Rig::boot();
    rig.give(page(0), 1);
    rig.give(page(2), 1);
    assert_eq!(rig.linux(LEND, page(1), 1), OK);
    assert_eq!(rig.kernel(ACCEPT_RING, page(1), 1), OK);
    rig.unchanged(&[0, 1, 2].map(page), |rig| {
        assert_eq!(
            [0, 1].map(|n| rig.kernel(RELEASE, page(n), 2)),
            [INVALID_ADDRESS; 2]
        );
    });
}

#[test]
fn linux_reclaims_only_what_the_kernel_does_not_hold() {
    let mut rig = Rig::boot();
    let given = rig.give_one_of_each();
    assert_eq!(rig.linux(DONATE, page(0), 2), OK);
    assert_eq!(rig.kernel(ACCEPT, page(1), 1), OK);
    let held = [page(1), given.enclave, given.ring, given.mailboxes];
    rig.unchanged(&held, |rig| {
        assert_eq!(rig.linux(RECLAIM, page(0), 2), INVALID_ADDRESS);
        for page in held.into_iter().chain([page(2)]) {
            assert_eq!(rig.linux(RECLAIM, page, 1), INVALID_ADDRESS, "{page:?}");
        }
    });
    for (page, call) in [(given.donated, ACCEPT), (given.lent, ACCEPT_RING)] {
        assert_eq!(rig.linux(RECLAIM, page, 1), OK);
        assert_eq!(rig.kernel(call, page, 1), INVALID_ADDRESS);
        assert_eq!(rig.guest.entry(page), LINUX);
    }
}

#[test]
fn linux_moves_no_page_that_is_not_its_own() {
    let mut rig = Rig::boot();
    assert_eq!(rig.cpu.pvalidate(&[page(0).0]), OK);
    rig.unchanged(&[], |rig| {
        for page in rig.guest.forbidden_pages().into_iter().chain([page(0)]) {
            let results = [DONATE, LEND, RECLAIM].map(|rax| rig.linux(rax, page, 1));
            assert_eq!(results, [INVALID_ADDRESS; 3], "{page:?}");
        }
    });
}

#[test]
fn no_other_call_takes_a_page_that_was_given_away() {
    let mut rig = Rig::boot();
    let given = rig.give_one_of_each();
    rig.guest.write_vmsa(page(0), |_| ());
    // The buffers for the report, the nonce, the manifest and the certificates.
    let mut buffers = [1, 2, 3, 4].map(|n| [page(n).0, PAGE_SIZE]);
    buffers[1][1] = 64;
    let attest = |rig: &mut Rig, operation: [[u64; 2]; 4]| {
        rig.guest.state().poke(rig.cpu.list, operation.as_bytes());
        rig.cpu.call_list(ATTEST)
    };
    assert_eq!(attest(&mut rig, buffers), OK);

    rig.unchanged(&given.all(), |rig| {
        for it in given.all().map(|page| page.0) {
            for (rax, arguments) in [
                (REMAP_CA, [it, 0, 0]),
                (CREATE_VCPU, [it, page(1).0, SECOND_APIC_ID]),
                (CREATE_VCPU, [page(0).0, it, SECOND_APIC_ID]),
                (CREATE_LEVEL, [2, it, 0]),
                (CREATE_LEVEL, [3, it, 0]),
                (DONATE, [it, 1, 0]),
                (LEND, [it, 1, 0]),
                // As the list, or the operation.
                (PVALIDATE, [it, 0, 0]),
                (SET_RIGHTS, [it, 0, 0]),
                (ATTEST, [it, 0, 0]),
            ] {
                let result = rig.cpu.call(rax, arguments);
                assert_eq!(result, INVALID_ADDRESS, "{rax:#x} {arguments:x?}");
            }
            assert_eq!(rig.cpu.call(DELETE_VCPU, [it, 0, 0]), INVALID_PARAMETER);
            for bits in [0, VALIDATE, IGNORE_UNCHANGED, VALIDATE | IGNORE_UNCHANGED] {
                assert_eq!(rig.cpu.pvalidate(&[it | bits]), INVALID_ADDRESS, "{it:#x}");
            }
            for bits in [0, 1, 7] {
                assert_eq!(
                    rig.cpu.set_rights(3, &[it | bits]),
                    INVALID_ADDRESS,
                    "{it:#x}"
                );
            }
            for buffer in 0..4 {
                let mut operation = buffers;
                operation[buffer][0] = it;
                assert_eq!(attest(rig, operation), INVALID_ADDRESS, "{it:#x} {buffer}");
            }
            let mut operation = buffers;
            operation[3] = [it - PAGE_SIZE, 2 * PAGE_SIZE];
            assert_eq!(attest(rig, operation), INVALID_ADDRESS, "{it:#x}");
        }
    });
}

#[test]
fn a_large_page_is_not_rescinded_around_an_enclaves() {
    let mut rig = Rig::boot();
    let inner = FREE_BLOCK + 9 * PAGE_SIZE;
    rig.give(inner, 1);
    rig.unchanged(&[inner], |rig| {
        for bits in [LARGE, LARGE | VALIDATE] {
            assert_eq!(rig.cpu.pvalidate(&[FREE_BLOCK.0 | bits]), INVALID_ADDRESS);
        }
    });
}

#[test]
fn a_calling_area_that_was_donated_is_left_alone() {
    let mut rig = Rig::boot();
    let mut second = rig.guest.second_cpu(&mut rig.cpu);
    rig.give(second.calling_area, 1);
    // The kernel's data happens to look like a pending call.
    second.exit(EXIT_VMGEXIT, 1, QUERY, [0; 3]);
    second.vcpu.step().unwrap();
    assert_eq!((second.pending(), second.registers().rax), (1, QUERY));
}

#[test]
fn linux_sets_no_rights_for_the_kernels_level() {
    let mut rig = Rig::boot();
    rig.unchanged(&[], |rig| {
        for entry in [page(0).0, page(0).0 | 3, Cpu::window(2).0] {
            assert_eq!(rig.cpu.set_rights(2, &[entry]), INVALID_PARAMETER);
        }
        rig.cpu.write_list(0, 0, [2, LIST_FLUSH, 0, 0], &[]);
        assert_eq!(rig.cpu.call_list(SET_RIGHTS), INVALID_PARAMETER);
    });
    assert_eq!(rig.cpu.set_rights(3, &[page(0).0 | 3]), OK);
}

#[test]
fn a_kernel_call_needs_the_flag_cpl0_and_a_vmgexit() {
    const EXIT_INTERRUPT: u64 = 0x60;
    let mut rig = Rig::boot();
    let (guest, kernel) = (rig.guest, rig.kernel);
    assert_eq!(rig.linux(DONATE, page(0), 1), OK);
    for (pending, cpl, exit_code, status, rights) in [
        (0u64, 0, EXIT_VMGEXIT, UNANSWERED, CLOSED),
        (2, 0, EXIT_VMGEXIT, UNANSWERED, CLOSED),
        (1, 3, EXIT_VMGEXIT, UNANSWERED, CLOSED),
        (1, 0, EXIT_INTERRUPT, UNANSWERED, CLOSED),
        (1, 0, EXIT_VMGEXIT, OK, ENCLAVE),
    ] {
        kernel.ask(&mut guest.state(), ACCEPT, page(0).0, 1);
        guest.state().poke(kernel.calling_area, pending.as_bytes());
        kernel.exit(&mut guest.state(), cpl, exit_code);
        rig.cpu.vcpu.step().unwrap();
        let call: KernelCall = guest.state().get(kernel.calling_area);
        assert_eq!(call.status, status, "{pending} {cpl} {exit_code:#x}");
        rig.expect(page(0), 1, rights, &ZEROS);
    }

    // The host enters VMPL0 again, and the call is not repeated.
    rig.cpu.vcpu.step().unwrap();
    assert_eq!(kernel.status(&guest.state()), OK);
}

#[test]
fn the_monitor_returns_to_the_level_that_called() {
    let mut rig = Rig::boot();
    let flushes = rig.guest.state().flushes;
    assert_eq!(rig.kernel(FLUSH, Gpa(0), 0), OK);
    assert_eq!(rig.guest.state().flushes, flushes + 1);
    for expected in [Vmpl::Two, Vmpl::One] {
        assert_eq!(rig.cpu.call(QUERY, [0; 3]), OK);
        assert_eq!(rig.guest.state().host.last_run, Some(expected));
    }
}

#[test]
fn each_vcpu_serves_its_own_kernel() {
    let mut rig = Rig::boot();
    let mut second = rig.guest.second_cpu(&mut rig.cpu);
    assert_eq!(second.call(START_VCPU, [2, 0, 0]), OK);
    let kernel = Kernel::find(&rig.guest.state(), SECOND_APIC_ID as u32).unwrap();
    kernel.ask(&mut rig.guest.state(), FLUSH, 0, 0);
    rig.kernel.exit(&mut rig.guest.state(), 0, EXIT_VMGEXIT);
    for (cpu, status) in [(&mut rig.cpu, UNANSWERED), (&mut second, OK)] {
        cpu.vcpu.step().unwrap();
        assert_eq!(kernel.status(&rig.guest.state()), status);
    }
}

#[test]
fn neither_side_can_make_the_others_calls() {
    let mut rig = Rig::boot();
    let (guest, kernel) = (rig.guest, rig.kernel);
    let given = rig.give_one_of_each();
    rig.expect(
        kernel.calling_area,
        1,
        [NONE, Rights::READ_WRITE, NONE],
        &[],
    );
    rig.unchanged(&given.all(), |rig| {
        assert_eq!(rig.linux(REMAP_CA, kernel.calling_area, 0), INVALID_ADDRESS);
        // The kernel's last exit was a call, and Linux's calling area now looks like its next.
        let forged = [1, RELEASE, given.enclave.0, 1, UNANSWERED];
        guest.state().poke(rig.cpu.calling_area, forged.as_bytes());
        assert_ne!(rig.linux(RELEASE, given.enclave, 1), OK);
        for call in 7..16 {
            assert_eq!(rig.linux(QUERY + call, given.enclave, 1), UNSUPPORTED_CALL);
        }
        for call in [0, CLAIM_BUNDLE + 1, 1 << 32 | ACCEPT, DONATE, LEND, RECLAIM] {
            for page in [page(0), given.donated] {
                assert_eq!(rig.kernel(call, page, 1), UNSUPPORTED_CALL);
            }
        }
    });
}

#[test]
fn the_stock_image_has_none_of_this() {
    let (guest, mut cpu) = with_levels();
    assert_eq!(cpu.call(START_VCPU, [2, 0, 0]), OK);
    assert_eq!(
        (
            cpu.call(QUERY, [0; 3]),
            cpu.registers().rcx & FEATURE_ENCLAVES
        ),
        (OK, 0)
    );
    let before = guest.rmp();
    let results = [DONATE, LEND, RECLAIM].map(|rax| cpu.call(rax, [page(0).0, 1, 0]));
    assert_eq!(results, [UNSUPPORTED_CALL; 3]);
    assert!(guest.rmp() == before);

    // A proxy has no calling area, and none of the kernel's other pages.
    let root = guest.vmsa(0, Vmpl::Two).cr3;
    let state = guest.state();
    assert!(Kernel::find(&state, 0).is_none());
    for address in [DIRECT_MAP, CPUID, FACTS, SLOTS] {
        assert_eq!(state.translate(Vmpl::Two, root, address), None);
    }
}
