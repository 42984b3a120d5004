//! Promises 8 and 9, against a module that has all of Linux's powers: see `tests/bad-linux`.

use vmpl_tests::{Link, Test, Trial, trials, variants};

use super::{Background, RUN, address_of, canary, guest, sh, with_bad_linux};

pub fn trials() -> Vec<Trial> {
    trials![
        no_access_to_an_enclaves_page_completes,
        the_monitor_refuses_every_call_about_an_enclaves_pages,
        a_forged_offer_of_memory_stops_the_enclave,
        entry_at_any_moment_changes_no_result,
        wild_orders_stop_the_enclave_with_a_reason,
    ]
}

const RUN_SIZE: u64 = vmpl_abi::enclave::RUN_SIZE;

/// A canary in an enclave, and its pages.
fn victim(t: &Test) -> (Background<'_>, Vec<u64>) {
    let before = guest(t).closed_to_linux();
    let canary = canary::sing(t, RUN, 7);
    let pages = Vec::from_iter(guest(t).closed_to_linux().difference(&before).copied());
    assert!(pages.len() > 3 * 256, "it has only {} pages", pages.len());
    (canary, pages)
}

#[track_caller]
fn assert_unharmed(canary: Background) {
    let (status, messages) = canary.end("kill -USR1 $supervisor");
    assert_eq!(status, 0, "{messages}");
}

fn no_access_to_an_enclaves_page_completes(t: &Test) {
    let (canary, pages) = victim(t);
    let (page, guard) = (pages[pages.len() / 2], pages[0] - pages[0] % RUN_SIZE);
    for case in ["read_the_page", "write_the_page"] {
        let faults = guest(t).counters().rmp_faults[1];
        let script =
            format!("PAGE={guard} ./canary {case} && PAGE={page} timeout 1 ./canary {case}");
        with_bad_linux(t, "role=window", &script).0.exits(124);
        assert!(guest(t).counters().rmp_faults[1] > faults);
    }

    let faults = guest(t).counters().rmp_faults;
    sh(
        t,
        format!("PAGE={page} ./canary kcore_shows_zeros && echo 1 >/proc/sys/vm/compact_memory"),
    )
    .expect_success();
    assert_eq!(guest(t).counters().rmp_faults, faults);
    assert_unharmed(canary);
}

fn the_monitor_refuses_every_call_about_an_enclaves_pages(t: &Test) {
    let (canary, pages) = victim(t);
    let some = Vec::from_iter(pages.iter().step_by(pages.len() / 16).map(u64::to_string));
    let before = (guest(t).grants(), guest(t).closed_to_linux());
    let (_, log) = with_bad_linux(
        t,
        &format!("has_enclaves=1 forbidden={}", some.join(",")),
        ":",
    );
    assert!(
        matches!(log[..], [(200..), 0]),
        "answers, and wrong ones: {log:?}"
    );
    assert!((guest(t).grants(), guest(t).closed_to_linux()) == before);
    assert_unharmed(canary);
}

/// Offer 0 is the first run, 1 and 2 are the rings, and the rest are runs.
fn a_forged_offer_of_memory_stops_the_enclave(t: &Test) {
    const START: &str = "cannot start the enclave";
    const RING: &str = "the outside lied to it: a ring was offered that was never lent";
    const MEMORY: &str = "the outside lied to it: memory was offered that was never donated";
    let (canary, pages) = victim(t);
    let theirs = pages[0] - pages[0] % RUN_SIZE;
    for (forgery, reason) in [
        ("forged=0".into(), START),
        (format!("forged=0 instead={theirs}"), START),
        ("forged=1".into(), RING),
        ("forged=1 instead=0".into(), RING),
        ("forged=2 instead=1".into(), RING),
        (format!("forged=2 instead={theirs}"), RING),
        ("forged=3".into(), MEMORY),
        ("forged=3 instead=0".into(), MEMORY),
        ("forged=4 instead=1".into(), MEMORY),
        ("forged=4 instead=3".into(), MEMORY),
        (format!("forged=4 instead={theirs}"), MEMORY),
        (
            format!("forged=4 instead={}", 0_u64.wrapping_sub(RUN_SIZE)),
            MEMORY,
        ),
    ] {
        let (output, written) = with_bad_linux(
            t,
            &format!("role=forge {forgery}"),
            &format!("{RUN} -- echo ran"),
        );
        let output = output.exits(125);
        assert!(
            output.stdout.is_empty() && output.err().contains(reason),
            "{forgery}: {output:?}"
        );
        assert_eq!(written, [0], "{forgery}: it wrote to Linux's pages");
    }
    assert_unharmed(canary);
}

/// Returns how many were obeyed, and how many refused.
fn give_orders(t: &Test, parameters: &str) -> Vec<u64> {
    let ask = address_of("vmpl_enclave_kernel_ask");
    with_bad_linux(t, &format!("role=orders ask={ask} {parameters}"), ":").1
}

fn entry_at_any_moment_changes_no_result(t: &Test) {
    t.compile("bystander", Link::Static);
    let enclave = Background::start(t, &format!("{RUN} -- ./bystander compute"));
    for seed in variants(1, 1..=10) {
        enclave.sh("kill -STOP $server").expect_success();
        let counts = give_orders(t, &format!("seed={seed}"));
        assert!(matches!(counts[..], [(100..), (100..)]), "{counts:?}");
        enclave.sh("kill -CONT $server; sleep 0.2").expect_success();
    }
    assert_eq!(enclave.end("kill $supervisor"), (0, String::new()));
}

fn wild_orders_stop_the_enclave_with_a_reason(t: &Test) {
    for seed in variants(2, 1..=20) {
        let canary = canary::sing(t, RUN, 7);
        give_orders(t, &format!("wild=1 seed={seed}"));
        let (status, messages) = canary.end(":");
        assert!(
            status == 125 && messages.contains("the enclave kernel refused to run it"),
            "{status}: {messages}"
        );
    }
}
