//! An enclave that runs a bundle.
//!
//! Linux only carries the bundle in. The monitor vouches for its identity before anything runs, and all that
//! decides what the program does comes from it: files, arguments, variables, ids, limits and rules.

mod attestation;
mod door;
mod provision;
mod visitor;

use alloc::collections::BTreeSet;
use alloc::string::String;

use linux_raw_sys::general::*;
use vmpl_bundle::{DIRECTORY, Encrypted, Head, Manifest};
use vmpl_channel::Keys;
use vmpl_outside::{Disclosure, Ending, Launch, MAX_PATH, Notice, Policy, Report, Request, Rules};

pub use attestation::Attestation;
pub use visitor::Visitor;

use crate::fs::Location;
use crate::prelude::*;
use crate::process::Command;
use crate::signal::Signal;
use crate::{Machine, machine};

/// The program's user and group. Root could change the trusted files.
const ID: u32 = 1000;
const SYSTEM: [&str; 6] = ["Linux", "enclave", "6.12.0", "#1", "x86_64", "(none)"];
/// So much is checked before any secret is asked for. The rest is not worth a wait.
const CHECKED_EARLY: u64 = 64 << 20;
const MAX_MISSED: usize = 1024;

pub struct Bundle {
    keys: Keys,
    is_debug: bool,
    signals: u64,
    owner: Option<[u8; 32]>,
    secrets: Vec<String>,
    encrypted: Vec<Encrypted>,
    /// What starts once the secrets are in.
    waiting: RefCell<Option<Command>>,
    door: door::Door,
    /// What was last written to `/dev/attestation`.
    statement: Cell<Option<[u8; 64]>>,
    /// The paths that the operator has been told of. `None` once one could hold something private.
    missed: RefCell<Option<BTreeSet<Vec<u8>>>>,
}

/// Keeps of `offered` only what the operator may choose.
pub fn launch_of(manifest: &Manifest, offered: Launch) -> Launch {
    let passed = manifest.pass_env.iter().filter_map(|name| {
        let start = [name.as_bytes(), b"="].concat();
        let found = offered.environment.iter().find(|it| it.starts_with(&start));
        // What follows a NUL could pass for another variable.
        found.filter(|it| !it.contains(&0))
    });
    let mut limits = [(u64::MAX, u64::MAX); 16];
    limits[RLIMIT_STACK as usize].0 = 8 << 20;
    limits[RLIMIT_CORE as usize] = (0, 0);
    limits[RLIMIT_NOFILE as usize] = (1024, 1 << 19);
    let mut streams = offered.streams;
    for stream in &mut streams {
        stream.descriptors.retain(|&it| it <= 2);
        // A program that resolves /dev/stdout must not be led to a secret.
        stream.name = b"pipe:[0]".into();
    }
    let rules = &manifest.rules;
    Launch {
        program: manifest.program.clone(),
        arguments: manifest.arguments.clone(),
        environment: manifest.environment.iter().chain(passed).cloned().collect(),
        directory: DIRECTORY.into(),
        umask: 0o022,
        pid: 2,
        uid: ID,
        gid: ID,
        streams,
        limits,
        system: SYSTEM.map(Into::into),
        memory: offered.memory.min(rules.memory.unwrap_or(u64::MAX)),
        date: offered.date,
        uptime: offered.uptime,
        policy: Policy {
            filter: rules.filter.clone(),
            rules: vec![Rules {
                connect: rules.connect.clone(),
                bind: rules.bind.clone(),
                refuse_udp: rules.refuse_udp,
                ..Rules::default()
            }],
            refuse_jit: rules.refuse_jit,
            tasks: rules.tasks,
            disclosure: match manifest.is_debug {
                true => offered.policy.disclosure,
                false => Disclosure::Numbers,
            },
        },
        ..Launch::default()
    }
}

impl Bundle {
    pub fn new(machine: &dyn Machine, head: &Head) -> Self {
        let manifest = &head.manifest;
        Self {
            keys: Keys::new(machine::random(machine), head.identity.0, manifest.is_debug),
            is_debug: manifest.is_debug,
            signals: manifest.signals,
            owner: manifest.owner,
            secrets: manifest.secrets.clone(),
            encrypted: manifest.encrypted.clone(),
            waiting: RefCell::default(),
            door: door::Door::default(),
            statement: Cell::new(None),
            missed: RefCell::new(Some(BTreeSet::new())),
        }
    }

    /// What the monitor is to vouch for.
    pub fn service(&self) -> vmpl_abi::enclave::Service {
        self.keys.service()
    }

    fn awaits_secrets(&self) -> bool {
        self.waiting.borrow().is_some()
    }
}

impl Task<'_> {
    /// Sets the bundle up, and runs `command` unless that has to wait for secrets.
    pub fn start_bundle(&self, bundle: &Bundle, head: &Head, command: Command) -> Result {
        let kernel = self.kernel;
        kernel.mount_trusted(head)?;
        kernel.fs.mount_rest(&head.manifest);
        self.change_directory(DIRECTORY.as_bytes())?;
        if let Some(service) = &kernel.service {
            self.install_sealed_streams(service)?;
        }
        // Or the first file that it opens would get what it prints.
        for fd in (0..=2).filter(|&it| self.any_file(it).is_err()) {
            self.install_at(fd, self.open(AT_FDCWD, b"/dev/null", O_RDWR, 0)?, false)?;
        }
        if bundle.secrets.is_empty() {
            kernel.notify(Notice::Attested);
            return self.start_program(command);
        }
        kernel.check_small_files(CHECKED_EARLY)?;
        kernel.notify(Notice::Attested);
        bundle.waiting.replace(Some(command));
        Ok(())
    }
}

impl Kernel {
    pub(crate) fn notify(&self, notice: Notice) {
        self.link.post(Request::Report(Report::Notice(notice)));
    }

    /// The program has looked for `rest` in `directory`, where the bundle has only some of the names.
    pub(crate) fn note_missed(&self, directory: &Rc<Inode>, rest: &[u8]) {
        let path = Location::new(directory, &rest[..rest.len().min(MAX_PATH)]).path();
        if let (Some(bundle), Ok(path)) = (&self.bundle, path)
            && let Some(missed) = &mut *bundle.missed.borrow_mut()
            && missed.len() < MAX_MISSED
            && missed.insert(path.clone())
        {
            self.notify(Notice::Missed(&path));
        }
    }

    /// From here on the program may know what the operator must not, and may put that in a path.
    pub(crate) fn note_private_input(&self) {
        let bundle = self.bundle.iter().filter(|it| !it.is_debug);
        bundle.for_each(|it| drop(it.missed.take()));
    }

    /// Whether a signal from outside is for the program. With none running, it may end the enclave.
    pub(crate) fn admits(&self, signal: Signal) -> bool {
        let Some(bundle) = &self.bundle else {
            return true;
        };
        let is_listed = bundle.signals >> (signal.number() - 1) & 1 != 0;
        let is_running = !bundle.awaits_secrets() && !self.is_serving();
        if is_listed && !is_running && signal.is_fatal() {
            self.end(Ending::Signaled(signal.number() as u8));
        }
        is_listed && is_running
    }

    /// Does what a bundle has to between two syscalls.
    pub(crate) fn tend_bundle(&self) {
        if let Some(bundle) = self.bundle.as_ref().filter(|_| !self.is_clone()) {
            self.tend_door(bundle);
            self.commit_if_due();
        }
    }

    /// When there is more of that to do.
    pub(crate) fn bundle_deadline(&self) -> Option<u64> {
        let bundle = self.bundle.as_ref().filter(|_| !self.is_clone())?;
        let deadlines = [bundle.door.deadline(), self.next_commit()];
        deadlines.into_iter().flatten().min()
    }
}
