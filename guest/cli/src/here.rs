//! `vmpl run`, typed in a guest: this process becomes the supervisor.

use std::os::fd::RawFd;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use vmpl_command::run::{Place, Run};
use vmpl_files::repository::Repository;
use vmpl_policy::parse_duration;
use vmpl_process::exec::find_program;
use vmpl_process::exit::Exit;
use vmpl_process::inherited;
use vmpl_supervisor::{Job, Origin};

#[derive(clap::Args)]
pub struct Here {
    /// End the sandbox after this long, such as 30s or 5m, and exit with 124
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    pub timeout: Option<Duration>,

    /// Let the program change this part of the repository, such as .git
    #[arg(long, value_name = "DIR")]
    pub share: Vec<PathBuf>,
}

impl Here {
    pub const ONLY_THESE: &str = "this is already an SEV-SNP guest, so of the guest options only --timeout \
        and --share .git apply";

    pub fn check_open(keep_fds: &[RawFd]) -> Result<()> {
        match keep_fds.iter().find(|&&fd| !inherited::is_open(fd)) {
            Some(fd) => bail!("--keep-fd {fd}: that descriptor is not open"),
            None => Ok(()),
        }
    }
}

impl Place for Here {
    fn check(&self, keep_fds: &[RawFd]) -> Result<()> {
        Self::check_open(keep_fds)
    }

    fn start(self, run: Run) -> Result<Exit> {
        let mut repository = repository()?;
        for path in &self.share {
            let is_released = path.canonicalize().is_ok_and(|it| repository.release(&it));
            ensure!(is_released, Self::ONLY_THESE);
        }
        job(run, repository, self.timeout)?.run()
    }
}

/// What a program must not change of the repository that it starts in.
pub(crate) fn repository() -> Result<Repository> {
    let around = std::env::current_dir()
        .ok()
        .map(|it| Repository::around(&it));
    Ok(around.transpose()?.unwrap_or_default())
}

pub(crate) fn job(mut run: Run, repository: Repository, timeout: Option<Duration>) -> Result<Job> {
    let program = find_program(&run.command[0], std::env::var_os("PATH").as_deref());
    (run.destinations).spare_command(program.as_slice(), &run.command)?;
    let mut protected = Vec::from_iter(repository.protected);
    protected.extend(run.policy_file.map(|file| file.path));
    protected.extend_from_slice(run.destinations.paths());
    run.sandbox.time_limit = timeout;
    Ok(Job {
        command: run.command,
        policy: run.policy,
        sandbox: run.sandbox,
        outputs: run.outputs,
        sockets: None,
        keep_fds: run.keep_fds,
        protected,
        work_tree: repository.work_tree,
        origin: Origin::Guest,
    })
}
