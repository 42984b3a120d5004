//! The input as a file that a confined program maps executable.

#![no_main]

use std::fs;
use std::process::Command;

use vmpl_code_map::{CodeMap, PAGE_SIZE};

libfuzzer_sys::fuzz_target!(init: vmpl_fuzz::sow("code_map", seeds()), |file: &[u8]| {
    // The second size is that of a file which has shrunk since it was measured.
    for size in [file.len() as u64, file.len() as u64 + (1 << 20)] {
        let (auto, strict) = (CodeMap::auto(file, size), CodeMap::strict(file, size));
        assert_eq!(auto.code, strict.code);
        assert!(u64::from(strict.code.count()) <= size.div_ceil(PAGE_SIZE));
        assert!(auto.protected() <= strict.protected());
    }
});

/// A test program in both layouts, and with a section that claims to be Go's.
fn seeds() -> Vec<Vec<u8>> {
    let directory = tempfile::tempdir().unwrap();
    let program = directory.path().join("seed");
    let mut seeds = Vec::new();
    for layout in ["separate-code", "noseparate-code"] {
        let mut gcc = Command::new("gcc");
        gcc.args(["-Os", "-s", "-z", layout, "-o"]).arg(&program);
        gcc.arg(vmpl_fuzz::repository().join("tests/programs/syscalls.c"));
        assert!(gcc.status().unwrap().success());
        seeds.push(fs::read(&program).unwrap());
    }
    let (mut go, name) = (seeds[1].clone(), b".gopclntab\0");
    let at = go.windows(11).position(|old| old == b".note.gnu.p");
    go[at.unwrap()..][..name.len()].copy_from_slice(name);
    seeds.push(go);
    seeds
}
