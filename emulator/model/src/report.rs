//! What the emulator counted, and the files that publish it.

use std::array;
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use rand_core::{OsRng, RngCore};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{AtFlags, Mode, OFlags, inotify, openat, renameat, unlinkat};
use serde::Serialize;

use crate::addr::Vmpl;
use crate::machine::Machine;

const VERSION: u32 = 1;

#[derive(Default)]
pub(crate) struct Count(AtomicU64);

impl Count {
    pub fn bump(&self) {
        self.add(1);
    }

    /// Only the owning vCPU counts, so this needs no locked instruction.
    pub fn add(&self, amount: u64) {
        self.0.store(self.get().wrapping_add(amount), Relaxed);
    }

    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

/// One vCPU's counts, on cache lines of their own.
#[derive(Default)]
#[repr(align(64))]
pub(crate) struct Tally {
    pub entries: [Count; 4],
    pub exits: [Count; 4],
    pub rmp_faults: [Count; 4],
    pub syscalls: [Count; 4],
    pub ticks: [Count; 4],
    pub tick_ns: [Count; 4],
    pub slices: [Count; 4],
    pub timer_writes: [Count; 4],
    pub rmpadjust: Count,
    pub refused_injections: [Count; 4],
}

#[derive(Debug, Serialize)]
pub struct Counters {
    pub version: u32,
    pub entries: [u64; 4],
    pub exits: [u64; 4],
    pub rmp_faults: [u64; 4],
    pub syscalls: [u64; 4],
    pub ticks: [u64; 4],
    pub tick_ns: [u64; 4],
    pub slices: [u64; 4],
    pub timer_writes: [u64; 4],
    pub granted_pages: [u64; 4],
    pub granted_peak: [u64; 4],
    pub rmpadjust: u64,
    pub refused_injections: [u64; 4],
    pub misbehaved: BTreeMap<&'static str, [u64; 4]>,
}

impl Counters {
    pub fn sample(machine: &Machine) -> Self {
        let tallies = &machine.tallies;
        let sum = |field: fn(&Tally) -> &[Count; 4]| {
            array::from_fn(|level| tallies.iter().map(|tally| field(tally)[level].get()).sum())
        };
        let census = machine.rmp.census();
        Self {
            version: VERSION,
            entries: sum(|tally| &tally.entries),
            exits: sum(|tally| &tally.exits),
            rmp_faults: sum(|tally| &tally.rmp_faults),
            syscalls: sum(|tally| &tally.syscalls),
            ticks: sum(|tally| &tally.ticks),
            tick_ns: sum(|tally| &tally.tick_ns),
            slices: sum(|tally| &tally.slices),
            timer_writes: sum(|tally| &tally.timer_writes),
            granted_pages: census.granted,
            granted_peak: census.peak,
            rmpadjust: tallies.iter().map(|tally| tally.rmpadjust.get()).sum(),
            refused_injections: sum(|tally| &tally.refused_injections),
            misbehaved: machine.host.misbehaviour.counts(),
        }
    }
}

/// Each 4 KiB page on which VMPL2 or VMPL3 has a right, as GPA and mask.
#[derive(Debug, Serialize)]
pub struct GrantMap {
    pub version: u32,
    pub vmpl2: Vec<(u64, u8)>,
    pub vmpl3: Vec<(u64, u8)>,
    /// Each validated page on which VMPL1 has no right.
    pub closed_to_vmpl1: Vec<u64>,
}

impl GrantMap {
    pub fn sample(machine: &Machine) -> Self {
        let rmp = machine.rmp.lock();
        let list = |level| {
            rmp.grants(level)
                .map(|(gpa, mask)| (gpa.0, mask.bits()))
                .collect()
        };
        Self {
            version: VERSION,
            vmpl2: list(Vmpl::ALL[2]),
            vmpl3: list(Vmpl::ALL[3]),
            closed_to_vmpl1: rmp.closed_to(Vmpl::ALL[1]).map(|gpa| gpa.0).collect(),
        }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("cannot write {}: {source}", path.display())]
pub struct PublishError {
    path: PathBuf,
    source: io::Error,
}

/// A file that is replaced whole, so that a reader never sees half of it.
///
/// It may lie in a directory that the guest can write. So the directory is opened once, before the
/// guest runs, and no link inside it is followed.
struct Output {
    path: PathBuf,
    directory: File,
    name: PathBuf,
}

impl Output {
    fn open(path: &Path) -> Result<Self, PublishError> {
        let open = || {
            // Renaming over /dev/null or a pipe would destroy it.
            let is_special = fs::metadata(path).is_ok_and(|found| !found.is_file());
            let name = path.file_name().filter(|_| !is_special);
            let name = name.ok_or_else(|| io::Error::other("not a regular file"))?;
            let directory = File::open(path.with_file_name("."))?;
            Ok(Self {
                path: path.into(),
                directory,
                name: name.into(),
            })
        };
        open().map_err(|source| PublishError {
            path: path.into(),
            source,
        })
    }

    fn replace(&self, contents: &impl Serialize) -> Result<(), PublishError> {
        let Self {
            path,
            directory,
            name,
        } = self;
        let write = || {
            let mut json = serde_json::to_vec(contents)?;
            json.push(b'\n');
            let draft = format!(".snp-{:x}", OsRng.next_u64());
            let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
            let mut file = File::from(openat(directory, &draft, flags, Mode::from(0o666))?);
            let written = file.write_all(&json);
            let replaced = written.and_then(|()| Ok(renameat(directory, &draft, directory, name)?));
            replaced.inspect_err(|_| _ = unlinkat(directory, &draft, AtFlags::empty()))
        };
        write().map_err(|source| PublishError {
            path: path.clone(),
            source,
        })
    }
}

/// The wait between two samples. A reader who cannot wait ends it by removing the counters' file.
pub struct Pause(Option<(OwnedFd, PathBuf)>);

impl Pause {
    /// Without inotify, every wait takes its full time.
    pub fn new(counters: Option<&Path>) -> Self {
        Self(counters.and_then(|path| {
            let flags = inotify::CreateFlags::CLOEXEC | inotify::CreateFlags::NONBLOCK;
            let events = inotify::init(flags).ok()?;
            let directory = path.with_file_name(".");
            inotify::add_watch(&events, directory, inotify::WatchFlags::DELETE).ok()?;
            Some((events, path.into()))
        }))
    }

    /// Returns after `limit`, or once the file has been removed.
    pub fn wait(&self, limit: Duration) {
        let deadline = Instant::now() + limit;
        let left = || deadline.saturating_duration_since(Instant::now());
        while let Some((events, path)) = &self.0
            && let Ok(timeout) = Timespec::try_from(left())
            && !left().is_zero()
            && poll(&mut [PollFd::new(events, PollFlags::IN)], Some(&timeout)) == Ok(1)
            && rustix::io::read(events, &mut [0; 4096]).is_ok()
        {
            if !path.exists() {
                return;
            }
        }
        thread::sleep(left());
    }
}

/// Keeps the files that the configuration names up to date.
pub struct Publisher {
    machine: Arc<Machine>,
    counters: Option<Output>,
    grant_map: Option<Output>,
    /// The state of the RMP that the grant map shows; walking it again would be wasted.
    mapped: Option<u64>,
}

impl Publisher {
    pub fn new(machine: Arc<Machine>) -> Result<Self, PublishError> {
        let open = |path: &Option<PathBuf>| path.as_deref().map(Output::open).transpose();
        let (counters, grant_map) = (
            open(&machine.config.counters)?,
            open(&machine.config.grant_map)?,
        );
        Ok(Self {
            machine,
            counters,
            grant_map,
            mapped: None,
        })
    }

    pub fn publish(&mut self) -> Result<(), PublishError> {
        let generation = Some(self.machine.rmp.census().generation);
        if let Some(output) = self
            .grant_map
            .as_ref()
            .filter(|_| self.mapped != generation)
        {
            output.replace(&GrantMap::sample(&self.machine))?;
            self.mapped = generation;
        }
        self.counters
            .iter()
            .try_for_each(|output| output.replace(&Counters::sample(&self.machine)))
    }
}
