//! Copies a store out into a new directory.
//!
//! The store may be hostile. Its names are single components, every node is created exclusively, and we
//! descend only into directories that we have made, in one that nobody else can enter. So no link is
//! ever followed.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::{self, DirBuilder, File, Permissions, TryLockError};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{AtFlags, CWD, FileType, Mode, Timespec, Timestamps, mknodat, utimensat};
use vmpl_process::message::say;
use vmpl_store::{BLOCK, Error, FILE, Id, Metadata, Store};

use super::staging::Staging;
use super::{Args, CHUNK, DecryptArgs, StoreFile, explain, random, read_key};

struct Decryption<'a> {
    store: Store<StoreFile>,
    staging: &'a Staging,
    /// Where each node other than a directory has been made.
    made: HashMap<Id, PathBuf>,
    /// How many more blocks there can be. A forged index could use each many times, to fill the disk.
    blocks_left: u64,
    buffer: Vec<u8>,
}

pub fn decrypt(args: DecryptArgs) -> Result<u8> {
    let Args { key_file, from, to } = args.convert;
    let mut store = open(&from, &key_file)?;
    let staging = Staging::new(&from, &to, 0o700)?;
    let mut decryption = Decryption {
        blocks_left: store.disk().0.metadata()?.len() / BLOCK as u64,
        store,
        staging: &staging,
        made: HashMap::new(),
        buffer: vec![0; CHUNK],
    };

    // Parents come before their children.
    let mut directories = vec![(PathBuf::new(), Id::ROOT)];
    let (mut done, mut damaged) = (0, 0);
    while let Some((directory, id)) = directories.get(done) {
        let entries = decryption.store.entries(*id);
        let entries = entries.map(|(name, id)| (directory.join(OsStr::from_bytes(name)), id));
        for (name, id) in Vec::from_iter(entries) {
            let path = staging.path().join(&name);
            match decryption.make(id, &path) {
                Ok(FileType::Directory) => directories.push((name, id)),
                Ok(_) => {}
                Err(error) if error.downcast_ref() == Some(&Error::Damaged) => {
                    say(format!("{} is damaged", name.display()));
                    damaged += 1;
                }
                Err(error) => bail!("cannot decrypt {}: {error:#}", name.display()),
            }
        }
        done += 1;
    }
    let (from, store) = (from.display(), decryption.store);
    ensure!(
        damaged == 0 || args.salvage,
        "{from} has damaged files, so nothing was written; --salvage writes the others"
    );

    // Last, since a directory without write permission can be neither moved nor cleared away.
    let keeps_own = usize::from(!staging.is_new);
    staging.finish()?;
    for (name, id) in directories[keeps_own..].iter().rev() {
        let path = to.join(name);
        set_metadata(&path, store.metadata(*id))
            .with_context(|| format!("cannot set the mode and time of {}", path.display()))?;
    }
    ensure!(damaged == 0, "{} lacks the damaged files", to.display());
    Ok(0)
}

fn open(from: &Path, key_file: &Path) -> Result<Store<StoreFile>> {
    let key = read_key(key_file)?;
    let path = from.join(FILE);
    let (from, name) = (from.display(), path.display());
    // A FIFO must not keep us waiting.
    let file = (File::options().read(true).custom_flags(libc::O_NONBLOCK)).open(&path);
    let file = file.with_context(|| format!("cannot read {name}"))?;
    ensure!(file.metadata()?.is_file(), "{name} is not a regular file");
    match file.try_lock_shared() {
        Ok(()) => {}
        Err(TryLockError::WouldBlock) => bail!("{from} is in use; stop its enclave first"),
        Err(TryLockError::Error(error)) => bail!("cannot lock {name}: {error}"),
    }
    match Store::open(StoreFile(file), &key, random()?) {
        Err(Error::WrongKey) => bail!(
            "{} is not the key of {from}; every byte counts, even a final newline",
            key_file.display()
        ),
        store => (store.map_err(explain)).with_context(|| format!("cannot decrypt {from}")),
    }
}

fn set_metadata(path: &Path, metadata: Metadata) -> Result<()> {
    let time = |tv_sec, tv_nsec| Timespec { tv_sec, tv_nsec };
    let modified = metadata.modified;
    let times = Timestamps {
        last_access: time(0, rustix::fs::UTIME_OMIT),
        last_modification: time(modified.seconds, modified.nanoseconds.into()),
    };
    utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW)?;
    if FileType::from_raw_mode(metadata.mode) != FileType::Symlink {
        let mode = metadata.mode & 0o7777 & !(libc::S_ISUID | libc::S_ISGID);
        fs::set_permissions(path, Permissions::from_mode(mode))?;
    }
    Ok(())
}

impl Decryption<'_> {
    fn make(&mut self, id: Id, path: &Path) -> Result<FileType> {
        self.staging.heed_signals()?;
        let metadata = self.store.metadata(id);
        let kind = FileType::from_raw_mode(metadata.mode);
        if let Some(first) = self.made.get(&id) {
            fs::hard_link(first, path)?;
            return Ok(kind);
        }
        match kind {
            FileType::Directory => {
                DirBuilder::new().mode(0o700).create(path)?;
                return Ok(kind);
            }
            FileType::RegularFile => {
                let file = File::create_new(path)?;
                let copied = self.copy(id, metadata.size, &file);
                if copied.is_err() {
                    fs::remove_file(path)?;
                }
                copied?;
            }
            FileType::Symlink => {
                let block = &mut self.buffer[..BLOCK];
                self.store.read(id, 0, block).map_err(explain)?;
                let text = block[..BLOCK - 1].get(..metadata.size as usize);
                let text = text.filter(|it| !it.is_empty() && !it.contains(&0));
                symlink(OsStr::from_bytes(text.ok_or(Error::Damaged)?), path)?;
            }
            // The store admits no devices.
            _ => mknodat(CWD, path, kind, Mode::empty(), 0)?,
        }
        set_metadata(path, metadata)?;
        self.made.insert(id, path.to_owned());
        Ok(kind)
    }

    fn copy(&mut self, id: Id, size: u64, file: &File) -> Result<()> {
        let (block, mut next) = (BLOCK as u64, 0);
        while let Some(run) = self.store.next_data(id, next).map_err(explain)?
            && run.start * block < size
        {
            self.staging.heed_signals()?;
            let count = (run.end - run.start).min(CHUNK as u64 / block);
            let chunk = &mut self.buffer[..count as usize * BLOCK];
            self.store.read(id, run.start, chunk).map_err(explain)?;
            self.blocks_left = self.blocks_left.checked_sub(count).ok_or(Error::Damaged)?;
            let length = chunk.len().min((size - run.start * block) as usize);
            file.write_all_at(&chunk[..length], run.start * block)?;
            next = run.start + count;
        }
        Ok(file.set_len(size)?)
    }
}
