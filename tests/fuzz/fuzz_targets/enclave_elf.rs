//! The input as a program for the enclave kernel to load.

#![no_main]

use vmpl_enclave_host::fuzz::loader;

libfuzzer_sys::fuzz_target!(
    init: vmpl_fuzz::sow("enclave_elf", loader::seeds()),
    |input: &[u8]| loader::run(input)
);
