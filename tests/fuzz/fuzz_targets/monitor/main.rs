//! The input as all that the host tells the monitor, or as Linux's SVSM calls.
//!
//! The monitor runs on the fake machine of its tests, which panics where a real one would fault or
//! leak. The input's first byte says who is hostile.

#![no_main]

#[path = "../../../../svsm-monitor/tests/monitor/enclave_kernel.rs"]
mod enclave_kernel;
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

use linux::Image;
use replay::Replay;

const HOST: u8 = 0;
const LINUX: u8 = 1;
/// Linux and the enclave kernel, in the enclave image.
const ENCLAVES: u8 = 2;

libfuzzer_sys::fuzz_target!(init: vmpl_fuzz::sow("monitor", seeds()), |data: &[u8]| {
    match data {
        [HOST, words @ ..] => _ = svsm_monitor::boot(&Replay::of(words), &Default::default()),
        [LINUX, steps @ ..] => _ = linux::run(Image::Stock, steps),
        [ENCLAVES, steps @ ..] => _ = linux::run(Image::Enclave, steps),
        _ => {}
    }
});

fn seeds() -> [Vec<u8>; 3] {
    let truthful = Replay::recording();
    svsm_monitor::boot(&truthful, &Default::default()).expect("the fake host is truthful");
    let words = truthful.into_words();
    svsm_monitor::boot(&Replay::of(&words), &Default::default()).expect("so is its recording");

    let (steps, enclave_steps) = (linux::every_call(), linux::every_enclave_call());
    for (image, steps) in [(Image::Stock, &steps), (Image::Enclave, &enclave_steps)] {
        assert_eq!(
            linux::run(image, steps),
            0,
            "the monitor refuses the seed's calls"
        );
    }
    [
        [&[HOST], &words[..]].concat(),
        [&[LINUX], &steps[..]].concat(),
        [&[ENCLAVES], &enclave_steps[..]].concat(),
    ]
}
