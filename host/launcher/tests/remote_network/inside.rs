//! The program's own loopback.

use std::io::{self, Write};
use std::net::{Shutdown, TcpStream};

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketType};
use rustix::thread::{CapabilitySet, CapabilitySets, set_capabilities};
use vmpl_outside::Protocol::{Tcp, Udp};
use vmpl_outside::{Attach, News};

use crate::worker::{Worker, start};
use crate::world::*;

pub const HOSTS_LOOPBACK: [&str; 7] = [
    "127.0.0.1",
    "127.1.2.3",
    "0.0.0.0",
    "::1",
    "::",
    "::ffff:127.0.0.1",
    "::ffff:0.0.0.0",
];

pub fn servers_and_clients_meet_on_a_loopback_of_their_own() {
    // As for any user but root.
    let none = CapabilitySet::empty();
    let sets = CapabilitySets {
        effective: none,
        permitted: none,
        inheritable: none,
    };
    set_capabilities(None, sets).unwrap();
    let (mut worker, host) = (Worker::with("--net"), Witness::on(PORT));
    for address in ["127.0.0.1", "::1", "127.0.1.1", "10.0.2.15"] {
        let address = at(address, PORT);
        let listener = worker.listen(address).unwrap();
        let client = worker.dial(address).unwrap();
        let (served, _) = worker.accept(listener);
        worker.write(client, b"hello");
        assert_eq!(worker.next(served), (News::Data, "hello".into()));
        worker.close(served);
        assert_eq!(worker.next(client).0, News::End);

        let server = worker.socket(address.is_ipv6(), Udp);
        assert_eq!(worker.bind(server, address), Ok(address));
        let client = worker.throw(address).unwrap();
        let (_, from) = worker.receive(server);
        worker.send(server, from, "caught").unwrap();
        assert_eq!(worker.receive(client), ("caught".into(), address));
    }
    host.has_seen_nothing();
    assert_eq!(worker.finish(), [""; 0]);
    let children = rustix::process::wait(rustix::process::WaitOptions::NOHANG);
    assert_eq!(children.err(), Some(Errno::CHILD));
}

pub fn nothing_crosses_by_default() {
    let (mut worker, host) = (Worker::with(""), Witness::on(PORT));
    let far = neighbour(|| Witness::on(PORT));
    for address in HOSTS_LOOPBACK {
        assert_eq!(
            worker.dial(at(address, PORT)),
            Err(Errno::CONNREFUSED),
            "{address}"
        );
        worker.throw(at(address, PORT)).unwrap();
    }
    for address in [
        HOST,
        NEIGHBOUR,
        LINK_LOCAL,
        NEIGHBOUR_V6,
        "10.0.2.2",
        "10.0.2.15",
        "::ffff:192.0.2.2",
    ] {
        assert_eq!(
            worker.dial(at(address, PORT)),
            Err(Errno::NETUNREACH),
            "{address}"
        );
        assert_eq!(worker.throw(at(address, PORT)), Err(Errno::NETUNREACH));
    }
    host.has_seen_nothing();
    far.has_seen_nothing();

    worker.listen(at("::", 7001)).unwrap();
    assert_eq!(worker.listen(at(HOST, 7002)), Err(Errno::ADDRNOTAVAIL));
    for address in ["127.0.0.1", "::1", HOST] {
        assert!(TcpStream::connect(at(address, 7001)).is_err());
    }
}

pub fn a_published_port_tells_local_peers_from_others() {
    let mut worker = Worker::with("--publish 0.0.0.0:8080:80 --publish 8081:81 --publish 8082:82");
    let (v4, v6) = (
        worker.listen(at("127.0.0.1", 80)).unwrap(),
        worker.listen(at("::1", 81)).unwrap(),
    );
    let mut early = TcpStream::connect("127.0.0.1:8080").unwrap();
    worker.hears_nothing(v4);
    worker.kept.publish();
    let (served, peer) = worker.accept(v4);
    assert_eq!(peer, at("127.0.0.1", peer.port()));
    early.write_all(b"question").unwrap();
    early.shutdown(Shutdown::Write).unwrap();
    assert_eq!(worker.next(served), (News::Data, "question".into()));
    assert_eq!(worker.next(served).0, News::End);

    let _second = TcpStream::connect("127.0.0.1:8081").unwrap();
    let (_, peer) = worker.accept(v6);
    assert_eq!(peer, at("::1", peer.port()));
    let far = neighbour(|| net::socket(AddressFamily::INET, SocketType::STREAM, None).unwrap());
    net::connect(&far, &at(HOST, 8080)).unwrap();
    let (_, peer) = worker.accept(v4);
    assert_eq!(peer, at("192.0.0.8", peer.port()));
    let unserved = TcpStream::connect("127.0.0.1:8082").and_then(io::read_to_string);
    assert_eq!(unserved.unwrap_err().kind(), io::ErrorKind::ConnectionReset);

    worker.write(served, b"answer");
    worker.finish();
    assert_eq!(io::read_to_string(early).unwrap(), "answer");
}

pub fn without_a_namespace_there_is_no_loopback() {
    let forbid = |limit| sh(&format!("echo {limit} > /proc/sys/user/max_net_namespaces"));
    forbid(0);
    let error = start("--publish 8080:80", None, true).err().unwrap();
    assert!(error.to_string().starts_with("cannot publish a port: "));
    let (mut worker, host) = (Worker::with("--net"), Witness::on(PORT));
    forbid(9);
    let far = neighbour(|| Witness::on(PORT));
    for address in HOSTS_LOOPBACK {
        assert_eq!(worker.dial(at(address, PORT)), Err(Errno::NETUNREACH));
        assert_eq!(worker.throw(at(address, PORT)), Err(Errno::NETUNREACH));
        assert_eq!(worker.listen(at(address, 7001)), Err(Errno::ADDRNOTAVAIL));
    }
    assert_eq!(worker.dial(at(NEIGHBOUR_V6, PORT)), Err(Errno::NETUNREACH));
    let (tcp, udp) = (worker.socket(false, Tcp), worker.socket(false, Udp));
    assert_eq!(
        worker.attach(tcp, Attach::Listen(1)),
        Err(Errno::ADDRNOTAVAIL)
    );
    worker.bind(udp, at("0.0.0.0", 0)).unwrap();
    worker.write(udp, b"would bind it");
    let group = [[239, 1, 2, 3], [192, 0, 2, 1]].concat();
    worker
        .option(udp, libc::IPPROTO_IP, libc::IP_ADD_MEMBERSHIP, &group)
        .unwrap();
    sh("test $(wc -l < /proc/net/udp) = 1; ! grep 030201EF /proc/net/igmp");
    host.has_seen_nothing();
    far.has_seen_nothing();

    worker.dial(at(NEIGHBOUR, PORT)).unwrap();
    worker.send(udp, at(NEIGHBOUR, PORT), "out").unwrap();
    assert_eq!(far.receive().0, "out");
}
