//! Promise 9, against the emulator's misbehaving host.

use vmpl_tests::{Link, Test, Trial, trial, trials, variants};

use super::RUN;
use crate::bad_host::{DIGEST, REPLACED, REPLACED_OR_FATAL, boot, by_level, write_data};

/// A name, one rule, and a part of the message, with `|` between alternatives.
#[rustfmt::skip]
const STOPS: &[(&str, &str, &str)] = &[
    ("swapped_data_of_a_program", "swap-user-data:levels=2:odds=200", REPLACED),
    ("swapped_code_of_a_program", "swap-user-code:levels=2:odds=200", REPLACED),
    ("a_swapped_page_of_the_kernel", "swap-data:levels=2:odds=200", REPLACED_OR_FATAL),
    ("an_hv_within_an_hv", "inject-hv:levels=2:odds=100", "the host injected #HV while it was masked|triple fault"),
    ("a_refused_timer", "refuse-request:levels=2:request=0x7c:odds=40", "the host refused a request"),
];

pub fn trials() -> Vec<Trial> {
    let mut trials = trials![results_are_right_under_all_that_can_be_survived];
    trials.extend(variants(1, STOPS).map(|&(name, rule, reason)| {
        let name = format!("enclaves::bad_host::the_guest_stops_at_{name}");
        trial(name, move |t: &Test| {
            write_data(t);
            let script = format!("{RUN} -- sh -c '{DIGEST}'; echo went on");
            let output = boot(t, "--enclave", rule, &script).0.exits(125);
            let is_explained = reason.split('|').any(|part| output.err().contains(part));
            assert!(output.stdout.is_empty() && is_explained, "{output:?}");
        })
    }));
    trials
}

fn results_are_right_under_all_that_can_be_survived(t: &Test) {
    let rules = [
        "skip-switch:levels=02:odds=5",
        "skip-switch:levels=1:request=0x16:after=2:odds=5",
        "spurious-switch:after=2:odds=12",
        "inject-interrupt:levels=02:odds=10",
        "inject-vc:levels=02:odds=10",
        "refuse-request:levels=12:request=0x16:after=2:odds=10",
        "garble-reply:levels=12:request=0x16:after=2:odds=3",
    ];
    let digest = write_data(t);
    t.compile("registers", Link::Dynamic);
    let script = format!(
        "{RUN} -- sh -c '{DIGEST}' & {RUN} -- sh -c '{DIGEST}'; wait $!
        {RUN} -- ./registers registers_survive_syscalls_faults_signals_and_preemption"
    );
    let (output, counters) = boot(t, "--enclave", &rules.join("+"), &script);
    assert_eq!(output.expect_success(), digest.repeat(2));
    for rule in rules {
        let mode = rule.split(':').next().unwrap();
        assert!(
            by_level(&counters["misbehaved"][mode])[2] >= 10,
            "{mode} was hardly tried"
        );
    }
}
