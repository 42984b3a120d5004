//! The server's process: it waits for its turn, confines itself, and serves the worker to the end.

use std::os::fd::{AsFd, AsRawFd, RawFd};

use anyhow::{Context, Result, anyhow};
use vmpl_enclave::{Signals, exceptions_among, suspend};
use vmpl_outside::{Event, Launch};
use vmpl_process::message::say;
use vmpl_process::signals::block_only;
use vmpl_remote::Serving;
use vmpl_remote::gate::Machine;
use vmpl_server::{Network, Server, View};
use vmpl_supervisor::remote::StandIn;

use super::confine::Confinement;
use super::skeleton::Skeleton;
use super::{Turn, system, terminal};
use crate::EMULATED;

pub struct Service<'a> {
    pub view: View,
    pub skeleton: &'a Skeleton,
    pub network: Box<dyn Network>,
    /// Those that `network` may hold.
    pub network_fds: Vec<RawFd>,
}

impl Service<'_> {
    /// Returns the status to exit with.
    pub fn run(self, stand_in: &StandIn, visit: impl FnOnce() -> Result<Turn>) -> Result<u8> {
        let turn = visit()?;
        let (address, is_emulated) = (turn.address.clone(), turn.is_emulated);
        let prepared = self.prepare(stand_in, turn);
        let (mut serving, signals) = prepared.context("cannot start the server")?;
        is_emulated.then(|| say(EMULATED));
        stand_in.start();

        let mut has_reached_limit = false;
        let mut check_disk = |server: &Server| {
            if server.is_over_disk() && !std::mem::replace(&mut has_reached_limit, true) {
                stand_in.reach_disk_limit();
            }
        };
        let ending = serving.run(|server, has_signals| {
            for (number, to) in has_signals.then(|| signals.pending()).into_iter().flatten() {
                server.tell(Event::Signal { number, to });
            }
            server.take_suspension().into_iter().for_each(suspend);
            check_disk(server);
        });
        check_disk(&serving.server);
        // Nobody is left to take them, and what remains may take long.
        block_only([libc::SIGPIPE, libc::SIGXFSZ]);
        let lost = serving.server.finish().err();
        match (ending, lost) {
            (Ok(ending), lost) => Ok(stand_in.conclude(ending, lost)),
            (Err(failure), None) => Err(anyhow!("the job on {address} failed: {failure}")),
            (Err(failure), Some(lost)) => Err(anyhow!(
                "the job on {address} failed: {failure}; and a write of the program's was lost: {lost}"
            )),
        }
    }

    #[expect(unsafe_code, reason = "closes the supervisor's descriptors")]
    fn prepare(mut self, stand_in: &StandIn, turn: Turn) -> Result<(Serving, Signals)> {
        self.network_fds.push(turn.stream.as_raw_fd());
        // SAFETY: the owners of the others are the supervisor's, to whose code this process never returns.
        unsafe { stand_in.close_others(self.network_fds) }?;
        let mut launch = Launch {
            pid: system::PID,
            system: system::uname(),
            ..stand_in.launch(turn.machine.memory)?
        };
        let machine = Machine {
            memory: launch.memory,
            ..turn.machine
        };
        for (path, node) in system::of(machine) {
            self.skeleton.create(&path, &node)?;
        }
        let shares = self.view.roots.iter().filter(|it| it.path == it.source);
        launch.mounts = exceptions_among(shares.map(|it| it.path.clone()));
        self.view.rules.extend_from_slice(&launch.policy.rules);
        self.view.denied_links.clone_from(&stand_in.denied_links);

        let streams = stand_in.streams()?.into_iter();
        let streams = Vec::from_iter(streams.map(|(number, fd)| (number, terminal::unblock(fd))));
        let confinement = Confinement::plan(&self.view, streams.iter().map(|it| it.1.as_fd()));
        let mut serving = Serving::new(
            turn.stream,
            turn.session,
            launch,
            streams,
            stand_in.supervisor(),
        )?;
        serving.server.show(self.view)?;
        serving.server.use_network(self.network);
        let signals = Signals::open()?;
        serving.server.also_watch(signals.as_fd())?;
        confinement.enter();
        Ok((serving, signals))
    }
}
