//! The files of an image, in a directory or in a tar archive.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use cap_std::fs::Dir;

use crate::archive;

/// An image has a few for each layer. With more, it is some other archive.
const MAX_MEMBERS: usize = 10_000;
pub const NO_IMAGE: &str = "it is no archive of `docker save` or of an OCI image layout; \
    if it holds a plain file system, unpack that and name the directory";

pub enum Store {
    Directory(Dir),
    Archive(File, BTreeMap<PathBuf, Member>),
}

pub enum Member {
    File {
        offset: u64,
        size: u64,
    },
    /// `docker save` stores a layer that occurs twice only once.
    Link(PathBuf),
}

/// Without `.` and `..`, and relative to the top.
fn tidy(path: &Path) -> PathBuf {
    path.components().fold(PathBuf::new(), |mut result, part| {
        match part {
            Component::Normal(name) => result.push(name),
            Component::ParentDir => drop(result.pop()),
            _ => {}
        }
        result
    })
}

impl Store {
    pub fn directory(path: &Path) -> io::Result<Self> {
        Dir::open_ambient_dir(path, cap_std::ambient_authority()).map(Self::Directory)
    }

    pub fn archive(mut file: File) -> Result<Self> {
        file.rewind()?;
        let (mut members, mut count) = (BTreeMap::new(), 0);
        let skimmed = archive::skim(&file, |entry| {
            count += 1;
            ensure!(count <= MAX_MEMBERS);
            let path = tidy(&entry.path()?);
            let member = match entry.link_name()? {
                Some(target) if entry.header().entry_type().is_symlink() => {
                    Member::Link(tidy(&path.with_file_name(&*target)))
                }
                Some(target) => Member::Link(tidy(&target)),
                None => Member::File {
                    offset: entry.raw_file_position(),
                    size: entry.size(),
                },
            };
            members.insert(path, member);
            Ok(())
        });
        match skimmed {
            Ok(()) => Ok(Self::Archive(file, members)),
            Err(error) if (1..=MAX_MEMBERS).contains(&count) => {
                bail!("the archive is damaged or cut short: {error}")
            }
            Err(_) => bail!(NO_IMAGE),
        }
    }

    pub fn has(&self, name: &str) -> bool {
        match self {
            Self::Directory(directory) => directory.is_file(name),
            Self::Archive(_, members) => members.contains_key(&tidy(name.as_ref())),
        }
    }

    /// Read one at a time.
    pub fn open(&self, name: &str) -> Result<io::Take<File>> {
        ensure!(
            self.has(name),
            "it lacks {name:?}; it may have been cut short"
        );
        let (file, members) = match self {
            Self::Directory(directory) => {
                return Ok(directory.open(name)?.into_std().take(u64::MAX));
            }
            Self::Archive(file, members) => (file, members),
        };
        let member = match &members[&tidy(name.as_ref())] {
            Member::Link(target) => members.get(target),
            file => Some(file),
        };
        let Some(&Member::File { offset, size }) = member else {
            bail!("{name:?} leads to no file in it");
        };
        let mut file = file.try_clone()?;
        let is_whole = offset.checked_add(size).context("it is damaged")? <= file.metadata()?.len();
        ensure!(is_whole, "it has been cut short, in {name:?}");
        file.seek(SeekFrom::Start(offset))?;
        Ok(file.take(size))
    }
}
