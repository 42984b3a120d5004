//! A report from a real Milan processor, against AMD's root.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use vmpl_verify::{Certificate, Evidence, Expectations, Finding, Nonce, Tcb, verify};

const VCEK: &[u8] = include_bytes!("data/vcek_milan.der");
const OTHER_VCEK: &[u8] = include_bytes!("data/vcek_turin.der");
const ASK_AND_ARK: &[u8] = include_bytes!("data/cert_chain_milan");
const DIGEST: &str = "7a1e5c266c0108dbc9bb94fa926951320940915d0aafb42464bd88b579ea158d\
    3e1a0dc39b2c60bd95b9c480cd81841f";
const NONCE: &str = "d447b55d197491bfe15cf298f9de9986b7a7c4be2468b4f6e2d53b71d7c64581\
    0b0f2cdfca0040433be063fc1a8293f0f3f8dae7b79fecb3d1cd82bd6a93ebfd";
const PASSES: [&str; 0] = [];

fn report() -> Vec<u8> {
    hex::decode(include_str!("data/report_milan.hex")).unwrap()
}

fn certificates(file: &[u8]) -> Vec<Certificate> {
    Certificate::parse_all(file).unwrap()
}

fn year(year: u64) -> SystemTime {
    UNIX_EPOCH + Duration::from_secs((year - 1970) * 31_556_952)
}

fn expectations() -> Expectations {
    Expectations {
        digests: vec![hex::decode(DIGEST).unwrap().try_into().unwrap()],
        nonce: NONCE.parse().unwrap(),
        minimum_tcb: Some("bootloader=3,tee=0,snp=8,microcode=115".parse().unwrap()),
        mitigations: None,
        product: Some("milan".into()),
        roots: Vec::new(),
        certificates: certificates(VCEK),
        revocation_lists: Vec::new(),
        now: year(2026),
    }
}

fn failures(file: &[u8], change: impl FnOnce(&mut Expectations)) -> Vec<&'static str> {
    let mut expected = expectations();
    change(&mut expected);
    let checks = verify(file, &expected).into_iter();
    let failed = checks.filter(|check| check.failed());
    failed.map(|check| check.name).collect()
}

fn altered(offset: usize, bits: u8) -> Vec<u8> {
    let mut report = report();
    report[offset] ^= bits;
    report
}

/// The report in our format, with a host's table.
fn with_table(entries: &[&[u8]]) -> Evidence {
    let (mut table, mut offset) = (Vec::new(), 24 * (entries.len() as u32 + 1));
    for len in entries.iter().map(|entry| entry.len() as u32) {
        table.extend([&[7; 16][..], &offset.to_le_bytes(), &len.to_le_bytes()].concat());
        offset += len;
    }
    Evidence {
        report: report(),
        manifest: Vec::new(),
        certificates: [table, vec![0; 24], entries.concat()].concat(),
        statement: None,
    }
}

#[test]
fn the_real_report_passes_with_warnings_only_for_its_old_firmware() {
    let checks = verify(&report(), &expectations());
    let chain = "SEV-VCEK < SEV-Milan < ARK-Milan, which is AMD's root";
    assert_eq!(checks[0].finding, Finding::Ok(chain.into()));
    for check in checks {
        let is_right = match check.name {
            "tcb" | "fixes" => matches!(check.finding, Finding::Warning(_)),
            _ => matches!(check.finding, Finding::Ok(_)),
        };
        assert!(is_right, "{check:?}");
    }
    let by_default = failures(&report(), |e| e.minimum_tcb = None);
    assert_eq!(by_default, ["tcb", "fixes"]);
}

#[test]
fn each_wrong_expectation_fails_its_own_check() {
    let report = report();
    assert_eq!(failures(&report, |e| e.digests[0][47] ^= 1), ["digest"]);
    assert_eq!(failures(&report, |e| e.nonce.0[63] ^= 1), ["nonce"]);
    let genoa = Some("Genoa".into());
    assert_eq!(failures(&report, |e| e.product = genoa), ["product"]);
    for minimum in [
        "snp=8,bootloader=4",
        "snp=8,tee=1",
        "snp=9,microcode=1",
        "snp=8,microcode=116",
        "snp=8,fmc=0",
    ] {
        let failed = failures(&report, |e| e.minimum_tcb = minimum.parse().ok());
        assert_eq!(failed, ["tcb"], "{minimum}");
    }
    for now in [year(2023), year(2031)] {
        assert_eq!(failures(&report, |e| e.now = now), ["chain"]);
    }
}

#[test]
fn each_altered_field_fails_its_own_check_and_the_signature() {
    for (offset, bits, expected) in [
        (0x0a, 8, &["signature", "debug"][..]),
        (0x0a, 4, &["signature", "migration"]),
        (0x30, 1, &["signature", "vmpl"]),
        (0x50, 1, &["signature", "nonce"]),
        (0x90, 1, &["signature", "digest"]),
        (0x186, 1, &["chain", "signature"]),
        (0x1a0, 1, &["chain", "signature"]),
        (0x1f6, 8, &["signature", "tcb"]),
        (0x2a0, 1, &["signature"]),
    ] {
        assert_eq!(
            failures(&altered(offset, bits), |_| ()),
            expected,
            "{offset:#x}"
        );
    }
}

/// Every reserved byte, and a sample of the rest: a signature is slow to check unoptimized.
#[test]
fn a_changed_byte_is_noticed() {
    let reserved = [
        0x3a..0x3e,
        0x4c..0x50,
        0x182..0x186,
        0x188..0x1a0,
        0x1e2..0x1e6,
    ];
    let more = [0x1f2..0x1f6, 0x1f8..0x2a0, 0x2d0..0x2e8, 0x318..0x4a0];
    for offset in reserved.into_iter().chain(more).flatten() {
        assert_eq!(
            failures(&altered(offset, 1), |_| ()),
            ["format"],
            "{offset:#x}"
        );
    }
    for offset in (0..0x318).step_by(17) {
        assert_ne!(failures(&altered(offset, 1), |_| ()), PASSES, "{offset:#x}");
    }
}

#[test]
fn truncated_padded_and_blank_files_are_refused() {
    let (report, json) = (report(), with_table(&[]).to_json());
    let mut files = vec![vec![0; report.len()], [&report[..], &[0]].concat()];
    files.extend((0..report.len()).map(|len| report[..len].to_vec()));
    files.extend(
        (0..json.len() - 1)
            .step_by(61)
            .map(|len| json[..len].into()),
    );
    for report in [vec![0; report.len()], report[..0x49f].to_vec(), Vec::new()] {
        let evidence = Evidence {
            report,
            ..with_table(&[])
        };
        files.push(evidence.to_json().into());
    }
    for file in files {
        assert_eq!(failures(&file, |_| ()), ["format"]);
    }
}

#[test]
fn a_manifest_must_be_well_formed_and_in_the_report() {
    let empty = "bb9e8463923d7046a1ff58f9c94b87bb1800000000000000";
    for (manifest, check) in [
        (empty.into(), "nonce"),
        (format!("00{empty}"), "format"),
        (format!("{empty}00"), "format"),
    ] {
        let mut evidence = with_table(&[]);
        evidence.manifest = hex::decode(manifest).unwrap();
        assert_eq!(failures(evidence.to_json().as_bytes(), |_| ()), [check]);
    }
}

#[test]
fn the_file_has_a_version() {
    let evidence = with_table(&[VCEK]);
    let json = evidence.to_json();
    assert_eq!(Evidence::parse(json.as_bytes()), Ok(evidence));
    let error = Evidence::parse(br#"{"version": 3, "quote": []}"#).unwrap_err();
    assert_eq!(
        error,
        "the file has format 3, and this vmpl reads only 1 and 2"
    );
}

#[test]
fn files_load_as_editors_and_other_tools_save_them() {
    let saved = |text: &str| {
        let marked = format!("\u{feff}{}", text.replace('\n', " \r\n"));
        let utf16 = |bytes: fn(u16) -> [u8; 2]| marked.encode_utf16().flat_map(bytes).collect();
        [
            utf16(u16::to_le_bytes),
            utf16(u16::to_be_bytes),
            marked.clone().into_bytes(),
        ]
    };
    for file in saved(&with_table(&[VCEK]).to_json()) {
        assert_eq!(Evidence::parse(&file), Ok(with_table(&[VCEK])));
    }
    let pem = str::from_utf8(ASK_AND_ARK).unwrap();
    let annotated = format!("Certificate:\n  Data: caf\u{e9}\n{pem}\n# the end");
    for file in [saved(pem), saved(&annotated)].concat() {
        assert_eq!(certificates(&file), certificates(ASK_AND_ARK));
    }
}

#[test]
fn certificates_come_from_the_user_or_else_from_the_host() {
    let unknown_chip = ["chain", "signature", "product"];
    let host_gives = |entries: &[&[u8]], named: bool| {
        let file = with_table(entries).to_json();
        failures(file.as_bytes(), |e| e.certificates.retain(|_| named))
    };
    assert_eq!(host_gives(&[b"a list", ASK_AND_ARK, VCEK], false), PASSES);
    assert_eq!(host_gives(&[OTHER_VCEK], true), PASSES);
    assert_eq!(host_gives(&[OTHER_VCEK, VCEK], false), PASSES);
    // For that chip's product, `snp=8` is new firmware, which must show its fixes.
    let other_product = [&unknown_chip[..], &["fixes"]].concat();
    assert_eq!(host_gives(&[OTHER_VCEK], false), other_product);
    assert_eq!(host_gives(&[ASK_AND_ARK], false), unknown_chip);

    let mut forged = VCEK.to_vec();
    *forged.last_mut().unwrap() ^= 1;
    assert_eq!(host_gives(&[&forged], false), ["chain"]);

    let mut beyond = with_table(&[VCEK]);
    beyond.certificates[16..24].fill(0xff);
    let failed = failures(beyond.to_json().as_bytes(), |e| e.certificates.clear());
    assert_eq!(failed, unknown_chip);
}

#[test]
fn a_named_root_replaces_amds() {
    let rooted_in = |roots| failures(&report(), |e| e.roots = roots);
    assert_eq!(rooted_in(certificates(ASK_AND_ARK)), PASSES);
    assert_eq!(
        rooted_in(certificates(sev::certs::snp::builtin::genoa::ARK)),
        ["chain"]
    );
}

#[test]
fn arguments_are_read_strictly() {
    let mut padded = [0; 64];
    padded[0] = 0xab;
    assert_eq!("Ab".parse(), Ok(Nonce(padded)));
    for nonce in ["", "a", "abc", "0x12", "zz", &"00".repeat(65)] {
        assert!(nonce.parse::<Nonce>().is_err(), "{nonce}");
    }
    for tcb in [
        "",
        "snp",
        "snp=",
        "snp=256",
        "snp=1,snp=2",
        "spn=1",
        "snp=1,",
    ] {
        assert!(tcb.parse::<Tcb>().is_err(), "{tcb}");
    }
    for file in [&b""[..], b"\n", b"-----END CERTIFICATE-----", &VCEK[1..]] {
        assert!(Certificate::parse_all(file).is_err());
    }
}
