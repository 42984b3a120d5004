//! Promise 9, against a server that lies: see `src/bin/liar.rs`.

use std::fs;
use std::os::unix::fs::symlink;

use vmpl_tests::{Link, Output, Test, Trial, amount, trials, variants};

use super::{RUN, sh};

pub fn trials() -> Vec<Trial> {
    trials![
        each_lie_stops_the_enclave_with_its_reason,
        no_flipped_bit_upsets_the_kernel,
        no_clock_runs_backwards,
        a_link_from_outside_leads_to_nothing_private,
    ]
}

/// A lie, and the reason that it gives.
const LIES: &[(&str, &str)] = &[
    ("replay", "a reply"),
    ("old-reply", "a reply is out of turn"),
    ("wrong-kind", "a reply does not fit its request"),
    ("restart-code", "a reply has an impossible error number"),
    ("overlong", "a reply is longer than its buffer"),
    ("same-handle", "a handle came twice"),
    ("negative-size", "a file has impossible attributes"),
    (
        "unknown-handle",
        "there is news of a handle that was never given",
    ),
    ("oversent", "more was sent than was written"),
    ("fault-from-terminal", "no terminal sends that signal"),
    ("nonsense", "a message is malformed"),
    ("beyond-the-ring", "the ring is garbled"),
];

/// It opens more files than any seed waits for.
const WORK: &str =
    "/bin/sh -c 'for n in 1 2 3 4; do /bin/cat data; done >/tmp/all; /bin/cat /tmp/all'";
const SUCCESS: &str = "Ended(Exited(0), None)\n";

fn lie(t: &Test, lie: &str, seed: u32, command: &str) -> Output {
    if !t.dir().join("liar").exists() {
        let mut strip = std::process::Command::new("strip");
        strip
            .arg(env!("CARGO_BIN_EXE_vmpl-test-liar"))
            .arg("-o")
            .arg(t.dir().join("liar"));
        t.run(&mut strip, b"").expect_success();
        t.write("data", "text\n");
    }
    sh(
        t,
        format!("timeout -s KILL 60 ./liar {lie} {seed} {command}"),
    )
    .exits(0)
}

fn each_lie_stops_the_enclave_with_its_reason(t: &Test) {
    let control = lie(t, "none", 0, WORK);
    assert_eq!(
        (control.out(), control.err()),
        ("text\n".repeat(4), SUCCESS.into())
    );
    for (&(name, reason), first) in LIES.iter().zip(0..) {
        for seed in variants(1, (0..4).map(|it| (first + 4 * it) % 16)) {
            let output = lie(t, name, seed, WORK);
            let is_stopped =
                output.stdout.is_empty() && output.err().starts_with(&format!("Fooled(\"{reason}"));
            assert!(is_stopped, "{name} {seed}: {output:?}");
        }
    }
}

/// A bit may also make a lie that Linux is free to tell, such as another size for a file.
fn no_flipped_bit_upsets_the_kernel(t: &Test) {
    let mut caught = 0;
    for seed in 0..amount(8, 64) {
        let messages = lie(t, "flipped-bit", seed, WORK).err();
        let conclusion = messages.lines().last().unwrap();
        assert!(!conclusion.contains("its own checks"), "{seed}: {messages}");
        caught += u32::from(conclusion.starts_with("Fooled"));
    }
    assert_ne!(caught, 0);
}

fn no_clock_runs_backwards(t: &Test) {
    t.compile("enclosed", Link::Dynamic);
    let output = lie(
        t,
        "old-date",
        0,
        "/bin/sh -c './enclosed time_goes_on & while kill -0 $! 2>&-; do : <data; done; wait $!'",
    );
    assert_eq!(output.err(), SUCCESS);
}

fn a_link_from_outside_leads_to_nothing_private(t: &Test) {
    fs::create_dir(t.dir().join("out")).unwrap();
    for (name, target) in [
        ("key", "/tmp/key"),
        ("tmp", "/tmp"),
        ("root", "/"),
        ("self", "/proc/self"),
    ] {
        symlink(target, t.dir().join("out").join(name)).unwrap();
    }
    t.write(
        "script",
        "echo secret >/tmp/key; ln -s /tmp/key own; cat own
        cat out/key out/tmp/key out/root/tmp/key out/self/environ; ls out/root/",
    );
    let output = sh(t, format!("{RUN} -- sh script"));
    assert_eq!(output.out(), "secret\n");
    assert_eq!(
        output.err().matches("Invalid cross-device link").count(),
        5,
        "{output:?}"
    );
}
