//! The guest's initial file system. It is not compressed: inflating is slow under emulation.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::Result;
use cpio::NewcBuilder;

const DIRECTORY: u32 = 0o040_000;
const REGULAR: u32 = 0o100_000;

#[derive(Default)]
pub struct Initrd {
    files: BTreeMap<PathBuf, (u32, Vec<u8>)>,
}

impl Initrd {
    pub fn add(&mut self, name: impl Into<PathBuf>, mode: u32, contents: Vec<u8>) {
        self.files.insert(name.into(), (mode, contents));
    }

    /// A `newc` archive that depends on nothing but the files' names, modes and contents.
    pub fn finish(&self) -> Result<Vec<u8>> {
        let dirs: BTreeSet<&Path> = (self.files.keys())
            .flat_map(|name| name.ancestors().skip(1))
            .filter(|dir| !dir.as_os_str().is_empty())
            .collect();
        let dirs = dirs
            .into_iter()
            .map(|dir| (dir, DIRECTORY | 0o755, &[][..]));
        let files = (self.files.iter())
            .map(|(name, (mode, contents))| (&**name, REGULAR | mode, &contents[..]));

        let mut archive = Vec::new();
        for (inode, (name, mode, contents)) in (1..).zip(dirs.chain(files)) {
            let header = NewcBuilder::new(&name.to_string_lossy())
                .ino(inode)
                .mode(mode);
            let mut writer = header.write(&mut archive, contents.len().try_into()?);
            writer.write_all(contents)?;
            writer.finish()?;
        }
        Ok(cpio::newc::trailer(archive)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn directories_come_first_and_the_order_of_adding_does_not_show() {
        let archive = |names: [&str; 2]| {
            let mut initrd = Initrd::default();
            for name in names {
                initrd.add(name, 0o755, name.into());
            }
            initrd.finish().unwrap()
        };
        let bytes = archive(["vmpl/bin/vmpl", "init"]);
        assert_eq!(bytes, archive(["init", "vmpl/bin/vmpl"]));

        let mut rest = &bytes[..];
        for expected in [
            "vmpl 40755",
            "vmpl/bin 40755",
            "init 100755",
            "vmpl/bin/vmpl 100755",
        ] {
            let reader = cpio::NewcReader::new(rest).unwrap();
            assert_eq!(
                format!("{} {:o}", reader.entry().name(), reader.entry().mode()),
                expected
            );
            rest = reader.finish().unwrap();
        }
        assert!(cpio::NewcReader::new(rest).unwrap().entry().is_trailer());
    }
}
