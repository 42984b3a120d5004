//! The input as the requests that a worker makes of the server of its job.

#![no_main]

use vmpl_lying_worker::fuzz;

libfuzzer_sys::fuzz_target!(
    init: vmpl_fuzz::sow("server", fuzz::seeds(64)),
    |input: &[u8]| {
        fuzz::run(input);
    }
);
