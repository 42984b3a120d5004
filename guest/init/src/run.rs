//! Runs one command, and relays its streams, signals and exit status.

use std::convert::Infallible;
use std::fs::File;
use std::io::ErrorKind;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::thread;

use anyhow::{Context, Result, bail};
use vmpl_handoff::attester::Sockets;
use vmpl_process::exit;
use vmpl_wire::channels::{Channels, Target};
use vmpl_wire::plan::{Runs, System};
use vmpl_wire::streams::Streams;
use vmpl_wire::{self as wire, Sender, ToGuest, ToHost};

use crate::command::{self, Running};
use crate::layers::Layer;
use crate::leftovers::Leftovers;
use crate::{Port, cgroup, changes, kernel, ports, report, root, stdio, watchdog};

/// Takes the plan from `port`. This process must be the first of its namespace, with one thread.
pub fn serve(system: &System, layers: &[Layer], mut port: Port, host: &Sender) -> Result<()> {
    let ToGuest::Plan(plan) = wire::receive(&mut port)? else {
        bail!("the host sent no command");
    };
    let (user, is_alone) = (&system.user, system.runs == Runs::One);
    if !is_alone {
        kernel::catch_up(plan.now)?;
        kernel::refresh_shares().context("cannot refresh the shares")?;
    }
    // Root needs none at the top of the whole hierarchy.
    let needs_cgroup = plan.needs_cgroup && !(is_alone && user.uid == 0);
    let cgroup = needs_cgroup.then(|| cgroup::delegate(user)).transpose();
    let cgroup = cgroup.context("cannot delegate a cgroup")?;
    // First, or the attester would inherit the pipes.
    let bundle = (plan.confinement.as_ref()).and_then(|it| it.sandbox.bundle.as_ref());
    let sockets = bundle.map(|it| Sockets::open(wire::GUEST_VMPL.as_ref(), it.listen));
    let sockets = sockets.transpose()?;
    let (ours, theirs) =
        stdio::create(&plan, user).context("cannot create the standard streams")?;
    let leftovers = Leftovers::watch(system);

    let detach = || {
        cgroup.as_deref().map_or(Ok(()), cgroup::join)?;
        if is_alone {
            Ok(())
        } else {
            vmpl_process::set_oom_score(0)
        }
    };
    let running = match command::start(&plan, user, theirs, sockets, detach)? {
        Ok(running) => running,
        Err(errno) => return Ok(host.send(&ToHost::CannotRun(errno))?),
    };
    host.send(&ToHost::Started)?;
    let mut streams = Streams::new({
        let host = host.clone();
        move |packet| drop(host.send(&ToHost::Stream(packet)))
    });
    let (terminal, held_open) = ours.connect(&mut streams);
    let listener = Listener {
        host: host.clone(),
        streams,
        running,
        terminal,
        shares: system
            .mounts
            .iter()
            .map(|it| it.path.clone().into())
            .collect(),
    };
    thread::spawn(move || {
        let Err(error) = listener.listen(port);
        report(&listener.host, &error);
        if !is_alone {
            // Linux then kills all else in the namespace.
            vmpl_process::exit_child(0);
        }
    });

    let status = running.wait(|| host.send(&ToHost::Suspended))?;
    if plan.changes.is_some() {
        host.send(&ToHost::Changes(Vec::new()))?;
    }
    command::kill_the_rest()?;
    drop(held_open);
    root::flush();
    let victims = match is_alone {
        true => kernel::out_of_memory_kills(),
        false => cgroup::out_of_memory_kills(),
    };
    if victims > 0 {
        host.send(&ToHost::OutOfMemory(victims))?;
    }
    (leftovers.send(host)).context("cannot keep the files that the command left")?;
    if let Some(base) = &plan.changes {
        changes::send(layers, base.as_ref(), host).context("cannot keep the changes")?;
    }
    Ok(host.send(&match status.signal() {
        Some(libc::SIGINT) => ToHost::Interrupted,
        _ => ToHost::Exited(exit::of(status)),
    })?)
}

pub fn channels(host: &Sender) -> Channels {
    let host = host.clone();
    Channels::new(move |id, traffic| drop(host.send(&ToHost::Channel(id, traffic))))
}

/// Whether the error only says that the host has closed a run's channel.
pub fn is_hang_up(error: &anyhow::Error) -> bool {
    use ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
    let kind = error.downcast_ref().map(std::io::Error::kind);
    matches!(kind, Some(BrokenPipe | ConnectionReset | UnexpectedEof))
}

struct Listener {
    host: Sender,
    streams: Streams,
    running: Running,
    terminal: Option<File>,
    shares: Vec<PathBuf>,
}

impl Listener {
    fn listen(&self, mut port: Port) -> Result<Infallible> {
        let channels = channels(&self.host);
        loop {
            match wire::receive(&mut port)? {
                ToGuest::Stream(packet) => self.streams.receive(packet)?,
                ToGuest::Signal {
                    number,
                    whole_group,
                } => self.running.signal(number, whole_group),
                ToGuest::Resize(size) => {
                    if let Some(terminal) = &self.terminal {
                        stdio::resize(terminal, size)?;
                    }
                }
                // It follows a signal, so the user now waits for the command to end.
                ToGuest::Ping => {
                    self.host.send(&ToHost::Pong)?;
                    let (host, shares) = (self.host.clone(), self.shares.clone());
                    thread::spawn(move || {
                        if let Err(error) = watchdog::check(&shares) {
                            report(&host, &error);
                        }
                    });
                }
                ToGuest::Open(id, Target::Port(port)) => {
                    channels.add(id, move || ports::connect(port), ())
                }
                ToGuest::Channel(id, traffic) => channels.receive(id, traffic)?,
                ToGuest::Plan(_) | ToGuest::System(..) | ToGuest::Open(_, Target::Run) => {
                    bail!("the host sent a second command")
                }
            }
        }
    }
}
