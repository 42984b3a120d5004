//! What the server of a worker's enclave needs to stand in for the program.

use std::collections::BTreeSet;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::path::PathBuf;

use anyhow::{Result, ensure};
use rustix::process::{self, Pid, Signal};
use vmpl_enclave::{Conclusion, describe_process};
use vmpl_outside::{Ending, Launch};
use vmpl_policy::Policy;
use vmpl_process::inherited;
use vmpl_process::message::say;
use vmpl_server::Supervisor;
use vmpl_wire::plan::Mode;

use crate::descriptors;
use crate::enclave::{self, Enclave, Milestone};
use crate::job::notice_of;
use crate::program::Program;
use crate::resources::DenyList;

/// Until [`Self::launch`], a signal does to its process what it does to any.
pub struct StandIn {
    enclave: Enclave,
    program: Program,
    path: PathBuf,
    notice: Option<&'static str>,
    /// Those on the way to what the launch's rules deny.
    pub denied_links: BTreeSet<PathBuf>,
}

impl StandIn {
    pub(super) fn new(
        supervisor: Pid,
        enclave: Enclave,
        program: Program,
        path: PathBuf,
        policy: &Policy,
        mode: Mode,
    ) -> Result<Self> {
        process::set_parent_process_death_signal(Some(Signal::KILL))?;
        ensure!(
            process::getppid() == Some(supervisor),
            "the supervisor has ended"
        );
        inherited::restore(&program.keep_fds)?;
        let denied = (mode == Mode::Enforce).then(|| DenyList::new(policy));
        Ok(Self {
            enclave,
            program,
            path,
            notice: notice_of(mode),
            denied_links: denied.into_iter().flat_map(DenyList::into_links).collect(),
        })
    }

    /// Copies of the descriptors that the program inherits.
    pub fn streams(&self) -> io::Result<Vec<(RawFd, OwnedFd)>> {
        enclave::streams(&self.program.keep_fds)
    }

    /// Closes every descriptor from 3 up but the program's, the way to the supervisor, and `keep`.
    ///
    /// # Safety
    ///
    /// No owner of another may use or drop it afterwards.
    #[expect(unsafe_code, reason = "closes descriptors by number")]
    pub unsafe fn close_others(&self, mut keep: Vec<RawFd>) -> io::Result<()> {
        keep.extend(&self.program.keep_fds);
        keep.push(self.enclave.reporter.as_fd().as_raw_fd());
        // SAFETY: the caller's promise. What the supervisor had opened is never dropped in this process.
        unsafe { descriptors::close_others(keep) }
    }

    /// For a worker with so many bytes of `memory`. Its `pid`, `system` and `mounts` are left to the caller.
    pub fn launch(&self, memory: u64) -> io::Result<Launch> {
        let mut launch = Launch {
            memory,
            pid: 0,
            system: Default::default(),
            ..describe_process()?
        };
        let (program, path) = (&self.program, self.path.clone());
        enclave::name_program(&mut launch, program, path, program.variables.clone());
        self.enclave.bind(&mut launch);
        Ok(launch)
    }

    pub fn supervisor(&self) -> Box<dyn Supervisor> {
        Box::new(self.enclave.reporter.clone())
    }

    /// From here on the time counts, and the last run's outputs are replaced.
    pub fn start(&self) {
        self.notice.into_iter().for_each(say);
        self.enclave.reporter.reached(Milestone::Start);
    }

    /// Has the supervisor end the run.
    pub fn reach_disk_limit(&self) {
        self.enclave.reporter.reached(Milestone::DiskLimit);
    }

    /// Returns the status to exit with, or dies of the program's signal. `lost` is the error of a write.
    pub fn conclude(&self, ending: Ending, lost: Option<io::Error>) -> u8 {
        let conclusion = match ending {
            Ending::Exited(_)
            | Ending::Signaled(1..=64)
            | Ending::NotStarted(_)
            | Ending::KilledByPolicy
            | Ending::OutOfMemory => {
                self.enclave.reporter.ended(ending);
                Conclusion::Ended(ending, lost)
            }
            _ => Conclusion::Failed(format!(
                "the worker broke the protocol: no job ends with {ending:?}"
            )),
        };
        enclave::conclude(&self.program, None, self.enclave.memory_limit, conclusion)
    }
}
