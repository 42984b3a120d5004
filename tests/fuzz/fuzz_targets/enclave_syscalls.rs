//! The input as all that a program does to the enclave kernel.

#![no_main]

use vmpl_enclave_host::fuzz::{calls, random_inputs};

libfuzzer_sys::fuzz_target!(
    init: vmpl_fuzz::sow("enclave_syscalls", random_inputs(64, 2048)),
    |input: &[u8]| calls::run(input)
);
