//! `--publish`. Every peer is on the loopback, or in a network namespace that the test makes.

use std::io::{self, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::unix::fs::MetadataExt;
use std::process::Stdio;

use vmpl_tests::{Test, Trial, trials, wait_until};

use crate::boot::assert_message;
use crate::host_shell::{bash, sh};
use crate::processes::Running;

pub fn trials() -> Vec<Trial> {
    trials![
        peers_reach_a_server_that_has_no_way_out,
        a_port_in_use_is_an_error_before_the_boot;
        long:
        a_guest_that_stays_publishes_for_all_its_runs_and_tells_what_it_refused,
    ]
}

/// Answers as many peers as its argument says, each with its address and, once it has sent all, that too.
const SERVER: &str = r#"use Socket;
socket S, PF_INET, SOCK_STREAM, 0; bind S, pack_sockaddr_in(8000, INADDR_LOOPBACK) or die; listen S, 9;
$| = 1; print "ready\n";
for (1 .. $ARGV[0]) {
    $peer = inet_ntoa((unpack_sockaddr_in accept C, S)[1]);
    read C, $all, 1 << 24; print C "$peer $all"; close C;
}"#;

/// Runs its arguments, which start a server, and then the lines on its stdin.
const HOST: &str = r#"
import fcntl, socket, struct, subprocess, sys
SIOCSIFFLAGS, SIOCSIFADDR, IFF_UP, OUTER = 0x8914, 0x8916, 1, "198.51.100.1"
fcntl.ioctl(socket.socket(), SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
fcntl.ioctl(socket.socket(), SIOCSIFADDR, struct.pack("16sH2x4s16x", b"lo:1", socket.AF_INET, socket.inet_aton(OUTER)))
def ask(address, port, text):
    try:
        peer = socket.create_connection((address, port))
        peer.sendall(text)
        text and peer.shutdown(socket.SHUT_WR)
        return peer.makefile("rb").read()
    except ConnectionError as error:
        return type(error).__name__
server = subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True)
while (line := server.stdout.readline()) not in ("ready\n", ""):
    print(line, end="")
exec(sys.stdin.read())
sys.exit(server.wait())
"#;

#[track_caller]
fn with_peers(t: &Test, server: &str, peers: &str) -> vmpl_tests::Output {
    t.write("server.pl", SERVER);
    t.write("host.py", HOST);
    t.write("server.sh", server);
    t.write("peers.py", peers);
    let is_root = t.dir().metadata().unwrap().uid() == 0;
    let flags = if is_root { "-n" } else { "-rn" };
    sh(
        t,
        &format!("unshare {flags} python3 host.py bash -e server.sh <peers.py"),
    )
    .exits(0)
}

fn peers_reach_a_server_that_has_no_way_out(t: &Test) {
    let server = "vmpl run --timeout 200 --publish 7001:8000 --publish 0.0.0.0:7002:8000 \
                  --publish 7003:9 -- sh -c 'ls /sys/class/net; exec perl server.pl 3'";
    // The last answer is still on its way when the server ends.
    let peers = r#"
print(ask(OUTER, 7001, b""), ask("127.0.0.1", 7003, b""))
print(ask("127.0.0.1", 7001, b"near"), ask(OUTER, 7002, b"far"))
large = bytes(range(251)) * 4000
print(ask("127.0.0.1", 7002, large) == b"127.0.0.1 " + large)"#;
    assert_eq!(
        with_peers(t, server, peers).out(),
        "lo\nConnectionRefusedError ConnectionResetError\nb'127.0.0.1 near' b'192.0.0.8 far'\nTrue\n"
    );
}

fn a_port_in_use_is_an_error_before_the_boot(t: &Test) {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port();
    // With that emulator, a boot would fail for another reason.
    let options = format!("--qemu /bin/false --publish {port}:80");
    for line in [
        format!("run {options} true"),
        format!("guest start g {options}"),
    ] {
        let output = sh(t, &format!("vmpl {line}"));
        assert_message(
            output,
            125,
            &format!("127.0.0.1:{port}: Address already in use"),
        );
    }
    assert_message(
        sh(t, "vmpl boot --standalone --publish 1:2"),
        125,
        "cannot be used with",
    );
}

/// In the guest `g`, for that run alone.
pub fn an_enclave_serves(t: &Test) {
    let free = TcpListener::bind("127.0.0.1:0")
        .unwrap()
        .local_addr()
        .unwrap();
    t.write("server.pl", SERVER);
    let line = format!(
        "exec vmpl run --guest g --enclave --publish {free}:8000 perl server.pl 1 &>served"
    );
    let mut command = bash(t, &line);
    command.stdin(Stdio::null());
    let mut server = Running::start(command);
    let said = || std::fs::read_to_string(t.dir().join("served")).unwrap_or_default();
    wait_until("the server is ready", || said().contains("ready"));
    let mut peer = TcpStream::connect(free).unwrap();
    peer.write_all(b"hello").unwrap();
    peer.shutdown(Shutdown::Write).unwrap();
    assert_eq!(io::read_to_string(peer).unwrap(), "127.0.0.1 hello");
    assert_eq!(server.code(), Some(0));
}

fn a_guest_that_stays_publishes_for_all_its_runs_and_tells_what_it_refused(t: &Test) {
    let server = "vmpl guest start g --timeout 200 --net --publish '[::1]:7001:8000'
        trap 'vmpl guest stop g' EXIT
        vmpl run --guest g -- bash -c 'exec 2>&-; : </dev/tcp/10.0.2.2/7002' || :
        vmpl run --guest g -- perl server.pl 1";
    let output = with_peers(t, server, r#"print(ask("::1", 7001, b"six"))"#);
    assert_eq!(output.out(), "b'127.0.0.1 six'\n");
    assert_eq!(
        output.err().matches("add --net-open 7002").count(),
        1,
        "{output:?}"
    );
}
