//! Directories of finished work that survive interruption and concurrent runs.

use std::fs::{self, File, TryLockError};
use std::io::{self, BufRead, BufReader, IsTerminal};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};

use crate::command::Run;
use crate::files;

pub struct Cache(PathBuf);

impl Cache {
    pub fn open(dir: PathBuf) -> Result<Self> {
        files::create_dir(&dir)?;
        Ok(Self(dir))
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }

    /// Whether [`Cache::once`] has made `name`.
    pub fn has(&self, name: &str) -> bool {
        self.path(name).join(".complete").exists()
    }

    /// The directory `name`, which `make` fills from empty unless an earlier run got to the end.
    pub fn once(&self, name: &str, make: impl FnOnce(&Entry) -> Result<()>) -> Result<PathBuf> {
        let entry = self.lock(name)?;
        entry.step("complete", "", || {
            entry.clear()?;
            make(&entry)
        })?;
        Ok(entry.dir)
    }

    /// Takes the directory `name` as it is, and keeps other runs out of it.
    pub fn lock(&self, name: &str) -> Result<Entry> {
        let path = self.path(&format!("{name}.lock"));
        let lock = File::options()
            .read(true)
            .append(true)
            .create(true)
            .open(&path);
        let lock = lock.with_context(|| format!("cannot open {}", path.display()))?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => {
                eprintln!("xtask: waiting for another run to finish with {name}");
                lock.lock()?;
            }
            other => other?,
        }
        let dir = self.path(name);
        files::create_dir(&dir)?;
        Ok(Entry { dir, lock })
    }
}

/// A locked directory.
pub struct Entry {
    dir: PathBuf,
    lock: File,
}

impl Entry {
    pub fn dir(&self) -> &Path {
        &self.dir
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.dir.join(name)
    }

    pub fn clear(&self) -> Result<()> {
        files::remove(&self.dir)?;
        files::create_dir(&self.dir)
    }

    /// Does `work`, unless the last attempt at the step `name` succeeded with the same `key`.
    pub fn step(&self, name: &str, key: &str, work: impl FnOnce() -> Result<()>) -> Result<()> {
        let stamp = self.path(format!(".{name}"));
        if fs::read(&stamp).is_ok_and(|old| old == key.as_bytes()) {
            return Ok(());
        }
        files::remove(&stamp)?;
        work()?;
        files::write(&stamp, key)
    }

    /// Runs a long command, here unless it says otherwise, and returns all that it printed.
    /// The user sees its latest line as progress, and its last lines if it fails.
    pub fn run(&self, title: &str, command: &mut Command) -> Result<String> {
        eprintln!("xtask: {title}");
        if command.get_current_dir().is_none() {
            command.current_dir(&self.dir);
        }
        let (reader, writer) = io::pipe()?;
        // The lock file is empty, and as its stdin the command holds the lock even if we are killed.
        command
            .stdin(self.lock.try_clone()?)
            .stdout(writer.try_clone()?)
            .stderr(writer);
        let child = command.spawn();
        // Drop the command's copies of those files, or the pipe would never end.
        command
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(Stdio::null());

        let mut lines = Vec::new();
        let mut progress = Progress::new();
        for line in BufReader::new(reader).split(b'\n') {
            let line = String::from_utf8_lossy(&line?).into_owned();
            progress.show(&line);
            lines.push(line);
        }
        drop(progress);
        match command.succeeded(child.and_then(|mut child| child.wait())) {
            Ok(()) => Ok(lines.join("\n")),
            Err(error) => {
                let tail = lines[lines.len().saturating_sub(100)..].join("\n");
                Err(anyhow!("{error:#}\n{tail}"))
            }
        }
    }
}

/// One line that is redrawn on a terminal, and a line now and then in a log.
struct Progress {
    terminal: bool,
    start: Instant,
    shown: Instant,
}

impl Progress {
    const ERASE: &str = "\r\x1b[K";

    fn new() -> Self {
        let now = Instant::now();
        Self {
            terminal: io::stderr().is_terminal(),
            start: now,
            shown: now,
        }
    }

    fn show(&mut self, line: &str) {
        let line: String = line
            .trim()
            .chars()
            .filter(|c| !c.is_control())
            .take(66)
            .collect();
        let seconds = self.start.elapsed().as_secs();
        if self.terminal {
            eprint!("{}{seconds:>4} s  {line}", Self::ERASE);
        } else if self.shown.elapsed() > Duration::from_secs(20) {
            eprintln!("{seconds:>4} s  {line}");
            self.shown = Instant::now();
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if self.terminal {
            eprint!("{}", Self::ERASE);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU32, Ordering};
    use std::thread;

    use anyhow::bail;

    use super::*;

    fn cache() -> (tempfile::TempDir, Cache) {
        let dir = tempfile::tempdir().unwrap();
        let cache = Cache::open(dir.path().to_owned()).unwrap();
        (dir, cache)
    }

    #[test]
    fn unfinished_work_is_thrown_away() {
        let (_dir, cache) = cache();
        let first = cache.once("thing", |entry| {
            files::write(&entry.path("half"), "")?;
            bail!("interrupted")
        });
        assert!(first.is_err());
        let dir = cache
            .once("thing", |entry| files::write(&entry.path("whole"), ""))
            .unwrap();
        assert!(dir.join("whole").exists() && !dir.join("half").exists());
    }

    #[test]
    fn concurrent_runs_do_the_work_once() {
        let (_dir, cache) = cache();
        let runs = AtomicU32::new(0);
        let make = |entry: &Entry| {
            runs.fetch_add(1, Ordering::Relaxed);
            thread::sleep(Duration::from_millis(100));
            files::write(&entry.path("result"), "")
        };
        thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| assert!(cache.once("thing", make).unwrap().join("result").exists()));
            }
        });
        assert_eq!(runs.into_inner(), 1);
    }

    #[test]
    fn a_failed_step_forgets_the_success_before_it() {
        let (_dir, cache) = cache();
        let entry = cache.lock("thing").unwrap();
        entry.step("build", "a", || Ok(())).unwrap();
        entry.step("build", "a", || bail!("ran again")).unwrap();
        entry
            .step("build", "b", || bail!("left a mess"))
            .unwrap_err();
        entry.step("build", "a", || bail!("ran again")).unwrap_err();
    }

    #[test]
    fn a_failed_command_reports_what_it_printed() {
        let (_dir, cache) = cache();
        let mut command = Command::new("sh");
        command.args(["-c", "echo $((6 * 7)) >&2; exit 1"]);
        let error = cache
            .lock("thing")
            .unwrap()
            .run("failing", &mut command)
            .unwrap_err();
        assert!(error.to_string().ends_with("\n42"), "{error}");
    }
}
