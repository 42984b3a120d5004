//! `vmpl enclave run` and `serve`, typed in a guest: this process becomes the supervisor.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::builder::{OsStringValueParser, TypedValueParser};
use vmpl_bundle::Manifest;
use vmpl_command::bundle::Place;
use vmpl_command::run::Run;
use vmpl_handoff::attester::Sockets;
use vmpl_policy::parse_duration;
use vmpl_process::exit::Exit;
use vmpl_wire::plan::Variable;

use crate::here;

#[derive(clap::Args)]
pub struct BundleHere {
    /// End the enclave after this long, such as 30s or 5m, and exit with 124
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    pub timeout: Option<Duration>,

    /// Let the bundle's directories lie in this one, and not only in the working directory
    #[arg(long, value_name = "DIR")]
    pub share: Vec<PathBuf>,

    /// Set a variable of the bundle's pass_env [default: the caller's value]
    #[arg(long, value_name = "NAME[=VALUE]", value_parser = OsStringValueParser::new().try_map(Variable::parse))]
    pub env: Vec<Variable>,
}

impl Place for BundleHere {
    fn variables(&self) -> &[Variable] {
        &self.env
    }

    fn passes_environment(&self) -> bool {
        true
    }

    fn shares(&self) -> Vec<PathBuf> {
        self.share.clone()
    }

    fn start(self, run: Run, _: &Manifest) -> Result<Exit> {
        let mut repository = here::repository()?;
        for path in &self.share {
            let real = path.canonicalize();
            repository.release(&real.with_context(|| format!("cannot share {}", path.display()))?);
        }
        let mut job = here::job(run, repository, self.timeout)?;
        if let Some(bundle) = &job.sandbox.bundle {
            ensure!(
                bundle.listen.is_none() || rustix::process::geteuid().is_root(),
                "--listen gives each visitor evidence, which only root can get"
            );
            job.sockets = Some(Sockets::open("/proc/self/exe".as_ref(), bundle.listen)?);
            bundle.make_directories()?;
        }
        job.run()
    }
}
