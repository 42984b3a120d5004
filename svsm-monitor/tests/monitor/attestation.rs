//! The attestation protocol. The fake host fails any test in which an IV is used twice.

use std::sync::Mutex;
use std::thread;

use sha2::{Digest, Sha512};
use vmpl_snp::Gpa;
use zerocopy::IntoBytes;

use crate::guest::*;
use crate::machine::Moment;
use crate::psp::{self, Mishap};

const NO_REPORT: u64 = 0x8000_1000;
pub const MANIFEST: [u32; 6] = [0x6384_9ebb, 0x4670_3d92, 0xf958_ffa1, 0xbb87_4bc9, 24, 0];

// The buffers of an operation, each of them an address and a length.
const REPORT: usize = 0;
const NONCE: usize = 1;
const SERVICES: usize = 2;
const CERTIFICATES: usize = 3;

type Operation = [[u64; 2]; 4];

pub struct Caller {
    guest: Guest,
    pub cpu: Cpu,
    /// As Linux fills it in.
    usual: Operation,
}

impl Caller {
    fn boot() -> Self {
        let guest = Guest::boot();
        Self::on(guest, guest.first_cpu(), 0)
    }

    pub fn on(guest: Guest, cpu: Cpu, first_page: u64) -> Self {
        let at = |n| page(first_page + n).0;
        let usual = [
            [at(0), 0x1000],
            [at(1) + 0x14, 64],
            [at(2), 0x1000],
            [at(3), 0x4000],
        ];
        Self { guest, cpu, usual }
    }

    fn call(&mut self, change: impl FnOnce(&mut Operation)) -> u64 {
        let mut operation = self.usual;
        change(&mut operation);
        self.guest.state().poke(self.cpu.list, operation.as_bytes());
        self.cpu.call(ATTEST, [self.cpu.list.0, !0, !0])
    }

    /// Of the manifest, the certificates and the report.
    fn sizes(&self) -> [u64; 3] {
        let registers = self.cpu.registers();
        [registers.rcx, registers.rdx, registers.r8]
    }

    fn read(&self, buffer: usize, len: usize) -> Vec<u8> {
        self.guest.state().peek(Gpa(self.usual[buffer][0]), len)
    }

    /// That of the last call.
    pub fn manifest(&self) -> Vec<u8> {
        self.read(SERVICES, self.sizes()[0] as usize)
    }

    /// Checks that success brings the report about this very nonce and manifest, and failure none.
    pub fn attest(&mut self, start: &[u8]) -> u64 {
        let before = self.read(REPORT, 0x4a0);
        let mut nonce = [0; 64];
        nonce[..start.len()].copy_from_slice(start);
        self.guest.state().poke(Gpa(self.usual[NONCE][0]), &nonce);
        let result = self.call(|_| ());
        let expected = if result == OK {
            psp::report(&Sha512::digest([&nonce[..], &self.manifest()].concat()))
        } else {
            before
        };
        assert_eq!(self.read(REPORT, 0x4a0), expected);
        result
    }

    fn expect(&self, mishaps: &[Mishap]) {
        self.guest.state().host.psp.mishaps.extend(mishaps);
    }

    fn sequence_numbers(&self) -> Vec<u64> {
        self.guest.state().host.psp.seen.keys().copied().collect()
    }

    /// Gives the host a table of `len` bytes, whose one entry says that it ends at `end`.
    fn provision(&self, len: usize, end: u32) -> Vec<u8> {
        let mut table = [7, 7, 7, 7, 48, end - 48, 0, 0, 0, 0, 0, 0]
            .as_bytes()
            .to_vec();
        table.extend((48..len).map(|n| (n % 251) as u8 | 1));
        self.guest.state().host.psp.certificates = table.clone();
        table
    }
}

#[test]
fn the_report_is_about_the_nonce_and_the_manifest() {
    let mut linux = Caller::boot();
    for nonce in [&[1; 64][..], &[], &[2; 64]] {
        assert_eq!(linux.attest(nonce), OK);
        assert_eq!(linux.sizes(), [24, 0, 0x4a0]);
        assert_eq!(linux.read(SERVICES, 24), MANIFEST.as_bytes());
    }
    assert_eq!(linux.sequence_numbers(), [1, 3, 5]);
}

#[test]
fn a_nonce_has_64_bytes() {
    let mut linux = Caller::boot();
    for len in [0, 63, 65, 64 + 128, 1500] {
        assert_eq!(linux.call(|op| op[NONCE][1] = len), INVALID_PARAMETER);
    }
    assert_eq!(linux.sequence_numbers(), []);
}

#[test]
fn there_is_no_single_service() {
    let mut cpu = Guest::boot().first_cpu();
    assert_eq!(cpu.call_list(ATTEST + 1), INVALID_PARAMETER);
    assert_eq!(cpu.call_list(ATTEST + 2), UNSUPPORTED_CALL);
}

#[test]
fn certificates_are_passed_on_if_they_are_wanted_and_fit() {
    let mut linux = Caller::boot();
    let table = linux.provision(5000, 5000);
    assert_eq!(linux.call(|op| op[CERTIFICATES] = [1, 0]), OK);
    assert_eq!(linux.sizes(), [24, 0, 0x4a0]);
    assert_eq!(
        linux.call(|op| op[CERTIFICATES][1] = 4999),
        INVALID_PARAMETER
    );
    assert_eq!(linux.sizes(), [24, 5000, 0x4a0]);
    assert_eq!(linux.read(CERTIFICATES, 5000), [0; 5000]);
    assert_eq!(linux.call(|op| op[CERTIFICATES][1] = 5000), OK);
    assert_eq!(linux.read(CERTIFICATES, 5001), [&table[..], &[0]].concat());

    linux.provision(0x4001, 0x4001);
    assert_eq!((linux.attest(b"too many"), linux.sizes()[1]), (OK, 0));
    linux.provision(100, u32::MAX);
    assert_eq!((linux.attest(b"a lie"), linux.sizes()[1]), (OK, 0x4000));
    linux.guest.state().host.psp.certificates = vec![0xff; 0x4000];
    assert_eq!((linux.attest(b"no end"), linux.sizes()[1]), (OK, 0x4000));
}

#[test]
fn a_short_buffer_gets_the_sizes_and_costs_no_request() {
    let mut linux = Caller::boot();
    for (buffer, len) in [(REPORT, 0x49f), (REPORT, 0), (SERVICES, 23)] {
        assert_eq!(linux.call(|op| op[buffer][1] = len), INVALID_PARAMETER);
        assert_eq!(linux.sizes(), [24, 0, 0x4a0]);
    }
    assert_eq!(linux.sequence_numbers(), []);
}

#[test]
fn every_buffer_must_be_linuxs() {
    let mut linux = Caller::boot();
    assert_eq!(linux.cpu.pvalidate(&[page(20).0]), OK);
    for bad in linux.guest.forbidden_pages().into_iter().chain([page(20)]) {
        assert_eq!(linux.cpu.call(ATTEST, [bad.0, 0, 0]), INVALID_ADDRESS);
        for buffer in [REPORT, NONCE, SERVICES, CERTIFICATES] {
            assert_eq!(linux.call(|op| op[buffer][0] = bad.0), INVALID_ADDRESS);
        }
    }
    assert_eq!(
        linux.call(|op| op[CERTIFICATES][0] = page(17).0),
        INVALID_ADDRESS
    );
    assert_eq!(linux.sequence_numbers(), []);
}

#[test]
fn malformed_operations_are_refused() {
    let mut linux = Caller::boot();
    for buffer in [REPORT, NONCE, SERVICES, CERTIFICATES] {
        assert_eq!(linux.call(|op| op[buffer][1] |= 1 << 32), INVALID_PARAMETER);
        assert_eq!(linux.call(|op| op[buffer][0] |= 0xfe0), INVALID_PARAMETER);
    }
    for operation in [page(9) + 4, page(9) + 0xfc8] {
        assert_eq!(
            linux.cpu.call(ATTEST, [operation.0, 0, 0]),
            INVALID_PARAMETER
        );
    }
    assert_eq!(linux.sequence_numbers(), []);
}

#[test]
fn a_buffer_that_goes_away_during_the_request_is_not_written() {
    for buffer in [REPORT, SERVICES, CERTIFICATES] {
        let mut linux = Caller::boot();
        linux.provision(100, 100);
        let other = Mutex::new(linux.guest.second_cpu(&mut linux.cpu));
        let [address, _] = linux.usual[buffer];
        linux.guest.machine.on(Moment::GuestRequest, move |_| {
            assert_eq!(other.lock().unwrap().pvalidate(&[address]), OK);
        });
        assert_eq!(linux.call(|_| ()), INVALID_ADDRESS);
    }
}

#[test]
fn a_request_that_was_dropped_is_sent_again_before_any_other() {
    let mut linux = Caller::boot();
    assert_eq!(linux.attest(b"first"), OK);
    // The first response is still in the shared page, so this is also its replay.
    linux.expect(&[Mishap::DropRequest; 3]);
    assert_eq!(linux.attest(b"second"), NO_REPORT);
    assert_eq!(linux.attest(b"third"), NO_REPORT);
    assert_eq!(linux.sequence_numbers(), [1, 3]);
    assert_eq!(linux.attest(b"fourth"), OK);
    assert_eq!(linux.sequence_numbers(), [1, 3, 5]);
}

#[test]
fn a_lost_or_altered_response_stops_reports_but_not_the_guest() {
    // The tag, the type, the size twice, the key's number, and both ends of the payload.
    let flips = [0, 0x34, 0x36, 0x37, 0x3c, 0x60, 0x51f].map(Mishap::Flip);
    for mishap in flips.into_iter().chain([Mishap::DropResponse]) {
        let mut linux = Caller::boot();
        linux.expect(&[mishap]);
        assert_eq!(linux.attest(b"first"), NO_REPORT, "{mishap:?}");
        assert_eq!(linux.attest(b"second"), NO_REPORT);
        assert_eq!(linux.sequence_numbers(), [1]);

        // Delivered late, it is not taken for the answer to a new nonce.
        let late = linux.guest.state().host.psp.response.clone();
        let page = svsm_monitor::layout::BOUNCE.start() + 0x1000;
        linux.guest.state().poke(page, &late);
        assert_eq!(linux.attest(b"third"), OK);
    }
}

#[test]
fn the_firmwares_refusal_uses_up_its_number() {
    let mut linux = Caller::boot();
    assert_eq!(linux.attest(b"first"), OK);
    for status in [0x16, 0] {
        linux.expect(&[Mishap::Status(status)]);
        assert_eq!(linux.attest(b"refused"), NO_REPORT);
    }
    assert_eq!(linux.attest(b"last"), OK);
    assert_eq!(linux.sequence_numbers(), [1, 3, 5, 7]);
}

#[test]
fn two_vcpus_take_turns() {
    let mut first = Caller::boot();
    let second = Caller::on(first.guest, first.guest.second_cpu(&mut first.cpu), 10);
    thread::scope(|scope| {
        for (id, mut linux) in [(1, first), (2, second)] {
            scope.spawn(move || (0..20).for_each(|n| assert_eq!(linux.attest(&[id, n]), OK)));
        }
    });
}
