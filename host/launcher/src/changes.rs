//! `--changes`: keeps what a command wrote to its scratch shares, which init sends as a tar archive.
//!
//! The archive is hostile. Every entry is made anew, beneath a descriptor and through no link.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{self, AtFlags, CWD, Dir, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;
use tar::EntryType;
use vmpl_files::repository::MARKS;
use vmpl_rootfs::archive;

use super::options::Access;
use super::shares::Shares;

/// Added to a name that would make a repository, whose settings the user's next git command would obey.
const SUFFIX: &str = ".vmpl";
/// What a name takes of a guest's memory, at least.
const NAME_COST: u64 = 1024;
const DIRECTORY: OFlags = OFlags::DIRECTORY.union(OFlags::CLOEXEC);

pub struct Changes {
    /// The real path.
    pub path: PathBuf,
    /// Where the names in it start.
    pub base: PathBuf,
    directory: OwnedFd,
}

impl Changes {
    /// Makes the directory, unless there is an empty one.
    pub fn claim(path: &Path, shares: &Shares) -> Result<Self> {
        let scratch = shares
            .directories
            .iter()
            .filter(|it| *it.1 == Access::Scratch);
        let scratch = Vec::from_iter(scratch.map(|(path, _)| path));
        let mut parents = scratch.iter().flat_map(|it| it.ancestors());
        let base = parents.find(|parent| scratch.iter().all(|it| it.starts_with(parent)));
        let base = base.context("--changes needs a scratch share, such as --share .:scratch")?;
        let context = || format!("cannot keep the changes in {}", path.display());
        Ok(Self {
            directory: empty_directory(path).with_context(context)?,
            path: path.canonicalize().with_context(context)?,
            base: base.into(),
        })
    }

    /// Takes no more than `limit` bytes, and makes no more names than a guest with that memory could.
    pub fn unpack(&self, source: impl Read, limit: u64) -> Result<()> {
        let (mut source, mut names) = (source.take(limit), limit / NAME_COST);
        let result = archive::for_each(&mut source, |entry| {
            let name = entry.path()?.into_owned();
            names = names.checked_sub(1).context("they are too many")?;
            let made = self.make(&name, entry, &mut names);
            made.with_context(|| super::diagnosis::quote(&name.to_string_lossy()))
        });
        ensure!(
            source.limit() > 0,
            "they are larger than the guest's memory"
        );
        result
    }

    fn make(&self, name: &Path, entry: &mut tar::Entry<impl Read>, room: &mut u64) -> Result<()> {
        let (parent, name) = self.place(name, room)?;
        // The user must be able to read it and to remove it.
        let mode = Mode::from_raw_mode(entry.header().mode()? & 0o777 | 0o600);
        let target = entry.link_name()?.map(|it| it.into_owned());
        match (entry.header().entry_type(), target) {
            (EntryType::Directory, _) => make_directory(&parent, &name, mode | Mode::XUSR)?,
            (EntryType::Regular, _) => {
                let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
                let mut file = File::from(fs::openat(parent, name, flags, mode)?);
                ensure!(
                    io::copy(entry, &mut file)? == entry.size(),
                    "it is cut short"
                );
            }
            (EntryType::Symlink, Some(target)) => fs::symlinkat(target, parent, name)?,
            (EntryType::Link, Some(target)) => {
                let (its_parent, its_name) = self.place(&target, room)?;
                fs::linkat(its_parent, its_name, parent, name, AtFlags::empty())?;
            }
            _ => bail!("it is neither a file, a link nor a directory"),
        }
        Ok(())
    }

    /// The directory that takes `path`, made if need be, and the name in it. There is `room` for so many new ones.
    fn place(&self, path: &Path, room: &mut u64) -> Result<(OwnedFd, OsString)> {
        let names = path.components().map(|component| match component {
            Component::Normal(name) => Some(harmless(name)),
            _ => None,
        });
        let mut names: Vec<_> = names.collect::<Option<_>>().context("it leads elsewhere")?;
        let last = names.pop().context("it has no name")?;
        let mut parent = self.directory.try_clone()?;
        for name in names {
            parent = match open_directory(&parent, name.as_ref()) {
                Err(error) if error.kind() == ErrorKind::NotFound => {
                    *room = room.checked_sub(1).context("they are too many")?;
                    make_directory(&parent, &name, Mode::from_raw_mode(0o777))?;
                    open_directory(&parent, name.as_ref())?
                }
                opened => opened?,
            };
        }
        Ok((parent, last))
    }
}

/// A name that has the suffix already gets it again, so that no two become one.
fn harmless(name: &OsStr) -> OsString {
    // The host's file system may ignore case.
    let lower = name.to_string_lossy().to_lowercase();
    let stem = lower.trim_end_matches(SUFFIX);
    match MARKS.iter().any(|mark| mark.eq_ignore_ascii_case(stem)) {
        true => OsString::from_iter([name, SUFFIX.as_ref()]),
        false => name.into(),
    }
}

fn make_directory(parent: impl AsFd, name: &OsStr, mode: Mode) -> io::Result<()> {
    match fs::mkdirat(parent, name, mode) {
        Ok(()) | Err(Errno::EXIST) => Ok(()),
        Err(errno) => Err(errno.into()),
    }
}

fn open_directory(start: impl AsFd, path: &Path) -> io::Result<OwnedFd> {
    match fs::openat2(
        start,
        path,
        DIRECTORY,
        Mode::empty(),
        ResolveFlags::NO_SYMLINKS,
    ) {
        Err(Errno::LOOP) => Err(io::Error::other(
            "it is reached through a symbolic link, which a confined program could have left",
        )),
        opened => Ok(opened?),
    }
}

fn empty_directory(path: &Path) -> Result<OwnedFd> {
    let directory = match (open_directory(CWD, path), path.file_name()) {
        (Err(error), Some(name)) if error.kind() == ErrorKind::NotFound => {
            let parent = open_directory(CWD, &path.with_file_name("."))?;
            make_directory(&parent, name, Mode::from_raw_mode(0o777))?;
            open_directory(&parent, name.as_ref())?
        }
        (opened, _) => opened?,
    };
    for entry in Dir::read_from(&directory)? {
        let is_own = [c".", c".."].contains(&entry?.file_name());
        ensure!(is_own, "it is not empty");
    }
    fs::accessat(&directory, ".", fs::Access::WRITE_OK, AtFlags::empty())?;
    Ok(directory)
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::{MetadataExt, symlink};

    use super::*;

    fn claim(path: &Path, scratch: &[&str]) -> Result<Changes> {
        let mut shares = Shares::default();
        let scratch = scratch.iter().map(|it| (it.into(), Access::Scratch));
        shares.directories.extend(scratch);
        Changes::claim(path, &shares)
    }

    /// The names go into the headers unchecked.
    fn archive(entries: &[(EntryType, &str, &str)]) -> Vec<u8> {
        let mut builder = tar::Builder::new(Vec::new());
        for &(kind, name, text) in entries {
            let mut header = tar::Header::new_old();
            let (data, target) = if kind.is_file() {
                (text, "")
            } else {
                ("", text)
            };
            header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
            header.set_link_name_literal(target).unwrap();
            header.set_entry_type(kind);
            header.set_mode(0o6055);
            header.set_size(data.len() as u64);
            header.set_cksum();
            builder.append(&header, data.as_bytes()).unwrap();
        }
        builder.into_inner().unwrap()
    }

    fn top() -> (tempfile::TempDir, PathBuf) {
        let guard = tempfile::tempdir().unwrap();
        let path = guard.path().canonicalize().unwrap();
        (guard, path)
    }

    #[test]
    fn the_directory_is_new_or_empty_and_behind_no_link() {
        let (_guard, top) = top();
        let base = |scratch| claim(&top.join("out"), scratch).map(|it| it.base);
        assert!(base(&[]).is_err() && !top.join("out").exists());
        assert_eq!(base(&["/a/b"]).unwrap(), Path::new("/a/b"));
        assert_eq!(base(&["/a/b/c", "/a/d"]).unwrap(), Path::new("/a"));
        symlink("out", top.join("link")).unwrap();
        for (name, reason) in [
            ("", "not empty"),
            ("link", "symbolic"),
            ("link/x", "symbolic"),
        ] {
            let error = claim(&top.join(name), &["/a"]).err().unwrap();
            assert!(format!("{error:#}").contains(reason), "{name}: {error:#}");
        }
    }

    #[test]
    fn no_repository_and_no_set_id_program_is_planted() {
        use EntryType::{Link, Regular};
        let (_guard, top) = top();
        let entries = [
            (Regular, "a/.git/HEAD", "1"),
            (Regular, "a/.git.vmpl/head", "2"),
            (Link, "twin", "a/.git/HEAD"),
        ];
        let changes = claim(&top, &["/a"]).unwrap();
        changes.unpack(&archive(&entries)[..], 9999).unwrap();
        let names = [
            "a/.git.vmpl/HEAD.vmpl",
            "a/.git.vmpl.vmpl/head.vmpl",
            "twin",
        ];
        let texts = names.map(|name| fs::read_to_string(top.join(name)).unwrap());
        assert_eq!(texts, ["1", "2", "1"]);
        assert_eq!(top.join("twin").metadata().unwrap().mode() & 0o7700, 0o600);
    }

    #[test]
    fn nothing_outside_is_written_or_linked_and_the_size_is_bounded() {
        use EntryType::{Fifo, Link, Regular, Symlink};
        let (_guard, top) = top();
        fs::write(top.join("secret"), "old").unwrap();
        let (absolute, large) = (top.join("new"), "x".repeat(9999));
        let archives: [&[_]; 9] = [
            &[(Regular, "a/b/c/d/e/f/g/h/i/j/k", "")],
            &[(Regular, "../new", "")],
            &[(Regular, absolute.to_str().unwrap(), "")],
            &[(Symlink, "up", ".."), (Regular, "up/new", "")],
            &[(Symlink, "file", "../secret"), (Regular, "file", "new")],
            &[(Link, "twin", "../secret")],
            &[(Symlink, "up", ".."), (Link, "twin", "up/secret")],
            &[(Fifo, "pipe", "")],
            &[(Regular, "large", &large)],
        ];
        for (index, entries) in archives.into_iter().enumerate() {
            let changes = claim(&top.join(index.to_string()), &["/a"]).unwrap();
            assert!(
                changes.unpack(&archive(entries)[..], 9999).is_err(),
                "{index}"
            );
        }
        assert_eq!(fs::read(top.join("secret")).unwrap(), b"old");
        assert_eq!(top.join("secret").metadata().unwrap().nlink(), 1);
        assert!(!absolute.exists());
    }
}
