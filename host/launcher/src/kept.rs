//! Keeps the files that a command left in the guest's memory, which init sends as a tar archive.

use std::io::{self, PipeReader, PipeWriter, Read};
use std::path::{Path, PathBuf};
use std::thread::{self, JoinHandle};
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use vmpl_rootfs::archive;

/// Unpacks an archive in the background.
pub struct Keeper<T>(JoinHandle<Result<T>>);

impl<T: Send + 'static> Keeper<T> {
    pub fn start(
        unpack: impl FnOnce(PipeReader) -> Result<T> + Send + 'static,
    ) -> io::Result<(Self, PipeWriter)> {
        let (reader, writer) = io::pipe()?;
        Ok((Self(thread::spawn(|| unpack(reader))), writer))
    }

    /// Waits until the writer is gone.
    pub fn finish(self) -> Result<T> {
        self.0.join().expect("unpacking does not panic")
    }
}

/// Takes no more than `limit` bytes. Says where the files are, if there were any.
pub fn keep(archive: impl Read, limit: u64) -> Result<Option<String>> {
    unpack(archive, limit, &places())
}

/// The second is for a user without a home.
fn places() -> Vec<PathBuf> {
    let own = state_directory().map(|state| state.join("vmpl/kept"));
    Vec::from_iter(own.into_iter().chain([std::env::temp_dir()]))
}

/// Moves the entries with these `names` out of `root`, which is among the temporary files. Nothing is copied,
/// so they stay among those if the usual place is on another file system.
pub fn keep_entries(root: &Path, names: &[PathBuf]) -> Result<Option<String>> {
    let Some((first, others)) = names.split_first() else {
        return Ok(None);
    };
    let move_to = |directory: &Path, name: &PathBuf| {
        let place = directory.join(name);
        std::fs::create_dir_all(place.parent().unwrap_or(directory))?;
        std::fs::rename(root.join(name), place)
    };
    let attempt = |place: PathBuf| {
        let directory = new_directory(&[place])?;
        let moved = move_to(&directory, first);
        moved.inspect_err(|_| drop(std::fs::remove_dir_all(&directory)))?;
        io::Result::Ok(directory)
    };
    let none = Err(io::ErrorKind::NotFound.into());
    let directory = (places().into_iter()).fold(none, |made, it| made.or_else(|_| attempt(it)))?;
    let moved = others.iter().try_for_each(|it| move_to(&directory, it));
    moved.with_context(|| format!("{} has only some", directory.display()))?;
    Ok(Some(describe(
        first,
        others.len(),
        "outside the shares",
        &directory,
    )))
}

pub fn state_directory() -> Option<PathBuf> {
    let state = std::env::var_os("XDG_STATE_HOME").map(PathBuf::from);
    let state = state.filter(|path| path.is_absolute());
    state.or_else(|| Some(std::env::home_dir()?.join(".local/state")))
}

/// Only its owner may enter it.
fn new_directory(places: &[PathBuf]) -> io::Result<PathBuf> {
    let time = humantime::format_rfc3339_seconds(SystemTime::now());
    let prefix = format!("vmpl-{time}-").replace(':', "");
    let attempt = |place: &Path| {
        std::fs::create_dir_all(place)?;
        let mut builder = tempfile::Builder::new();
        builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o700));
        Ok(builder.prefix(&prefix).tempdir_in(place)?.keep())
    };
    let first = Err(io::ErrorKind::NotFound.into());
    (places.iter()).fold(first, |made, place| made.or_else(|_| attempt(place)))
}

fn unpack(archive: impl Read, limit: u64, places: &[PathBuf]) -> Result<Option<String>> {
    let (mut source, mut directory) = (archive.take(limit), None);
    let (mut first, mut others) = (None, 0);
    let result = archive::for_each(&mut source, |entry| {
        let directory = match &mut directory {
            Some(directory) => directory,
            None => directory.insert(new_directory(places)?),
        };
        // The crate follows no link out of the directory, and drops set-id bits.
        ensure!(entry.unpack_in(directory)?, "a name leads out of it");
        match first {
            None => first = Some(entry.path()?.into_owned()),
            Some(_) => others += 1,
        }
        Ok(())
    });
    let Some(directory) = directory else {
        return result.map(|()| None);
    };
    let result = result.and_then(|()| {
        (source.limit() > 0)
            .then_some(())
            .context("they are too large")
    });
    result.with_context(|| format!("{} has only some", directory.display()))?;

    let first = first.unwrap_or_default();
    Ok(Some(describe(
        &first,
        others,
        "in the guest's memory",
        &directory,
    )))
}

fn describe(first: &Path, others: usize, whereabouts: &str, directory: &Path) -> String {
    let (name, place) = (Path::new("/").join(first), directory.join(first));
    match others {
        0 => format!(
            "the command left {} {whereabouts}; it is kept as {}",
            name.display(),
            place.display()
        ),
        _ => format!(
            "the command left {} and {others} more {whereabouts}; they are kept in {}",
            name.display(),
            directory.display()
        ),
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::MetadataExt;

    use super::*;

    /// Each entry is a file, or a link if it has a target.
    fn archive(entries: &[(&str, Option<&Path>)]) -> Vec<u8> {
        let mut builder = tar::Builder::new(Vec::new());
        for (name, target) in entries {
            let mut header = tar::Header::new_gnu();
            header.set_mode(0o6755);
            header.set_size(if target.is_some() { 0 } else { 4 });
            if let Some(target) = target {
                header.set_entry_type(tar::EntryType::Symlink);
                builder.append_link(&mut header, name, target).unwrap();
            } else {
                builder
                    .append_data(&mut header, name, &b"data"[..])
                    .unwrap();
            }
        }
        builder.into_inner().unwrap()
    }

    #[test]
    fn files_go_to_the_first_place_that_takes_them() {
        let state = tempfile::tempdir().unwrap();
        let places = ["/proc/none".into(), state.path().join("kept")];
        assert_eq!(unpack(io::empty(), 9999, &places).unwrap(), None);
        assert!(!places[1].exists());

        let archive = archive(&[("root/result", None)]);
        let message = unpack(&archive[..], 9999, &places).unwrap().unwrap();
        let kept = Path::new(message.split_once("kept as ").unwrap().1);
        assert_eq!(fs::read(kept).unwrap(), b"data");
        assert_eq!(kept.metadata().unwrap().mode() & 0o6000, 0);
        assert!(unpack(&archive[..], 1024, &places).is_err());
    }

    #[test]
    fn nothing_is_written_through_a_link() {
        let [state, outside] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let archive = archive(&[("link", Some(outside.path())), ("link/file", None)]);
        assert!(unpack(&archive[..], 9999, &[state.path().into()]).is_err());
        assert_eq!(fs::read_dir(outside.path()).unwrap().count(), 0);
    }
}
