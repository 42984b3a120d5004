//! Reports that we have no real example of, signed under a made-up root.

use std::time::{Duration, UNIX_EPOCH};

use p384::ecdsa::signature::Signer;
use p384::ecdsa::{Signature, SigningKey};
use vmpl_verify::{Certificate, Check, Expectations, Finding, Nonce, RevocationList, verify};

const FILE: &[u8] = include_bytes!("data/made_up.pem");
// Places in that file.
const ARK: usize = 0;
const ASK: usize = 1;
const ASVK: usize = 2;
const VCEK: usize = 3;
const VLEK: usize = 4;
const GENOA_VCEK: usize = 5;
const TURIN_VCEK: usize = 6;
const PASSES: [&str; 0] = [];

#[derive(Clone)]
struct Case {
    report: Vec<u8>,
    /// In the order in which the verifier gets them.
    leaves: Vec<usize>,
}

impl Case {
    /// A Milan that is just at the floor.
    fn new() -> Self {
        let (report, leaves) = (vec![0; 0x4a0], vec![VCEK]);
        (Self { report, leaves }.with(0, &[5]).with(0x40, &[0x21]))
            .with(0x188, &[0x19, 1, 1])
            .with(0x1a0, &[0x11; 64])
            .tcb([4, 0, 0, 0, 0, 0, 31, 223])
            .mitigations(6)
    }

    fn with(mut self, offset: usize, bytes: &[u8]) -> Self {
        self.report[offset..][..bytes.len()].copy_from_slice(bytes);
        self
    }

    fn tcb(self, tcb: [u8; 8]) -> Self {
        let places = [0x38, 0x180, 0x1e0, 0x1f0].into_iter();
        places.fold(self, |case, at| case.with(at, &tcb))
    }

    fn mitigations(self, bits: u64) -> Self {
        (self.with(0x1f8, &bits.to_le_bytes())).with(0x200, &bits.to_le_bytes())
    }

    fn leaves(self, leaves: &[usize]) -> Self {
        let leaves = leaves.to_vec();
        Self { leaves, ..self }
    }

    fn checks(&self, change: impl FnOnce(&mut Expectations)) -> Vec<Check> {
        let mut report = self.report.clone();
        let key = SigningKey::from_slice(&[7; 48]).unwrap();
        let (r, s) = Signer::<Signature>::sign(&key, &report[..0x2a0]).split_bytes();
        for (room, mut number) in report[0x2a0..].chunks_mut(72).zip([r, s]) {
            number.reverse();
            room[..48].copy_from_slice(&number);
        }
        let all = Certificate::parse_all(FILE).unwrap();
        let given = self.leaves.iter().chain(&[ASK, ASVK]);
        let mut expected = Expectations {
            digests: vec![[0; 48]],
            nonce: Nonce([0; 64]),
            minimum_tcb: None,
            mitigations: None,
            product: None,
            roots: vec![all[ARK].clone()],
            certificates: given.map(|&place| all[place].clone()).collect(),
            revocation_lists: Vec::new(),
            now: UNIX_EPOCH + Duration::from_secs(1_790_000_000),
        };
        change(&mut expected);
        verify(&report, &expected)
    }

    fn failures_with(&self, change: impl FnOnce(&mut Expectations)) -> Vec<&'static str> {
        let failed = self.checks(change).into_iter().filter(Check::failed);
        failed.map(|check| check.name).collect()
    }

    fn failures(&self) -> Vec<&'static str> {
        self.failures_with(|_| ())
    }

    fn at_least(&self, minimum: &str) -> Vec<&'static str> {
        self.failures_with(|e| e.minimum_tcb = Some(minimum.parse().unwrap()))
    }

    /// Whether the firmware passes by the built-in floor, even if the certificate is for another TCB.
    fn meets_floor(&self) -> [bool; 2] {
        let checks = self.checks(|_| ());
        ["tcb", "fixes"].map(|name| {
            let check = checks.iter().find(|check| check.name == name).unwrap();
            // For these, the newest bulletin's microcode is not known.
            let is_bound = matches!(self.report[0x188..][..2], [0x19, 0x01] | [0x1a, 0x11]);
            let warns = matches!(check.finding, Finding::Warning(_));
            assert_eq!(
                warns,
                name == "tcb" && is_bound && !check.failed(),
                "{check:?}"
            );
            !check.failed()
        })
    }
}

#[test]
fn each_processor_has_a_floor_of_its_own() {
    for (leaf, cpuid, snp, microcode, bits) in [
        (VCEK, [0x19, 0x01, 1], 31, 223, 0x6),
        (VCEK, [0x19, 0x01, 2], 31, 72, 0x6),
        (GENOA_VCEK, [0x19, 0x11, 1], 30, 91, 0x46),
        (GENOA_VCEK, [0x19, 0x11, 2], 30, 91, 0x46),
        (GENOA_VCEK, [0x19, 0xa0, 2], 30, 31, 0x46),
        (TURIN_VCEK, [0x1a, 0x02, 1], 8, 118, 0x1001),
        (TURIN_VCEK, [0x1a, 0x11, 0], 8, 79, 0x1001_u64),
    ] {
        let meets = |snp, microcode, bits| {
            let tcb = match leaf {
                TURIN_VCEK => [0, 0, 0, snp, 0, 0, 0, microcode],
                _ => [0, 0, 0, 0, 0, 0, snp, microcode],
            };
            let case = Case::new().leaves(&[leaf]).with(0x188, &cpuid);
            case.tcb(tcb).mitigations(bits).meets_floor()
        };
        assert_eq!(meets(snp, microcode, bits), [true, true], "{cpuid:x?}");
        let without_highest = bits ^ 1 << bits.ilog2();
        assert_eq!(
            meets(snp - 1, 255, without_highest),
            [false; 2],
            "{cpuid:x?}"
        );
        assert_eq!(
            meets(255, microcode - 1, bits & (bits - 1)),
            [false; 2],
            "{cpuid:x?}"
        );
    }
}

#[test]
fn a_processor_without_a_floor_needs_one_from_the_verifier() {
    assert_eq!(Case::new().failures(), PASSES);
    // Another stepping, and a Milan's key that claims the lower numbers of a Siena.
    for cpuid in [[0x19, 0x01, 0], [0x19, 0xa0, 2]] {
        let case = Case::new().with(0x188, &cpuid);
        assert_eq!(case.failures(), ["tcb"]);
        assert_eq!(case.at_least("snp=31"), ["tcb"]);
        assert_eq!(case.at_least("microcode=223"), PASSES);
    }
}

#[test]
fn fixes_must_be_in_force_from_the_launch_on() {
    for (offset, byte) in [(0x40, 0x01), (0x1f8, 2), (0x200, 4)] {
        let case = Case::new().with(offset, &[byte]);
        assert_eq!(case.failures(), ["fixes"], "{offset:#x}");
        assert_eq!(case.at_least("snp=27"), ["fixes"], "{offset:#x}");
        assert_eq!(case.at_least("snp=26"), PASSES, "{offset:#x}");
    }
    let case = Case::new().mitigations(0xb);
    assert_eq!(case.failures_with(|e| e.mitigations = Some(2)), PASSES);
    assert_eq!(
        case.failures_with(|e| e.mitigations = Some(0x12)),
        ["fixes"]
    );
}

#[test]
fn a_minimum_replaces_only_the_parts_that_it_names() {
    let launched_at = |snp, microcode| Case::new().with(0x1f6, &[snp, microcode]);
    assert_eq!(launched_at(29, 223).failures(), ["tcb"]);
    assert_eq!(launched_at(29, 223).at_least("snp=29"), PASSES);
    assert_eq!(launched_at(29, 223).at_least("microcode=1"), ["tcb"]);
    assert_eq!(launched_at(31, 221).at_least("snp=29"), ["tcb"]);
    assert_eq!(launched_at(31, 221).at_least("microcode=221"), PASSES);
    assert_eq!(launched_at(31, 223).at_least("snp=32"), ["tcb"]);
}

#[test]
fn the_leaf_is_of_the_kind_that_the_report_names() {
    let signer = |case: &Case| match &case.checks(|_| ())[0].finding {
        Finding::Warning(chain) => chain.split(',').next().unwrap().to_owned(),
        other => panic!("{other:?}"),
    };
    let by_vlek = Case::new().with(0x48, &[1 << 2]).with(0x1a0, &[0; 64]);
    // One key is behind both, so the signature does not tell them apart.
    for leaves in [[VCEK, VLEK], [VLEK, VCEK]] {
        let chain = signer(&Case::new().leaves(&leaves));
        assert_eq!(chain, "MADE-UP-VCEK < MADE-UP-ASK < MADE-UP-ARK");
        let chain = signer(&by_vlek.clone().leaves(&leaves));
        assert_eq!(chain, "MADE-UP-VLEK < MADE-UP-ASVK < MADE-UP-ARK");
    }
    let unsigned = Case::new().with(0x48, &[7 << 2]);
    for case in [by_vlek, Case::new().leaves(&[VLEK]), unsigned] {
        assert_eq!(case.failures(), ["chain", "signature", "tcb"]);
    }
}

#[test]
fn a_version_2_report_may_hide_its_chip() {
    let milan = Case::new()
        .with(0, &[2])
        .with(0x188, &[0; 3])
        .mitigations(0);
    let turin = milan.clone().leaves(&[TURIN_VCEK]).with(0x1a8, &[0; 56]);
    for case in [milan, turin.tcb([1, 3, 2, 8, 0, 0, 0, 118])] {
        assert_eq!(case.at_least("snp=3"), PASSES);
        assert_eq!(case.with(0x1a0, &[0; 64]).at_least("snp=3"), PASSES);
    }
}

#[test]
fn a_revocation_list_must_be_the_roots_and_current_and_spare_the_signer() {
    let chain = |case: Case, list: &[u8], years_later: u64| {
        let checks = case.checks(|e| {
            e.revocation_lists = RevocationList::parse_all(list).unwrap();
            e.now += Duration::from_secs(years_later * 365 * 86_400);
        });
        format!("{:?}", checks[0].finding)
    };
    let by_vlek = || Case::new().with(0x48, &[1 << 2]).leaves(&[VLEK]);
    let mut forged = pem::parse_many(FILE)
        .unwrap()
        .pop()
        .unwrap()
        .into_contents();
    *forged.last_mut().unwrap() ^= 1;
    for (finding, start) in [
        (chain(by_vlek(), FILE, 0), "Warning(\"MADE-UP-VLEK <"),
        (
            chain(Case::new(), FILE, 0),
            "Failure(\"MADE-UP-ARK has revoked MADE-UP-ASK",
        ),
        (
            chain(by_vlek(), FILE, 2),
            "Failure(\"the list that --crl names ran out",
        ),
        (
            chain(by_vlek(), &forged, 0),
            "Failure(\"no list that --crl names is signed",
        ),
    ] {
        assert!(finding.starts_with(start), "{finding}");
    }
}
