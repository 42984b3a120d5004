//! `[net]`'s addresses, names and UDP ports, in a network namespace of the guest's with servers of ours.

use std::fs;

use serde_json::Value;
use vmpl_tests::{Output, Test, Trial, trials};

use crate::enclaves;
use crate::resources::AS_USER;

pub fn trials() -> Vec<Trial> {
    trials![
        addresses_are_judged_as_linux_uses_them,
        only_listed_names_resolve_and_no_query_of_the_programs_leaves,
        an_audit_knows_the_names_and_stops_nothing,
    ]
}

/// Runs its arguments beside echo servers on every address and a name server, which notes its queries.
const WORLD: &str = r#"
import fcntl, socket as s, struct, subprocess, sys, threading
fcntl.ioctl(s.socket(), 0x8914, struct.pack("16sH22x", b"lo", 1))
open("resolv.conf", "w").write("nameserver 127.0.0.53\nsearch corp.example\n")
open("nsswitch.conf", "w").write("hosts: files dns\n")
subprocess.check_call("mount -t tmpfs none /etc; cp resolv.conf nsswitch.conf /etc; echo 127.0.9.9 listed >/etc/hosts", shell=True)
asked = open("asked", "w", buffering=1)
def tcp(server):
    while True: server.accept()[0].close()
def udp(server):
    while True: server.sendto(*server.recvfrom(99))
def dns(server):
    while True:
        query, client = server.recvfrom(999)
        end = query.index(0, 12) + 5
        asked.write(repr(query[12:end - 5]) + "\n")
        is_a = query[end - 3] == 1
        record = struct.pack("!HHHIH4B", 0xc00c, 1, 1, 60, 4, 127, 0, 7, query[13]) * is_a
        server.sendto(query[:2] + struct.pack("!5H", 0x8180, 1, is_a, 0, 0) + query[12:end] + record, client)
def start(serve, family, kind, address):
    server = s.socket(family, kind)
    server.bind(address)
    if kind == s.SOCK_STREAM: server.listen(99)
    threading.Thread(target=serve, args=[server], daemon=True).start()
start(dns, s.AF_INET, s.SOCK_DGRAM, ("127.0.0.53", 53))
for port in 7001, 7002:
    start(tcp, s.AF_INET6, s.SOCK_STREAM, ("::", port))
    start(udp, s.AF_INET6, s.SOCK_DGRAM, ("::", port))
def client():
    caller = s.socket(type=s.SOCK_DGRAM)
    while not threading.Event().wait(0.1): caller.sendto(b"hello", ("127.0.0.1", 7003))
threading.Thread(target=client, daemon=True).start()
sys.exit(subprocess.call(sys.argv[1], shell=True))
"#;

/// Evaluates each line of its input, and prints it with "ok" or the error.
const PROGRAM: &str = r#"
import ctypes, errno, socket as s, struct, sys
def new(host, kind): return s.socket(s.AF_INET6 if ":" in host else s.AF_INET, kind)
def tcp(host, port): new(host, s.SOCK_STREAM).connect((host, port))
def udp(host, port, control=[]): new(host, s.SOCK_DGRAM).sendmsg([b"x"], control, 0, (host, port))
def dial(host, port): new(host, s.SOCK_DGRAM).connect((host, port))
def bind(port): new("", s.SOCK_DGRAM).bind(("", port))
def serve(other_port):
    server = new("", s.SOCK_DGRAM)
    server.bind(("", 7003))
    host, port = server.recvfrom(99)[1]
    server.sendto(b"x", (host, other_port or port))
def ask(name):
    client, server = new("", s.SOCK_DGRAM), ("127.0.0.53", 53)
    client.sendto(struct.pack("!6H", 7, 256, 1, 0, 0, 0) + name + b"\0\0\1\0\1", server)
    reply, sender = client.recvfrom(999)
    assert sender == server and reply[3] & 15 == 0
def unspecified(port):
    client, address = new("", s.SOCK_DGRAM), struct.pack("!HH4B8x", 0, port, 127, 0, 1, 9)
    if ctypes.CDLL(None, use_errno=True).sendto(client.fileno(), b"x", 1, 0, address, 16) < 0:
        raise OSError(ctypes.get_errno(), "")
def tie(host, *option): new(host, s.SOCK_DGRAM).setsockopt(*option)
def option(name): new("::", s.SOCK_STREAM).setsockopt(41, name, b"")
for line in sys.stdin:
    step = line.split(" -> ")[0]
    try: eval(step); result = "ok"
    except s.gaierror: result = "unknown"
    except AssertionError: result = "refused"
    except OSError as error: result = errno.errorcode[error.errno]
    print(step, "->", result)
"#;

/// Asserts what each line of `steps` gives under `vmpl run OPTIONS`.
#[track_caller]
fn check(t: &Test, net: &str, launch: &str, steps: &str) -> Output {
    t.write("world.py", WORLD);
    t.write("program.py", PROGRAM);
    t.write(
        "p.toml",
        format!("version = 1\n[code]\nexecute_only = 'off'\n[net]\n{net}"),
    );
    let steps = String::from_iter(steps.trim().lines().map(|it| format!("{}\n", it.trim())));
    t.write("steps", &steps);
    let run = format!("{launch} -p p.toml -- /usr/bin/python3 -S program.py <steps");
    let output = enclaves::guest(t).sh(format!("unshare -nm /usr/bin/python3 -S world.py '{run}'"));
    assert_eq!(output.out(), steps, "{launch}: {}", output.err());
    output
}

fn addresses_are_judged_as_linux_uses_them(t: &Test) {
    let net = "connect = ['tcp:127.0.1.0/24:7001', 'tcp:[::/0]:7002', 'udp:127.0.1.1:7001-7002', 'udp:7004']
        listen = ['udp:7003']";
    let steps = "
        tcp('127.0.1.200', 7001) -> ok
        tcp('::ffff:127.0.1.200', 7001) -> ok
        tcp('127.0.2.1', 7001) -> EACCES
        tcp('::ffff:127.0.2.1', 7001) -> EACCES
        tcp('0.0.0.0', 7001) -> EACCES
        tcp('::1', 7001) -> EACCES
        tcp('::1', 7002) -> ok
        tcp('::', 7002) -> ok
        tcp('127.0.1.1', 7002) -> EACCES
        tcp('::ffff:127.0.1.1', 7002) -> EACCES
        udp('127.0.1.1', 7002) -> ok
        udp('::1', 7004) -> ok
        udp('127.0.1.2', 7002) -> EACCES
        udp('::ffff:127.0.1.2', 7002) -> EACCES
        dial('127.0.1.1', 7001) -> ok
        dial('127.0.0.53', 53) -> EACCES
        bind(0) -> ok
        bind(7005) -> EACCES
        serve(0) -> ok
        serve(7001) -> EACCES";
    // An enclave has no source routes in any case.
    let detours = "
        unspecified(7001) -> EAFNOSUPPORT
        option(57) -> EPERM
        option(1) -> EPERM
        tie('', s.SOL_SOCKET, s.SO_BINDTODEVICE, b'lo') -> EPERM
        tie('', 0, 50, 0) -> EPERM
        udp('127.0.1.1', 7002, [(0, 8, struct.pack('i8x', 1))]) -> ok
        udp('127.0.1.1', 7002, [(0, 8, struct.pack('i8x', 2))]) -> EPERM
        udp('::1', 7004, [(41, 50, struct.pack('16xi', 2))]) -> EPERM
        new('::', s.SOCK_DGRAM).bind(('fe80::1', 0, 0, 1)) -> EPERM
        udp('::1', 7004, [(41, 57, bytes(24))]) -> EPERM";
    let as_user = format!("{AS_USER} vmpl run");
    for (launch, more) in [(&*as_user, detours), ("vmpl run --enclave", "")] {
        let summary = check(t, net, launch, &format!("{steps}{more}")).err();
        for line in [
            "denied connecting to 127.0.2.1:7001 2 times\n",
            "add \"tcp:127.0.2.1:7001\" to `connect`",
            "add \"tcp:[::1]:7001\" to `connect`",
            "denied sending UDP to 127.0.1.2:7002 2 times\n",
            "add \"udp:7005\" to `listen`",
        ] {
            assert!(summary.contains(line), "{launch}: {line}\n{summary}");
        }
    }
}

fn only_listed_names_resolve_and_no_query_of_the_programs_leaves(t: &Test) {
    // Our name server gives 127.0.7.N, where N is the name's first letter.
    let net = "connect = ['tcp:db.example.org:7001', 'tcp:listed:7001']";
    let steps = r"
        tcp('db.example.org', 7001) -> ok
        tcp('127.0.7.100', 7001) -> ok
        tcp('listed', 7001) -> ok
        tcp('db.example.org', 7002) -> EACCES
        tcp('secret.example.net', 7001) -> unknown
        tcp('secret.db.example.org', 7001) -> unknown
        tcp('127.0.7.115', 7001) -> EACCES
        ask(b'\2Db\7eXample\3org') -> ok
        ask(b'\6secret\3org') -> refused
        tcp('127.0.0.53', 53) -> EACCES
        udp('127.0.0.54', 53) -> EACCES";
    for launch in ["vmpl run", "vmpl run --enclave"] {
        let summary = check(t, net, &format!("{launch} --log log"), steps).err();
        for line in [
            "denied resolving secret.example.net once\n",
            "add \"tcp:db.example.org:7002\"",
        ] {
            assert!(summary.contains(line), "{launch}: {line}\n{summary}");
        }
        let read = |name| fs::read_to_string(t.dir().join(name)).unwrap();
        let asked = read("asked");
        assert!(
            !asked.is_empty() && asked.lines().all(|it| it == r"b'\x02db\x07example\x03org'"),
            "{asked}"
        );
        let log = Vec::from_iter(
            read("log")
                .lines()
                .map(|it| serde_json::from_str::<Value>(it).unwrap()),
        );
        assert!(
            log.iter()
                .any(|it| it["protocol"] == "dns" && it["name"] == "secret.org")
        );
        assert!(
            log.iter()
                .any(|it| it["address"] == "127.0.7.115" && it["port"] == 7001)
        );
    }
}

fn an_audit_knows_the_names_and_stops_nothing(t: &Test) {
    let steps = "tcp('db.example.org', 7001) -> ok\ntcp('other.example.org', 7001) -> ok";
    let summary = check(
        t,
        "connect = ['tcp:db.example.org:7001']",
        "vmpl run --audit",
        steps,
    )
    .err();
    let refusals = Vec::from_iter(
        summary
            .lines()
            .filter(|it| it.contains("7001 once") || it.contains(":53")),
    );
    assert_eq!(
        refusals,
        ["vmpl: would have denied connecting to 127.0.7.111:7001 once"]
    );
}
