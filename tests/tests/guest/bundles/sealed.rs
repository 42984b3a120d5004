//! Promise 11, against `programs/leaker.c`.

use std::fs::{self, File};
use std::net::TcpListener;
use std::os::unix::fs::FileExt;
use std::process::{Command, Stdio};
use std::thread;

use vmpl_tests::{Link, Test, Trial, trials, wait_until};

use super::relay::relay;
use super::{KEY, Listening, build, secret};
use crate::boot::assert_message;
use crate::host_shell::{bash, read, sh};
use crate::processes::{Running, descendants};

pub fn trials() -> Vec<Trial> {
    trials![
        linux_and_the_network_see_the_same_for_any_secret,
        nothing_is_left_for_the_next_client,
        what_goes_wrong_for_one_client_leaves_the_others_alone,
        python_loads_once_and_its_clones_find_every_file,
    ]
}

/// `terms` are for `[enclave.sealed]`.
fn build_leaker(t: &Test, terms: &str) {
    t.compile("leaker", Link::Dynamic);
    fs::create_dir(t.dir().join("out.d")).unwrap();
    let lines = "command = ['./leaker']\nuntrusted = [{ path = 'out', from = 'out.d' }]\n\
                 [syscalls]\ndefault = 'allow'\n[[syscalls.rule]]\nnames = ['ptrace']\naction = 'deny'\n\
                 [enclave.sealed]\nrequest = '4KiB'\nreply = '4KiB'\nmemory = '8MiB'\n";
    build(t, "app", &[lines, terms].concat());
}

/// Each way has two secrets, with the status and a part of the output that each must give.
const WAYS: [[(&str, i32, &str); 2]; 8] = [
    [
        ("outside a", 0, "worked=0"),
        ("outside password", 0, "worked=0"),
    ],
    [
        ("streams a", 0, "out aerr a"),
        ("streams bb", 0, "out bberr bb"),
    ],
    [("status 0", 0, ""), ("status 42", 42, "")],
    [("signal 11", 139, ""), ("signal 19", 124, "time")],
    [("sleep 1", 0, ""), ("sleep 9000", 124, "time")],
    [("spin 1", 0, ""), ("spin 9000", 124, "time")],
    [("memory 1", 0, ""), ("memory 100", 137, "memory")],
    [("length 1", 0, " "), ("length 9000", 125, "reply")],
];

fn linux_and_the_network_see_the_same_for_any_secret(t: &Test) {
    const TIME: u32 = 1500;
    build_leaker(
        t,
        &format!("time = '{}ms'\nclients = 1", TIME * vmpl_tests::slowdown()),
    );
    let mut strip = Command::new("strip");
    strip.arg(env!("CARGO_BIN_EXE_vmpl-test-witness")).arg("-o");
    t.run(strip.arg(t.dir().join("witness")), b"")
        .expect_success();
    let free = TcpListener::bind("127.0.0.1:0")
        .unwrap()
        .local_addr()
        .unwrap();
    let guest = t.boot(&["--enclave", &format!("--publish={}:7000", free.port())]);

    // The control: unsealed, its ways out are open.
    let script = "mkdir -p /tmp/c/out; cp leaker /tmp/c; cd /tmp/c; printf 'outside a' | ./leaker";
    assert_eq!(guest.sh(script).exits(0).out(), "worked=8\n");
    let script = "vmpl attest --nonce 00 -o /dev/null
        mv out.d out; ./witness app.bundle 7000 >/tmp/seen 2>/tmp/err & echo $! >/tmp/pid
        until grep -qs Serving /tmp/seen; do kill -0 $! || { cat /tmp/err >&2; exit 1; }; sleep 0.1; done";
    guest.sh(script).exits(0);

    let (mut visits, root) = (0, t.chip().join("ark.pem"));
    let mut observe = |(request, status, text): (&str, i32, &str)| {
        let before = guest.sh("wc -l </tmp/seen").expect_success();
        let (through, recording) = relay(&free.to_string(), |_, _| ());
        let line = format!(
            "vmpl enclave call {through} --bundle app.bundle --root {}",
            root.display()
        );
        let output = t.run(&mut bash(t, &line), request.as_bytes()).exits(status);
        assert!(
            (output.out() + &output.err()).contains(text),
            "{request}: {output:?}"
        );
        let lengths = recording.join().unwrap().map(|it| it.len());
        let script = format!(
            "until tail -n 1 /tmp/seen | grep -q ^Close; do sleep 0.05; done
            sed '1,{}d; s/HandleId([0-9]*)//' /tmp/seen",
            before.trim()
        );
        let seen = guest.sh(script).expect_success();
        let (busy, requests): (Vec<_>, Vec<_>) =
            seen.lines().partition(|it| it.starts_with("busy"));
        // From the request to the reply, Linux has had its vCPU back only at the ends of slices.
        let busy: u32 = busy[busy.len() - 1]["busy ".len()..].parse().unwrap();
        assert!(busy >= TIME * 99 / 100, "{request}: {seen}");
        visits += 1;
        (requests.join("\n"), lengths)
    };
    observe(WAYS[2][0]);
    let (first, memory) = (observe(WAYS[2][0]), guest.counters());
    assert_eq!(first.0.lines().count(), 3, "{first:?}");
    for way in WAYS.into_iter().flatten() {
        assert_eq!(observe(way), first, "{}", way.0);
    }
    let after = guest.counters();
    assert_eq!(
        (after.granted_pages[2], after.granted_peak[2]),
        (memory.granted_pages[2], memory.granted_peak[2])
    );
    let left = guest
        .sh("cat /tmp/err out/*; kill -9 $(cat /tmp/pid)")
        .expect_success();
    assert_eq!((left.as_str(), visits), ("loaded\nunused\0", 18));
}

/// How many pages of the emulator's private memory hold what `mark NUMBER` writes.
fn marked_pages(service: &Listening, number: u64) -> usize {
    let (mark, mut part, mut count) = ((!number).to_le_bytes().repeat(8), vec![0; 1 << 20], 0);
    for pid in descendants(service.process.0.id()) {
        for line in fs::read_to_string(format!("/proc/{pid}/maps"))
            .unwrap()
            .lines()
        {
            let mut bounds = line.split(['-', ' ']).map(|it| u64::from_str_radix(it, 16));
            let [start, end] = [(); 2].map(|()| bounds.next().unwrap().unwrap());
            if end - start < 512 << 20 || !line.contains(" rw-p ") {
                continue;
            }
            let memory = File::open(format!("/proc/{pid}/mem")).unwrap();
            for at in (start..end).step_by(part.len()) {
                let len = memory.read_at(&mut part, at).unwrap();
                count += part[..len]
                    .chunks(4096)
                    .filter(|it| it.ends_with(&mark))
                    .count();
            }
        }
    }
    count
}

/// A client whose clone holds its place until it is dropped.
fn hold(service: &Listening, number: u64) -> Running {
    let request = service
        .t
        .write(&format!("{number}"), format!("mark {number}"));
    let mut client = service.client();
    client
        .stdin(File::open(request).unwrap())
        .stderr(Stdio::null());
    let client = Running::start(client);
    wait_until("the clone has written", || {
        marked_pages(service, number) >= 255
    });
    client
}

fn nothing_is_left_for_the_next_client(t: &Test) {
    build_leaker(t, "time = '10m'\nquantum = '1ms'\nclients = 2");
    let service = Listening::start(t, "serve app.bundle --memory 512M");
    let state = |secret: &str| {
        let out = service.call(&format!("state {secret}")).expect_success();
        let (before, after) = out.split_once('\n').unwrap();
        assert_eq!(
            after,
            format!("mapped={secret} old={secret} thread={secret}\n")
        );
        before.to_owned()
    };
    let first = state("one");
    let expected = "global=unused shared=unused mapped=unused private=unused wiped= thread=unused \
                    new= old=unused cut=unused pipe=unused child=unused";
    assert!(first.ends_with(expected), "{first}");
    assert_eq!(
        [state("two"), state("three")],
        [&first; 2].map(Clone::clone)
    );
    assert_ne!(
        service.call("random 0").out(),
        service.call("random 0").out()
    );

    // Nor does a clone that is running show, in ids or free memory.
    let other = hold(&service, 0x1234_5678);
    assert_eq!(state("four"), first);
    drop(other);
    wait_until("its memory is zeroed", || {
        marked_pages(&service, 0x1234_5678) == 0
    });
}

fn what_goes_wrong_for_one_client_leaves_the_others_alone(t: &Test) {
    build_leaker(t, "time = '10m'\nquantum = '1ms'\nclients = 2");
    let service = Listening::start(t, "serve app.bundle --memory 512M");
    let mut bystander = hold(&service, 0x1111_2222);
    assert_message(service.call(&"x".repeat(4097)), 125, "at most 4096");
    for (request, status) in [
        ("length 4097", 125),
        ("memory 100", 137),
        ("signal 11", 139),
    ] {
        service.call(request).exits(status);
    }
    assert_eq!(service.call("length 4096").expect_success().len(), 4096);

    // With both places taken, the next ones wait.
    let vanishing = hold(&service, 0x3333_4444);
    thread::scope(|scope| {
        let waiting = [1, 2, 3].map(|status| {
            let mut client = service.client();
            let request = t.write(&format!("{status}"), format!("status {status}"));
            let mut client = Running::start({
                client.stdin(File::open(request).unwrap());
                client
            });
            scope.spawn(move || client.code())
        });
        thread::sleep(std::time::Duration::from_secs(2));
        assert!(!waiting.iter().any(|it| it.is_finished()));
        drop(vanishing);
        assert_eq!(waiting.map(|it| it.join().unwrap()), [1, 2, 3].map(Some));
    });
    assert!(bystander.0.try_wait().unwrap().is_none());
    assert!(marked_pages(&service, 0x1111_2222) >= 255);
    assert_eq!(read(t, "err").lines().count(), 3, "{}", read(t, "err"));
}

const MODEL: &str = r#"
import numpy, sys
weights = numpy.memmap("/model/weights", "u1", "r+")
print("loading", file=sys.stderr); print("scores", flush=True)
factor = int(sys.stdin.read())
import json
weights[0] += 1; weights.flush()
print(json.dumps([int(weights.sum()) * factor, open("/model/labels").read(), open("/run/secrets/key").read()]))
"#;

fn python_loads_once_and_its_clones_find_every_file(t: &Test) {
    t.write("model.py", MODEL);
    let lines = "command = ['/usr/bin/python3', 'model.py']\n\
                 trusted = ['model.py', '/usr/lib/python3.11', '/usr/lib/python3/dist-packages/numpy']\n\
                 encrypted = [{ path = '/model', from = 'model', key = 'key' }]\n";
    let terms = "[enclave.sealed]\ntime = '2m'\nquantum = '10ms'\nclients = 1";
    build(t, "app", &[lines, &secret(t), terms].concat());
    fs::create_dir(t.dir().join("plain")).unwrap();
    t.write("plain/weights", vec![2; 1 << 20]);
    t.write("plain/labels", "cat");
    sh(t, "vmpl enclave encrypt --key-file key plain model").expect_success();

    let service = Listening::start(t, "serve app.bundle");
    assert_message(service.call("1"), 125, "secrets");
    service.provision();
    for factor in [1, 3] {
        let sum = factor * ((2 << 20) + 1);
        let expected = format!("scores\n[{sum}, \"cat\", \"{KEY}\"]\n");
        assert_eq!(
            service.call(&format!("{factor}")).expect_success(),
            expected
        );
    }
    assert_eq!(read(t, "err").matches("loading").count(), 1);
    drop(service);
    sh(
        t,
        "vmpl enclave decrypt --key-file key model after; diff -r plain after",
    )
    .expect_success();
}
