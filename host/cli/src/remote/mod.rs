//! `vmpl run --on`: runs the command on a worker, and serves its files from here.

mod forget;

use std::os::fd::RawFd;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use vmpl_command::run::{Place, Run};
use vmpl_guest::Here;
use vmpl_launcher::remote::{self, Job};
use vmpl_policy::parse_duration;
use vmpl_process::exit::Exit;

use crate::enclave::keygen::OwnerKey;
use crate::enclave::visit::{USUAL_WAIT, Visit};
use crate::place::Anywhere;
use crate::trust::{Platform, Trust};

#[derive(clap::Args)]
#[group(skip)]
#[command(mut_group("platform", |group| group.requires("on")))]
pub struct AnyMachine {
    #[command(flatten)]
    local: Anywhere,

    #[command(flatten, next_help_heading = "Worker options")]
    worker: Worker,
}

#[derive(clap::Args)]
#[group(skip)]
struct Worker {
    /// Run in an enclave on this worker, and boot no guest
    ///
    /// The program's files, sockets and streams are still this machine's. --image then names the image that the
    /// worker should have been launched from [default: the installed enclave image].
    #[arg(
        long,
        value_name = "ADDR:PORT",
        requires = "key",
        conflicts_with = "staying"
    )]
    on: Option<String>,

    /// The key that the worker lists, from `vmpl enclave keygen`
    #[arg(long, value_name = "FILE", requires = "on")]
    key: Option<PathBuf>,

    /// How long to keep trying a worker that may still be booting
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, default_value = USUAL_WAIT, requires = "on")]
    wait: Duration,

    #[command(flatten)]
    platform: Platform,
}

impl Place for AnyMachine {
    fn may_have_command(&self) -> bool {
        self.worker.on.is_none() && self.local.may_have_command()
    }

    fn check(&self, keep_fds: &[RawFd]) -> Result<()> {
        match self.worker.on {
            Some(_) => Here::check_open(keep_fds),
            None => self.local.check(keep_fds),
        }
    }

    fn start(self, mut run: Run) -> Result<Exit> {
        let Some((address, key)) = self.worker.on.zip(self.worker.key) else {
            return self.local.start(run);
        };
        let options = self.local.guest;
        remote::check_options(&options, &run.sandbox)?;
        let trust = Trust::of_worker(options.image.clone(), self.worker.platform);
        let mut protected = trust.files();
        for path in &protected {
            run.destinations
                .spare("what the worker is checked against", path)?;
        }
        run.destinations.spare("the key", &key)?;
        protected.extend(run.policy_file.map(|it| it.path));
        let visit = Visit::to_worker(address, trust, self.worker.wait)?;
        run.sandbox.enclave = true;
        let job = Job {
            command: run.command,
            policy: run.policy,
            sandbox: run.sandbox,
            outputs: run.outputs,
            keep_fds: run.keep_fds,
            protected,
            key: key.clone(),
        };
        // Only the server's process reads the key, and it has forgotten it before the worker can ask for anything.
        let visit = || forget::after(|| visit.take_turn(&OwnerKey::read(&key)?));
        remote::run(&options, job, run.destinations, visit)
    }
}
