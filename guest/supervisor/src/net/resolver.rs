//! The helper that is the program's name server, where `[net]` lists names.
//!
//! The module sends the program's queries here. We look a listed name up with a query of our own, so
//! no byte that the program chose leaves the guest, and have the module admit its addresses before
//! the program hears of them. Every other name does not exist.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs, UdpSocket};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde::{Deserialize, Serialize};
use simple_dns::RCODE;
use vmpl_abi::rules::PEER_NAME_SERVER;
use vmpl_device::Sandbox;
use vmpl_error::Error;
use vmpl_policy::{Policy, real_address};
use vmpl_process::message::say;

use super::dns::{self, Query, Settings};
use super::{Layer, verdicts};
use crate::helper::{Helper, Outbox};

/// Whoever could change these would choose a name's addresses, and what our queries spell out.
pub const SETTINGS: [&str; 2] = ["/etc/hosts", "/etc/resolv.conf"];
/// How long the launch waits for the first lookups. A program that asks for a name waits for that.
const PATIENCE: Duration = Duration::from_secs(2);
const AFTER_SUCCESS: Duration = Duration::from_secs(dns::SECONDS_TO_LIVE as u64);
const AFTER_FAILURE: Duration = Duration::from_secs(1);
/// Of queries for one name. Later ones are dropped, as by any busy server.
const MAX_WAITING: usize = 256;

#[derive(Serialize, Deserialize)]
pub enum News {
    Found(String, IpAddr),
    /// A name has had its first lookup, with whatever result.
    Tried,
    Refused(String),
}

pub type Resolver = Helper<News>;

/// `None` if no policy lists a name. `hear` gets the news of the first lookups.
pub fn start(
    sandbox: &Sandbox,
    policy: &Policy,
    layers: &[Layer],
    mut hear: impl FnMut(News),
) -> Result<Option<Resolver>, Error> {
    // An audit needs their addresses too, though the program's queries then go their usual way.
    let policies = policy.image().into_iter().chain([policy]);
    let names = BTreeSet::from_iter(policies.flat_map(|it| &it.net).flat_map(|it| it.names()));
    if names.is_empty() {
        return Ok(None);
    }
    let cannot = |error| Error::os("start the name resolver", error);
    let settings = Settings::read();
    let redirects = layers.iter().any(|it| !it.net.names().is_empty());
    let servers = settings.servers.iter().filter(|_| redirects);
    let sockets = servers.filter_map(|&server| stand_in_for(server, sandbox).transpose());
    let sockets: Vec<_> = sockets.collect::<Result<_, _>>().map_err(cannot)?;
    let resolves = |name: &&str| {
        layers
            .iter()
            .all(|it| verdicts::resolves(it.net, name, &settings.servers))
    };
    let names = Vec::from_iter(names.into_iter().filter(resolves));

    let serve = |outbox: &Outbox<News>| {
        let server = Server {
            sandbox,
            layers,
            settings: &settings,
            outbox,
        };
        server.run(&names, &sockets).map_err(cannot)
    };
    let resolver = Resolver::start(c"name-resolver", serve).map_err(cannot)?;
    let (deadline, mut untried) = (Instant::now() + PATIENCE, names.len());
    while let (1.., Some(left)) = (untried, deadline.checked_duration_since(Instant::now())) {
        let _ = poll(
            &mut [PollFd::new(&resolver, PollFlags::IN)],
            Timespec::try_from(left).ok().as_ref(),
        );
        match resolver.receive()? {
            Some(News::Tried) => untried -= 1,
            news => news.into_iter().for_each(&mut hear),
        }
    }
    Ok(Some(resolver))
}

/// `None` if this guest has no IPv6 to reach `server` with.
fn stand_in_for(server: IpAddr, sandbox: &Sandbox) -> io::Result<Option<UdpSocket>> {
    let socket = match server {
        IpAddr::V4(_) => Some(UdpSocket::bind((Ipv4Addr::LOCALHOST, 0))?),
        IpAddr::V6(_) => UdpSocket::bind((Ipv6Addr::LOCALHOST, 0)).ok(),
    };
    if let Some(socket) = &socket {
        let port = socket.local_addr()?.port();
        super::add_rule(
            sandbox,
            0,
            PEER_NAME_SERVER,
            super::host(server),
            &(port..=port),
        )?;
    }
    Ok(socket)
}

struct Request<'a> {
    query: Query,
    socket: &'a UdpSocket,
    from: SocketAddr,
}

impl Request<'_> {
    fn answer(&self, code: RCODE, addresses: &[IpAddr]) {
        // The program may have closed its socket.
        let _ = self
            .socket
            .send_to(&self.query.reply(code, addresses), self.from);
    }
}

#[derive(Clone, Copy)]
struct Server<'a> {
    sandbox: &'a Sandbox,
    layers: &'a [Layer<'a>],
    settings: &'a Settings,
    outbox: &'a Outbox<News>,
}

impl Server<'_> {
    /// Each name has a thread, so that a slow one holds up no other.
    fn run(self, names: &[&str], sockets: &[UdpSocket]) -> io::Result<()> {
        use_only_hosts_and_dns();
        let channels = names
            .iter()
            .map(|&name| (name, mpsc::sync_channel(MAX_WAITING)));
        let (queues, inboxes): (BTreeMap<_, _>, Vec<_>) = channels
            .map(|(name, (queue, inbox))| ((name, queue), (name, inbox)))
            .unzip();
        let queues = &queues;

        thread::scope(|scope| {
            let names = inboxes.into_iter().map(|(name, inbox)| {
                thread::Builder::new().spawn_scoped(scope, move || self.keep(name, inbox))
            });
            let sockets = sockets.iter().map(|it| {
                thread::Builder::new().spawn_scoped(scope, move || self.listen(it, queues))
            });
            // The scope would wait for ever for those that have started.
            if let Some(error) = names.chain(sockets).find_map(Result::err) {
                say(Error::os("start a thread of the name resolver", error));
                vmpl_process::exit_child(vmpl_process::exit::FAILURE);
            }
            loop {
                thread::park();
            }
        })
    }

    fn listen<'s>(self, socket: &'s UdpSocket, queues: &BTreeMap<&str, SyncSender<Request<'s>>>) {
        let mut buffer = [0; 1024];
        loop {
            let Ok((size, from)) = socket.recv_from(&mut buffer) else {
                continue;
            };
            let Some(query) = Query::parse(&buffer[..size]) else {
                continue;
            };
            let (name, request) = (
                query.name(),
                Request {
                    query,
                    socket,
                    from,
                },
            );
            if let Some(queue) = queues.get(name.as_str()) {
                drop(queue.try_send(request));
                continue;
            }
            // First, since the program may end on the answer.
            if !self
                .settings
                .stems(&name)
                .any(|stem| queues.contains_key(stem))
            {
                self.outbox.send(&News::Refused(name));
            }
            request.answer(RCODE::NameError, &[]);
        }
    }

    /// Answers the queries for one name.
    fn keep(self, name: &str, inbox: Receiver<Request>) {
        let mut admitted = BTreeSet::new();
        let mut look_up = || {
            let found = self.look_up(name, &mut admitted);
            let validity = if found.is_ok() {
                AFTER_SUCCESS
            } else {
                AFTER_FAILURE
            };
            (found, Instant::now() + validity)
        };
        let ((mut found, mut expiry), mut has_complained) = (look_up(), false);
        self.outbox.send(&News::Tried);
        for request in inbox {
            if expiry <= Instant::now() {
                (found, expiry) = look_up();
            }
            match &found {
                Ok(addresses) => request.answer(RCODE::NoError, addresses),
                Err(error) => {
                    if !std::mem::replace(&mut has_complained, true) {
                        say(format_args!(
                            "cannot resolve {name}, which [net] lists: {error}"
                        ));
                    }
                    request.answer(RCODE::ServerFailure, &[]);
                }
            }
        }
    }

    /// An address stays admitted for good: the program may remember it for any time.
    fn look_up(self, name: &str, admitted: &mut BTreeSet<IpAddr>) -> io::Result<Vec<IpAddr>> {
        let found = (name, 0)
            .to_socket_addrs()?
            .map(|it| it.ip().to_canonical());
        // A resolver that blocks a name answers so, and Linux would take that for loopback.
        let mut found = Vec::from_iter(found.filter(|&it| real_address(it) == it));
        // The program's libc would rank them so, but the policy refuses its way of asking.
        if found.iter().any(has_route) {
            found.retain(has_route);
        }
        for &address in &found {
            if !admitted.contains(&address) {
                self.layers
                    .iter()
                    .try_for_each(|it| it.admit(self.sandbox, name, address))?;
                admitted.insert(address);
                self.outbox.send(&News::Found(name.into(), address));
            }
        }
        Ok(found)
    }
}

/// It sends nothing.
fn has_route(address: &IpAddr) -> bool {
    let any = match address {
        IpAddr::V4(_) => IpAddr::from(Ipv4Addr::UNSPECIFIED),
        IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
    };
    UdpSocket::bind((any, 0)).is_ok_and(|it| it.connect((*address, dns::PORT)).is_ok())
}

/// `/etc/nsswitch.conf` may be a foreign root's, and would have us load that root's libraries.
#[expect(unsafe_code, reason = "glibc's own switch")]
fn use_only_hosts_and_dns() {
    unsafe extern "C" {
        fn __nss_configure_lookup(
            database: *const libc::c_char,
            services: *const libc::c_char,
        ) -> libc::c_int;
    }
    // SAFETY: both are C strings, and there is no other thread yet.
    unsafe { __nss_configure_lookup(c"hosts".as_ptr(), c"files dns".as_ptr()) };
}
