//! Makes an enclave from what the server says that it is to run.

use vmpl_outside::{Ending, Launch, MAX_LAUNCH, Receiver, Request, Sender, VERSION};

use crate::outside::Link;
use crate::prelude::*;
use crate::process::Command;
use crate::{Machine, file, fs, process, sched, time};

/// What programs are told about the machine.
pub struct System {
    pub names: [Vec<u8>; 6],
    pub memory: u64,
    /// The user and group that the server acts as.
    pub owner: (u32, u32),
}

impl Kernel {
    /// The error is the lie that the server was caught in.
    pub fn start(
        machine: Rc<dyn Machine>,
        sender: Box<dyn Sender>,
        receiver: Box<dyn Receiver>,
        carriers: usize,
    ) -> core::result::Result<Self, &'static str> {
        let link = Link::new(machine.clone(), sender, receiver);
        let launch = fetch(&link).map_err(|_| link.lie().unwrap_or("it refused to start"));
        let mut launch = launch?;
        let clock = time::Clock::new(machine.clone(), launch.uptime, launch.date);
        let kernel = Self {
            fs: fs::Namespace::new(&launch.mounts, clock.date()),
            scheduler: sched::Scheduler::new(carriers),
            processes: process::Table::new(launch.pid),
            terminal: file::Terminal::new(launch.pid),
            policy: core::mem::take(&mut launch.policy),
            system: System {
                names: core::mem::take(&mut launch.system),
                memory: launch.memory,
                owner: (launch.uid, launch.gid),
            },
            zeros: Frame::zeroed(),
            alarms: Rc::default(),
            futexes: Default::default(),
            net: Default::default(),
            ending: Cell::new(None),
            machine,
            link,
            clock,
        };
        if let Err(errno) = kernel.start_program(launch) {
            kernel.end(Ending::NotStarted(errno));
        }
        Ok(kernel)
    }

    fn start_program(&self, launch: Launch) -> Result {
        let thread = self.first_thread(&launch);
        let task = Task::new(self, &thread);
        // First, so that no other handle takes their numbers.
        let streams = launch.streams.iter().map(|it| task.inherit(it));
        for (stream, file) in launch
            .streams
            .iter()
            .zip(streams.collect::<Result<Vec<_>>>()?)
        {
            for &fd in &stream.descriptors {
                task.install_at(fd, file.clone(), false)?;
            }
        }
        task.change_directory(&launch.directory)?;
        let mut command = Command {
            path: launch.program,
            arguments: launch.arguments,
            environment: launch.environment,
        };
        // As a shell would, give a script without `#!` to a shell.
        match task.execute_path(command.clone()) {
            Err(ENOEXEC) if task.is_text(&command.path) => {
                let script = core::mem::replace(&mut command.path, b"/bin/sh".into());
                let start = [command.path.clone(), script];
                command
                    .arguments
                    .splice(..command.arguments.len().min(1), start);
                task.execute_path(command)
            }
            result => result,
        }?;
        thread.wake();
        Ok(())
    }
}

fn fetch(link: &Link) -> Result<Launch> {
    let mut encoded = Vec::new();
    loop {
        let part = link.fetch(Request::Launch { version: VERSION })?;
        if part.is_empty() {
            break;
        }
        encoded.extend(part);
        link.believe(encoded.len() <= MAX_LAUNCH, "the launch has no end")?;
    }
    let launch = postcard::from_bytes::<Launch>(&encoded).ok().filter(|it| {
        (2..process::MAX_PID).contains(&it.pid)
            && it.uptime < 1 << 62
            && it.umask <= 0o777
            && it.limits.iter().all(|(soft, hard)| soft <= hard)
            && time::is_date(it.date)
            && it.mounts.iter().all(fs::can_be_outside)
            && it
                .streams
                .iter()
                .all(|stream| fs::are_possible(&stream.attributes))
    });
    launch.ok_or_else(|| link.caught("the launch is malformed"))
}
