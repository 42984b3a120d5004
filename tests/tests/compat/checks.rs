//! Tests of the comparison itself, which would be worthless if it could not fail.

use vmpl_tests::{Test, Trial, trials, wait_until};

use crate::cases::{Cases, Format};
use crate::compare::{Comparison, Side, compare};
use crate::expected::Expected;
use crate::guest::{self, Inputs};
use crate::suite::Program;

pub fn trials(inputs: &Inputs) -> Vec<Trial> {
    let mut trials = trials![
        a_program_that_notices_its_sandbox_is_a_fault,
        a_case_that_never_ran_confined_is_a_fault,
        a_difference_that_goes_away_is_a_fault_unless_the_case_is_flaky,
        an_entry_excuses_only_its_cases_and_only_while_they_differ,
        skips_do_not_pass_and_addresses_do_not_name,
        a_stressor_that_did_nothing_does_not_pass,
    ];
    if inputs.fast {
        trials.extend(trials![the_fast_paths_are_taken]);
    }
    trials
}

fn a_program_that_notices_its_sandbox_is_a_fault(t: &Test) {
    let command = "grep -q 'NoNewPrivs:.0' /proc/self/status";
    let program = Program::new("canary", command, Format::Lines);
    let inputs = Inputs::from_env();
    let lower_calls = || t.guest().counters().syscalls[2..].iter().sum::<u64>();
    let comparison = compare(&[], &[], |side, _| {
        let before = lower_calls();
        let cases = guest::run(t, &inputs, "checks/canary", &program, side);
        assert_eq!(lower_calls() > before, side == Side::Confined);
        cases
    });
    assert_eq!(comparison.faults, ["only unconfined: exit status"]);
}

/// Each of these rounds takes four round trips without them, and more for its faults.
fn the_fast_paths_are_taken(t: &Test) {
    const ROUNDS: u64 = 5000;
    let pool = "syscall(11, syscall(9, 0, 4096, 3, 0x22, -1, 0), 4096)";
    let command =
        format!("perl -e 'for (1..{ROUNDS}) {{ {pool}; sysread STDIN, $b, 1 for 1..2 }}'");
    let program = Program::new("fast", command, Format::Exactly(String::new()));
    let inputs = Inputs::from_env();
    let trips = || t.guest().counters().round_trips(2);
    // Either path alone leaves two.
    wait_until("the pool and the worker both serve calls", || {
        let before = trips();
        assert!(guest::run(t, &inputs, "checks/fast", &program, Side::Confined)["output"]);
        (1..2 * ROUNDS).contains(&(trips() - before))
    });
}

fn replay(list: &[Expected], logs: &[&str]) -> Comparison {
    replay_with(list, &[], logs)
}

/// `logs` are what the runs print, in their order.
fn replay_with(list: &[Expected], flaky: &[&str], logs: &[&str]) -> Comparison {
    let mut logs = logs.iter();
    let comparison = compare(list, flaky, |_, _| {
        Format::Lines.parse(logs.next().unwrap(), true)
    });
    assert_eq!(logs.next(), None);
    comparison
}

const BOTH: &str = "ok 1 a\nok 2 b";
const ONLY_A: &str = "ok 1 a\nnot ok 2 b";

fn a_case_that_never_ran_confined_is_a_fault(_: &Test) {
    let comparison = replay(&[], &[BOTH, "ok 1 a", BOTH, "ok 1 a"]);
    assert_eq!(comparison.faults, ["only unconfined: b"]);
    assert_eq!((comparison.unconfined, comparison.confined), (3, 2));
}

fn a_difference_that_goes_away_is_a_fault_unless_the_case_is_flaky(_: &Test) {
    for second in [[BOTH, BOTH], [ONLY_A, ONLY_A]] {
        let logs = [[BOTH, ONLY_A], second].concat();
        let unlisted = replay_with(&[], &["a"], &logs);
        assert_eq!(unlisted.faults, ["only unconfined, in one of two runs: b"]);
        let listed = replay_with(&[], &["b"], &logs);
        assert_eq!((listed.faults.len(), listed.flaky), (0, vec!["b".into()]));
    }
    let twice = replay_with(&[], &["b"], &[BOTH, ONLY_A, BOTH, ONLY_A]);
    assert_eq!(twice.faults, ["only unconfined: b"]);
}

fn an_entry_excuses_only_its_cases_and_only_while_they_differ(_: &Test) {
    let list = [Expected {
        program: "p",
        cases: &["b"],
        reason: "why",
    }];
    let excused = replay(&list, &[BOTH, ONLY_A]);
    assert_eq!((excused.faults.len(), excused.expected["why"]), (0, 1));
    let more = replay(&list, &[BOTH, "", BOTH, ""]);
    assert_eq!(more.faults, ["only unconfined: a"]);
    let stale = replay(&list, &[BOTH, BOTH]);
    assert_eq!(stale.faults, [r#"no longer differs: ["b"]"#]);
}

fn skips_do_not_pass_and_addresses_do_not_name(_: &Test) {
    let log = "ok 1 # SKIP no\n[RUN]\tx\n[OK]\tat 0x7f2ca2a3b020\n[FAIL]\tat 0x559b8146c210\n";
    let cases = [
        ("# SKIP no", false),
        ("x at ADDRESS", true),
        ("x at ADDRESS (2)", false),
        ("exit status", false),
    ];
    let cases = Cases::from(cases.map(|(name, passed)| (name.into(), passed)));
    assert_eq!(Format::Lines.parse(log, false), cases);
}

fn a_stressor_that_did_nothing_does_not_pass(_: &Test) {
    let passes = |line: &str| {
        let log = format!("stress-ng: metrc: [90] {line} 0.51 0.02");
        Format::Stressor("fork").parse(&log, true)["verified"]
    };
    assert!(passes("fork 20") && !passes("fork 0") && !passes("vfork 20"));
}
