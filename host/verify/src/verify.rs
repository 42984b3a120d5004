//! The checks. All of them are made, so that one run names everything that is wrong.

use std::time::SystemTime;

use sha2::{Digest, Sha512};

use crate::floor::{self, Floor, Floors};
use crate::report::{KeyKind, Report, Versions};
use crate::{Certificate, Evidence, ExpectedBundle, Nonce, RevocationList, Service, Tcb, chain};

#[derive(Clone)]
pub struct Expectations {
    /// The digests that hosts give for one image. The first is QEMU's.
    pub digests: Vec<[u8; 48]>,
    pub nonce: Nonce,
    /// Each part that it has stands in place of the built-in floor's.
    pub minimum_tcb: Option<Tcb>,
    /// The bits that the mitigation vectors must have, in place of the floor's.
    pub mitigations: Option<u64>,
    /// The kind of processor. Each kind counts its firmware versions by itself.
    pub product: Option<String>,
    /// If there are any, they are trusted in place of AMD's.
    pub roots: Vec<Certificate>,
    /// They come before the host's, and are trusted no more than those.
    pub certificates: Vec<Certificate>,
    pub revocation_lists: Vec<RevocationList>,
    pub now: SystemTime,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Finding {
    Ok(String),
    /// It passed, but only because the verifier asked for less than it could have.
    Warning(String),
    Failure(String),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Check {
    pub name: &'static str,
    pub finding: Finding,
}

impl Check {
    pub fn failed(&self) -> bool {
        matches!(self.finding, Finding::Failure(_))
    }
}

#[derive(Default)]
pub struct Verdict {
    /// The file is to be believed if none has failed.
    pub checks: Vec<Check>,
    /// The keys of the expected bundle, only if no check has failed.
    pub service: Option<Service>,
    /// These two are the file's own word, and serve only to explain a refusal.
    pub claimed_digest: Option<[u8; 48]>,
    pub claims_emulation: bool,
}

/// Checks the launch alone. The file is to be believed if no check has failed.
pub fn verify(file: &[u8], expected: &Expectations) -> Vec<Check> {
    examine(file, expected, None).checks
}

/// Checks the launch, and any bundle that the guest should run.
pub fn examine(file: &[u8], expected: &Expectations, bundle: Option<&ExpectedBundle>) -> Verdict {
    examine_well_formed(file, expected, bundle).unwrap_or_else(|why| {
        let (name, finding) = ("format", Finding::Failure(why));
        Verdict {
            checks: vec![Check { name, finding }],
            ..Verdict::default()
        }
    })
}

fn examine_well_formed(
    file: &[u8],
    expected: &Expectations,
    bundle: Option<&ExpectedBundle>,
) -> Result<Verdict, String> {
    let check = |name, finding| Check { name, finding };
    let evidence = Evidence::parse(file)?;
    let report = Report::parse(&evidence.report)?;
    let from_host = Certificate::from_table(&evidence.certificates);
    let certificates = [&expected.certificates[..], &from_host].concat();
    let (leaf, is_signed) = choose_leaf(&report, &certificates);
    let versions = report.versions(leaf)?;
    let chain = check_chain(&report, versions.reported, leaf, &certificates, expected);
    let floors = Floors::of(leaf.and_then(Certificate::product), report.cpuid());
    let floor = floors.choose(expected.minimum_tcb, expected.mitigations);

    let mut checks = vec![
        check("chain", chain.unwrap_or_else(Finding::Failure)),
        check("signature", check_signature(leaf, is_signed)),
        check("digest", check_digest(&report, &expected.digests)),
        check(
            "nonce",
            check_nonce(&report, &evidence, expected.nonce, bundle),
        ),
        check("vmpl", check_level(&report)),
        check("debug", check_debug(&report)),
        check("migration", check_migration(&report)),
        check("product", check_product(leaf, expected.product.as_deref())),
        check("tcb", check_tcb(versions, &floor, &floors.newest())),
        check("fixes", check_fixes(&report, &floor, &floors.newest())),
    ];
    checks.extend(
        bundle
            .into_iter()
            .flat_map(|it| it.check(&evidence, &expected.nonce)),
    );
    let is_proven = bundle.is_some() && !checks.iter().any(Check::failed);
    Ok(Verdict {
        checks,
        service: evidence.service().ok().filter(|_| is_proven),
        claimed_digest: Some(report.measurement),
        claims_emulation: leaf.is_some_and(Certificate::claims_emulation),
    })
}

/// Among the keys of the kind that the report names, the one that signed it, or else the first.
fn choose_leaf<'a>(report: &Report, all: &'a [Certificate]) -> (Option<&'a Certificate>, bool) {
    let kind = report.key_kind().ok();
    let mut leaves = all
        .iter()
        .filter(|one| kind.is_some() && one.kind() == kind);
    match leaves.clone().find(|leaf| report.is_signed_by(leaf)) {
        Some(signer) => (Some(signer), true),
        None => (leaves.next(), false),
    }
}

fn check_chain(
    report: &Report,
    tcb: Tcb,
    leaf: Option<&Certificate>,
    certificates: &[Certificate],
    expected: &Expectations,
) -> Result<Finding, String> {
    let (kind, chip) = (report.key_kind()?, hex::encode(report.chip_id));
    let leaf = leaf.ok_or_else(|| match kind {
        KeyKind::Vcek if report.hides_chip() => {
            format!("the host gave no VCEK, and hides its chip; ask it for the one at {tcb}")
        }
        KeyKind::Vcek => {
            format!("the host gave no VCEK; name with --certs the one for chip {chip} at {tcb}")
        }
        KeyKind::Vlek => format!("the host gave no VLEK; name with --certs its one for {tcb}"),
    })?;
    let chain = chain::find(leaf, kind, certificates, expected)?;

    // A key that leaked from old firmware can sign any report, but its certificate shows its age.
    let certified = Tcb::certified(leaf);
    if certified != tcb {
        return Err(format!(
            "{} is for {certified}, and the report for {tcb}",
            leaf.name()
        ));
    }
    // A VLEK names no chip, and a host may hide the chip from the report.
    let other_chip = |id: &[u8]| !report.hides_chip() && !report.chip_id.starts_with(id);
    if leaf.chip_id().is_some_and(other_chip) {
        return Err(format!("{} is not for chip {chip}", leaf.name()));
    }

    let names = chain.names.join(" < ");
    Ok(match chain.is_amds {
        true => Finding::Ok(format!("{names}, which is AMD's root")),
        false => Finding::Warning(format!(
            "{names}, which is NOT AMD's root: no proof of hardware"
        )),
    })
}

pub(crate) fn judge(passed: bool, good: impl Into<String>, bad: impl Into<String>) -> Finding {
    match passed {
        true => Finding::Ok(good.into()),
        false => Finding::Failure(bad.into()),
    }
}

fn check_signature(leaf: Option<&Certificate>, is_signed: bool) -> Finding {
    let Some(leaf) = leaf else {
        return Finding::Failure("there is no certificate to check it with".into());
    };
    judge(
        is_signed,
        format!("{} signed the report", leaf.name()),
        format!("{} did not sign this report", leaf.name()),
    )
}

fn check_digest(report: &Report, expected: &[[u8; 48]]) -> Finding {
    let found = hex::encode(report.measurement);
    let wanted = expected.first().map(hex::encode).unwrap_or_default();
    let bad = format!("the guest was launched from {found}, not {wanted}");
    judge(expected.contains(&report.measurement), found, bad)
}

fn check_nonce(
    report: &Report,
    evidence: &Evidence,
    nonce: Nonce,
    bundle: Option<&ExpectedBundle>,
) -> Finding {
    let nonce = bundle.map_or(nonce, |it| it.report_nonce(evidence, nonce));
    let subject = match (bundle, evidence.statement) {
        (Some(_), Some(statement)) if statement.0 == nonce.0 => "statement",
        _ => "nonce",
    };
    let cause = match (bundle, evidence.statement) {
        (Some(_), _) => " and manifest: it is replayed, or the manifest is made up",
        (None, Some(_)) => "; for a program's evidence, give --bundle or --identity",
        (None, None) => "",
    };
    judge(
        report.report_data == report_data(evidence, &nonce),
        format!("the report was made for this {subject}"),
        format!("the report was not made for this {subject}{cause}"),
    )
}

/// All levels share the launch digest, so only this field shows that the monitor asked.
fn check_level(report: &Report) -> Finding {
    let asker = match report.vmpl.get() {
        u32::MAX => "the host".into(),
        level => format!("VMPL{level}"),
    };
    let bad = format!("the report is for {asker}, not for VMPL0");
    judge(report.vmpl.get() == 0, "the report is for VMPL0", bad)
}

fn check_debug(report: &Report) -> Finding {
    judge(
        !report.allows_debug(),
        "the host may not debug the guest",
        "the host may debug the guest, and so read its memory",
    )
}

fn check_migration(report: &Report) -> Finding {
    judge(
        !report.allows_migration_agent(),
        "the guest cannot be given a migration agent",
        "the guest may be given a migration agent, which could export its memory",
    )
}

fn check_product(leaf: Option<&Certificate>, wanted: Option<&str>) -> Finding {
    let found = leaf.and_then(Certificate::product);
    let name = found.unwrap_or("unknown");
    let Some(wanted) = wanted else {
        return Finding::Warning(format!("{name}; without --product any passes"));
    };
    let matches = found.is_some_and(|found| found.eq_ignore_ascii_case(wanted));
    judge(
        matches,
        name,
        format!("the processor is {name}, not {wanted}"),
    )
}

/// `floor` is what the verifier asks for, and `newest` what AMD's bulletins do.
fn check_tcb(versions: Versions, floor: &Floor, newest: &Floor) -> Finding {
    let Versions { reported, launch } = versions;
    let shortfall = |floor: &Floor| {
        // An update does not undo what older firmware let the host do to this guest.
        let moments = [(reported, ""), (launch, " at the launch")];
        let missed = moments.into_iter().find_map(|(tcb, when)| {
            Some(format!(
                "{tcb}{when} is below {}",
                tcb.shortfall(floor.tcb)?
            ))
        });
        let unknown = |part| format!("{reported}; no floor for {part} is known for this processor");
        missed.or(floor.unknown_part.map(unknown))
    };
    let date = floor::DATE;
    match (shortfall(floor), shortfall(newest)) {
        (Some(why), _) if floor.tcb != newest.tcb && floor.unknown_part.is_none() => {
            Finding::Failure(why)
        }
        (Some(why), _) => Finding::Failure(format!(
            "{why}, by AMD's bulletins up to {date}; --min-tcb sets another floor"
        )),
        (None, Some(why)) => Finding::Warning(format!(
            "{why}, by AMD's bulletins up to {date}; it passes by --min-tcb"
        )),
        (None, None) if floor.microcode_is_a_bound => Finding::Warning(format!(
            "{reported} meets the floor of {date}, but AMD-SB-3061 may ask this processor for newer \
             microcode; give its number with --min-tcb"
        )),
        (None, None) => Finding::Ok(format!("{reported} meets the floor of {date}")),
    }
}

/// New firmware is not enough: some of its fixes take effect only if the host does its part.
fn check_fixes(report: &Report, floor: &Floor, newest: &Floor) -> Finding {
    let in_force = report.mitigations();
    let lacking = |floor: &Floor| {
        let mut lacking = Vec::new();
        if floor.alias_check && !report.has_checked_aliases() {
            lacking.push("the firmware has not checked for aliased memory".to_owned());
        }
        if floor.mitigations & !in_force != 0 {
            let missing = floor.mitigations & !in_force;
            lacking.push(format!(
                "the mitigations in force, {in_force:#x}, lack {missing:#x}"
            ));
        }
        (!lacking.is_empty()).then(|| lacking.join("; "))
    };
    match (lacking(floor), lacking(newest)) {
        (Some(why), _) => Finding::Failure(why),
        (None, Some(why)) => {
            Finding::Warning(format!("{why}; it passes by the floor that you set"))
        }
        (None, None) => Finding::Ok(format!(
            "memory has no aliases, and the mitigations in force are {in_force:#x}"
        )),
    }
}

/// What the report in `evidence` holds if it was made for `nonce`.
fn report_data(evidence: &Evidence, nonce: &Nonce) -> [u8; 64] {
    if evidence.manifest.is_empty() {
        return nonce.0;
    }
    let hash = Sha512::new_with_prefix(nonce.0).chain_update(&evidence.manifest);
    hash.finalize().into()
}
