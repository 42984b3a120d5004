//! Who gets what: a worker from a client, a client from a worker, and the program from the serving machine.

use std::fs;
use std::io::Write;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::thread;

use vmpl_test_network::Side;
use vmpl_tests::{Test, Trial, trials};

use super::{Client, sh};
use crate::boot::assert_message;
use crate::host_shell::read;
use crate::processes::descendants;

pub fn trials() -> Vec<Trial> {
    trials![
        an_unlisted_key_gets_no_job_and_an_untrusted_worker_only_a_nonce,
        the_client_boots_no_guest,
        the_key_the_repository_and_the_rest_of_the_machine_are_out_of_reach,
        a_run_has_its_own_loopback_and_only_the_ports_that_are_opened,
    ]
}

fn an_unlisted_key_gets_no_job_and_an_untrusted_worker_only_a_nonce(t: &Test) {
    let worker = t.worker();
    let ([on, key, root], log) = (worker.options(), worker.log());
    sh(t, "vmpl enclave keygen -o other.key").exits(0);
    let unlisted = sh(
        t,
        &format!("vmpl run {on} --key other.key {root} touch ran"),
    );
    assert_message(unlisted, 125, "does not list");

    let untrusted = || sh(t, &format!("vmpl run {on} {key} touch ran"));
    let (untrusted, recording) = worker.network.line.record(untrusted);
    assert_message(untrusted, 125, "is refused");
    // The magic, the version and the nonce.
    assert_eq!(recording.bytes(Side::Client).len(), 8 + 4 + 64);

    assert!(!t.dir().join("ran").exists());
    assert!(!worker.log()[log.len()..].contains("has started"));
    sh(t, "$RUN touch ran; test -e ran").exits(0);
}

fn the_client_boots_no_guest(t: &Test) {
    let programs = |ancestor| {
        let program = |pid| fs::read_to_string(format!("/proc/{pid}/cmdline")).ok();
        String::from_iter(descendants(ancestor).into_iter().filter_map(program))
    };
    let mut client = Client::start(t, "client", "sh -c 'echo ready; read line'");
    client.says("ready");
    assert!(programs(t.worker().id()).contains("qemu"));
    let ours = programs(client.process.0.id());
    assert!(!ours.is_empty() && !ours.contains("qemu"), "{ours}");
    client.send("\n");
    client.exits(0);
}

fn the_key_the_repository_and_the_rest_of_the_machine_are_out_of_reach(t: &Test) {
    let [on, _, root] = t.worker().options();
    let set_up = format!(
        "echo private >beside; git init -q work; cd work; cp {} key; ln -s ../beside up; ln -s key link
        echo 'version = 1' >p.toml; cp -a . ../before",
        t.worker().key().display()
    );
    sh(t, &set_up).exits(0);
    t.write(
        "work/try",
        "for act in 'grep secret key' 'grep secret link' 'ln key hard' 'mv key moved' 'rm key' 'cp try key' \
            'cat ../beside' 'cat up' 'touch ../new' 'cp try p.toml' 'cp try log' \
            'cp try .git/config' 'cp try .git/hooks/pre-commit' 'mv .git moved' 'git init -q inner' \
            'cat .git/HEAD' 'cp try copy'
        do $act >/dev/null 2>&1 && echo $act; done; :",
    );
    let line =
        format!("cd work; vmpl run {on} --key key {root} -p p.toml --log log --timeout 200 sh try");
    assert_eq!(sh(t, &line).exits(0).out(), "cat .git/HEAD\ncp try copy\n");
    sh(
        t,
        "for name in key p.toml .git; do diff -r {before,work}/$name; done",
    )
    .exits(0);

    sh(t, "cd work; $RUN --share .git cp try .git/shared").exits(0);
    assert_eq!(read(t, "work/.git/shared"), read(t, "work/try"));
}

const DIAL: &str = r#"
import socket
own = socket.create_server(("127.0.0.1", 0))
near = socket.create_connection(own.getsockname())
own.accept()[0].sendall(b"own")
print(near.recv(9).decode())
for address in ("127.0.0.1", 8001), ("10.0.2.2", 8001), ("10.0.2.2", 8002):
    try: print(socket.create_connection(address, 30).recv(9).decode())
    except OSError: print("no")
"#;

fn a_run_has_its_own_loopback_and_only_the_ports_that_are_opened(t: &Test) {
    let listen = |port| {
        let address = SocketAddrV4::new(Ipv4Addr::LOCALHOST, port);
        t.worker().network.client.listen(address).unwrap()
    };
    let (open, closed) = (listen(8001), listen(8002));
    t.write("dial.py", DIAL);
    let without = sh(t, "$RUN python3 dial.py").exits(0);
    assert_eq!(without.out(), "own\nno\nno\nno\n");
    let greeter = thread::spawn(move || open.accept().unwrap().0.write_all(b"host").unwrap());
    let with = sh(t, "$RUN --net-open 8001 python3 dial.py").exits(0);
    assert_eq!(with.out(), "own\nno\nhost\nno\n");
    assert!(with.err().contains("--net-open 8002"), "{with:?}");
    greeter.join().unwrap();
    closed.set_nonblocking(true).unwrap();
    assert!(closed.accept().is_err());
}
