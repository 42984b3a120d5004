//! Applies an image's layers to a directory, with the whiteouts of the OCI specification.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs;
use std::io::{self, ErrorKind, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use cap_std::fs::{Dir, Permissions};
use tar::EntryType;

use crate::archive::{self, Entry};
use crate::image::Layer;
use crate::store::Store;
use crate::stream::{Hashing, decompress};
use crate::{MAX_SIZE, TOO_LARGE};

/// What a name counts towards the size, for the block that it may take and for each byte that we keep.
const NAME_COST: (u64, u64) = (4096, 64);
const WHITEOUT: &[u8] = b".wh.";
/// After that prefix: the directory hides all that lower layers have in it.
const OPAQUE: &[u8] = b".wh..opq";

struct Tree<'a> {
    path: &'a Path,
    top: Dir,
    size: u64,
    /// What the present layer has brought, with the directories on the way. Its whiteouts spare that.
    new: HashSet<PathBuf>,
}

pub fn apply_all(store: &Store, layers: &[Layer], path: &Path) -> Result<()> {
    fs::create_dir(path)?;
    fs::set_permissions(path, fs::Permissions::from_mode(0o755))?;
    let top = Dir::open_ambient_dir(path, cap_std::ambient_authority())?;
    let mut tree = Tree {
        path,
        top,
        size: 0,
        new: HashSet::new(),
    };
    for (layer, number) in layers.iter().zip(1..) {
        tree.apply(store, layer)
            .with_context(|| format!("layer {number}"))?;
    }
    Ok(())
}

impl Tree<'_> {
    fn apply(&mut self, store: &Store, layer: &Layer) -> Result<()> {
        self.new.clear();
        let mut source = Hashing::new(decompress(store.open(&layer.name)?)?.take(MAX_SIZE));
        archive::for_each(&mut source, |entry| {
            let name = entry.path()?.into_owned();
            self.add(&name, entry).with_context(|| format!("{name:?}"))
        })?;
        ensure!(
            source.finish()? == layer.digest,
            "it does not have the digest that the image gives; it is damaged"
        );
        Ok(())
    }

    fn charge(&mut self, bytes: u64) -> Result<()> {
        self.size = self.size.saturating_add(bytes);
        ensure!(self.size <= MAX_SIZE, TOO_LARGE);
        Ok(())
    }

    /// Notes that the present layer has brought `path`.
    fn bring(&mut self, path: &Path) -> Result<()> {
        for path in path.ancestors() {
            if !self.new.insert(path.into()) {
                break;
            }
            self.charge(NAME_COST.0 + NAME_COST.1 * path.as_os_str().len() as u64)?;
        }
        Ok(())
    }

    fn add(&mut self, name: &Path, entry: &mut Entry<impl Read>) -> Result<()> {
        self.charge(entry.size())?;
        ensure!(
            !name.components().any(|it| it == Component::ParentDir),
            "it leads out of the image"
        );
        let path = PathBuf::from_iter(
            name.components()
                .filter(|it| matches!(it, Component::Normal(_))),
        );
        let (Some(parent), Some(last)) = (path.parent(), path.file_name()) else {
            return Ok(());
        };
        self.bring(parent)?;
        match last.as_bytes().strip_prefix(WHITEOUT) {
            Some(OPAQUE) => return Ok(self.remove_lower(parent)?),
            Some(b"" | b"." | b"..") => bail!("it is a whiteout of no name"),
            Some(hidden) => return Ok(self.remove_lower(&parent.join(OsStr::from_bytes(hidden)))?),
            None => {}
        }
        let kind = entry.header().entry_type();
        if !(kind.is_dir() && self.top.symlink_metadata(&path).is_ok_and(|it| it.is_dir())) {
            self.remove(&path)?;
        }
        // The guest has devices of its own, and a share cannot serve a pipe.
        if matches!(kind, EntryType::Char | EntryType::Block | EntryType::Fifo) {
            return Ok(());
        }
        self.bring(&path)?;
        if let Some(first) = entry.link_name()?.filter(|_| kind.is_hard_link()) {
            // `tar` would follow a symbolic link that gets a second name.
            self.top.create_dir_all(Path::new(".").join(parent))?;
            let first = first.strip_prefix("/").unwrap_or(&first);
            return Ok(self.top.hard_link(first, &self.top, &path)?);
        }
        // The crate follows no link out of the tree, and drops set-id bits.
        ensure!(entry.unpack_in(self.path)?, "it leads out of the image");
        Ok(self.open_to_owner(&path)?)
    }

    /// The caller must be able to serve each file, to add to each directory, and to empty the cache.
    fn open_to_owner(&self, path: &Path) -> io::Result<()> {
        use cap_std::fs::PermissionsExt;
        let found = match self.top.symlink_metadata(path) {
            // It was a header for the entries that follow.
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
            found => found?,
        };
        let (mode, needed) = (
            found.permissions().mode(),
            if found.is_dir() { 0o700 } else { 0o400 },
        );
        match mode & needed == needed {
            true => Ok(()),
            false => self
                .top
                .set_permissions(path, Permissions::from_mode(mode | needed)),
        }
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        match self.top.symlink_metadata(path) {
            Ok(found) if found.is_dir() => self.top.remove_dir_all(path),
            Ok(_) => self.top.remove_file(path),
            Err(error)
                if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) =>
            {
                Ok(())
            }
            Err(error) => Err(error),
        }
    }

    /// Removes what lower layers have at `path` and beneath it.
    fn remove_lower(&self, path: &Path) -> io::Result<()> {
        let mut next = vec![path.to_owned()];
        while let Some(path) = next.pop() {
            let here = Path::new(".").join(&path);
            if !self.new.contains(&path) {
                self.remove(&path)?;
            } else if self.top.symlink_metadata(&here).is_ok_and(|it| it.is_dir()) {
                for entry in self.top.read_dir(here)? {
                    next.push(path.join(entry?.file_name()));
                }
            }
        }
        Ok(())
    }
}
