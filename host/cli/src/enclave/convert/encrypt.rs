//! Copies a directory into a new store.

use std::collections::HashMap;
use std::fs::{self, File};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;
use vmpl_outside::Time;
use vmpl_store::{BLOCK, FILE, Id, MAX_NAME, MAX_SIZE, Metadata, Store};

use super::staging::Staging;
use super::{Args, CHUNK, StoreFile, explain, random, read_at, read_key};

struct Encryption<'a> {
    store: Store<StoreFile>,
    staging: &'a Staging,
    /// The files that have several names, by device and inode.
    shared: HashMap<(u64, u64), Id>,
    buffer: Vec<u8>,
}

pub fn encrypt(args: Args) -> Result<u8> {
    let Args { key_file, from, to } = args;
    let key = read_key(&key_file)?;
    let cannot_read = |path: &Path| format!("cannot read {}", path.display());
    let cannot_write = || format!("cannot write to {}", to.display());
    let root = fs::metadata(&from).with_context(|| cannot_read(&from))?;
    ensure!(root.is_dir(), "{} is not a directory", from.display());
    let staging = Staging::new(&from, &to, 0o777)?;
    let file = File::create_new(staging.path().join(FILE)).with_context(cannot_write)?;
    let store = Store::create(StoreFile(file), &key, random()?);
    let mut encryption = Encryption {
        store: store.map_err(explain).with_context(cannot_write)?,
        staging: &staging,
        shared: HashMap::new(),
        buffer: vec![0; CHUNK],
    };

    encryption.store.set_metadata(Id::ROOT, metadata(&root));
    let mut waiting = vec![(from, Id::ROOT)];
    while let Some((path, directory)) = waiting.pop() {
        for entry in fs::read_dir(&path).with_context(|| cannot_read(&path))? {
            let entry = entry.with_context(|| cannot_read(&path))?;
            let path = entry.path();
            let id = encryption.add(directory, entry.file_name().as_bytes(), &path);
            let id = id.with_context(|| format!("cannot encrypt {}", path.display()))?;
            if encryption.store.metadata(id).mode & libc::S_IFMT == libc::S_IFDIR {
                waiting.push((path, id));
            }
        }
    }
    let committed = encryption.store.commit();
    committed.map_err(explain).with_context(cannot_write)?;
    staging.finish()?;
    Ok(0)
}

fn metadata(found: &fs::Metadata) -> Metadata {
    let time = |seconds, nanoseconds: i64| Time {
        seconds,
        nanoseconds: nanoseconds.try_into().unwrap_or(0),
    };
    let has_contents = found.is_file() || found.is_symlink();
    Metadata {
        mode: found.mode(),
        size: if has_contents { found.len() } else { 0 },
        modified: time(found.mtime(), found.mtime_nsec()),
        changed: time(found.ctime(), found.ctime_nsec()),
    }
}

impl Encryption<'_> {
    fn add(&mut self, directory: Id, name: &[u8], path: &Path) -> Result<Id> {
        self.staging.heed_signals()?;
        let found = fs::symlink_metadata(path)?;
        let kind = found.file_type();
        let is_device = kind.is_block_device() || kind.is_char_device();
        ensure!(!is_device, "it is a device");
        ensure!(name.len() <= MAX_NAME, "its name has over {MAX_NAME} bytes");
        ensure!(
            found.len() <= MAX_SIZE,
            "it has over {} TiB",
            MAX_SIZE >> 40
        );

        let inode = (found.dev(), found.ino());
        let known = self.shared.get(&inode).copied();
        let id = known.unwrap_or_else(|| self.store.add(metadata(&found)));
        self.store.link(directory, name, id);
        if known.is_some() || kind.is_dir() {
            return Ok(id);
        }
        if found.nlink() > 1 {
            self.shared.insert(inode, id);
        }
        if kind.is_file() {
            self.copy(id, path, &found)?;
        } else if kind.is_symlink() {
            let mut text = fs::read_link(path)?.into_os_string().into_vec();
            let size = text.len() as u64;
            let old = self.store.metadata(id);
            self.store.set_metadata(id, Metadata { size, ..old });
            text.resize(text.len().next_multiple_of(BLOCK), 0);
            self.store.write(id, 0, &mut text).map_err(explain)?;
        }
        Ok(id)
    }

    fn copy(&mut self, id: Id, path: &Path, found: &fs::Metadata) -> Result<()> {
        // It may have become a link or a FIFO since we looked.
        let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
        let file = File::options().read(true).custom_flags(flags).open(path)?;
        let (block, mut at) = (BLOCK as u64, 0);
        while at < found.len() {
            let data = match seek(&file, SeekFrom::Data(at)) {
                Err(Errno::NXIO) => break,
                data => data?,
            };
            let end = seek(&file, SeekFrom::Hole(data))?.min(found.len());
            let end = end.next_multiple_of(block);
            for offset in (data - data % block..end).step_by(CHUNK) {
                self.staging.heed_signals()?;
                let chunk = &mut self.buffer[..CHUNK.min((end - offset) as usize)];
                let length = read_at(&file, offset, chunk)?;
                chunk[length..].fill(0);
                let written = self.store.write(id, offset / block, chunk);
                written.map_err(explain).context("cannot write the store")?;
            }
            at = end;
        }
        let version = |it: &fs::Metadata| (it.ino(), it.len(), it.mtime(), it.mtime_nsec());
        let is_same = version(&file.metadata()?) == version(found);
        ensure!(is_same, "it changed while it was read");
        Ok(())
    }
}
