//! What differs between SNP machines, or is unknown until it has been tried on one.

use std::process::{Output, Stdio};

use anyhow::Context;
use vmpl_abi::boot::{MaskResults, RECORD_MASKS};
use vmpl_abi::device::MODULE_ERROR;
use vmpl_command::doctor::{Check, Finding, Report, last_words, read};
use vmpl_evidence::{LaunchDigest, Nonce};
use vmpl_supervisor::records;
use zerocopy::FromBytes;

use super::experiments::{Experiment, FLUSH_ROUNDS, SLICE_US};
use super::self_test;

const POLICY: &str = "version = 1\nsyscalls.default = 'allow'\ncode.execute_only = 'strict'";
const EXECUTE_ONLY: usize = 4;
/// The monitor's answer to START_VCPU then, which the module quotes.
const HOST_REFUSED: &str = "0x80000006";

/// These run confined. One that hangs the guest leaves the earlier lines printed.
const IN_SANDBOXES: [Check; 3] = [
    ("pending", pending),
    ("flush", flush),
    ("fault-tick", fault_tick),
];

/// Comes after the self-test.
pub(super) fn examine(report: &mut Report, expected: Option<LaunchDigest>) {
    let confines = report.passed.contains(&"vmpl2") && report.passed.contains(&"vmpl3");
    report.run(&[("masks", masks), ("invlpgb", invlpgb)]);
    report.add("digest", digest(expected));
    if confines {
        let text = "the host runs four levels, gives Linux its devices' interrupts, and lets VMPL2 \
                    and VMPL3 use restricted injection";
        report.add("levels", Finding::Ok(text.into()));
        report.run(&IN_SANDBOXES);
    } else if read(MODULE_ERROR).is_some_and(|error| error.contains(HOST_REFUSED)) {
        let text = "the host refuses a vCPU at VMPL2 or VMPL3: it runs fewer than four levels, or \
                    allows restricted injection at VMPL0 only";
        report.add("levels", Finding::Failure(text.into()));
    } else {
        let why = "no program ran confined, for the reason above";
        report.add("levels", Finding::Skipped(why.into()));
    }
}

fn mask_results() -> Result<MaskResults, String> {
    let record = records::find(RECORD_MASKS).map_err(|error| error.to_string())?;
    let results = record.and_then(|bytes| MaskResults::read_from_bytes(&bytes).ok());
    results.ok_or_else(|| "the guest was not booted by this version's monitor".into())
}

fn masks() -> Finding {
    mask_results().map_or_else(Finding::Skipped, |results| {
        let outcomes = [EXECUTE_ONLY, 8, 9].map(|mask| match results[mask] {
            0 => format!("{mask} accepted"),
            code => format!("{mask} refused with code {code}"),
        });
        Finding::Ok(format!("RMPADJUST: {}", outcomes.join(", ")))
    })
}

/// The report's signature is for `vmpl verify`.
fn digest(expected: Option<LaunchDigest>) -> Finding {
    const MEASUREMENT: usize = 0x90;
    if !rustix::process::geteuid().is_root() {
        return Finding::Skipped("only root gets a report; try `vmpl boot -- vmpl doctor`".into());
    }
    let reported = vmpl_attest::gather(&Nonce([0; 64])).and_then(|evidence| {
        let field = evidence
            .report
            .get(MEASUREMENT..)
            .and_then(<[u8]>::first_chunk);
        Ok(LaunchDigest(*field.context("the report is cut short")?))
    });
    match (reported, expected) {
        (Err(error), _) => Finding::Warning(format!("no report: {error:#}")),
        (Ok(reported), None) => Finding::Ok(format!(
            "{reported} is reported; compare it with `vmpl image measure`"
        )),
        (Ok(reported), Some(expected)) if reported == expected => {
            Finding::Ok(format!("{reported} is reported, as expected"))
        }
        (Ok(reported), Some(expected)) => Finding::Failure(format!(
            "{reported} is reported, and not {expected}; if the image is the right one, build it \
             with the other --vmsa"
        )),
    }
}

fn numbers(output: std::io::Result<Output>) -> Result<[u64; 2], String> {
    let output = output.map_err(|error| error.to_string())?;
    let text = String::from_utf8_lossy(&output.stdout);
    let mut numbers = text.split_whitespace().map_while(|word| word.parse().ok());
    let pair = numbers.next().zip(numbers.next());
    pair.map(Into::into).ok_or_else(|| last_words(&output))
}

fn confined(experiment: Experiment, judge: impl FnOnce([u64; 2]) -> Finding) -> Finding {
    let level = if super::guest::has_enclaves() {
        "--level=3"
    } else {
        "--level=2"
    };
    let output = self_test::confine(level, POLICY, experiment);
    numbers(output).map_or_else(Finding::Skipped, judge)
}

/// User mode gets #GP for an instruction that the kernel could use, and #UD for one that it could not.
fn invlpgb() -> Finding {
    let output = Experiment::Tlbsync.start(&[], Stdio::null());
    numbers(output).map_or_else(Finding::Skipped, |[signal, _]| {
        Finding::Ok(match i32::try_from(signal) {
            Ok(libc::SIGSEGV) => "enabled at VMPL1 too: TLBSYNC raises #GP in user mode".into(),
            Ok(libc::SIGILL) => {
                "not enabled at VMPL1, which vmpl does not need: TLBSYNC raises #UD".into()
            }
            _ => format!("TLBSYNC in user mode at VMPL1 ends with signal {signal}"),
        })
    })
}

fn pending() -> Finding {
    confined(Experiment::Pending, |[timer, ipi]| {
        let slice = read(SLICE_US).unwrap_or("?".into());
        Finding::Ok(format!(
            "while VMPL2 runs, Linux's timer waits {timer} us and its IPIs {ipi} us (medians), and \
             none is lost; a slice is {slice} us"
        ))
    })
}

fn flush() -> Finding {
    confined(Experiment::Flush, |numbers| match numbers {
        [rounds, 0] if rounds < FLUSH_ROUNDS => Finding::Skipped(format!(
            "the host ran two vCPUs at once in only {rounds} of the {FLUSH_ROUNDS} rounds needed; try \
             again when it has two idle cores"
        )),
        [rounds, 0] => Finding::Ok(format!(
            "the monitor's INVLPGB reached a lower level on another vCPU in {rounds} of {rounds} rounds"
        )),
        [rounds, stale] => Finding::Failure(format!(
            "a lower level kept a revoked page after the monitor's INVLPGB in {stale} of {rounds} rounds, so \
             a program can reach memory that Linux has reused; please report this"
        )),
    })
}

fn fault_tick() -> Finding {
    if mask_results().is_ok_and(|results| results[EXECUTE_ONLY] != 0) {
        return Finding::Skipped("without mask 4, no program can cause a VMPL fault".into());
    }
    // A tick just before the read, or a host that pauses the vCPU, can spoil a round.
    confined(Experiment::FaultTick, |[rounds, stuck]| {
        match 2 * stuck < rounds {
        true => Finding::Ok("the timer reaches a level that spins on a VMPL fault".into()),
        false => Finding::Warning(
            "the timer does not reach a level that spins on a VMPL fault, so a program that reads \
             its code can hang a vCPU; set `execute_only = \"off\"`, and please report this"
                .into(),
        ),
    }
    })
}
