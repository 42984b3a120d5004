//! `--net` and `--net-open`.

use std::io::{Read, Write};
use std::net::UdpSocket;

use libc::{IPPROTO_IP, IPPROTO_IPV6, IPPROTO_TCP, SOL_SOCKET};
use rustix::io::Errno;
use vmpl_outside::Protocol::{Tcp, Udp};
use vmpl_outside::{Ancillary, Attach, News, Request};

use crate::inside::HOSTS_LOOPBACK;
use crate::worker::{Worker, endpoint, errno};
use crate::world::*;

const ON: [u8; 4] = 1_i32.to_ne_bytes();

pub fn only_open_addresses_are_reached() {
    let mut worker = Worker::with("--net-open 7001");
    let (host, opened, dhcp) = (Witness::on(PORT), Witness::on(7001), Witness::on(67));
    let far = neighbour(|| Witness::on(PORT));
    sh("ip address add 192.0.2.9/32 dev near");
    let closed = [
        "10.0.2.2",
        "::ffff:10.0.2.2",
        HOST,
        "::ffff:192.0.2.1",
        LINK_LOCAL,
        "192.0.2.9",
        "192.0.2.255",
        "10.0.2.3",
        "10.0.2.4",
        "0.1.2.3",
        "224.0.0.1",
        "255.255.255.255",
    ];
    for address in closed {
        assert_eq!(
            worker.dial(at(address, PORT)),
            Err(Errno::CONNREFUSED),
            "{address}"
        );
        worker.throw(at(address, PORT)).unwrap();
    }
    worker.throw(at("10.0.2.2", 67)).unwrap();
    let udp = worker.socket(false, Udp);
    worker
        .attach(udp, Attach::Connect(endpoint(at("10.0.2.2", PORT))))
        .unwrap();
    worker.send_with(udp, None, Vec::new(), "refused").unwrap();
    assert!(matches!(worker.next(udp).0, News::Failed(it) if errno(it) == Errno::CONNREFUSED));
    assert_eq!(worker.dial(at(NEIGHBOUR_V6, PORT)), Err(Errno::NETUNREACH));
    assert_eq!(worker.dial(at("127.0.0.1", 7001)), Err(Errno::CONNREFUSED));
    for witness in [&host, &opened, &dhcp, &far] {
        witness.has_seen_nothing();
    }

    for (to, own, witness) in [
        (at("10.0.2.2", 7001), "10.0.2.15", &opened),
        (at(NEIGHBOUR, PORT), "10.0.2.15", &far),
        (at("::ffff:192.0.2.2", PORT), "::ffff:10.0.2.15", &far),
    ] {
        let tcp = worker.socket(to.is_ipv6(), Tcp);
        let shown = worker.connect(tcp, to).unwrap();
        let (mut stream, peer) = witness.tcp.accept().unwrap();
        assert_eq!(shown, at(own, peer.port()));
        worker.write(tcp, b"!");
        stream.read_exact(&mut [0]).unwrap();
        stream.write_all(b"back").unwrap();
        assert_eq!(worker.next(tcp), (News::Data, "back".into()));

        let udp = worker.throw(to).unwrap();
        witness.udp.send_to(b"caught", witness.receive().1).unwrap();
        assert_eq!(worker.receive(udp), ("caught".into(), to));
    }
    let advice = worker.finish();
    assert_eq!(
        advice[0],
        "kept the guest from 10.0.2.2:7000 (this host's loopback); to allow it, add --net-open 7000"
    );
    assert_eq!(
        advice[5..],
        ["kept the guest from more addresses and ports than these"]
    );
}

pub fn a_socket_that_has_been_outside_finds_no_way_to_the_hosts_loopback() {
    let (mut worker, host) = (Worker::with("--net"), Witness::on(PORT));
    let _far = neighbour(|| Witness::on(PORT));
    for address in HOSTS_LOOPBACK {
        let to = at(address, PORT);
        let out = at(
            if to.is_ipv6() {
                "::ffff:192.0.2.2"
            } else {
                NEIGHBOUR
            },
            PORT,
        );
        let tcp = worker.socket(to.is_ipv6(), Tcp);
        worker.connect(tcp, out).unwrap();
        assert_eq!(worker.connect(tcp, to), Err(Errno::ISCONN));
        assert_eq!(worker.attach(tcp, Attach::Listen(1)), Err(Errno::INVAL));
        worker.attach(tcp, Attach::Disconnect).unwrap();
        while worker.next(tcp).0 != News::End {}
        assert_eq!(worker.connect(tcp, to), Err(Errno::CONNREFUSED));

        let udp = worker.socket(to.is_ipv6(), Udp);
        worker.attach(udp, Attach::Connect(endpoint(out))).unwrap();
        worker.send(udp, to, "connected").unwrap();
        worker.attach(udp, Attach::Disconnect).unwrap();
        worker.attach(udp, Attach::Connect(endpoint(to))).unwrap();
        worker.send_with(udp, None, Vec::new(), "again").unwrap();
    }
    host.has_seen_nothing();

    let tcp = worker.socket(false, Tcp);
    assert_eq!(
        worker.connect(tcp, at(NEIGHBOUR, 9)),
        Err(Errno::CONNREFUSED)
    );
    worker.bind(tcp, at("0.0.0.0", 7001)).unwrap();
    worker.attach(tcp, Attach::Listen(1)).unwrap();
    Witness::on(7001);
    worker.dial(at("127.0.0.1", 7001)).unwrap();
    worker.accept(tcp);
}

pub fn datagrams_come_only_from_those_that_were_sent_to() {
    let mut worker = Worker::with("--net");
    let bind = |address, port| UdpSocket::bind(at(address, port)).unwrap();
    let (peer, strangers) = neighbour(|| {
        (
            bind(NEIGHBOUR, PORT),
            [bind(STRANGER, PORT), bind(NEIGHBOUR, 9)],
        )
    });
    let udp = worker.socket(false, Udp);
    worker.bind(udp, at("0.0.0.0", 7001)).unwrap();
    assert_eq!(
        worker.send(udp, at(NEIGHBOUR, PORT), "out"),
        Ok(at("0.0.0.0", 7001))
    );
    let (_, real) = peer.recv_from(&mut [0]).unwrap();
    bind("127.0.0.1", PORT)
        .send_to(b"local", at("127.0.0.1", real.port()))
        .unwrap();
    // More than the server drops in one turn.
    for stranger in strangers.iter().cycle().take(150) {
        stranger.send_to(b"stranger", real).unwrap();
    }
    peer.send_to(b"peer", real).unwrap();
    let read = worker.call(
        Request::Read {
            handle: udp,
            offset: None,
            len: 100,
        },
        &[],
    );
    assert!(read.is_err(), "{read:?}");
    assert_eq!(worker.receive(udp), ("peer".into(), at(NEIGHBOUR, PORT)));
    worker.hears_nothing(udp);

    worker.throw(at("127.0.0.1", 7001)).unwrap();
    assert_eq!(worker.receive(udp).0, "thrown");

    for port in 10_000..11_024 {
        worker.send(udp, at(NEIGHBOUR, port), "").unwrap();
    }
    peer.send_to(b"forgotten", real).unwrap();
    worker.hears_nothing(udp);
}

pub fn the_resolver_answers_under_its_usual_address() {
    let (mut worker, resolver) = (Worker::with("--net"), at("10.0.2.3", 53));
    let stub = UdpSocket::bind(STUB_RESOLVER).unwrap();
    let udp = worker.socket(false, Udp);
    let own = worker
        .attach(udp, Attach::Connect(endpoint(resolver)))
        .unwrap();
    assert_eq!(worker.send_with(udp, None, Vec::new(), "query"), Ok(own));
    let (_, from) = stub.recv_from(&mut [0]).unwrap();
    assert_eq!(own, at("10.0.2.15", from.port()));
    stub.send_to(b"answer", from).unwrap();
    assert_eq!(worker.receive(udp), ("answer".into(), resolver));

    let _stub = std::net::TcpListener::bind(STUB_RESOLVER).unwrap();
    worker.dial(resolver).unwrap();
    assert_eq!(worker.dial(at("127.0.0.53", 53)), Err(Errno::CONNREFUSED));
}

pub fn only_options_that_tune_a_connection_go_outside() {
    let mut worker = Worker::with("--net");
    let far = neighbour(|| Witness::on(PORT));
    let tcp = worker.socket(false, Tcp);
    worker
        .option(tcp, IPPROTO_TCP, libc::TCP_NODELAY, &ON)
        .unwrap();
    // On the host's side, this would keep it from the neighbour.
    worker
        .option(tcp, SOL_SOCKET, libc::SO_BINDTODEVICE, b"lo")
        .unwrap();
    worker.connect(tcp, at(NEIGHBOUR, PORT)).unwrap();
    assert_eq!(
        worker.option(tcp, IPPROTO_TCP, libc::TCP_NODELAY, &[]),
        Ok(ON.into())
    );
    let established = worker
        .option(tcp, IPPROTO_TCP, libc::TCP_INFO, &[])
        .unwrap()[0];
    assert_eq!(established, 1);
    assert_eq!(
        worker.option(tcp, SOL_SOCKET, libc::SO_BINDTODEVICE, b"near"),
        Err(Errno::NODEV)
    );

    let udp = worker.throw(at(NEIGHBOUR, PORT)).unwrap();
    let (_, real) = far.receive();
    let group = [[239, 1, 2, 3], [192, 0, 2, 1]].concat();
    assert_eq!(
        worker.option(udp, IPPROTO_IP, libc::IP_ADD_MEMBERSHIP, &group),
        Err(Errno::NODEV)
    );
    let sender = Ancillary {
        level: IPPROTO_IP.cast_unsigned(),
        kind: libc::IP_PKTINFO.cast_unsigned(),
        data: [[0; 4], [169, 254, 7, 1], [0; 4]].concat(),
    };
    worker
        .send_with(udp, Some(at(NEIGHBOUR, PORT)), vec![sender], "forged")
        .unwrap();
    assert_eq!(far.receive(), ("forged".into(), real));

    let tcp = worker.socket(true, Tcp);
    worker
        .option(tcp, IPPROTO_IPV6, libc::IPV6_V6ONLY, &ON)
        .unwrap();
    assert_eq!(
        worker.connect(tcp, at("::ffff:192.0.2.2", PORT)),
        Err(Errno::NETUNREACH)
    );
}
