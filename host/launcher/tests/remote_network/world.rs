//! The case's own host, and a neighbour at the other end of a veth pair.

use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpListener, UdpSocket};
use std::process::{self, Command};
use std::thread;
use std::time::Duration;

use nix::sched::{CloneFlags, unshare};

/// Every server here listens on it.
pub const PORT: u16 = 7000;
pub const HOST: &str = "192.0.2.1";
pub const NEIGHBOUR: &str = "192.0.2.2";
pub const STRANGER: &str = "192.0.2.3";
pub const LINK_LOCAL: &str = "169.254.7.2";
pub const NEIGHBOUR_V6: &str = "2001:db8::2";
pub const STUB_RESOLVER: &str = "127.0.0.53:53";

pub fn sh(script: &str) {
    let status = Command::new("sh")
        .args(["-ec", script])
        .env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin")
        .status();
    assert!(status.unwrap().success(), "{script}");
}

pub fn set_up() {
    let routes = std::fs::read_to_string("/proc/net/fib_trie").unwrap();
    assert_eq!(routes, "", "this is no new network namespace");
    sh("ip link set lo up
        mount -t tmpfs none /etc
        echo 'nameserver 127.0.0.53' > /etc/resolv.conf
        echo 'hosts: files dns' > /etc/nsswitch.conf
        echo '192.0.2.2 db.test' > /etc/hosts");
}

pub fn at(address: &str, port: u16) -> SocketAddr {
    SocketAddr::new(address.parse().unwrap(), port)
}

/// Runs `work` on the neighbour. It starts a thread, so it comes after the network's start.
pub fn neighbour<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    let made = thread::scope(|scope| {
        let there = scope.spawn(|| {
            unshare(CloneFlags::CLONE_NEWNET).unwrap();
            sh(&format!(
                "ip link add far type veth peer name near netns {}
                 for it in {NEIGHBOUR}/24 {STRANGER}/24 {LINK_LOCAL}/16; do ip address add $it dev far; done
                 ip address add {NEIGHBOUR_V6}/64 dev far nodad
                 ip link set far up",
                process::id()
            ));
            work()
        });
        there.join().unwrap()
    });
    sh(&format!(
        "for it in {HOST}/24 169.254.7.1/16; do ip address add $it dev near; done
         ip address add 2001:db8::1/64 dev near nodad
         ip link set near up
         ip route add default via {NEIGHBOUR}
         until ip link show near | grep -q 'state UP'; do sleep 0.01; done"
    ));
    made
}

/// Takes connections and datagrams on all the addresses of its namespace.
pub struct Witness {
    pub tcp: TcpListener,
    pub udp: UdpSocket,
}

impl Witness {
    pub fn on(port: u16) -> Self {
        let udp = UdpSocket::bind(at("::", port)).unwrap();
        udp.set_read_timeout(Some(Duration::from_secs(10))).unwrap();
        let tcp = TcpListener::bind(at("::", port)).unwrap();
        Self { tcp, udp }
    }

    pub fn receive(&self) -> (String, SocketAddr) {
        let mut buffer = [0; 100];
        let (len, from) = self.udp.recv_from(&mut buffer).unwrap();
        (String::from_utf8_lossy(&buffer[..len]).into(), from)
    }

    #[track_caller]
    pub fn has_seen_nothing(&self) {
        thread::sleep(Duration::from_millis(50));
        let set = |on| {
            self.tcp
                .set_nonblocking(on)
                .and(self.udp.set_nonblocking(on))
                .unwrap()
        };
        let kind = |error: io::Error| error.kind();
        set(true);
        assert_eq!(
            self.tcp.accept().map(|it| it.1).map_err(kind),
            Err(ErrorKind::WouldBlock)
        );
        assert_eq!(
            self.udp.recv_from(&mut [0]).map_err(kind),
            Err(ErrorKind::WouldBlock)
        );
        set(false);
    }
}
