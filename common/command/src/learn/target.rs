//! The policy file that is learned into. The program may be able to write to its directory.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};

use rustix::fs::{Access, FlockOperation, Mode, OFlags};
use vmpl_files::destinations::replace_in;

/// One more than a policy may have.
const MAX_SIZE: u64 = (1 << 20) + 1;

pub struct Target {
    /// With links resolved.
    pub directory_path: PathBuf,
    directory: File,
    name: OsString,
}

impl Target {
    /// Links are followed now, and never after the program has run.
    pub fn open(path: &Path) -> io::Result<Self> {
        let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
        let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else {
            return Err(ErrorKind::IsADirectory.into());
        };
        rustix::fs::access(parent, Access::WRITE_OK)?;
        Ok(Self {
            directory_path: fs::canonicalize(parent)?,
            directory: File::open(parent)?,
            name: name.into(),
        })
    }

    fn existing(&self) -> io::Result<Option<File>> {
        let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let file = match rustix::fs::openat(&self.directory, &self.name, flags, Mode::empty()) {
            Err(rustix::io::Errno::NOENT) => return Ok(None),
            result => File::from(result?),
        };
        match file.metadata()?.is_file() {
            true => Ok(Some(file)),
            false => Err(io::Error::other("it is not a regular file")),
        }
    }

    /// Empty if there is no file.
    pub fn read(&self) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        if let Some(file) = self.existing()? {
            file.take(MAX_SIZE).read_to_end(&mut bytes)?;
        }
        Ok(bytes)
    }

    /// Keeps other learners out until `self` is dropped, where the file system can.
    pub fn lock(&self) {
        let _ = rustix::fs::flock(&self.directory, FlockOperation::LockExclusive);
    }

    /// The file has the old text or the new, whatever happens.
    pub fn replace(&self, text: &str) -> io::Result<()> {
        let old = self.existing()?;
        replace_in(&self.directory, &self.name, old.as_ref(), text.as_bytes())
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{PermissionsExt, symlink};

    use super::*;

    #[test]
    fn the_users_link_is_followed_and_a_later_one_is_not() {
        let directory = tempfile::tempdir().unwrap();
        let [link, real, other] = ["link", "real", "other"].map(|it| directory.path().join(it));
        fs::write(&real, "old").unwrap();
        fs::set_permissions(&real, fs::Permissions::from_mode(0o600)).unwrap();
        symlink(&real, &link).unwrap();
        let target = Target::open(&link).unwrap();
        target.replace("new").unwrap();
        assert_eq!(fs::read_link(&link).unwrap(), real);
        assert_eq!(target.read().unwrap(), b"new");
        assert_eq!(real.metadata().unwrap().permissions().mode() & 0o777, 0o600);

        fs::rename(&real, &other).unwrap();
        symlink(&other, &real).unwrap();
        assert!(target.read().is_err() && target.replace("newer").is_err());
        assert_eq!(fs::read(&other).unwrap(), b"new");
        assert_eq!(fs::read_dir(&directory).unwrap().count(), 3);
    }
}
