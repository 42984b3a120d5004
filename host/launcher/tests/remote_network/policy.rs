//! `[net]`, for a worker that enforces none of it.

use std::net::UdpSocket;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use vmpl_outside::Attach;
use vmpl_outside::Protocol::{Tcp, Udp, UdpLite};

use crate::worker::{Worker, endpoint, start};
use crate::world::*;

fn under(net: &str) -> Worker {
    Worker::of(start("--net-open 10.0.2.2", Some(net), true).unwrap())
}

pub fn ports_and_addresses_are_enforced_here() {
    let mut worker = under(
        "connect = ['tcp:192.0.2.2:7000', 'tcp:127.0.0.1:7000', 'tcp:10.0.2.2:7001', 'udp:192.0.2.3:7000']
         listen = ['tcp:7002']",
    );
    let (host, _opened) = (Witness::on(PORT), Witness::on(7001));
    let far = neighbour(|| Witness::on(PORT));
    for to in [
        at(STRANGER, PORT),
        at("::ffff:192.0.2.3", PORT),
        at(NEIGHBOUR, 7001),
        at("10.0.2.2", PORT),
        at("127.0.0.1", 7001),
        at("::1", PORT),
    ] {
        assert_eq!(worker.dial(to), Err(Errno::ACCESS), "{to}");
    }
    let udp = worker.socket(false, Udp);
    for to in [at(NEIGHBOUR, PORT), at(STRANGER, 7001), at("10.0.2.3", 53)] {
        assert_eq!(worker.send(udp, to, ""), Err(Errno::ACCESS));
        assert_eq!(
            worker.attach(udp, Attach::Connect(endpoint(to))),
            Err(Errno::ACCESS)
        );
    }
    assert_eq!(worker.bind(udp, at("0.0.0.0", 7002)), Err(Errno::ACCESS));
    assert_eq!(worker.try_socket(false, UdpLite), Err(Errno::ACCESS));
    assert_eq!(worker.listen(at("127.0.0.1", 7003)), Err(Errno::ACCESS));
    let tcp = worker.socket(false, Tcp);
    assert_eq!(worker.attach(tcp, Attach::Listen(1)), Err(Errno::ACCESS));
    // It has had a port since, but not by a bind.
    assert_eq!(
        worker.connect(tcp, at("127.0.0.1", PORT)),
        Err(Errno::CONNREFUSED)
    );
    assert_eq!(worker.attach(tcp, Attach::Listen(1)), Err(Errno::ACCESS));
    host.has_seen_nothing();
    far.has_seen_nothing();

    worker.listen(at("::", 7002)).unwrap();
    for to in [
        at(NEIGHBOUR, PORT),
        at("::ffff:192.0.2.2", PORT),
        at("10.0.2.2", 7001),
    ] {
        worker.dial(to).unwrap();
    }
    worker.send(udp, at(STRANGER, PORT), "listed").unwrap();
    assert_eq!(far.receive().0, "listed");
}

pub fn a_datagram_server_may_only_answer() {
    let mut worker = under("connect = ['udp:7000-7001']\nlisten = ['udp:7000']");
    let (server, client) = (worker.socket(false, Udp), worker.socket(false, Udp));
    worker.bind(server, at("127.0.0.1", PORT)).unwrap();
    let own = at(
        "127.0.0.1",
        worker.bind(client, at("0.0.0.0", 0)).unwrap().port(),
    );
    assert_eq!(worker.send(server, own, "unasked"), Err(Errno::ACCESS));
    worker
        .send(client, at("127.0.0.1", PORT), "question")
        .unwrap();
    assert_eq!(worker.receive(server), ("question".into(), own));
    worker.send(server, own, "answer").unwrap();
    assert_eq!(worker.receive(client).0, "answer");
    assert_eq!(
        worker.send(server, at("10.0.2.2", own.port()), ""),
        Err(Errno::ACCESS)
    );
}

pub fn an_audit_refuses_nothing() {
    let started = start("--net", Some("connect = ['tcp:db.test:1']"), false).unwrap();
    assert!(started.names.contains_key("db.test") && !started.resolves_only_listed);
    let mut worker = Worker::of(started);
    worker.listen(at("127.0.0.1", PORT)).unwrap();
    worker.dial(at("127.0.0.1", PORT)).unwrap();
    assert_eq!(worker.dial(at("10.0.2.2", PORT)), Err(Errno::CONNREFUSED));
}

pub fn listed_names_resolve_and_no_query_leaves() {
    let (silent, since) = (UdpSocket::bind(STUB_RESOLVER).unwrap(), Instant::now());
    let net = "connect = ['tcp:db.test:7000', 'tcp:slow.test:7000', 'tcp:localhost:7000', 'udp', 'tcp:53']";
    let started = start("--net", Some(net), true).unwrap();
    // The C library would wait for 10 s.
    assert!(since.elapsed() < Duration::from_secs(9));
    assert_eq!(started.hosts, "192.0.2.2 db.test\n");
    assert!(started.resolves_only_listed);
    drop(silent);

    let (mut worker, stub) = (Worker::of(started), Witness::on(53));
    let _far = neighbour(|| Witness::on(PORT));
    worker.dial(at(NEIGHBOUR, PORT)).unwrap();
    assert_eq!(worker.dial(at("::1", PORT)), Err(Errno::CONNREFUSED));
    assert_eq!(worker.dial(at(STRANGER, PORT)), Err(Errno::ACCESS));
    for resolver in [at("10.0.2.3", 53), at("::ffff:10.0.2.3", 53)] {
        worker.throw(resolver).unwrap();
        assert_eq!(worker.dial(resolver), Err(Errno::CONNREFUSED));
    }
    stub.has_seen_nothing();
}
