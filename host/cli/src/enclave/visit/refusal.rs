//! Says why a visit ends before anything secret is sent.

use vmpl_channel::Refusal;
use vmpl_launcher::{for_shell, state_directory};
use vmpl_verify::{Certificate, Finding, Verdict};

use crate::trust::{self, Expected};

/// Where the emulator keeps its root, beneath the state directory.
const TEST_ROOT: &str = "vmpl/test-chip/ark.pem";
/// The floor that each of the emulator's firmwares meets.
const TEST_FLOOR: &str = "snp=24";

pub fn by_enclave(refusal: Refusal) -> &'static str {
    match refusal {
        Refusal::NotOwner => "the key is not that of the bundle's owner",
        Refusal::HasSecrets => "it has its secrets already, or wants none",
        Refusal::AwaitsSecrets => {
            "it awaits its secrets; its owner must run `vmpl enclave provision`"
        }
        Refusal::NotSealed => "its bundle is not a sealed service",
        Refusal::Busy => "it is busy, and its queue is full; try again later",
        Refusal::NotListed => "it does not list the key",
    }
}

/// Each check that has failed, and what would accept the emulator.
pub fn by_checks(verdict: &Verdict, expected: &Expected, evidence: &[u8]) -> String {
    let reasons = verdict
        .checks
        .iter()
        .filter_map(|check| match &check.finding {
            Finding::Failure(why) => Some(match check.name {
                "signature" => format!("the report may be made up: {why}"),
                "tcb" | "fixes" => format!("old firmware: {why}"),
                _ => why.clone(),
            }),
            _ => None,
        });
    let reasons = Vec::from_iter(reasons).join("; ");
    if !fails(verdict, "chain") {
        return reasons;
    }
    let emulated = "The guest is emulated, so its host can read all that you send";
    match options_for_emulator(expected.clone(), evidence) {
        Some((options, true)) => format!("{reasons}. {emulated}. To accept that, add {options}"),
        Some((options, false)) => {
            format!("{reasons}. {emulated}. To trust the emulator, add {options}")
        }
        None if verdict.claims_emulation => format!(
            "{reasons}. {emulated}. Its test chip is not yours: copy its host's ~/.local/state/{TEST_ROOT}, \
             and add --root ark.pem"
        ),
        None => reasons,
    }
}

fn fails(verdict: &Verdict, name: &str) -> bool {
    verdict
        .checks
        .iter()
        .any(|it| it.name == name && it.failed())
}

/// Only if this user's own test chip has signed. Also says whether they are enough, having tried them.
fn options_for_emulator(mut expected: Expected, evidence: &[u8]) -> Option<(String, bool)> {
    let root = state_directory()?.join(TEST_ROOT);
    expected.launch.roots = Certificate::parse_all(&trust::read(&root).ok()?).ok()?;
    let verdict = expected.examine(evidence);
    if fails(&verdict, "chain") || fails(&verdict, "signature") {
        return None;
    }
    let mut options = format!(
        "--root {}",
        String::from_utf8_lossy(&for_shell(root.as_ref()))
    );
    if (fails(&verdict, "tcb") || fails(&verdict, "fixes")) && expected.launch.minimum_tcb.is_none()
    {
        expected.launch.minimum_tcb = TEST_FLOOR.parse().ok();
        options += &format!(" --min-tcb {TEST_FLOOR}");
    }
    if fails(&verdict, "tracing") {
        expected.bundle.as_mut()?.allow_debug = true;
        options += " --allow-debug";
    }
    Some((options, expected.examine(evidence).service.is_some()))
}
