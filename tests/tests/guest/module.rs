//! The module loads only where its assumptions hold.

use std::fs;

use vmpl_tests::{Test, Trial, trials};

pub fn trials() -> Vec<Trial> {
    trials![
        a_kernel_that_lacks_something_is_refused,
        a_failed_self_test_is_refused,
        it_cannot_be_unloaded
    ]
}

fn a_kernel_that_lacks_something_is_refused(t: &Test) {
    let image = t.test_file("no-keys.igvm");
    let output = t
        .vmpl([
            "run",
            "--image",
            image.to_str().unwrap(),
            "--",
            "touch",
            "ran",
        ])
        .exits(125);
    assert!(
        output.err().contains("protection keys must all be on"),
        "{}",
        output.err()
    );
    assert!(!t.dir().join("ran").exists());
}

/// To a second copy of the module, a confined task looks like a kernel that uses the spare bits.
fn a_failed_self_test_is_refused(t: &Test) {
    let mut module = fs::read(t.test_file("vmpl.ko")).unwrap();
    for at in 1..module.len() {
        if matches!(module[at - 1], 0 | b'=') && module[at..].starts_with(b"vmpl\0") {
            module[at] = b'w';
        }
    }
    t.write("copy.ko", module);
    let output = t.sh("vmpl run -- sh -c 'echo; exec sleep 100' | \
        { read _; insmod copy.ko 2>&1; pkill -x sleep; }; dmesg | tail -n 3");
    let output = output.expect_success();
    assert!(
        output.contains("No such device") && output.contains("not loading: self-test failed"),
        "{output}"
    );
}

fn it_cannot_be_unloaded(t: &Test) {
    t.sh("rmmod vmpl").exits(1);
    assert_eq!(t.sh("vmpl run -- echo still").expect_success(), "still\n");
}
