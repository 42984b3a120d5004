//! File operations whose errors name the file, and whose writes are never seen half done.

use std::fs::{self, Permissions};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

pub fn read(path: &Path) -> Result<Vec<u8>> {
    fs::read(path).with_context(|| format!("cannot read {}", path.display()))
}

pub fn read_text(path: &Path) -> Result<String> {
    Ok(String::from_utf8_lossy(&read(path)?).into_owned())
}

pub fn create_dir(path: &Path) -> Result<()> {
    fs::create_dir_all(path).with_context(|| format!("cannot create {}", path.display()))
}

/// Removes a file or a tree, if it is there.
pub fn remove(path: &Path) -> Result<()> {
    match if path.is_dir() {
        fs::remove_dir_all(path)
    } else {
        fs::remove_file(path)
    } {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        other => other.with_context(|| format!("cannot remove {}", path.display())),
    }
}

/// Makes `path` hold `bytes`.
///
/// An equal file keeps its time, so that make and ninja see no change. Another is replaced by
/// rename, so that running programs and other hard links keep the old contents.
pub fn write(path: &Path, bytes: impl AsRef<[u8]>) -> Result<()> {
    write_with_mode(path, bytes.as_ref(), 0o644)
}

/// As [`write`], from a file, which stays executable if it is.
pub fn copy(from: &Path, to: &Path) -> Result<()> {
    let bytes = read(from)?;
    write_with_mode(to, &bytes, plain_mode(from)?)
}

/// A file's mode without the influence of anybody's umask.
pub fn plain_mode(path: &Path) -> Result<u32> {
    let metadata = fs::metadata(path).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(if metadata.permissions().mode() & 0o100 == 0 {
        0o644
    } else {
        0o755
    })
}

fn write_with_mode(path: &Path, bytes: &[u8], mode: u32) -> Result<()> {
    if fs::read(path).is_ok_and(|old| old == bytes) && plain_mode(path)? == mode {
        return Ok(());
    }
    let replace = || -> Result<()> {
        let dir = path.parent().context("not a file name")?;
        fs::create_dir_all(dir)?;
        let mut file = tempfile::NamedTempFile::new_in(dir)?;
        file.write_all(bytes)?;
        file.as_file()
            .set_permissions(Permissions::from_mode(mode))?;
        // Closed first: a file that is open for writing cannot be executed.
        Ok(file.into_temp_path().persist(path)?)
    };
    replace().with_context(|| format!("cannot write {}", path.display()))
}

/// Every file below `dir`, relative to it and sorted. None if `dir` does not exist.
pub fn list(dir: &Path) -> Result<Vec<PathBuf>> {
    let entries = match fs::read_dir(dir) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        other => other.with_context(|| format!("cannot list {}", dir.display()))?,
    };
    let mut files = Vec::new();
    for entry in entries {
        let entry = entry?;
        let name = PathBuf::from(entry.file_name());
        if entry.file_type()?.is_dir() {
            files.extend(list(&entry.path())?.iter().map(|file| name.join(file)));
        } else {
            files.push(name);
        }
    }
    files.sort();
    Ok(files)
}

/// Makes the files below `to` that are `wanted` the same as those below `from`.
pub fn mirror(from: &Path, to: &Path, wanted: impl Fn(&Path) -> bool) -> Result<()> {
    let mut names = list(from)?;
    names.retain(|name| wanted(name));
    for stale in list(to)?
        .iter()
        .filter(|name| wanted(name) && !names.contains(name))
    {
        remove(&to.join(stale))?;
    }
    names
        .iter()
        .try_for_each(|name| copy(&from.join(name), &to.join(name)))
}

/// A digest of the inputs to a step.
#[derive(Default)]
pub struct Key(blake3::Hasher);

impl Key {
    pub fn bytes(mut self, bytes: impl AsRef<[u8]>) -> Self {
        let bytes = bytes.as_ref();
        self.0.update(&bytes.len().to_le_bytes()).update(bytes);
        self
    }

    pub fn file(self, path: &Path) -> Result<Self> {
        Ok(self.bytes(read(path)?))
    }

    /// The names and contents of the files below `dir`.
    pub fn tree(self, dir: &Path) -> Result<Self> {
        list(dir)?.iter().try_fold(self, |key, name| {
            key.bytes(name.as_os_str().as_encoded_bytes())
                .file(&dir.join(name))
        })
    }

    pub fn finish(self) -> String {
        self.0.finalize().to_hex()[..16].to_owned()
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use super::*;

    #[test]
    fn a_write_spares_an_equal_file_and_the_users_of_an_old_one() {
        let dir = tempfile::tempdir().unwrap();
        let (path, link) = (dir.path().join("file"), dir.path().join("link"));
        write(&path, "old").unwrap();
        fs::hard_link(&path, &link).unwrap();
        write(&path, "old").unwrap();
        assert_eq!(path.metadata().unwrap().nlink(), 2);
        write(&path, "new").unwrap();
        assert_eq!(
            [read_text(&path).unwrap(), read_text(&link).unwrap()],
            ["new", "old"]
        );
    }

    #[test]
    fn a_mirror_drops_stale_files_and_leaves_unwanted_ones_alone() {
        let dir = tempfile::tempdir().unwrap();
        for name in ["from/sub/a.c", "from/a.o", "to/stale.c", "to/b.o"] {
            write(&dir.path().join(name), name).unwrap();
        }
        let to = dir.path().join("to");
        mirror(&dir.path().join("from"), &to, |name| {
            name.extension().unwrap() == "c"
        })
        .unwrap();
        assert_eq!(list(&to).unwrap(), [Path::new("b.o"), Path::new("sub/a.c")]);
    }
}
