//! The input as all that the host tells the monitor, or as Linux's SVSM calls.
//!
//! The monitor runs on the fake machine of its tests, which panics where a real one would fault or
//! leak. The input's first byte says who is hostile.

#![no_main]

#[path = "../../../../svsm-monitor/tests/monitor/host.rs"]
mod host;
mod linux;
#[expect(dead_code, reason = "the tests use more of it")]
#[path = "../../../../svsm-monitor/tests/monitor/machine.rs"]
mod machine;
#[expect(dead_code, reason = "the tests use more of it")]
#[path = "../../../../svsm-monitor/tests/monitor/psp.rs"]
mod psp;
mod replay;

use replay::Replay;

const HOST: u8 = 0;
const LINUX: u8 = 1;

libfuzzer_sys::fuzz_target!(init: vmpl_fuzz::sow("monitor", seeds()), |data: &[u8]| {
    match data {
        [HOST, words @ ..] => _ = svsm_monitor::boot(&Replay::of(words), &Default::default()),
        [LINUX, steps @ ..] => _ = linux::run(steps),
        _ => {}
    }
});

fn seeds() -> [Vec<u8>; 2] {
    let truthful = Replay::recording();
    svsm_monitor::boot(&truthful, &Default::default()).expect("the fake host is truthful");
    let words = truthful.into_words();
    svsm_monitor::boot(&Replay::of(&words), &Default::default()).expect("so is its recording");

    let steps = linux::every_call();
    assert_eq!(
        linux::run(&steps),
        0,
        "the monitor refuses the seed's calls"
    );
    [
        [&[HOST], &words[..]].concat(),
        [&[LINUX], &steps[..]].concat(),
    ]
}
