//! Calls that the worker serves give what Linux gives, and each test shows that the worker had them.
//!
//! It polls on one vCPU while the program runs on the other, so it serves nothing unless the host
//! runs both at once. A case that agrees with Linux is therefore run until it has met the worker.

use std::mem::offset_of;

use vmpl_abi::hotcall::HotSlot;
use vmpl_tests::{FAST_PATHS, Link, Test, Trial, trials, wait_until};

use crate::kprobes::Kprobe;
use crate::machines;
use crate::oracle::{self, FAST};
use crate::speed::round_trips;

pub fn trials() -> Vec<Trial> {
    trials![
        each_case_meets_its_fast_path_and_agrees_with_linux,
        with_one_vcpu_calls_take_the_ordinary_path,
    ]
}

/// What shows that a case has tested its fast path.
enum Proof {
    /// The worker took one of the calls under test.
    TookACall,
    /// The worker was at work, and the case is about what must not reach it.
    WasAwake,
    /// The proxy answered this many calls for an id.
    Answered(u64),
}

fn proof_of(case: &str) -> Proof {
    match case {
        "many_ids" | "another_threads_filter_binds_at_once" => Proof::Answered(10_000),
        "many_writes"
        | "a_later_filter_is_obeyed"
        | "a_tracer_sees_every_call"
        | "the_program_has_no_other_thread"
        | "the_ring_is_out_of_reach" => Proof::WasAwake,
        _ => Proof::TookACall,
    }
}

fn each_case_meets_its_fast_path_and_agrees_with_linux(t: &Test) {
    /// `WARM_UP_FD` in the program.
    const WARM_UP: &str = " fd=99";

    let cases = oracle::prepare(t, "hotcalls");
    let descriptor = format!("fd=+{}($arg2):u32", offset_of!(HotSlot, args));
    let worker = Kprobe::at(t, "vmpl_hot_io", &descriptor);
    let agrees = |prelude: &str, case: &str| {
        let found = oracle::differences(
            |script| t.sh(format!("{prelude}\n{script}")),
            &format!("./hotcalls {case}"),
            [FAST],
        );
        assert!(found.is_empty(), "{}", found.join("\n\n"));
    };
    let is_proven = |case: &str| match proof_of(case) {
        Proof::Answered(calls) => {
            let before = t.guest().counters();
            agrees("export TIMES=50", case);
            let after = t.guest().counters();
            let trips = after.round_trips(3) - before.round_trips(3);
            after.syscalls[3] - before.syscalls[3] >= calls && trips < calls / 2
        }
        Proof::WasAwake => {
            agrees("", case);
            !worker.take().is_empty()
        }
        Proof::TookACall => {
            agrees("", case);
            worker.take().iter().any(|call| !call.ends_with(WARM_UP))
        }
    };
    t.alone(|| {
        for case in &cases {
            wait_until(&format!("{case} meets its fast path"), || is_proven(case));
        }
        a_worker_saves_round_trips_and_then_sleeps(t);
    });

    // The control: without the policy's leave, there is nothing to record.
    worker.take();
    t.sh("vmpl run -p all.toml -- ./hotcalls files_keep_their_place")
        .expect_success();
    assert_eq!(worker.take(), [""; 0]);
}

fn a_worker_saves_round_trips_and_then_sleeps(t: &Test) {
    wait_until("the worker has served a quarter of 2,000 calls", || {
        round_trips(t, FAST_PATHS, 10, "./hotcalls many_writes") < 1500
    });
    let state = "./hotcalls many_writes; until ps -o state= -C vmpl-hotcalls | grep I; do :; done";
    let printed = t
        .sh(format!(
            "vmpl run -p p.toml --execute-only off -- sh -c '{state}'"
        ))
        .expect_success();
    assert_eq!(printed, "I\n");
    assert_eq!(t.sh("ps -C vmpl-hotcalls").status, 1);
}

fn with_one_vcpu_calls_take_the_ordinary_path(t: &Test) {
    t.compile("hotcalls", Link::Static);
    t.write("p.toml", format!("version = 1\n{FAST_PATHS}"));
    let guest = machines::short_changed(t);
    let before = guest.counters().round_trips(2);
    guest
        .sh("TIMES=10 vmpl run -p p.toml --level 2 -- ./hotcalls many_writes")
        .expect_success();
    assert!(guest.counters().round_trips(2) - before >= 2000);
}
