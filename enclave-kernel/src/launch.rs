//! Makes an enclave from what the server says that it is to run.

use vmpl_bundle::Head;
use vmpl_outside::{
    Ending, Launch, MAX_LAUNCH, MAX_PAYLOAD, Receiver, Reply, Request, Sender, VERSION,
};

use crate::bundle::{self, Bundle};
use crate::outside::Link;
use crate::prelude::*;
use crate::process::Command;
use crate::sealed::Service;
use crate::{Machine, file, fs, process, sched, time, worker};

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
        let ask =
            |link: &Link| fetch(link).map_err(|_| link.lie().unwrap_or("it refused to start"));
        let mut link = Link::new(machine.clone(), sender, receiver, false);
        let mut launch = match ask(&link)? {
            Some(launch) => launch,
            None => {
                // The new link has none of what Linux may have said on the old.
                link = worker::accept(machine.clone(), link.sever())?;
                let job = ask(&link)?.filter(|it| it.bundle.is_none());
                job.ok_or("the launch is no job")?
            }
        };
        let head = launch.bundle.take().map(|it| Head::parse(&it)).transpose();
        let head = head.map_err(|_| "the bundle is malformed")?;
        if let Some(head) = &head {
            launch = bundle::launch_of(&head.manifest, launch);
        }
        let sealed = head.as_ref().and_then(|it| it.manifest.sealed);
        let clock = time::Clock::new(machine.clone(), launch.uptime, launch.date);
        let kernel = Self {
            fs: match head {
                Some(_) => fs::Namespace::for_bundle(clock.date()),
                None => fs::Namespace::new(&launch.mounts, clock.date()),
            },
            // A clone has one carrier, and its program should expect no more.
            scheduler: sched::Scheduler::new(sealed.map_or(carriers, |_| 1)),
            bundle: head.as_ref().map(|it| Bundle::new(&*machine, it)),
            service: sealed.map(|it| Service::new(it, carriers)),
            processes: process::Table::new(launch.pid),
            terminal: file::Terminal::new(launch.pid),
            policy: core::mem::take(&mut launch.policy),
            system: System {
                names: core::mem::take(&mut launch.system),
                memory: launch.memory,
                owner: (launch.uid, launch.gid),
            },
            peak_memory: Cell::new(0),
            zeros: Frame::zeroed(),
            alarms: Rc::default(),
            futexes: Default::default(),
            net: Default::default(),
            ending: Cell::new(None),
            machine,
            link,
            clock,
        };
        let service = kernel.bundle.as_ref().map(Bundle::service);
        if !kernel.link.is_remote && !kernel.machine.claim(service.as_ref()) {
            kernel.end(Ending::NotAlone);
        } else if let Err(errno) = kernel.set_up(launch, head) {
            kernel.end(Ending::NotStarted(errno));
        }
        Ok(kernel)
    }

    fn set_up(&self, launch: Launch, head: Option<Head>) -> Result {
        let thread = self.first_thread(&launch);
        let task = Task::new(self, &thread);
        // First, so that no other handle takes their numbers.
        let files = launch.streams.iter().map(|it| task.inherit(it));
        let files = files.collect::<Result<Vec<_>>>()?;
        for (stream, file) in launch.streams.iter().zip(files) {
            for &fd in &stream.descriptors {
                task.install_at(fd, file.clone(), false)?;
            }
        }
        let command = Command {
            path: launch.program,
            arguments: launch.arguments,
            environment: launch.environment,
        };
        if let Some((bundle, head)) = self.bundle.as_ref().zip(head) {
            return task.start_bundle(bundle, &head, command);
        }
        task.change_directory(&launch.directory)?;
        task.start_program(command)
    }
}

impl Task<'_> {
    pub fn start_program(&self, mut command: Command) -> Result {
        // As a shell would, give a script without `#!` to a shell.
        match self.execute_path(command.clone()) {
            Err(ENOEXEC) if self.is_text(&command.path) => {
                let script = core::mem::replace(&mut command.path, b"/bin/sh".into());
                let start = [command.path.clone(), script];
                command
                    .arguments
                    .splice(..command.arguments.len().min(1), start);
                self.execute_path(command)
            }
            result => result,
        }?;
        self.thread.wake();
        Ok(())
    }
}

/// `None` if the enclave is to be a worker's.
fn fetch(link: &Link) -> Result<Option<Launch>> {
    let mut encoded = Vec::new();
    loop {
        let request = Request::Launch { version: VERSION };
        let part = match link.exchange(request, &[], MAX_PAYLOAD, |reply, it| {
            Ok((reply, it.to_vec()))
        })? {
            (Reply::Done, part) => part,
            (Reply::Work, _) => return Ok(None),
            _ => return Err(link.misfit()),
        };
        encoded.extend(&part);
        if part.len() < MAX_PAYLOAD {
            break;
        }
        link.believe(encoded.len() <= MAX_LAUNCH, "the launch has no end")?;
    }
    let launch = postcard::from_bytes::<Launch>(&encoded).ok().filter(|it| {
        (2..process::MAX_PID).contains(&it.pid)
            && it.uptime < 1 << 61
            && it.umask <= 0o777
            && it.limits.iter().all(|(soft, hard)| soft <= hard)
            && time::is_date(it.date)
            && it.mounts.iter().all(fs::can_be_outside)
            && it
                .streams
                .iter()
                .all(|stream| fs::are_possible(&stream.attributes))
    });
    launch
        .map(Some)
        .ok_or_else(|| link.caught("the launch is malformed"))
}
