//! Keeps a directory equal to files that are in memory.

use std::fs::{self, DirBuilder};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

pub struct File {
    pub name: &'static str,
    pub executable: bool,
    pub bytes: &'static [u8],
}

/// The effective user id.
pub fn user() -> io::Result<u32> {
    Ok(fs::metadata("/proc/self")?.uid())
}

/// Makes the directory `name` in `cache` hold `files`, and returns its path.
///
/// Every call compares every byte, and so mends whatever was interrupted, removed or changed.
pub fn unpack(files: &[File], cache: &Path, name: &str) -> io::Result<PathBuf> {
    let dir = cache.join(name);
    let attempt = || {
        claim(cache)?;
        make_real(cache, Path::new(name))?;
        claim(&dir)?;
        let lock = fs::File::open(&dir)?;
        lock.lock()?;
        for file in files {
            make_real(&dir, Path::new(file.name).parent().unwrap_or("".as_ref()))?;
            if !file.is_in(&dir) {
                file.write(&dir)?;
            }
        }
        io::Result::Ok(())
    };
    attempt().map_err(|error| {
        io::Error::other(format!("cannot unpack into {}: {error}", cache.display()))
    })?;
    Ok(dir)
}

fn create_dir(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// Makes each part of `below` a directory in `top`, and not a link that would lead us elsewhere.
fn make_real(top: &Path, below: &Path) -> io::Result<()> {
    let mut path = top.to_owned();
    for part in below {
        path.push(part);
        if path.symlink_metadata().is_ok_and(|found| !found.is_dir()) {
            fs::remove_file(&path)?;
        }
        create_dir(&path)?;
    }
    Ok(())
}

/// Creates `dir` if need be. We will run programs from it, so it must not be another user's.
fn claim(dir: &Path) -> io::Result<()> {
    create_dir(dir)?;
    let (name, target, user) = (dir.symlink_metadata()?, dir.metadata()?, user()?);
    if name.uid() != user || target.uid() != user || target.mode() & 0o022 != 0 {
        return Err(io::Error::other("another user can change it"));
    }
    Ok(())
}

impl File {
    fn is_in(&self, dir: &Path) -> bool {
        let compare = || {
            let path = dir.join(self.name);
            let found = path.symlink_metadata()?;
            if !found.is_file()
                || found.len() != self.bytes.len() as u64
                || self.executable != (found.mode() & 0o100 != 0)
            {
                return Ok(false);
            }
            let (mut file, mut buffer) = (fs::File::open(path)?, [0; 1 << 16]);
            for wanted in self.bytes.chunks(buffer.len()) {
                let found = &mut buffer[..wanted.len()];
                file.read_exact(found)?;
                if found != wanted {
                    return Ok(false);
                }
            }
            io::Result::Ok(true)
        };
        compare().unwrap_or(false)
    }

    /// Replaces the file by rename, so that a guest that is running keeps the old one.
    fn write(&self, dir: &Path) -> io::Result<()> {
        let (path, partial) = (dir.join(self.name), dir.join(".partial"));
        let _ = fs::remove_file(&partial);
        fs::File::options()
            .write(true)
            .create_new(true)
            .mode(if self.executable { 0o755 } else { 0o644 })
            .open(&partial)?
            .write_all(self.bytes)?;
        fs::rename(partial, path)
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{PermissionsExt, symlink};
    use std::{env, process, thread};

    use super::*;

    const PROGRAM: &[File] = &[File {
        name: "bin/program",
        executable: true,
        bytes: &[7; 100_000],
    }];

    struct Cache(PathBuf);

    impl Cache {
        fn new(test: &str) -> Self {
            Self(env::temp_dir().join(format!("vmpl-test-{}-{test}", process::id())))
        }

        fn program(&self) -> io::Result<PathBuf> {
            Ok(unpack(PROGRAM, &self.0, "dist")?.join("bin/program"))
        }
    }

    impl Drop for Cache {
        fn drop(&mut self) {
            let _ = fs::remove_dir_all(&self.0);
        }
    }

    #[test]
    fn a_right_file_is_kept_and_a_wrong_one_is_mended() {
        let cache = Cache::new("mend");
        let path = cache.program().unwrap();
        let inode = path.metadata().unwrap().ino();
        assert_eq!(cache.program().unwrap().metadata().unwrap().ino(), inode);

        let mut changed = PROGRAM[0].bytes.to_vec();
        changed[99_999] = 8;
        let damages: [&dyn Fn() -> io::Result<()>; 4] = [
            &|| fs::write(&path, &changed),
            &|| fs::write(&path, [7; 100_001]),
            &|| fs::set_permissions(&path, PermissionsExt::from_mode(0o644)),
            &|| fs::rename(&path, cache.0.join("dist/.partial")),
        ];
        for damage in damages {
            damage().unwrap();
            cache.program().unwrap();
            assert!(fs::read(&path).unwrap() == PROGRAM[0].bytes);
            assert_ne!(path.metadata().unwrap().mode() & 0o100, 0);
        }
    }

    #[test]
    fn a_link_in_place_of_a_directory_is_not_followed() {
        let cache = Cache::new("link");
        let elsewhere = cache.0.join("elsewhere");
        for name in ["dist", "dist/bin"] {
            cache.program().unwrap();
            create_dir(&elsewhere).unwrap();
            fs::remove_dir_all(cache.0.join(name)).unwrap();
            symlink(&elsewhere, cache.0.join(name)).unwrap();
            assert!(cache.program().unwrap().is_file());
            assert_eq!(elsewhere.read_dir().unwrap().count(), 0);
        }
    }

    #[test]
    fn first_uses_may_overlap() {
        let cache = Cache::new("overlap");
        thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| {
                    assert!(fs::read(cache.program().unwrap()).unwrap() == PROGRAM[0].bytes)
                });
            }
        });
    }

    #[test]
    fn a_cache_that_others_can_write_is_refused() {
        let cache = Cache::new("open");
        cache.program().unwrap();
        fs::set_permissions(&cache.0, PermissionsExt::from_mode(0o770)).unwrap();
        let error = cache.program().unwrap_err().to_string();
        assert!(error.ends_with(": another user can change it"), "{error}");
    }
}
