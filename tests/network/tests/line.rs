//! The network is what it claims to be, as its two ends see it.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Ipv4Addr, SocketAddrV4, TcpStream};
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use vmpl_test_network::{Network, Side};

const SERVER: SocketAddrV4 = SocketAddrV4::new(Side::Worker.address(), 7000);
const DELAY: Duration = Duration::from_millis(10);

/// The client's end, and the worker's.
fn connect(network: &Network) -> [TcpStream; 2] {
    let listener = network.worker.listen(SERVER).unwrap();
    let client = network.client.connect(SERVER).unwrap();
    let ends = [client, listener.accept().unwrap().0];
    ends.iter().for_each(|it| it.set_nodelay(true).unwrap());
    ends
}

/// Sends `count` bytes one by one, and only then has them sent back.
fn exchange([client, worker]: &mut [TcpStream; 2], count: usize) -> Duration {
    let (start, mut bytes) = (Instant::now(), vec![0; count]);
    (0..count).for_each(|_| client.write_all(b"?").unwrap());
    worker.read_exact(&mut bytes).unwrap();
    (0..count).for_each(|_| worker.write_all(b"!").unwrap());
    client.read_exact(&mut bytes).unwrap();
    start.elapsed()
}

#[test]
fn a_round_trip_takes_the_delay_and_little_more() {
    for delay in [Duration::ZERO, DELAY] {
        let network = Network::new(delay).unwrap();
        let mut ends = connect(&network);
        // Load can only add.
        let least = (0..100).map(|_| exchange(&mut ends, 1)).min().unwrap();
        println!("{delay:?} added: {least:?}");
        assert!((delay..delay + DELAY / 10).contains(&least), "{least:?}");
    }
}

/// A line that held one packet at a time would carry 12 MiB in a second.
#[test]
fn the_delay_does_not_bound_the_throughput() {
    const SIZE: u64 = 200 << 20;
    for delay in [Duration::ZERO, DELAY] {
        let network = Network::new(delay).unwrap();
        let ([mut client, mut worker], start) = (connect(&network), Instant::now());
        let block = vec![7; 1 << 20];
        thread::spawn(move || (0..SIZE >> 20).try_for_each(|_| client.write_all(&block)));
        assert_eq!(io::copy(&mut worker, &mut io::sink()).unwrap(), SIZE);
        let speed = (SIZE >> 20) as f64 / start.elapsed().as_secs_f64();
        println!("{delay:?} added: {speed:.0} MiB/s");
        assert!(speed > 30.0, "{speed} MiB/s");
        let traffic = network.line.traffic(Side::Client);
        assert!((SIZE..2 * SIZE).contains(&traffic.bytes), "{traffic:?}");
        assert!(traffic.packets > SIZE >> 16, "{traffic:?}");
    }
}

#[test]
fn round_trips_are_counted_and_requests_that_travel_together_count_once() {
    let network = Network::new(DELAY).unwrap();
    let (_, recording) = network.line.record(|| {
        let mut ends = connect(&network);
        [1, 5, 1].map(|count| exchange(&mut ends, count))
    });
    // The first is TCP's own.
    assert_eq!(recording.round_trips(), 4);
    assert!(recording.bytes(Side::Client).starts_with(b"???????"));
    assert!(recording.bytes(Side::Worker).starts_with(b"!!!!!!!"));
}

#[test]
fn a_cut_line_is_silent_until_it_is_mended() {
    let network = Network::new(Duration::ZERO).unwrap();
    let [mut client, mut worker] = connect(&network);
    network.line.set_cut(true);
    client.write_all(b"?").unwrap();
    worker.set_read_timeout(Some(30 * DELAY)).unwrap();
    let error = worker.read(&mut [0]).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::WouldBlock);
    network.line.set_cut(false);
    worker.set_read_timeout(Some(6000 * DELAY)).unwrap();
    assert_eq!(worker.read(&mut [0]).unwrap(), 1);
}

#[test]
fn each_side_has_its_own_loopback_and_the_line_and_keeps_its_user() {
    let network = Network::new(Duration::ZERO).unwrap();
    let local = SocketAddrV4::new(Ipv4Addr::LOCALHOST, 7000);
    let _listener = network.client.listen(local).unwrap();
    network.client.connect(local).unwrap();
    let error = network.worker.connect(local).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::ConnectionRefused);

    let mut sh = Command::new("sh");
    sh.args(["-c", "id -u; tail -n +2 /proc/net/route | cut -f 1"]);
    let output = network.worker.enter(&mut sh).output().unwrap().stdout;
    let uid = rustix::process::geteuid().as_raw();
    assert_eq!(String::from_utf8(output).unwrap(), format!("{uid}\nline\n"));
}
