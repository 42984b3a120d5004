//! `vmpl run`: confines the command in a new guest or one that stays, or on the spot if this is a guest already.

use std::os::fd::RawFd;
use std::time::Duration;

use anyhow::{Result, ensure};
use vmpl_command::run::{Place, Run};
use vmpl_guest::Here;
use vmpl_launcher::options::Access;
use vmpl_launcher::staying::{self, Name};
use vmpl_launcher::{Confined, Job, Options};
use vmpl_process::exit::Exit;
use vmpl_wire::plan::User;

/// How long after its time limit the guest's supervisor may take to sum up.
const GRACE: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub struct Anywhere {
    /// Run in this guest from `vmpl guest start`, and boot none
    #[arg(long = "guest", value_name = "NAME")]
    pub staying: Option<Name>,

    #[command(flatten)]
    pub guest: Options,
}

impl Anywhere {
    /// `None` outside a guest.
    fn here(&self) -> Result<Option<Here>> {
        if !vmpl_device::in_snp_guest() {
            return Ok(None);
        }
        let mut rest = self.guest.clone();
        let (timeout, shares) = (rest.timeout.take(), std::mem::take(&mut rest.share));
        let are_writable = shares.iter().all(|it| it.access == Access::ReadWrite);
        ensure!(
            rest == Options::default() && are_writable && self.staying.is_none(),
            Here::ONLY_THESE
        );
        let share = shares.into_iter().map(|it| it.path).collect();
        Ok(Some(Here { timeout, share }))
    }
}

impl Place for Anywhere {
    fn may_have_command(&self) -> bool {
        self.guest.rootfs.is_some() || self.staying.is_some()
    }

    fn check(&self, keep_fds: &[RawFd]) -> Result<()> {
        if let Some(here) = self.here()? {
            return here.check(keep_fds);
        }
        ensure!(
            keep_fds.iter().all(|&fd| fd <= 2),
            "--keep-fd cannot pass a descriptor into an emulated machine; use it under `vmpl boot`"
        );
        Ok(())
    }

    fn start(self, run: Run) -> Result<Exit> {
        match self.here()? {
            Some(here) => here.start(run),
            None => {
                let memory = run.policy.limits.memory;
                from_host(self.staying, self.guest, run, memory)
            }
        }
    }
}

/// A new guest has room for a sandbox of `memory` bytes.
pub fn from_host(
    staying: Option<Name>,
    mut guest: Options,
    mut run: Run,
    memory: Option<u64>,
) -> Result<Exit> {
    // The machine's own limit would take the summary and the end of the log with it.
    run.sandbox.time_limit = guest.timeout;
    guest.enclave = run.sandbox.enclave;
    guest.timeout = guest.timeout.map(|limit| limit.saturating_add(GRACE));

    let (path, policy) = run
        .policy_file
        .map(|it| (it.path, it.source.into()))
        .unzip();
    let job = Job {
        command: run.command,
        confined: Some(Confined {
            sandbox: run.sandbox,
            policy,
            outputs: run.outputs,
            protected: Vec::from_iter(path),
        }),
        user: User::caller()?,
        needs_cgroup: run.policy.limits.need_cgroup(),
        memory_limit: memory,
    };
    match staying {
        Some(name) => staying::run(&name, &guest, job, run.destinations),
        None => vmpl_launcher::run(&guest, job, run.destinations),
    }
}
