//! A short run of each fuzz target, on seeded input.

use vmpl_enclave_host::fuzz::{calls, loader, random_inputs, replies};
use vmpl_outside::Ending;

#[test]
fn random_syscalls_neither_panic_nor_leak() {
    random_inputs(150, 2048).for_each(|it| calls::run(&it));
}

#[test]
fn random_lies_neither_panic_nor_draw_out_a_secret() {
    assert_eq!(replies::run(&[]), Some(Ending::Exited(0)));
    let endings = Vec::from_iter(random_inputs(300, 24).map(|it| replies::run(&it)));
    assert!(endings.contains(&None) && endings.contains(&Some(Ending::Exited(0))));
}

#[test]
fn damaged_programs_neither_panic_nor_leak() {
    for (changes, mut file) in random_inputs(100, 6).zip(loader::seeds().into_iter().cycle()) {
        for change in changes.chunks(2) {
            let at = usize::from(change[0]) % file.len();
            file[at] = change[1];
        }
        loader::run(&file);
    }
}
