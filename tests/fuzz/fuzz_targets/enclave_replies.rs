//! The input as the lies that a server tells the enclave kernel.

#![no_main]

use vmpl_enclave_host::fuzz::{random_inputs, replies};

libfuzzer_sys::fuzz_target!(
    init: vmpl_fuzz::sow("enclave_replies", random_inputs(64, 48)),
    |input: &[u8]| {
        replies::run(input);
    }
);
