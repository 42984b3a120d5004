//! The enclave kernel's claims, and the manifest of services that follows from them.

use std::sync::{Barrier, Mutex};
use std::thread;

use vmpl_abi::enclave::kernel_call::{CLAIM_BUNDLE, CLAIM_PLAIN};
use vmpl_abi::enclave::{SERVICE_OFFSET, Service};
use vmpl_snp::vmsa::EXIT_VMGEXIT;
use zerocopy::IntoBytes;

use crate::attestation::{Caller, MANIFEST};
use crate::enclave_kernel::{Kernel, UNANSWERED};
use crate::guest::*;
use crate::machine::Moment;

const SERVICE_SIZE: usize = 104;

/// As the SVSM standard lays it out, for a service whose bytes are all `fill`.
fn manifest_with(fill: u8) -> Vec<u8> {
    let header = [&MANIFEST[..4], &[152, 1]].concat();
    let entry: [u32; 6] = [0x7c1e_5a94, 0x4f28_d3b6, 0x5ce6_079a, 0xd3f2_b841, 48, 104];
    [header.as_bytes(), entry.as_bytes(), &[fill; SERVICE_SIZE]].concat()
}

fn claim(guest: Guest, cpu: &mut Cpu, kernel: Kernel, call: u64, fill: u8) -> u64 {
    let service = kernel.calling_area + SERVICE_OFFSET;
    guest.state().poke(service, &[fill; SERVICE_SIZE]);
    cpu.kernel_call(kernel, call, 0, 0)
}

fn attested(linux: &mut Caller) -> Vec<u8> {
    assert_eq!(linux.attest(b"nonce"), OK);
    linux.manifest()
}

fn second_kernel(guest: Guest, first: &mut Cpu) -> (Cpu, Kernel) {
    let mut cpu = guest.second_cpu(first);
    assert_eq!(cpu.call(START_VCPU, [2, 0, 0]), OK);
    let kernel = Kernel::find(&guest.state(), SECOND_APIC_ID as u32).unwrap();
    (cpu, kernel)
}

#[test]
fn a_bundle_is_the_last_enclave_of_its_boot() {
    let (guest, cpu, kernel) = with_enclave_kernel();
    let mut linux = Caller::on(guest, cpu, 0);
    assert_eq!(attested(&mut linux), MANIFEST.as_bytes());
    assert_eq!(claim(guest, &mut linux.cpu, kernel, CLAIM_BUNDLE, 1), OK);
    for (call, fill) in [
        (CLAIM_BUNDLE, 1),
        (CLAIM_BUNDLE, 2),
        (CLAIM_PLAIN, 3),
        (CLAIM_BUNDLE, 4),
    ] {
        assert_eq!(
            claim(guest, &mut linux.cpu, kernel, call, fill),
            INVALID_REQUEST
        );
        assert_eq!(attested(&mut linux), manifest_with(1));
    }
}

fn claim_job(guest: Guest, cpu: &mut Cpu, kernel: Kernel, fill: u8) -> u64 {
    let mut service = [fill; SERVICE_SIZE];
    service[8..40].copy_from_slice(&Service::WORKER);
    guest
        .state()
        .poke(kernel.calling_area + SERVICE_OFFSET, &service);
    cpu.kernel_call(kernel, CLAIM_BUNDLE, 0, 0)
}

#[test]
fn a_workers_jobs_follow_only_each_other() {
    let (guest, cpu, kernel) = with_enclave_kernel();
    let mut linux = Caller::on(guest, cpu, 0);
    for fill in 1..3 {
        assert_eq!(claim_job(guest, &mut linux.cpu, kernel, fill), OK);
        for call in [CLAIM_PLAIN, CLAIM_BUNDLE] {
            assert_eq!(
                claim(guest, &mut linux.cpu, kernel, call, 9),
                INVALID_REQUEST
            );
        }
        assert!(attested(&mut linux).ends_with(&[fill; 64]));
    }
    for call in [CLAIM_PLAIN, CLAIM_BUNDLE] {
        let (guest, mut cpu, kernel) = with_enclave_kernel();
        assert_eq!(claim(guest, &mut cpu, kernel, call, 1), OK);
        assert_eq!(claim_job(guest, &mut cpu, kernel, 2), INVALID_REQUEST);
    }
}

#[test]
fn no_bundle_follows_a_plain_enclave() {
    let (guest, cpu, kernel) = with_enclave_kernel();
    let mut linux = Caller::on(guest, cpu, 0);
    for _ in 0..2 {
        assert_eq!(claim(guest, &mut linux.cpu, kernel, CLAIM_PLAIN, 1), OK);
        assert_eq!(
            claim(guest, &mut linux.cpu, kernel, CLAIM_BUNDLE, 1),
            INVALID_REQUEST
        );
    }
    assert_eq!(attested(&mut linux), MANIFEST.as_bytes());
}

#[test]
fn linux_claims_nothing_in_either_image() {
    let (enclave_guest, enclave_cpu, kernel) = with_enclave_kernel();
    for ((guest, mut cpu), kernel) in [
        (with_levels(), None),
        ((enclave_guest, enclave_cpu), Some(kernel)),
    ] {
        if let Some(kernel) = kernel {
            kernel.exit(&mut guest.state(), 0, EXIT_VMGEXIT);
        }
        for call in [CLAIM_PLAIN, CLAIM_BUNDLE] {
            for protocol in [0, ATTEST, QUERY] {
                let forged = [1, call, 0, 0, UNANSWERED];
                guest.state().poke(cpu.calling_area, forged.as_bytes());
                cpu.call(protocol + call, [1, 0, 0]);
            }
        }
        let mut linux = Caller::on(guest, cpu, 0);
        assert_eq!(attested(&mut linux), MANIFEST.as_bytes());
        if let Some(kernel) = kernel {
            assert_eq!(claim(guest, &mut linux.cpu, kernel, CLAIM_BUNDLE, 1), OK);
        }
    }
}

#[test]
fn a_program_claims_nothing() {
    let (guest, mut cpu, kernel) = with_enclave_kernel();
    kernel.ask(&mut guest.state(), CLAIM_BUNDLE, 0, 0);
    kernel.exit(&mut guest.state(), 3, EXIT_VMGEXIT);
    cpu.vcpu.step().unwrap();
    assert_eq!(kernel.status(&guest.state()), UNANSWERED);
    assert_eq!(
        attested(&mut Caller::on(guest, cpu, 0)),
        MANIFEST.as_bytes()
    );
}

#[test]
fn of_two_claims_at_once_one_wins() {
    for rival in [CLAIM_BUNDLE, CLAIM_PLAIN].repeat(4) {
        let (guest, mut first, kernel) = with_enclave_kernel();
        let (mut second, other) = second_kernel(guest, &mut first);
        let start = Barrier::new(2);
        let race = |cpu: &mut Cpu, kernel, call, fill| {
            start.wait();
            claim(guest, cpu, kernel, call, fill)
        };
        let results = thread::scope(|scope| {
            let theirs = scope.spawn(|| race(&mut second, other, rival, 2));
            [
                race(&mut first, kernel, CLAIM_BUNDLE, 1),
                theirs.join().unwrap(),
            ]
        });
        let expected = match (results, rival) {
            ([OK, INVALID_REQUEST], _) => manifest_with(1),
            ([INVALID_REQUEST, OK], CLAIM_BUNDLE) => manifest_with(2),
            ([INVALID_REQUEST, OK], _) => MANIFEST.as_bytes().into(),
            _ => panic!("{results:x?}"),
        };
        assert_eq!(attested(&mut Caller::on(guest, first, 0)), expected);
    }
}

#[test]
fn a_claim_during_a_request_does_not_part_the_report_from_its_manifest() {
    let (guest, mut cpu, _) = with_enclave_kernel();
    let (second, kernel) = second_kernel(guest, &mut cpu);
    let second = Mutex::new(second);
    guest.machine.on(Moment::GuestRequest, move |_| {
        assert_eq!(
            claim(guest, &mut second.lock().unwrap(), kernel, CLAIM_BUNDLE, 1),
            OK
        );
    });
    let mut linux = Caller::on(guest, cpu, 0);
    assert_eq!(attested(&mut linux), MANIFEST.as_bytes());
    assert_eq!(attested(&mut linux), manifest_with(1));
}
