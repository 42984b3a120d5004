//! Our own protocol.

use std::collections::BTreeSet;

use svsm_monitor::{Reason, layout};
use vmpl_abi::monitor::{FEATURE_EXECUTE_ONLY, LIST_CAPACITY, LIST_FLUSH};
use vmpl_abi::proxy::{BLOCK_SIZE, BLOCKS_BASE, Boot, IMAGE_BASE, block};
use vmpl_abi::run::{PROXY_SLOT, WINDOW_SLOT};
use vmpl_snp::{Gpa, Rights, Vmpl};

use crate::guest::*;
use crate::machine::{ADDRESS, NO_EXECUTE, PRIVATE, WRITABLE};

fn translate(guest: Guest, level: Vmpl, address: u64) -> Option<(Gpa, u64)> {
    let root = guest.vmsa(0, level).cr3;
    guest.state().translate(level, root, address)
}

fn started() -> (Guest, Cpu) {
    let (guest, mut cpu) = with_levels();
    assert_eq!(
        [2, 3].map(|level| cpu.call(START_VCPU, [level, 7, 0])),
        [OK; 2]
    );
    (guest, cpu)
}

#[test]
fn the_proxy_starts_as_the_abi_says() {
    let (guest, mut first) = started();
    let mut second = guest.second_cpu(&mut first);
    assert_eq!(
        (second.call(START_VCPU, [3, 9, 0]), second.registers().rcx),
        (OK, 1)
    );

    let vmsa = guest.vmsa(SECOND_APIC_ID as u32, Vmpl::Three);
    let block = BLOCKS_BASE + BLOCK_SIZE;
    assert_eq!(
        (vmsa.rip, vmsa.rdi, vmsa.rsp),
        (IMAGE_BASE, block, block + BLOCK_SIZE)
    );
    assert_eq!(
        (vmsa.cs.selector, vmsa.ss.selector, vmsa.cpl, vmsa.rflags),
        (0x10, 0x18, 0, 2)
    );
    assert_eq!(
        (vmsa.cr0, vmsa.cr4, vmsa.efer),
        (0x8005_0033, 0x5_0620, 0x1d01)
    );
    assert_eq!((vmsa.sev_features, vmsa.tsc_aux), (0x29, 9));

    let page = |offset| translate(guest, Vmpl::Three, block + offset).unwrap().0;
    let state = page(block::STATE.start);
    let boot: Boot = guest.state().get(state);
    assert_eq!((boot.slot, boot.idle_root), (1, vmsa.cr3));
    assert_eq!(
        [boot.ghcb_gpa, boot.doorbell_gpa],
        [page(block::GHCB.start).0, page(block::DOORBELL.start).0]
    );
}

#[test]
fn the_image_is_mapped_and_granted_without_write() {
    let (guest, _) = started();
    for level in [Vmpl::Two, Vmpl::Three] {
        let image = [0, 1, 2, 3].map(|n| translate(guest, level, IMAGE_BASE + n * 0x1000));
        let at = |n: u64, bits| Some((layout::PROXY + n * 0x1000, bits));
        assert_eq!(
            image,
            [
                at(0, PRIVATE),
                at(1, PRIVATE),
                at(2, PRIVATE | NO_EXECUTE),
                None
            ]
        );
    }
    let (text, none) = (Rights::SUPERVISOR_EXECUTE, Rights::NONE);
    assert_eq!(
        guest.entry(layout::PROXY + 0x1000).rights,
        [none, text, text]
    );
    assert_eq!(
        guest.entry(layout::PROXY + 0x2000).rights,
        [none, Rights::READ, Rights::READ]
    );
}

#[test]
fn every_block_is_zeroed_guarded_and_its_own() {
    let (guest, _) = started();
    let mut seen = BTreeSet::new();
    for level in [Vmpl::Two, Vmpl::Three] {
        for address in (BLOCKS_BASE..BLOCKS_BASE + 2 * BLOCK_SIZE).step_by(0x1000) {
            let offset = address % BLOCK_SIZE;
            let private = [block::STATE, block::TRAP_STACKS, block::STACK]
                .iter()
                .any(|part| part.contains(&offset));
            let shared = block::GHCB.contains(&offset) || block::DOORBELL.contains(&offset);
            let mapping = translate(guest, level, address);
            assert_eq!(mapping.is_some(), private || shared);
            let Some((page, bits)) = mapping else {
                continue;
            };

            let mut rights = [Rights::NONE; 3];
            rights[level as usize - 1] = if private {
                Rights::READ_WRITE
            } else {
                Rights::NONE
            };
            assert_eq!(
                bits,
                WRITABLE | NO_EXECUTE | if private { PRIVATE } else { 0 }
            );
            assert_eq!(
                (guest.entry(page).private, guest.entry(page).rights),
                (private, rights)
            );
            assert!(
                guest.state().peek(page, 0x1000)[size_of::<Boot>()..]
                    .iter()
                    .all(|&byte| byte == 0)
            );
            assert!(seen.insert(page));
        }
    }
}

#[test]
fn the_levels_share_only_the_image_and_reach_no_vmsa() {
    let (guest, _) = started();
    let rmp = guest.rmp();
    let both = rmp
        .iter()
        .filter(|(_, entry)| !entry.rights[1].is_empty() && !entry.rights[2].is_empty());
    assert!(
        both.map(|(&page, _)| page)
            .eq([0, 0x1000, 0x2000].map(|offset| layout::PROXY + offset))
    );
    // A root, four more tables and six pages for each of two vCPUs; the image; the window.
    assert_eq!(
        rmp.values()
            .filter(|entry| !entry.rights[1].is_empty())
            .count(),
        5 + 12 + 3 + 1
    );
    for level in [Vmpl::Two, Vmpl::Three] {
        assert_eq!(
            guest.entry(guest.vmsa_page(0, level)).rights,
            [Rights::NONE; 3]
        );
    }
    assert!(
        guest
            .monitor_memory()
            .pages()
            .all(|page| guest.entry(page).rights[0].is_empty())
    );
}

#[test]
fn a_level_is_created_once_around_linuxs_window() {
    let guest = Guest::boot();
    let mut cpu = guest.first_cpu();
    for arguments in [
        [0, page(0).0, 0],
        [1, page(0).0, 0],
        [4, page(0).0, 0],
        [2, page(0).0 + 8, 0],
    ] {
        assert_eq!(cpu.call(CREATE_LEVEL, arguments), INVALID_PARAMETER);
    }
    assert_eq!(cpu.call(CREATE_LEVEL, [2, page(0).0, 0]), OK);
    let proxy_table = cpu.registers().rcx;
    assert_eq!(cpu.call(CREATE_LEVEL, [2, page(1).0, 0]), INVALID_REQUEST);
    assert_eq!(
        guest.entry(page(0)).rights,
        [Rights::all(), Rights::READ_WRITE, Rights::NONE]
    );
    assert_eq!(guest.entry(page(1)), LINUX);

    assert_eq!(cpu.call(START_VCPU, [2, 0, 0]), OK);
    let root = Gpa(guest.vmsa(0, Vmpl::Two).cr3 & ADDRESS);
    let root: [u64; 512] = guest.state().get(root);
    assert_eq!(
        [root[WINDOW_SLOT] & ADDRESS, root[PROXY_SLOT] & ADDRESS],
        [page(0).0, proxy_table]
    );
    assert_eq!(root[..WINDOW_SLOT], [0; WINDOW_SLOT]);

    assert_eq!(cpu.call(START_VCPU, [3, 0, 0]), INVALID_REQUEST);
    assert_eq!(cpu.set_rights(3, &[page(1).0 | 1]), INVALID_REQUEST);
}

#[test]
fn a_vmsa_is_written_once_and_offered_until_the_host_takes_it() {
    let (guest, mut cpu) = with_levels();
    assert_eq!(cpu.call(START_VCPU, [2, 1 << 32, 0]), INVALID_PARAMETER);
    guest.state().host.refuses_vcpus = true;
    assert_eq!(cpu.call(START_VCPU, [2, 7, 0]), INVALID_REQUEST);
    guest.state().host.refuses_vcpus = false;
    let creations = guest.state().host.creations;
    for tsc_aux in [8, 9] {
        assert_eq!(
            (cpu.call(START_VCPU, [2, tsc_aux, 0]), cpu.registers().rcx),
            (OK, 0)
        );
    }
    assert_eq!(guest.vmsa(0, Vmpl::Two).tsc_aux, 7);
    assert_eq!(guest.state().host.creations, creations + 1);
}

#[test]
fn the_probe_finds_the_tightest_masks_that_the_processor_takes() {
    let processors: [(&[u8], _, _); 4] = [
        (&[], FEATURE_EXECUTE_ONLY, 8),
        (&[4, 8, 0xc], 0, 9),
        (&[8, 9], FEATURE_EXECUTE_ONLY, 0xc),
        (&[4, 8, 9, 0xc], 0, 0xd),
    ];
    for (refused, features, text) in processors {
        let guest = Guest::try_boot(|state| state.refused_masks = refused.to_vec()).unwrap();
        let mut cpu = guest.first_cpu();
        cpu.create_levels();
        assert_eq!(
            (cpu.call(QUERY, [0; 3]), cpu.registers().rcx),
            (OK, features)
        );
        assert_eq!(guest.entry(layout::PROXY).rights[1].bits(), text);
        let expected = if features == 0 { INVALID_PARAMETER } else { OK };
        assert_eq!(cpu.set_rights(2, &[page(0).0 | 4]), expected);
    }
    let stop = Guest::try_boot(|state| state.refused_masks = vec![8, 9, 0xc, 0xd]).err();
    assert_eq!(stop.map(|stop| stop.reason), Some(Reason::Rmp));
}

#[test]
fn only_sensible_user_rights_can_be_granted() {
    let (guest, mut cpu) = with_levels();
    for bits in (0..0x20).chain([0x801]) {
        assert_eq!(cpu.set_rights(3, &[page(0).0]), OK);
        let allowed = [0, 1, 3, 4, 5, 7].contains(&bits);
        let expected = if allowed {
            (OK, bits as u8)
        } else {
            (INVALID_PARAMETER, 0)
        };
        let result = cpu.set_rights(3, &[page(0).0 | bits]);
        let [linux, two, three] = guest.entry(page(0)).rights;
        assert_eq!(
            ((result, three.bits()), linux, two),
            (expected, Rights::all(), Rights::NONE)
        );
    }
}

#[test]
fn a_flush_happens_just_when_a_right_goes() {
    let (guest, mut cpu) = with_levels();
    assert_eq!(cpu.set_rights(3, &[page(0).0 | 7]), OK);
    for (bits, flushes) in [
        (0, 0),
        (1, 0),
        (3, 0),
        (3, 0),
        (5, 1),
        (7, 0),
        (4, 1),
        (0, 1),
        (0, 0),
    ] {
        let before = guest.state().flushes;
        assert_eq!(cpu.set_rights(2, &[page(0).0 | bits]), OK);
        assert_eq!(guest.state().flushes - before, flushes, "to {bits}");
    }
    for entries in [&[][..], &[page(0).0 | 1]] {
        let before = guest.state().flushes;
        cpu.write_list(entries.len(), 0, [2, LIST_FLUSH, 0, 0], entries);
        assert_eq!(cpu.call_list(SET_RIGHTS), OK);
        assert_eq!(guest.state().flushes - before, 1);
    }
}

#[test]
fn a_full_list_needs_one_flush() {
    let (guest, mut cpu) = with_levels();
    let pages = |bits| {
        (0..LIST_CAPACITY as u64)
            .map(|n| FREE_BLOCK.0 + n * 0x1000 + bits)
            .collect::<Vec<_>>()
    };
    let before = (guest.rmp(), guest.state().flushes + 1);
    assert_eq!(
        [3, 0].map(|bits| (cpu.set_rights(2, &pages(bits)), cpu.next())),
        [(OK, 511); 2]
    );
    assert!((guest.rmp(), guest.state().flushes) == before);
}

#[test]
fn a_failing_list_stops_there_and_still_flushes() {
    let (guest, mut cpu) = with_levels();
    assert_eq!(cpu.set_rights(2, &[page(0).0 | 3]), OK);
    assert_eq!(cpu.pvalidate(&[page(1).0]), OK);
    assert_eq!(
        cpu.set_rights(2, &[page(0).0, page(1).0 | 1, page(2).0 | 1]),
        INVALID_ADDRESS
    );
    assert_eq!(
        (cpu.next(), guest.entry(page(0)), guest.entry(page(2))),
        (1, LINUX, LINUX)
    );
    assert!(guest.state().stale.is_empty());
}

#[test]
fn a_list_may_name_a_page_twice_and_itself() {
    let (guest, mut cpu) = with_levels();
    let (a, list) = (page(0).0, cpu.list.0);
    assert_eq!(cpu.set_rights(2, &[a | 3, a, a | 1, list | 3, list]), OK);
    assert_eq!(
        (guest.entry(page(0)).rights[1], guest.entry(cpu.list)),
        (Rights::READ, LINUX)
    );
}

#[test]
fn a_malformed_header_changes_nothing() {
    let (guest, mut cpu) = with_levels();
    for (count, next, rest) in [
        (0, 0, [2, 0, 0, 0]),
        (1, 1, [2, LIST_FLUSH, 0, 0]),
        (0, 1, [2, LIST_FLUSH, 0, 0]),
        (512, 0, [2, 0, 0, 0]),
        (1, 0, [1, 0, 0, 0]),
        (1, 0, [2, 2, 0, 0]),
        (1, 0, [2, 0, 0, 1]),
    ] {
        cpu.write_list(count, next, rest, &[page(0).0 | 1]);
        assert_eq!(
            cpu.call_list(SET_RIGHTS),
            INVALID_PARAMETER,
            "{count} {next} {rest:?}"
        );
    }
    cpu.list = cpu.list + 8;
    assert_eq!(cpu.set_rights(2, &[page(0).0 | 1]), INVALID_PARAMETER);
    assert_eq!(guest.entry(page(0)), LINUX);
}
