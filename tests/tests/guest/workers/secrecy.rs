//! Neither the network nor the worker's Linux sees a job's data, and no other enclave shares its kernel.

use std::net::TcpListener;

use vmpl_test_network::Side;
use vmpl_tests::{Guest, Link, Test, Trial, trials, wait_until};

use super::{Client, sh};
use crate::boot::assert_message;
use crate::enclaves::{self, ALLOW_ALL, RUN, canary};
use crate::host_shell::{self, read};

pub fn trials() -> Vec<Trial> {
    trials![
        no_marker_crosses_the_wire_in_clear,
        the_workers_linux_finds_no_marker_and_runs_no_other_enclave,
        a_guest_that_has_run_an_enclave_is_no_worker,
    ]
}

/// The scan looks for one aligned word.
const MARKER: &str = "q7Zk#w2X";
/// `tests/bad-linux/memory.c` multiplies each word by this, and compares it with the seed.
const FACTOR: u64 = 0x9e37_79b9_7f4a_7c15;

/// It has the marker at every alignment.
fn text() -> String {
    format!("{MARKER}_").repeat(16)
}

/// Returns arguments of `vmpl run` for a job that has [`text`] as an argument, a variable, a file and its name, and
/// on its streams. It says it five times on stdout, and then runs `last`.
fn marked_job(t: &Test, last: &str) -> String {
    let text = text();
    t.write(&text, format!("{text}\n"));
    let script =
        r#"read line; echo $1 >&2; echo $line >copy; printf "%s\n" $1 $VARIABLE $line q7*; cat $1"#;
    format!("--env VARIABLE='{text}' -- sh -ec '{script}; {last}' - '{text}'")
}

fn no_marker_crosses_the_wire_in_clear(t: &Test) {
    let script = format!("echo '{}' | $RUN {}", text(), marked_job(t, ":"));
    let (output, recording) = t.worker().network.line.record(|| sh(t, &script));
    let (output, line) = (output.exits(0), text() + "\n");
    assert_eq!(output.out(), line.repeat(5));
    assert_eq!([output.err(), read(t, "copy")], [&*line; 2]);
    for side in [Side::Client, Side::Worker] {
        let bytes = recording.bytes(side);
        let has = |word: &str| bytes.windows(word.len()).any(|it| it == word.as_bytes());
        // The preamble is in clear.
        assert!(
            has("vmplchan") && !has(MARKER) && !has("libc.so"),
            "{side:?}"
        );
    }
}

/// Starts `vmpl worker` in the background of `guest`, on its port 7000. It logs to `/run/worker.log`.
fn start_worker(t: &Test, guest: &Guest) {
    host_shell::sh(t, "vmpl enclave keygen -o key >authorized").exits(0);
    let script =
        "vmpl worker --listen 7000 --authorized authorized </dev/null >/run/worker.log 2>&1 &
        echo $! >/run/worker.pid
        until grep -qs 'waiting for jobs' /run/worker.log; do kill -0 $! || exit; sleep 0.1; done";
    let started = guest.sh(script);
    assert_eq!(started.status, 0, "{:?}", guest.sh("cat /run/worker.log"));
}

/// The guest shares the test's directory, so no script here may list that: one name in it has the marker.
fn the_workers_linux_finds_no_marker_and_runs_no_other_enclave(t: &Test) {
    let seed = u64::from_le_bytes(MARKER.as_bytes().try_into().unwrap()).wrapping_mul(FACTOR);
    let free = TcpListener::bind("127.0.0.1:0")
        .unwrap()
        .local_addr()
        .unwrap();
    let publish = format!("--publish={free}:7000");
    let guest = &t.boot(&["--enclave", "--memory=512M", &publish]);
    start_worker(t, guest);
    t.compile("canary", Link::Static);
    t.write("all.toml", ALLOW_ALL);

    let line = format!(
        "exec vmpl run --on {free} --key key --root {}/ark.pem --timeout 200 -p all.toml --env SEED={seed} {}",
        t.chip().display(),
        marked_job(t, "exec ./canary sing"),
    );
    let mut client = Client::of(t, "client", host_shell::bash(t, &line));
    client.send(&(text() + "\n"));
    client.says(&((text() + "\n").repeat(5) + "\n"));
    assert_eq!(canary::scan_in(guest, t, seed), [0, 0], "while it runs");
    assert_message(guest.sh(format!("{RUN} true")), 125, "no other enclave");
    let second = guest.sh("timeout 30 vmpl worker --listen 0 --authorized authorized");
    assert_message(second, 125, "or is running one");
    client.process.signal(rustix::process::Signal::USR1);
    client.exits(0);

    let log = || guest.sh("cat /run/worker.log").expect_success();
    wait_until("the worker has ended the job", || {
        log().contains("has ended")
    });
    guest.sh("kill $(cat /run/worker.pid)").exits(0);
    wait_until("its last enclave is gone", || {
        guest.sh("pgrep -f 'await-jo[b]'").status == 1
    });
    assert_eq!(canary::scan_in(guest, t, seed), [0, 0], "afterwards");
    assert!(!log().contains(MARKER));
    assert_message(guest.sh(format!("{RUN} true")), 125, "no other enclave");

    // The control: the scan finds the same text once Linux has read it.
    guest.sh("cp copy /tmp").exits(0);
    assert!(canary::scan_in(guest, t, seed)[0] > 0);
}

fn a_guest_that_has_run_an_enclave_is_no_worker(t: &Test) {
    host_shell::sh(t, "vmpl enclave keygen -o key >authorized").exits(0);
    let guest = enclaves::guest(t);
    guest.sh(format!("{RUN} true")).exits(0);
    let refused = guest.sh("vmpl worker --listen 0 --authorized authorized");
    assert_message(refused, 125, "enclave");
    guest.sh(format!("{RUN} true")).exits(0);
}
