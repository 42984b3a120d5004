//! The directory in which a result is made, so that a failure or a signal leaves nothing half-made.

use std::ffi::c_int;
use std::fs::{self, File, Permissions};
use std::io::ErrorKind;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use tempfile::TempDir;
use vmpl_process::signals;

const SIGNALS: [c_int; 3] = [libc::SIGHUP, libc::SIGINT, libc::SIGTERM];

pub struct Staging {
    directory: TempDir,
    to: PathBuf,
    /// Whether `to` did not exist.
    pub is_new: bool,
}

impl Staging {
    /// `mode` is for a `to` that does not exist yet.
    pub fn new(from: &Path, to: &Path, mode: u32) -> Result<Self> {
        let cannot = || format!("cannot write to {}", to.display());
        let is_new = match fs::read_dir(to) {
            Ok(mut entries) => {
                ensure!(entries.next().is_none(), "{} is not empty", to.display());
                false
            }
            Err(error) if error.kind() == ErrorKind::NotFound && !to.is_symlink() => true,
            Err(error) => return Err(error).with_context(cannot),
        };
        // An existing directory may be a mount point, chosen to keep plaintext off the disk around it.
        let absolute = std::path::absolute(to).with_context(cannot)?;
        let place = absolute.parent().filter(|_| is_new).unwrap_or(to);
        let place = place.canonicalize().with_context(cannot)?;
        ensure!(
            !place.starts_with(from.canonicalize()?),
            "{} lies inside {}",
            to.display(),
            from.display()
        );

        signals::block(SIGNALS.into_iter().filter(|it| !signals::is_ignored(*it)));
        let directory = tempfile::Builder::new()
            .prefix(".vmpl-")
            .permissions(Permissions::from_mode(mode))
            .tempdir_in(place)
            .with_context(cannot)?;
        Ok(Self {
            directory,
            to: to.to_owned(),
            is_new,
        })
    }

    pub fn path(&self) -> &Path {
        self.directory.path()
    }

    /// If a signal has come, removes what was made, and dies of it.
    pub fn heed_signals(&self) -> Result<()> {
        if let Some(signal) = SIGNALS.into_iter().find(|it| signals::take_pending(*it)) {
            fs::remove_dir_all(self.path())?;
            signals::suffer(signal);
            bail!("interrupted");
        }
        Ok(())
    }

    /// Makes the result durable, and gives it its name.
    pub fn finish(self) -> Result<()> {
        let cannot = || format!("cannot write to {}", self.to.display());
        let directory = File::open(self.path())?;
        rustix::fs::syncfs(&directory).with_context(cannot)?;
        self.heed_signals()?;
        if self.is_new {
            fs::rename(self.path(), &self.to).with_context(cannot)?;
        } else {
            let is_alone = fs::read_dir(&self.to)?.count() == 1;
            ensure!(is_alone, "{} is no longer empty", self.to.display());
            for entry in Vec::from_iter(fs::read_dir(self.path())?) {
                let entry = entry?;
                fs::rename(entry.path(), self.to.join(entry.file_name())).with_context(cannot)?;
            }
        }
        rustix::fs::syncfs(&directory).with_context(cannot)
    }
}
