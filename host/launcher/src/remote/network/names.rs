//! Looks up the names that `[net]` lists, once, at the launch.
//!
//! The C library's lookup has no time limit, and its caller must stay without threads. So a child does it.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, PipeWriter, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, ToSocketAddrs};
use std::thread;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use vmpl_process::message::say;
use vmpl_wire::HOSTNAME;

use super::loopback::Helper;

/// For all names together.
const PATIENCE: Duration = Duration::from_secs(5);
/// Of one name.
const MAX_ADDRESSES: usize = 8;

type Names = BTreeMap<String, BTreeSet<IpAddr>>;

/// Without `is_on`, the program can reach only itself, and no query is made.
pub fn resolve(listed: BTreeSet<&str>, is_on: bool) -> io::Result<Names> {
    let (own, others): (Vec<_>, Vec<_>) = listed.into_iter().partition(|it| own(it).is_some());
    let own = own
        .into_iter()
        .filter_map(|it| Some((it.into(), self::own(it)?)));
    let mut names = Names::from_iter(own);
    if is_on && !others.is_empty() {
        for (name, address) in ask(&others)?.lines().filter_map(|it| it.split_once(' ')) {
            let addresses = names.entry(name.into()).or_default();
            addresses.extend(address.parse::<IpAddr>());
        }
    }
    let why = match is_on {
        true => format!("no address of IPv4 was found within {PATIENCE:?}"),
        false => "the program has no network without --net".into(),
    };
    for name in others.into_iter().filter(|&it| !names.contains_key(it)) {
        say(format_args!(
            "cannot resolve {name}, which [net] lists: {why}"
        ));
    }
    Ok(names)
}

/// The program's `/etc/hosts` has the others already.
pub fn hosts(names: &Names) -> String {
    let added = names.iter().filter(|it| own(it.0).is_none());
    let lines = added.flat_map(|(name, all)| all.iter().map(move |it| format!("{it} {name}\n")));
    lines.collect()
}

fn own(name: &str) -> Option<BTreeSet<IpAddr>> {
    match name {
        "localhost" => Some([Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()].into()),
        HOSTNAME => Some([Ipv4Addr::new(127, 0, 1, 1).into()].into()),
        _ => None,
    }
}

/// Returns a line with a name and an address for each that is found in time.
fn ask(names: &[&str]) -> io::Result<String> {
    let (reader, writer) = io::pipe()?;
    let helper = Helper::fork(|| {
        thread::scope(|scope| {
            for name in names {
                let _ = thread::Builder::new().spawn_scoped(scope, || look_up(name, &writer));
            }
        });
    })?;
    drop(writer);
    let (deadline, mut text) = (Instant::now() + PATIENCE, Vec::new());
    while let Some(left) = deadline.checked_duration_since(Instant::now()) {
        let (mut buffer, left) = ([0; 4096], Timespec::try_from(left).ok());
        match poll(&mut [PollFd::new(&reader, PollFlags::IN)], left.as_ref()) {
            Ok(0) | Err(Errno::INTR) => {}
            ready => match ready.and_then(|_| rustix::io::read(&reader, &mut buffer)) {
                Ok(len @ 1..) => text.extend(&buffer[..len]),
                _ => break,
            },
        }
    }
    helper.end();
    // Half an address could be another.
    text.truncate(text.iter().rposition(|&it| it == b'\n').unwrap_or(0));
    Ok(String::from_utf8_lossy(&text).into())
}

fn look_up(name: &str, mut writer: &PipeWriter) {
    let found = (name, 0).to_socket_addrs().into_iter().flatten();
    for address in found.filter(|it| it.is_ipv4()).take(MAX_ADDRESSES) {
        // One short write is not mixed with another thread's.
        let _ = writer.write_all(format!("{name} {}\n", address.ip()).as_bytes());
    }
}
