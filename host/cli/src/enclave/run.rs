//! `vmpl enclave run` and `serve`: start a bundle in a new guest, or on the spot if this is a guest already.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use vmpl_bundle::{Manifest, Sealed};
use vmpl_command::bundle::{Place, STORE};
use vmpl_command::run::Run;
use vmpl_guest::BundleHere;
use vmpl_launcher::Options;
use vmpl_launcher::options::Access;
use vmpl_process::exit::Exit;
use vmpl_wire::plan::{Bundle, Variable};

use crate::place::from_host;

/// For the program's own memory, about what a guest of the usual size leaves an enclave.
const PROGRAM: u64 = 512 << 20;
/// What the kernel needs for each clone, besides its memory and its messages.
const CLONE: u64 = 16 << 20;

#[derive(clap::Args)]
pub struct BundleAnywhere {
    /// Refused: a bundle needs a guest of its own
    #[arg(long = "guest", value_name = "NAME")]
    staying: Option<String>,

    #[command(flatten)]
    guest: Options,
}

impl BundleAnywhere {
    /// `None` outside a guest.
    fn here(&self) -> Result<Option<BundleHere>> {
        if !vmpl_device::in_snp_guest() {
            return Ok(None);
        }
        let mut rest = self.guest.clone();
        let (timeout, env) = (rest.timeout.take(), std::mem::take(&mut rest.env));
        rest.share.retain(|it| it.access != Access::ReadWrite);
        ensure!(
            rest == Options::default(),
            "this is already an SEV-SNP guest, so of the guest options only --timeout, --env and \
             --share DIR apply"
        );
        let share = self.shares();
        Ok(Some(BundleHere {
            timeout,
            share,
            env,
        }))
    }
}

impl Place for BundleAnywhere {
    fn check(&self) -> Result<()> {
        ensure!(
            self.staying.is_none(),
            "--guest cannot run a bundle, which must be the only enclave that its guest ever runs"
        );
        let guest = &self.guest;
        let foreign = [
            ("--rootfs", guest.rootfs.is_some()),
            ("--entrypoint", guest.entrypoint.is_some()),
            ("--workdir", guest.workdir.is_some()),
        ];
        if let Some((option, _)) = foreign.iter().find(|it| it.1) {
            bail!("{option} does not apply to a bundle, which brings its own files and command");
        }
        self.here().map(drop)
    }

    fn variables(&self) -> &[Variable] {
        &self.guest.env
    }

    fn passes_environment(&self) -> bool {
        vmpl_device::in_snp_guest()
    }

    fn shares(&self) -> Vec<PathBuf> {
        self.guest.share.iter().map(|it| it.path.clone()).collect()
    }

    fn start(self, run: Run, manifest: &Manifest) -> Result<Exit> {
        if let Some(here) = self.here()? {
            return here.start(run, manifest);
        }
        let needed =
            || (run.sandbox.bundle.as_ref()).map(|it| memory(manifest, stored(it, manifest)));
        let memory = run.policy.limits.memory.or_else(needed);
        from_host(None, self.guest, run, memory)
    }
}

/// How many bytes the encrypted directories have.
fn stored(bundle: &Bundle, manifest: &Manifest) -> u64 {
    let encrypted = bundle.directories.iter().take(manifest.encrypted.len());
    let stores = encrypted.filter_map(|it| Path::new(it).join(STORE).metadata().ok());
    stores.fold(0, |sum, it| sum.saturating_add(it.len()))
}

/// A program may map all trusted files. A service also loads what is `stored`, and reserves its clones.
fn memory(manifest: &Manifest, stored: u64) -> u64 {
    let reserved = manifest.sealed.map_or(0, |it| {
        let messages = u64::from(it.request) + u64::from(it.reply);
        let each = it.memory.unwrap_or(Sealed::DEFAULT_MEMORY) + messages + CLONE;
        stored.saturating_add(u64::from(it.clients) * each)
    });
    reserved.saturating_add(PROGRAM + manifest.sizes().sum::<u64>())
}
