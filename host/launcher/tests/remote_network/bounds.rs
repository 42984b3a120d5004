//! Floods and nonsense.

use std::time::{Duration, Instant};

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, TestRunner};
use rustix::io::Errno;
use rustix::process::{self, Resource, Rlimit};
use vmpl_outside::Protocol::{Tcp, Udp};
use vmpl_outside::{Attach, News, Request, is_socket_option};
use vmpl_server::MAX_SOCKETS;

use crate::inside::HOSTS_LOOPBACK;
use crate::worker::{Worker, endpoint};
use crate::world::*;

pub fn sockets_are_counted_however_they_come() {
    let maximum = process::getrlimit(Resource::Nofile).maximum;
    process::setrlimit(
        Resource::Nofile,
        Rlimit {
            current: maximum,
            maximum,
        },
    )
    .unwrap();
    let (mut worker, address) = (Worker::with(""), at("127.0.0.1", PORT));
    let listener = worker.listen(address).unwrap();
    // Each is closed at once, and leaves a connection to accept.
    for _ in 0..MAX_SOCKETS + 100 {
        let Ok(client) = worker.try_socket(false, Tcp) else {
            break;
        };
        worker.connect(client, address).unwrap();
        worker.close(client);
        worker
            .call(
                Request::Consumed {
                    handle: listener,
                    amount: usize::MAX,
                },
                &[],
            )
            .unwrap();
        worker.news.retain(|it| it.0 == listener);
    }
    assert_eq!(worker.news.len(), MAX_SOCKETS - 2);
    worker.socket(false, Udp);
    assert_eq!(worker.try_socket(false, Udp), Err(Errno::MFILE));
    let (accepted, _) = worker.accept(listener);
    worker.close(accepted);
    worker.socket(false, Udp);
}

pub fn a_close_never_waits() {
    let mut worker = Worker::with("--net");
    let far = neighbour(|| Witness::on(PORT));
    rustix::net::sockopt::set_socket_recv_buffer_size(&far.tcp, 1).unwrap();
    let tcp = worker.dial(at(NEIGHBOUR, PORT)).unwrap();
    let linger = [1_i32, 20].map(i32::to_ne_bytes).concat();
    let mut option = |value| {
        worker
            .option(tcp, libc::SOL_SOCKET, libc::SO_LINGER, value)
            .unwrap()
    };
    option(&linger);
    assert_eq!(option(&[]), linger);
    worker.write(tcp, &[0; 16 << 10]);
    let start = Instant::now();
    worker.close(tcp);
    assert!(start.elapsed() < Duration::from_secs(10));
}

#[derive(Clone, Debug)]
enum Step {
    Attach(Attach),
    Send(Option<std::net::SocketAddr>),
    Option((i32, i32), Vec<u8>),
    Write(usize),
    Read,
    Consume(usize),
}

fn step() -> impl Strategy<Value = Step> + Clone {
    let others = [
        HOST,
        "::ffff:192.0.2.1",
        "10.0.2.2",
        "10.0.2.15",
        "192.0.2.255",
        "224.0.0.1",
        NEIGHBOUR,
        "::ffff:192.0.2.2",
    ];
    let addresses = select([&HOSTS_LOOPBACK[..], &others, &others[6..]].concat());
    let address = (addresses, select(&[0, PORT, PORT])).prop_map(|(it, port)| at(it, port));
    let options = (0..200_u8).flat_map(|level| (0..80_u8).map(move |name| (level, name)));
    let options = options.filter(|it| is_socket_option(it.0.into(), it.1.into()));
    let options = select(Vec::from_iter(options.map(|it| (it.0.into(), it.1.into()))));
    let value = prop_oneof![
        Just(vec![1, 0, 0, 0]),
        prop::collection::vec(any::<u8>(), 0..300)
    ];
    let attach = prop_oneof![
        1 => address.clone().prop_map(|it| Attach::Bind(endpoint(it))),
        4 => address.clone().prop_map(|it| Attach::Connect(endpoint(it))),
        1 => any::<u32>().prop_map(Attach::Listen),
        2 => select(&[Attach::Disconnect, Attach::Shutdown]),
    ];
    prop_oneof![
        5 => attach.prop_map(Step::Attach),
        2 => prop::option::of(address).prop_map(Step::Send),
        2 => (options, value).prop_map(|(name, value)| Step::Option(name, value)),
        1 => (0..4000_usize).prop_map(Step::Write),
        1 => Just(Step::Read),
        1 => any::<usize>().prop_map(Step::Consume),
    ]
}

pub fn no_sequence_of_requests_stops_the_server_or_reaches_the_host() {
    let (worker, host) = (
        std::cell::RefCell::new(Worker::with("--net")),
        Witness::on(PORT),
    );
    let _far = neighbour(|| Witness::on(PORT));
    let steps = prop::collection::vec((0..4_usize, step()), 60);
    let config = Config {
        cases: 200,
        failure_persistence: None,
        max_shrink_iters: 0,
        ..Config::default()
    };
    let result = TestRunner::new(config).run(&steps, |steps| {
        let worker = &mut *worker.borrow_mut();
        let sockets = [(false, Tcp), (true, Tcp), (false, Udp), (true, Udp)]
            .map(|it| worker.socket(it.0, it.1));
        for (index, step) in steps {
            let handle = sockets[index];
            match step {
                Step::Attach(action) => drop(worker.call(Request::Attach { handle, action }, &[])),
                Step::Send(to) => drop(worker.send_with(handle, to, Vec::new(), "any")),
                Step::Option((level, name), value) => {
                    drop(worker.option(handle, level, name, &value))
                }
                Step::Write(len) => worker.write(handle, &vec![0; len]),
                Step::Read => drop(worker.call(
                    Request::Read {
                        handle,
                        offset: None,
                        len: 9,
                    },
                    &[],
                )),
                Step::Consume(amount) => {
                    drop(worker.call(Request::Consumed { handle, amount }, &[]))
                }
            }
        }
        let accepted = worker.news.drain(..).filter_map(|it| match it.1 {
            News::Accepted { handle, .. } => Some(handle),
            _ => None,
        });
        for handle in Vec::from_iter(accepted.chain(sockets)) {
            worker
                .call(
                    Request::Close {
                        handle,
                        reset: true,
                    },
                    &[],
                )
                .unwrap();
        }
        Ok(())
    });
    result.unwrap();
    host.has_seen_nothing();
}
