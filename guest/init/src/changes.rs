//! Sends the host what the command has changed in its layers, as an OCI image's layer would have it.

use std::collections::BTreeSet;
use std::collections::hash_map::{Entry, HashMap};
use std::ffi::OsString;
use std::fs::{self, File, Metadata};
use std::io::{self, BufRead, BufReader, ErrorKind, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tar::{EntryType, Header};
use vmpl_wire::{CHUNK, Sender, ToHost};

use crate::archive::{self, Archive};
use crate::layers::Layer;

/// Before a name, it says that the entry was deleted.
const WHITEOUT: &str = ".wh.";

/// The names in the archive start at `base`. Every process of the command's must be gone.
pub fn send(layers: &[Layer], base: &Path, host: &Sender) -> Result<()> {
    let mut archive = archive::new(host, ToHost::Changes);
    let memory = rustix::system::sysinfo();
    let mut room = memory.totalram * u64::from(memory.mem_unit);
    for layer in layers {
        let [before, written, after] = layer.views();
        let mut comparison = Comparison {
            before,
            written,
            after,
            prefix: layer.path.strip_prefix(base)?,
            archive: &mut archive,
            room: &mut room,
            sent: HashMap::new(),
        };
        comparison.directory("".as_ref(), Scope::Written)?;
    }
    Ok(archive::finish(archive)?)
}

/// Which entries of a directory can differ.
#[derive(Clone, Copy, PartialEq)]
enum Scope {
    Written,
    /// It has replaced the host's, or was renamed, so the layer does not have all that differs.
    All,
    /// The host has no directory there.
    New,
}

struct Comparison<'a, 'b> {
    before: PathBuf,
    written: PathBuf,
    after: PathBuf,
    prefix: &'a Path,
    archive: &'a mut Archive<'b>,
    /// How many more bytes the host would take.
    room: &'a mut u64,
    /// The first name of each file that has several, by its inode.
    sent: HashMap<u64, PathBuf>,
}

impl Comparison<'_, '_> {
    fn directory(&mut self, path: &Path, scope: Scope) -> Result<()> {
        let views = match scope {
            Scope::Written => vec![&self.written],
            Scope::All => vec![&self.before, &self.after],
            Scope::New => vec![&self.after],
        };
        let mut names = BTreeSet::new();
        for view in views {
            for entry in fs::read_dir(view.join(path))? {
                names.insert(entry?.file_name());
            }
        }
        for path in names.into_iter().map(|name| path.join(name)) {
            let below = self.entry(&path, scope);
            if let Some(scope) = below.with_context(|| path.display().to_string())? {
                self.directory(&path, scope)?;
            }
        }
        Ok(())
    }

    /// Returns the scope within `path`, if that is a directory.
    fn entry(&mut self, path: &Path, scope: Scope) -> io::Result<Option<Scope>> {
        let (before, after) = (self.before.join(path), self.after.join(path));
        let old = match scope {
            Scope::New => None,
            _ => find(&before)?,
        };
        // Sockets and pipes hold nothing to keep.
        let new = find(&after)?.filter(|it| it.is_dir() || it.is_file() || it.is_symlink());
        let (mut name, mut header) = (self.prefix.join(path), Header::new_gnu());
        header.set_size(0);
        header.set_mode(new.as_ref().map_or(0o644, |new| new.mode() & 0o777));
        let Some(new) = new else {
            if old.is_some() {
                let own = path.file_name().unwrap_or_default();
                name.set_file_name(OsString::from_iter([WHITEOUT.as_ref(), own]));
                self.archive.append_data(&mut header, name, io::empty())?;
            }
            return Ok(None);
        };
        let is_alike = old.as_ref().is_some_and(|old| old.mode() == new.mode());
        let may_be_same = is_alike && old.as_ref().is_some_and(|old| old.len() == new.len());

        if new.is_dir() {
            if !is_alike {
                header.set_entry_type(EntryType::Directory);
                self.archive.append_data(&mut header, name, io::empty())?;
            }
            return Ok(Some(match scope {
                _ if !old.is_some_and(|old| old.is_dir()) => Scope::New,
                Scope::Written if !stands_alone(&self.written.join(path)) => Scope::Written,
                _ => Scope::All,
            }));
        }
        if new.is_symlink() {
            let target = after.read_link()?;
            if !may_be_same || before.read_link()? != target {
                header.set_entry_type(EntryType::Symlink);
                self.archive.append_link(&mut header, name, target)?;
            }
        } else if !may_be_same || !have_same_bytes(&before, &after)? {
            self.file(header, name, &after, &new)?;
        }
        Ok(None)
    }

    fn file(
        &mut self,
        mut header: Header,
        name: PathBuf,
        path: &Path,
        new: &Metadata,
    ) -> io::Result<()> {
        if new.nlink() > 1 {
            match self.sent.entry(new.ino()) {
                Entry::Occupied(first) => {
                    header.set_entry_type(EntryType::Link);
                    return self.archive.append_link(&mut header, name, first.get());
                }
                Entry::Vacant(first) => _ = first.insert(name.clone()),
            }
        }
        // A sparse file costs its maker nothing, and could take days to send.
        let too_large = || io::Error::other("the changes are larger than the guest's memory");
        *self.room = self.room.checked_sub(new.len()).ok_or_else(too_large)?;
        header.set_size(new.len());
        // The host may be changing a file that was only renamed here.
        let bytes = File::open(path)?.chain(io::repeat(0)).take(new.len());
        self.archive.append_data(&mut header, name, bytes)
    }
}

fn find(path: &Path) -> io::Result<Option<Metadata>> {
    match path.symlink_metadata() {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        found => found.map(Some),
    }
}

/// Whether a directory of the layer hides the host's of that name.
fn stands_alone(directory: &Path) -> bool {
    let has = |mark| rustix::fs::lgetxattr(directory, mark, &mut [0u8; 0]).is_ok();
    has("trusted.overlay.opaque") || has("trusted.overlay.redirect")
}

fn have_same_bytes(before: &Path, after: &Path) -> io::Result<bool> {
    let open = |path| File::open(path).map(|file| BufReader::with_capacity(CHUNK, file));
    let mut old = match open(before) {
        // The command has replaced a file that the caller may not read.
        Err(error) if error.kind() == ErrorKind::PermissionDenied => return Ok(false),
        old => old?,
    };
    let mut new = open(after)?;
    loop {
        let (ours, theirs) = (old.fill_buf()?, new.fill_buf()?);
        match ours.len().min(theirs.len()) {
            0 => return Ok(ours == theirs),
            size if ours[..size] != theirs[..size] => return Ok(false),
            size => [&mut old, &mut new]
                .into_iter()
                .for_each(|it| it.consume(size)),
        }
    }
}
