//! Guest requests. The `sev` crate reads and checks what the model signs.

use std::fs;
use std::path::Path;

use aes_gcm::{AeadInOut, Aes256Gcm, KeyInit};
use igvm_defs::IgvmPageDataType;
use sev::certs::snp::{Chain, Verifiable};
use sev::firmware::guest::AttestationReport;
use sev::parser::ByteParser;
use snp_model::addr::Gpa;
use snp_model::psp::launch;
use zerocopy::IntoBytes;

use crate::launch::page;
use crate::rig::*;

const PLAIN: u64 = 0x8000_0011;
const EXTENDED: u64 = 0x8000_0012;
const RBX: usize = 0x318;
const REQUEST: Gpa = Gpa(0x20_0000);
const RESPONSE: Gpa = Gpa(0x20_1000);
const TABLE: Gpa = Gpa(0x20_2000);
const KEY: u8 = 3;
const REPORT: u8 = 5;
const POLICY: u64 = 0xb_0000;

/// Most tests share one chip, since making one takes a while.
const CHIP: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/test-chip-2");

fn boot(options: &[(&str, &str)]) -> Guest {
    boot_with(options, b"firmware")
}

fn boot_with(options: &[(&str, &str)], firmware: &[u8]) -> Guest {
    try_boot(options, &image(POLICY, directives(firmware))).unwrap()
}

pub fn directives(firmware: &[u8]) -> Vec<igvm::IgvmDirectiveHeader> {
    vec![
        page(PAGE, IgvmPageDataType::SECRETS, &[]),
        page(HUGE, IgvmPageDataType::NORMAL, firmware),
        boot_vmsa(BOOT_VMSA),
    ]
}

pub fn try_boot(options: &[(&str, &str)], image: &[u8]) -> Result<Guest, String> {
    let (machine, threads) = machine(&[&[("chip", CHIP)], options].concat());
    launch(&machine, &mut FakeCpu::default(), image).map_err(|error| error.to_string())?;
    Ok(Guest::start(machine, threads, 0))
}

fn bytes(g: &Guest, gpa: Gpa) -> Vec<u8> {
    (0..0x1000).map(|at| g.shared(gpa).byte(at)).collect()
}

fn cipher(g: &Guest, level: u8) -> Aes256Gcm {
    let start = 0x20 + 0x20 * usize::from(level);
    let key: [u8; 32] = std::array::from_fn(|at| g.private(PAGE).byte(start + at));
    Aes256Gcm::new(&key.into())
}

fn iv(sequence: u8) -> [u8; 12] {
    [sequence, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0]
}

/// Leaves a message in the request page.
fn seal(g: &Guest, level: u8, sequence: u8, kind: u8, payload: &[u8]) {
    let (mut header, mut payload) = ([0; 0x60], payload.to_vec());
    header[0x20] = sequence;
    header[0x30..0x37].copy_from_slice(&[1, 1, 0x60, 0, kind, 1, payload.len() as u8]);
    header[0x3c] = level;
    let (iv, body) = (iv(sequence).into(), payload.as_mut_slice().into());
    let tag = cipher(g, level).encrypt_inout_detached(&iv, &header[0x30..], body);
    header[..16].copy_from_slice(&tag.unwrap());
    g.shared(REQUEST).fill(&[&header, &payload[..]].concat());
}

fn send(g: &mut Guest) -> (u64, u64) {
    g.call([PLAIN, REQUEST.0, RESPONSE.0], &[])
}

/// The result in the reply, or its status.
fn ask(g: &mut Guest, level: u8, sequence: u8, kind: u8, payload: &[u8]) -> Result<Vec<u8>, u8> {
    seal(g, level, sequence, kind, payload);
    assert_eq!(send(g), OK);
    let mut page = bytes(g, RESPONSE);
    let (header, rest) = page.split_at_mut(0x60);
    assert_eq!([header[0x20], header[0x34]], [sequence + 1, kind + 1]);
    let body = &mut rest[..u16::from_le_bytes([header[0x36], header[0x37]]).into()];
    let (iv, tag) = (iv(sequence + 1).into(), header[..16].try_into().unwrap());
    cipher(g, level)
        .decrypt_inout_detached(&iv, &header[0x30..], body.into(), tag)
        .unwrap();
    match body[0] {
        0 => Ok(body[0x20..].to_vec()),
        status => Err(status),
    }
}

fn report_request(vmpl: u8) -> [u8; 96] {
    let mut payload = [0; 96];
    payload[..64].fill(0xda);
    payload[64] = vmpl;
    payload
}

pub fn first_report(g: &mut Guest) -> AttestationReport {
    let report = ask(g, 1, 1, REPORT, &report_request(2)).unwrap();
    AttestationReport::from_bytes(&report).unwrap()
}

fn chain(directory: &Path) -> Chain {
    let read = |name| fs::read(directory.join(name)).unwrap();
    Chain::from_pem(&read("ark.pem"), &read("ask.pem"), &read("vcek.pem")).unwrap()
}

#[test]
fn a_report_is_signed_and_describes_the_launch() {
    let mut g = boot(&[]);
    let report = first_report(&mut g);
    (&chain(CHIP.as_ref()), &report).verify().unwrap();
    assert_eq!((report.vmpl, report.report_data), (2, [0xda; 64]));
    assert_eq!(report.measurement, g.machine.psp.digest().unwrap().0);
    assert_eq!(u64::from(report.policy), POLICY);
    assert_eq!(report.cpuid_fam_id, Some(0x19));
}

#[test]
fn a_key_gets_no_report_for_a_level_above_its_own() {
    let mut g = boot(&[]);
    assert_eq!(ask(&mut g, 1, 1, REPORT, &report_request(0)), Err(0x16));
    assert_eq!(ask(&mut g, 1, 3, REPORT, &report_request(4)), Err(0x16));
    let mut by_vlek = report_request(1);
    by_vlek[68] = 2;
    assert_eq!(ask(&mut g, 1, 5, REPORT, &by_vlek), Err(0x27));
    // Each key has its own count.
    assert!(ask(&mut g, 0, 1, REPORT, &report_request(0)).is_ok());
}

#[test]
fn only_the_next_authentic_message_is_answered() {
    let mut g = boot(&[]);
    let request = report_request(0);
    for (offset, status) in [
        (0, 0xb),
        (0x20, 0xb),
        (0x30, 0x16),
        (0x3c, 0xb),
        (0x60, 0xb),
    ] {
        seal(&g, 0, 1, REPORT, &request);
        let page = g.shared(REQUEST);
        page.set_byte(offset, page.byte(offset) ^ 1);
        assert_eq!(send(&mut g), (0, status), "{offset:#x}");
    }
    for (sequence, kind, status) in [(3, REPORT, 0x1d), (1, 99, 0x16), (1, KEY, 0x16)] {
        seal(&g, 0, sequence, kind, &request);
        assert_eq!(send(&mut g), (0, status));
    }
    assert_eq!(bytes(&g, RESPONSE), [0; 0x1000]);
    assert!(ask(&mut g, 0, 1, REPORT, &request).is_ok());
    assert_eq!(send(&mut g), (0, 0x1d), "a replay");

    for response in [REQUEST, RESPONSE + 8, HOLE] {
        assert_eq!(g.call([PLAIN, REQUEST.0, response.0], &[]), INVALID_INPUT);
    }
}

#[test]
fn an_extended_request_brings_the_certificates_if_the_host_has_them() {
    let extended = |g: &mut Guest, pages| {
        seal(g, 0, 1, REPORT, &report_request(0));
        g.shared(TABLE).fill(&[0xff; 24]);
        let buffer = [(RAX, TABLE.0), (RBX, pages)];
        g.call([EXTENDED, REQUEST.0, RESPONSE.0], &buffer)
    };
    let mut g = boot(&[]);
    assert_eq!(extended(&mut g, 0), (0, 1 << 32));
    assert_eq!(g.shared(g.ghcb()).get(RBX), 1);
    assert_eq!(extended(&mut g, 1), OK);
    let (table, Chain { ca, vek }) = (bytes(&g, TABLE), chain(CHIP.as_ref()));
    let expected = [(0xc0, ca.ark), (0x4a, ca.ask), (0x63, vek)];
    for (entry, (guid, certificate)) in table.chunks(24).zip(expected) {
        let number = |at: usize| usize::from(entry[at]) | usize::from(entry[at + 1]) << 8;
        assert_eq!(entry[0], guid);
        assert_eq!(
            table[number(16)..][..number(20)],
            certificate.to_der().unwrap()
        );
    }
    assert_eq!(table[72..96], [0; 24]);

    let mut g = boot(&[("certificates", "off")]);
    assert_eq!(extended(&mut g, 4), OK);
    assert_eq!(bytes(&g, TABLE), [0; 0x1000]);
}

#[test]
fn a_derived_key_depends_on_what_the_guest_selects() {
    const VMRK: u64 = 1;
    const MEASUREMENT: u64 = 8;
    let derive = |firmware: &[u8], root: u64, fields: u64, vmpl: u64| {
        let mut g = boot_with(&[], firmware);
        ask(&mut g, 1, 1, KEY, [root, fields, vmpl, 0].as_bytes())
    };
    let key = Ok(derive(b"a", 0, MEASUREMENT, 1).unwrap());
    assert_eq!(key, derive(b"a", 0, MEASUREMENT, 1));
    assert_ne!(key, derive(b"b", 0, MEASUREMENT, 1));
    assert_ne!(key, derive(b"a", 0, MEASUREMENT, 2));
    assert_eq!(derive(b"a", 0, 0, 1), derive(b"b", 0, 0, 1));
    assert_ne!(derive(b"a", VMRK, 0, 1), derive(b"a", VMRK, 0, 1));
    assert_eq!(derive(b"a", 0, 0, 0), Err(0x16));
    assert_eq!(derive(b"a", 0, 1 << 6, 1), Err(0x16));
}

#[test]
fn a_chip_is_made_on_first_use_and_says_that_it_is_not_amds() {
    let parent = tempfile::tempdir().unwrap();
    let directory = parent.path().join("new/chip");
    let mut g = boot(&[("chip", directory.to_str().unwrap())]);
    assert!(!directory.exists());
    ask(&mut g, 0, 1, REPORT, &report_request(0)).unwrap();

    let Chain { ca, vek } = chain(&directory);
    for certificate in [ca.ark, ca.ask, vek] {
        let subject = x509_cert::Certificate::from(certificate)
            .tbs_certificate
            .subject;
        assert!(subject.to_string().contains("NOT AMD"), "{subject}");
    }
    let ark = |directory: &Path| fs::read(directory.join("ark.pem")).ok();
    assert_ne!(ark(&directory), ark(CHIP.as_ref()));
}

#[test]
fn the_same_chip_runs_each_firmware_under_the_vcek_for_it() {
    let id = first_report(&mut boot(&[])).chip_id;
    let copy = tempfile::tempdir().unwrap();
    for file in fs::read_dir(CHIP).unwrap().map(Result::unwrap) {
        fs::copy(file.path(), copy.path().join(file.file_name())).unwrap();
    }
    for (firmware, vcek, expected) in [
        ("new", "vcek.pem", (31, true, Some(0xfef))),
        ("unmitigated\n", "vcek.pem", (31, false, Some(0))),
        ("old\r\n", "old-vcek.pem", (24, false, None)),
    ] {
        fs::write(copy.path().join("firmware"), firmware).unwrap();
        let report = first_report(&mut boot(&[("chip", copy.path().to_str().unwrap())]));
        let read = |name| fs::read(copy.path().join(name)).unwrap();
        let chain = Chain::from_pem(&read("ark.pem"), &read("ask.pem"), &read(vcek)).unwrap();
        (&chain, &report).verify().unwrap();
        let alias_check = report.plat_info.alias_check_complete();
        let found = (report.launch_tcb.snp, alias_check, report.launch_mit_vector);
        assert_eq!((found, report.chip_id), (expected, id));
    }
}

#[test]
fn a_directory_that_holds_something_else_is_left_alone() {
    let parent = tempfile::tempdir().unwrap();
    let directory = parent.path().join("mine");
    fs::create_dir(&directory).unwrap();
    for (name, why) in [("notes", "not empty"), ("version", "not version 1 or 2")] {
        fs::write(directory.join(name), "3\n").unwrap();
        let mut g = boot(&[("chip", directory.to_str().unwrap())]);
        g.register_ghcb();
        let fatal = g.try_call([PLAIN, REQUEST.0, RESPONSE.0], &[]).unwrap_err();
        assert!(fatal.to_string().contains(why), "{fatal}");
    }
    let count = |path: &Path| fs::read_dir(path).unwrap().count();
    assert_eq!((count(parent.path()), count(&directory)), (1, 2));
}
