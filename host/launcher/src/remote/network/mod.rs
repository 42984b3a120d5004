//! The network of `vmpl run --on`: that of a guest, made of this machine's sockets.
//!
//! Three processes share the work. A helper makes the sockets of the program's own [loopback](loopback). The
//! server's asks a [judge](judge) about every address that the worker names. The supervisor's carries
//! [published ports](visitors), and gives the closing advice.

mod judge;
mod loopback;
mod names;
mod visitors;

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, PipeReader, Read};
use std::net::IpAddr;

use anyhow::{Context, Result, bail};
use rustix::pipe::{PipeFlags, pipe_with};
use vmpl_policy::Policy;
use vmpl_server::Network;

use self::judge::{Judge, Way};
use self::loopback::{Helper, Source};
use self::visitors::Visitors;
use crate::Options;
use crate::publish::Listeners;

/// More than all the advice takes. The server that writes it may have been taken over.
const MAX_ADVICE_BYTES: u64 = 1024;

pub struct Started {
    /// For the server's process, which should drop [`Self::kept`].
    ///
    /// It opens no file. It needs `socket` for `AF_INET` and `AF_INET6`, with TCP, UDP or UDP-Lite; `bind`,
    /// `listen`, `accept4`, `connect`, `shutdown`, `getsockname`, `getpeername`, `getsockopt`, `setsockopt`,
    /// `sendto`, `sendmsg`, `recvmsg` and `epoll_ctl`; and `read` and `write` on what it has open: stderr, a
    /// pipe and a routing socket. Landlock must leave TCP's ports alone.
    pub network: Box<dyn Network>,
    /// Lines to add to `/etc/hosts`.
    pub hosts: String,
    /// What the names in `[net]` have led to.
    pub names: BTreeMap<String, BTreeSet<IpAddr>>,
    /// No DNS query leaves. With no `dns` in `nsswitch.conf`, any other name then does not exist.
    pub resolves_only_listed: bool,
    /// For the supervisor's process, which should drop [`Self::network`].
    pub kept: Kept,
}

/// To drop it ends nothing in another process.
pub struct Kept {
    helper: Option<Helper>,
    waiting: Option<(Listeners, Source)>,
    visitors: Option<Visitors>,
    advice: PipeReader,
}

/// This process must never have had a second thread. It gets a child, which [`Kept::finish`] reaps.
pub fn start(options: &Options, policy: &Policy, is_enforced: bool) -> Result<Started> {
    let listeners = Listeners::bind(&options.publish)?;
    let layers = policy
        .image()
        .into_iter()
        .chain(is_enforced.then_some(policy));
    let layers = Vec::from_iter(layers.filter_map(|it| it.net.clone()));
    let listed = policy.image().into_iter().chain([policy]);
    let listed = listed.flat_map(|it| &it.net).flat_map(|it| it.names());
    let is_on = options.network.is_on();
    let names = names::resolve(listed.collect(), is_on).context("cannot resolve [net]'s names")?;

    let (helper, inside, waiting) = match loopback::start(is_on) {
        Ok((helper, [ours, theirs])) => (Some(helper), Ok(theirs), Some((listeners, ours))),
        Err(error) if listeners.is_empty() => (None, Err(error), None),
        Err(error) => bail!("cannot publish a port: {}", judge::no_loopback(&error)),
    };
    let (advice, adviser) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
    let way = is_on.then(|| Way::open(&options.network, adviser.into()));
    let judge = Judge::new(inside, way.transpose()?, layers, names.clone());
    Ok(Started {
        hosts: names::hosts(&names),
        names,
        resolves_only_listed: judge.resolves_only_listed(),
        network: Box::new(judge),
        kept: Kept {
            helper,
            waiting: waiting.filter(|it| !it.0.is_empty()),
            visitors: None,
            advice: advice.into(),
        },
    })
}

impl Kept {
    /// Lets in the peers of `--publish`, who have waited so far. For that it starts threads, so it comes
    /// after the last fork, when the program is about to start.
    pub fn publish(&mut self) {
        if let Some((listeners, source)) = self.waiting.take() {
            self.visitors = Some(Visitors::serve(listeners, source));
        }
    }

    /// Once the server has closed its sockets: lets peers take what the program has sent, and ends the
    /// helper. Returns lines for the user about what was refused, for `say`.
    pub fn finish(self) -> Vec<String> {
        self.visitors.inspect(Visitors::drain);
        self.helper.into_iter().for_each(Helper::end);
        let mut advice = Vec::new();
        // It ends with EAGAIN if the server is still there.
        let _: io::Result<_> = self.advice.take(MAX_ADVICE_BYTES).read_to_end(&mut advice);
        let advice = String::from_utf8_lossy(&advice);
        advice.lines().map(Into::into).collect()
    }
}
