//! The input as the file for `vmpl verify`, or as the host's certificate table inside one.

#![no_main]

use std::sync::LazyLock;
use std::time::{Duration, UNIX_EPOCH};

use vmpl_verify::{Certificate, Evidence, Expectations, Nonce, verify};

const FILE: u8 = 0;
const TABLE: u8 = 1;

const VCEK: &[u8] = include_bytes!("../../../host/verify/tests/data/vcek_milan.der");
const CHAIN: &[u8] = include_bytes!("../../../host/verify/tests/data/cert_chain_milan");
static REPORT: LazyLock<Vec<u8>> = LazyLock::new(|| {
    hex::decode(include_str!(
        "../../../host/verify/tests/data/report_milan.hex"
    ))
    .unwrap()
});

libfuzzer_sys::fuzz_target!(init: vmpl_fuzz::sow("evidence", seeds()), |data: &[u8]| {
    match data {
        [FILE, file @ ..] => _ = accepts(file, Certificate::parse_all(VCEK).unwrap()),
        [TABLE, table @ ..] => _ = accepts(&with_table(table), Vec::new()),
        _ => {}
    }
});

fn with_table(table: &[u8]) -> Vec<u8> {
    let evidence = Evidence {
        report: REPORT.clone(),
        manifest: Vec::new(),
        certificates: table.to_vec(),
        statement: None,
    };
    evidence.to_json().into()
}

fn seeds() -> [Vec<u8>; 3] {
    let entry = |offset: usize, len: usize| {
        let [offset, len] = [offset, len].map(|number| (number as u32).to_le_bytes());
        [&[1; 16][..], &offset, &len].concat()
    };
    let entries = [entry(72, VCEK.len()), entry(72 + VCEK.len(), CHAIN.len())];
    let table = [&entries.concat(), &[0; 24][..], VCEK, CHAIN].concat();
    assert!(accepts(&with_table(&table), Vec::new()));
    [
        (FILE, REPORT.clone()),
        (FILE, with_table(&[])),
        (TABLE, table),
    ]
    .map(|(kind, bytes)| [vec![kind], bytes].concat())
}

/// Whatever is accepted must hold the one real report.
fn accepts(file: &[u8], certificates: Vec<Certificate>) -> bool {
    let expected = Expectations {
        digests: vec![REPORT[0x90..0xc0].try_into().unwrap()],
        nonce: Nonce(REPORT[0x50..0x90].try_into().unwrap()),
        minimum_tcb: "snp=8".parse().ok(),
        mitigations: None,
        product: Some("Milan".into()),
        roots: Vec::new(),
        certificates,
        revocation_lists: Vec::new(),
        now: UNIX_EPOCH + Duration::from_secs(1_750_000_000),
    };
    let accepted = !verify(file, &expected).iter().any(|check| check.failed());
    if accepted {
        assert_eq!(Evidence::parse(file).unwrap().report, *REPORT);
    }
    accepted
}
