//! What the supervisor's child does to become an enclave's server.

use std::convert::Infallible;
use std::ffi::OsString;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::sync::Arc;

use vmpl_abi::device::{ENTER_CHECKED, ENTER_ON_EXEC, Ticket};
use vmpl_confine::{FileAccess, Restrictions};
use vmpl_device::Device;
use vmpl_enclave::{Conclusion, describe_process, private_exceptions};
use vmpl_error::Error;
use vmpl_outside::ring::{Reader, Writer};
use vmpl_outside::{Disclosure, Ending, Errno, Grant, Launch, Policy, Rules};
use vmpl_policy::Size;
use vmpl_process::message::say;
use vmpl_process::{exit, inherited, signals};
use vmpl_server::{Server, Supervisor};

use super::bundle::{Bundle, Herald};
use super::reports::Reporter;
use crate::program::Program;
use crate::{resources, tree};

const SERVICE_ADVICE: &str = "; a service holds all its files, and reserves `memory` for each of the \
    `clients` in [enclave.sealed]";

/// What the supervisor has prepared.
pub struct Enclave {
    /// But for its rules, which are resolved in the child, as a sandbox's are.
    policy: Policy,
    /// The paths of `deny`, for each layer.
    denied: Vec<Vec<Vec<u8>>>,
    pub memory_limit: Option<u64>,
    pub reporter: Reporter,
    pub bundle: Option<Arc<Bundle>>,
}

fn rules(layer: &Restrictions) -> Rules {
    let grant = |it: &vmpl_confine::Grant| {
        let path = it
            .resolved_by(tree::canonicalize)?
            .into_os_string()
            .into_vec();
        Some(Grant {
            made_from: it.name.as_ref().map(|name| path.len() - name.len()),
            path,
            write: it.access == FileAccess::Write,
            execute: it.access == FileAccess::Exec,
        })
    };
    Rules {
        files: layer
            .files
            .as_ref()
            .map(|grants| grants.iter().filter_map(grant).collect()),
        connect: layer.connect.clone(),
        bind: layer.bind.clone(),
        refuse_udp: layer.refuse_udp,
        denied: Vec::new(),
    }
}

/// Copies of the descriptors that an `exec` would pass on.
#[expect(unsafe_code, reason = "borrows descriptors by number")]
pub fn streams(keep: &[RawFd]) -> io::Result<Vec<(RawFd, OwnedFd)>> {
    let numbers = std::collections::BTreeSet::from_iter((0..3).chain(keep.iter().copied()));
    // SAFETY: each is open, and nothing in this process closes it.
    let open = numbers
        .into_iter()
        .filter(|&it| inherited::is_open(it))
        .map(|it| (it, unsafe { BorrowedFd::borrow_raw(it) }));
    let passed_on =
        open.filter(|it| rustix::io::fcntl_getfd(it.1).is_ok_and(|flags| flags.is_empty()));
    passed_on
        .map(|(number, fd)| Ok((number, fd.try_clone_to_owned()?)))
        .collect()
}

impl Enclave {
    pub fn new(
        policy: &vmpl_policy::Policy,
        filter: Vec<u8>,
        disclosure: Disclosure,
        reporter: Reporter,
    ) -> Self {
        let denied = |layer| {
            let ends = resources::DenyList::new(layer).into_ends();
            ends.map(|it| it.into_os_string().into_vec()).collect()
        };
        Self {
            denied: [policy]
                .into_iter()
                .chain(policy.image())
                .map(denied)
                .collect(),
            policy: Policy {
                filter,
                tasks: policy.limits.tasks,
                disclosure,
                ..Policy::default()
            },
            memory_limit: policy.limits.memory,
            reporter,
            bundle: None,
        }
    }

    /// Gives the kernel's policy its rules, with links followed now.
    pub fn resolve(&mut self, restrictions: &Restrictions) {
        self.policy.rules = restrictions.layers().map(rules).collect();
        for (rules, denied) in self.policy.rules.iter_mut().zip(&self.denied) {
            // An audit has no lists, and denies nothing.
            rules.denied = rules.files.as_ref().map_or(Vec::new(), |_| denied.clone());
        }
        self.policy.refuse_jit = restrictions.refuse_jit;
    }

    /// Puts `launch` under the policy.
    pub fn bind(&self, launch: &mut Launch) {
        launch.memory = launch.memory.min(self.memory_limit.unwrap_or(u64::MAX));
        launch.policy = self.policy.clone();
    }

    /// Returns only if the enclave never ran, having said why, with the status to exit with. It calls
    /// `started` once the enclave is about to run.
    pub fn serve(
        self,
        program: &Program,
        ticket: Ticket,
        restrictions: Restrictions,
        started: impl FnOnce(),
    ) -> u8 {
        let path = match (&self.bundle, program.path()) {
            (Some(_), _) => PathBuf::new(),
            (_, Some(path)) => path,
            _ => return program.explain(&program.why_not_found()),
        };
        let Err(error) = self.try_serve(program, path, ticket, restrictions, started);
        say(error);
        exit::FAILURE
    }

    fn try_serve(
        mut self,
        program: &Program,
        path: PathBuf,
        ticket: Ticket,
        mut restrictions: Restrictions,
        started: impl FnOnce(),
    ) -> Result<Infallible, Error> {
        let cannot = |error| Error::os("start the enclave", error);
        match &self.bundle {
            Some(bundle) => restrictions.files = Some(bundle.grants()),
            None => resources::prepare_launch(&mut restrictions, &path)?,
        }
        self.resolve(&restrictions);
        let device = Device::open()?;
        let enclave = device.open_enclave()?;
        inherited::restore(&program.keep_fds).map_err(|errno| cannot(errno.into()))?;
        let (streams, mut launch) = (
            streams(&program.keep_fds).map_err(cannot)?,
            describe_process().map_err(cannot)?,
        );

        match &self.bundle {
            Some(bundle) => {
                launch.bundle = Some(bundle.head());
                launch.environment = program.variables.iter().cloned().map(variable).collect();
            }
            None => describe_program(&mut launch, program, path, &restrictions).map_err(cannot)?,
        }
        self.bind(&mut launch);

        // First, so that all of the enclave's memory is charged to the sandbox's cgroup.
        vmpl_confine::enter(
            &device,
            ticket,
            ENTER_ON_EXEC | ENTER_CHECKED,
            &restrictions,
        )?;
        let (program, limit) = (program.clone(), self.memory_limit);
        let enclave = enclave.start().map_err(|error| match error.kind() {
            io::ErrorKind::OutOfMemory => Error::new(libc::ENOMEM, out_of_memory(limit)),
            _ => cannot(error),
        })?;
        let (receiver, sender) = (Reader::new(enclave.rings[0]), Writer::new(enclave.rings[1]));
        let (bundle, reporter) = (self.bundle, self.reporter);
        let supervisor: Box<dyn Supervisor> = match &bundle {
            Some(bundle) => Box::new(Herald::new(bundle.clone(), reporter.clone())),
            None => Box::new(reporter.clone()),
        };
        let (sender, receiver) = (Box::new(sender), Box::new(receiver));
        let mut server =
            Server::new(sender, receiver, launch, streams, supervisor).map_err(cannot)?;
        bundle.iter().for_each(|it| it.mount(&mut server));
        let entrances = bundle.as_ref().map(|it| it.entrances()).unwrap_or_default();
        started();
        vmpl_enclave::carry(enclave, server, entrances, move |conclusion| {
            if let Conclusion::Ended(ending, _) = conclusion {
                reporter.ended(ending);
            }
            conclude(&program, bundle.as_deref(), limit, conclusion)
        })
        .map_err(cannot)
    }
}

fn variable((name, value): (OsString, OsString)) -> Vec<u8> {
    [name.into_vec(), value.into_vec()].join(&b'=')
}

/// Adds what a bundle would bring itself. `path` is the program's.
fn describe_program(
    launch: &mut Launch,
    program: &Program,
    path: PathBuf,
    restrictions: &Restrictions,
) -> io::Result<()> {
    let granted = restrictions.files.iter().flatten();
    let granted = granted.map(|it| PathBuf::from(&it.path));
    launch.mounts = private_exceptions(granted.chain([".".into(), path.clone()]))?;
    name_program(launch, program, path, program.environment());
    Ok(())
}

pub fn name_program(
    launch: &mut Launch,
    program: &Program,
    path: PathBuf,
    environment: Vec<(OsString, OsString)>,
) {
    launch.environment = environment.into_iter().map(variable).collect();
    let arguments = [&program.name].into_iter().chain(&program.args);
    launch.arguments = arguments.map(|it| it.clone().into_vec()).collect();
    launch.program = path.into_os_string().into_vec();
}

fn out_of_memory(limit: Option<u64>) -> String {
    match limit {
        Some(bytes) => format!(
            "the enclave ran out of memory, with a limit of {}",
            Size(bytes)
        ),
        None => "the enclave ran out of memory; a guest gets more with --memory".into(),
    }
}

fn fail(reason: impl std::fmt::Display) -> u8 {
    say(reason);
    exit::FAILURE
}

/// Returns the status to exit with, or dies of the program's signal.
pub fn conclude(
    program: &Program,
    bundle: Option<&Bundle>,
    limit: Option<u64>,
    conclusion: Conclusion,
) -> u8 {
    let (ending, lost) = match conclusion {
        Conclusion::Ended(ending, lost) => (ending, lost),
        Conclusion::Fooled(lie) => {
            say(format_args!(
                "the enclave stopped, because the outside lied to it: {lie}"
            ));
            return exit::FAILURE;
        }
        Conclusion::Failed(reason) => return fail(reason),
    };
    lost.iter()
        .for_each(|error| say(format_args!("a write of the program's was lost: {error}")));
    let os_error = |errno: Errno| io::Error::from_raw_os_error(errno.0.into());
    match ending {
        Ending::Exited(0) if lost.is_some() => exit::FAILURE,
        Ending::Exited(status) => status,
        Ending::Signaled(signal) => {
            // Only this one makes a difference to the supervisor.
            (i32::from(signal) == libc::SIGINT).then(|| signals::suffer(libc::SIGINT));
            exit::signaled(signal.into())
        }
        Ending::NotStarted(errno) => match bundle {
            Some(bundle) => bundle.explain(&os_error(errno)),
            None => program.explain(&os_error(errno)),
        },
        Ending::NotAlone => fail(format_args!(
            "this guest has already run {}; a guest runs one bundle, once, or a worker's jobs, and no \
             other enclave, so boot another",
            bundle.map_or("a bundle or a worker", |_| "an enclave")
        )),
        Ending::NeverRead(status) => fail(format_args!(
            "the program ended with status {status} before it read stdin, so there is nothing to serve"
        )),
        Ending::NotLoaded => {
            fail("the enclave stopped, because it could not load one of its files")
        }
        Ending::Unsaved(errno) => fail(format_args!(
            "not all that the program wrote to its encrypted directories was stored: {}",
            os_error(errno)
        )),
        Ending::KilledByPolicy => exit::KILLED_BY_POLICY,
        Ending::OutOfMemory => {
            let advice = match bundle.is_some_and(Bundle::is_sealed) {
                true => SERVICE_ADVICE,
                false => "",
            };
            say(out_of_memory(limit) + advice);
            exit::signaled(libc::SIGKILL)
        }
    }
}
