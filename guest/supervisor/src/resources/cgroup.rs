//! The cgroup that holds a sandbox to its `memory` and `tasks`, and counts its memory for the report.
//!
//! Only the root cgroup may have both processes and controlled children. Anywhere else, the
//! sandbox's cgroup is therefore a sibling of the supervisor's, and takes over its tighter limits.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use rustix::io::Errno;
use rustix::process::{Pid, getpid, test_kill_process};
use vmpl_error::Error;
use vmpl_policy::{Limits, Size};

/// The supervisor's process id follows.
const PREFIX: &str = "vmpl-";
/// How long killed tasks may take to leave.
const PATIENCE: Duration = Duration::from_secs(10);
const OUR_LIMITS: [&str; 6] = [
    "cpu.max",
    "cpuset.cpus",
    "io.max",
    "memory.high",
    "memory.max",
    "pids.max",
];
const ADVICE: &str = "[limits] needs a cgroup v2 that is delegated to this user, \
    as `systemd-run --user --scope` and the host's `vmpl run` provide";

pub struct Cgroup {
    path: PathBuf,
    /// `None` once it has been removed.
    owner: Option<Pid>,
    memory: Option<u64>,
    tasks: Option<u64>,
}

impl Cgroup {
    /// With `measures`, it also counts memory where it can.
    pub fn create(limits: &Limits, measures: bool) -> Result<Self, Error> {
        Self::try_create(limits, measures).map_err(|error| {
            let message = format!("cannot enforce the limits: {error}; {ADVICE}");
            Error::new(libc::EOPNOTSUPP, message)
        })
    }

    /// One that only counts. `None` if there can be none, or if the sandbox would escape a limit of ours in it.
    pub(super) fn meter() -> Option<Self> {
        let (_, own) = locate().ok()?;
        let is_set = |file| {
            read(&own.join(file)).is_ok_and(|it| !it.trim().is_empty() && !it.starts_with("max"))
        };
        let is_limited = OUR_LIMITS.into_iter().any(is_set);
        (!is_limited).then(|| Self::try_create(&Limits::default(), true).ok())?
    }

    fn try_create(limits: &Limits, measures: bool) -> io::Result<Self> {
        let (top, own) = locate()?;
        let parent = own.parent().filter(|_| own != top).unwrap_or(&top);
        let tighter = |limit: Option<u64>, file| {
            let ours = read(&own.join(file))
                .ok()
                .and_then(|text| text.trim().parse().ok());
            limit.into_iter().chain(ours).min()
        };
        let memory = tighter(limits.memory, "memory.max");
        let tasks = tighter(limits.tasks.map(u64::from), "pids.max");
        for (limit, controller) in [(memory, "memory"), (tasks, "pids")] {
            if limit.is_some() {
                enable(parent, controller)?;
            }
        }
        if measures {
            // Without it, the report has no figure.
            let _ = enable(parent, "memory");
        }
        // Moving a task takes this right. A task of the library's would learn that too late.
        let procs = parent.join("cgroup.procs");
        fs::File::options()
            .write(true)
            .open(&procs)
            .map_err(about(&procs))?;

        sweep(parent);
        let path = parent.join(format!("{PREFIX}{}", getpid().as_raw_pid()));
        fs::create_dir(&path).map_err(about(&path))?;
        let cgroup = Self {
            path,
            owner: Some(getpid()),
            memory,
            tasks,
        };
        if let Some(bytes) = memory {
            cgroup.set("memory.max", bytes)?;
        }
        // Without that file, Linux cannot swap at all.
        if memory.is_some() && Path::new("/proc/swaps").exists() {
            cgroup.set("memory.swap.max", 0)?;
        }
        if let Some(tasks) = tasks {
            // Linux refuses a number above the most that it could ever have.
            cgroup.set("pids.max", tasks.min(4 << 20))?;
        }
        Ok(cgroup)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    fn set(&self, file: &str, value: u64) -> io::Result<()> {
        write(&self.path.join(file), &value.to_string())
    }

    fn count(&self, file: &str, key: &str) -> u64 {
        counter(&read(&self.path.join(file)).unwrap_or_default(), key)
    }

    pub(super) fn peak_memory(&self) -> Option<u64> {
        read(&self.path.join("memory.peak"))
            .ok()?
            .trim()
            .parse()
            .ok()
    }

    pub(super) fn memory_kills(&self) -> u64 {
        self.count("memory.events", "oom_kill")
    }

    /// Returns lines that say where the limits were felt.
    pub(super) fn finish(mut self, image: &Limits) -> Vec<String> {
        let mut lines = Vec::new();
        if let (Some(bytes), kills @ 1..) = (self.memory, self.memory_kills()) {
            let cause = match self.count("memory.events", "oom") {
                0 => "the guest ran out of memory below the limit",
                _ => "the sandbox reached its memory limit",
            };
            let killed = counted(kills, "process", "processes");
            lines.push(format!(
                "{cause} of {}{}, and Linux killed {killed}",
                Size(bytes),
                origin(image.memory == self.memory)
            ));
        }
        if let (Some(tasks), refusals @ 1..) = (self.tasks, self.count("pids.events", "max")) {
            lines.push(format!(
                "the sandbox reached its limit of {}{}, and Linux refused {}",
                counted(tasks, "task", "tasks"),
                origin(image.tasks.map(u64::from) == self.tasks),
                counted(
                    refusals,
                    "new process or thread",
                    "new processes or threads"
                ),
            ));
        }
        lines.extend(
            self.remove()
                .err()
                .map(|error| format!("cannot remove {error}")),
        );
        lines
    }

    /// The supervisor's children drop their copies, and remove nothing.
    fn remove(&mut self) -> io::Result<()> {
        if self.owner.take() != Some(getpid()) {
            return Ok(());
        }
        let start = Instant::now();
        loop {
            match fs::remove_dir(&self.path) {
                Err(e) if e.kind() == io::ErrorKind::ResourceBusy && start.elapsed() < PATIENCE => {
                    thread::sleep(Duration::from_millis(5));
                }
                result => return result.map_err(about(&self.path)),
            }
        }
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        let _ = self.remove();
    }
}

/// The top of the hierarchy as we see it, and our own cgroup.
fn locate() -> io::Result<(PathBuf, PathBuf)> {
    let top = vmpl_files::mount_table::mount_points("cgroup2")?
        .into_iter()
        .next();
    let top = top.ok_or_else(|| io::Error::other("no cgroup2 file system is mounted"))?;
    let memberships = fs::read("/proc/self/cgroup")?;
    let mut lines = memberships.split(|&byte| byte == b'\n');
    let name = lines.find_map(|line| line.strip_prefix(b"0::/"));
    let name = name.map(|name| Path::new(OsStr::from_bytes(name)));
    let name = name.filter(|name| !name.starts_with(".."));
    let own = name.map(|name| top.join(name)).filter(|own| own.is_dir());
    let lost = || io::Error::other(format!("{} does not show our cgroup", top.display()));
    let own = own.ok_or_else(lost)?;
    Ok((top, own))
}

fn enable(parent: &Path, controller: &str) -> io::Result<()> {
    let lists = |file| {
        let names = read(&parent.join(file))?;
        io::Result::Ok(names.split_whitespace().any(|name| name == controller))
    };
    if lists("cgroup.subtree_control")? {
        return Ok(());
    }
    if !lists("cgroup.controllers")? {
        let message = format!("{} has no {controller} controller", parent.display());
        return Err(io::Error::other(message));
    }
    write(
        &parent.join("cgroup.subtree_control"),
        &format!("+{controller}"),
    )
}

/// Removes what killed supervisors have left. Linux refuses to remove a cgroup that is in use.
fn sweep(parent: &Path) {
    for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
        let name = entry.file_name();
        let number = name
            .to_str()
            .and_then(|name| name.strip_prefix(PREFIX)?.parse::<u32>().ok());
        let owner = number.and_then(|number| Pid::from_raw(number.try_into().ok()?));
        if owner.is_some_and(|pid| pid == getpid() || test_kill_process(pid) == Err(Errno::SRCH)) {
            let _ = fs::remove_dir(entry.path());
        }
    }
}

fn counter(events: &str, key: &str) -> u64 {
    let mut pairs = events.lines().filter_map(|line| line.split_once(' '));
    let found = pairs.find(|&(name, _)| name == key);
    found.and_then(|(_, count)| count.parse().ok()).unwrap_or(0)
}

/// Follows a limit in a message.
pub(super) fn origin(is_images: bool) -> &'static str {
    if is_images {
        ", which the image's policy sets"
    } else {
        ""
    }
}

pub(super) fn counted(count: u64, one: &str, many: &str) -> String {
    format!("{count} {}", if count == 1 { one } else { many })
}

fn read(path: &Path) -> io::Result<String> {
    fs::read_to_string(path).map_err(about(path))
}

fn write(path: &Path, text: &str) -> io::Result<()> {
    fs::write(path, text).map_err(about(path))
}

fn about(path: &Path) -> impl FnOnce(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_counter_is_found_by_its_whole_name() {
        let events = "max 7\noom_kill 2\noom 3\n";
        assert_eq!(
            ["oom", "oom_kill", "low"].map(|key| counter(events, key)),
            [3, 2, 0]
        );
    }
}
