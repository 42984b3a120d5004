//! What a guest with a network can reach.
//!
//! Each guest runs in a network namespace that has only a loopback, with listeners of ours. The
//! addresses beyond it are the business of the rules' own tests, which send nothing.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::process::Command;

use vmpl_tests::{Link, Output, Test, Trial, trials};

use crate::auto_code::on_host;

pub fn trials() -> Vec<Trial> {
    trials![
        root_reaches_the_resolver_and_only_the_opened_port_of_the_host;
        long:
        a_standalone_guest_reaches_no_more,
    ]
}

/// Runs its arguments beside echo servers and a resolver, and notes in `heard` what they receive.
const HOST: &str = r#"
import fcntl, socket, struct, subprocess, sys, threading
SIOCSIFFLAGS, IFF_UP = 0x8914, 1
fcntl.ioctl(socket.socket(), SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
subprocess.check_call(["mount", "--bind", "resolv.conf", "/etc/resolv.conf"])
heard = open("heard", "a", buffering=1)
def tcp(server, port):
    while client := server.accept()[0]:
        heard.write(f"tcp {port}\n")
        client.sendall(client.recv(4000, socket.MSG_WAITALL))
def udp(server, port):
    while True:
        data, client = server.recvfrom(9999)
        heard.write(f"udp {port} {len(data)}\n")
        server.sendto(data, client)
def dns(server, port):
    while True:
        query, client = server.recvfrom(9999)
        record = struct.pack("!HHHIH4B", 0xc00c, 1, 1, 60, 4, 127, 1, 2, 3)
        server.sendto(query[:2] + struct.pack("!5H", 0x8180, 1, 1, 0, 0) + query[12:] + record, client)
def start(serve, kind, address, port):
    server = socket.socket(type=kind)
    server.bind((address, port))
    if kind == socket.SOCK_STREAM:
        server.listen()
    threading.Thread(target=serve, args=(server, port), daemon=True).start()
start(dns, socket.SOCK_DGRAM, "127.0.0.53", 53)
for port in 7001, 7002:
    start(tcp, socket.SOCK_STREAM, "127.0.0.1", port)
    start(udp, socket.SOCK_DGRAM, "127.0.0.1", port)
sys.exit(subprocess.call(sys.argv[1:]))
"#;

const DIALLED: &str =
    "tcp 7001 echoed\ntcp 7002 ECONNREFUSED\nudp 7002 ECONNREFUSED\nudp 7001 echoed\n";
const ADVICE: &str = "vmpl: kept the guest from 10.0.2.2:7002 (this host's loopback); \
                      to allow it, add --net-open 7002\n";

/// Boots a guest that runs `dial`, and checks what both sides saw.
#[track_caller]
fn dial(t: &Test, arguments: &[&str]) -> Output {
    t.write("resolv.conf", "nameserver 127.0.0.53\n");
    let is_root = t.dir().metadata().unwrap().uid() == 0;
    let mut command = Command::new("unshare");
    command.arg(if is_root { "-nm" } else { "-rnm" });
    command.args(["python3", "-c", HOST]);
    command.arg(t.vmpl_command().get_program());
    command.args(["boot", "--timeout", "200", "--net-open", "7001"]);
    let output = t.run(command.args(arguments).current_dir(t.dir()), b"");
    let output = output.exits(0);

    let (out, err) = (output.out().replace('\r', ""), output.err());
    assert!(out.contains(DIALLED), "{out}");
    assert!(err.ends_with(ADVICE), "{err}");
    assert!(err.lines().all(|line| line.starts_with("vmpl: ")), "{err}");
    // The short datagram is the control: frames that the guest writes itself do arrive.
    assert_eq!(
        fs::read_to_string(t.dir().join("heard")).unwrap(),
        "tcp 7001\nudp 7001 2\nudp 7001 4000\n"
    );
    output
}

fn root_reaches_the_resolver_and_only_the_opened_port_of_the_host(t: &Test) {
    t.compile("dial", Link::Static);
    let script = "getent ahostsv4 name.test | head -1; ./dial";
    let output = dial(t, &["--", "sh", "-c", script]).out();
    assert!(output.starts_with("127.1.2.3 "), "{output}");
}

fn a_standalone_guest_reaches_no_more(t: &Test) {
    t.compile("dial", Link::Static);
    on_host(
        t,
        "mkdir -p root/sbin root/dev root/run; cp dial root/sbin/init
        /sbin/mke2fs -q -t ext4 -d root root.img 8M",
    );
    let build = ["image", "build", "--append", "root=/dev/vda"];
    t.vmpl([&build[..], &["-o", "disk.igvm"]].concat()).exits(0);
    let options = ["--image", "disk.igvm", "--disk", "root.img"];
    dial(t, &options);

    let printed = t.vmpl([&["boot", "--print", "--net"], &options[..]].concat());
    let printed = printed.expect_success();
    for piece in ["-pci,netdev=guest,", "-netdev socket,id=guest,fd=3 "] {
        assert!(printed.contains(piece), "{printed}");
    }
}
