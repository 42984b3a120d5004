//! Makes a command in the guest mean what it means in the caller's shell.
//!
//! The guest's `PATH` has each of the caller's entries that the guest can see. Toolchains on it are
//! shown read-only, without the files in which their users keep credentials.

mod installation;
mod pyenv;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use vmpl_files::SYSTEM_PATH;
use vmpl_files::route::Route;
use vmpl_process::exec::find_program;
use vmpl_process::executable::{Executable, MAX_CHAIN};
use vmpl_wire::PREFIX;

use self::installation::{CELLAR, Installation, Kind};
use super::shares::{Shares, belongs_to_guest};

/// Each passes to the guest if the directory that it names does.
const ACTIVATED: [&str; 2] = ["VIRTUAL_ENV", "CONDA_PREFIX"];
/// rustup fails if it can neither find nor make one of these.
const RUSTUP_PARTS: [&str; 5] = [
    "downloads",
    "settings.toml",
    "tmp",
    "toolchains",
    "update-hashes",
];

pub type Variables = BTreeMap<OsString, OsString>;

/// What the guest gets of the caller's toolchains.
#[derive(Debug, Default)]
pub struct Toolchains {
    /// `PATH`, and what the tools find their files by.
    pub variables: Variables,
    /// They stand in for `/usr`.
    pub directories: Vec<PathBuf>,
    /// The file that the command names, and its interpreters.
    pub programs: Vec<PathBuf>,
    /// What `--share` must name before the command can run.
    pub missing: Vec<PathBuf>,
}

/// Adds to `shares` the toolchains of a caller with this environment, and that of `command`.
pub fn show(
    shares: &mut Shares,
    caller: &Variables,
    directory: &Path,
    command: &OsStr,
) -> Toolchains {
    let mut plan = Plan {
        shares,
        caller,
        search_path: Vec::new(),
        found: Toolchains::default(),
    };
    let listed = caller.get(OsStr::new("PATH")).map(std::env::split_paths);
    let mut last_resorts = Vec::new();
    for entry in listed.into_iter().flatten() {
        let selection = (!plan.sees(&entry)).then(|| pyenv::selected(&entry, caller, directory));
        let Some((first, last)) = selection.flatten() else {
            plan.add_entry(entry);
            continue;
        };
        first.iter().for_each(|it| plan.add_entry(it.clone()));
        last_resorts.extend(last);
        // For a `PATH` that `--env` passes as it is.
        if let Some(target) = first.first().filter(|it| plan.sees(it) && entry.has_root()) {
            plan.shares.links.insert(entry, target.clone());
        }
    }
    let system = std::env::split_paths(SYSTEM_PATH);
    plan.search_path.extend(system.map(|entry| (entry, true)));
    last_resorts.into_iter().for_each(|it| plan.add_entry(it));
    plan.add_command(command);
    plan.finish()
}

/// Where the caller's shell finds its commands. A virtual environment counts whole, since its Python
/// runs what it finds in `lib`.
pub fn command_directories() -> Vec<PathBuf> {
    let search_path = std::env::var_os("PATH").unwrap_or_default();
    let with_environment = |entry: PathBuf| {
        let around = Installation::around(&entry).filter(|it| it.kind == Kind::VirtualEnvironment);
        around.map(|it| it.prefix).into_iter().chain([entry])
    };
    std::env::split_paths(&search_path)
        .flat_map(with_environment)
        .collect()
}

struct Plan<'a> {
    shares: &'a mut Shares,
    caller: &'a Variables,
    /// Each entry, and whether the guest gets it.
    search_path: Vec<(PathBuf, bool)>,
    found: Toolchains,
}

/// Who chose a path.
#[derive(Clone, Copy, PartialEq)]
enum Origin {
    Caller,
    /// A file that an earlier run could write. It may lead to a plain Python, as a virtual
    /// environment must, and to no other directory of the caller's.
    Project,
}

impl Plan<'_> {
    fn sees(&self, path: &Path) -> bool {
        let real = Path::new(".").join(path).canonicalize();
        real.is_ok_and(|real| self.shares.contains(&real))
    }

    fn add_entry(&mut self, entry: PathBuf) {
        let Some(route) = Route::to(&Path::new(".").join(&entry)) else {
            return;
        };
        if !route.links.iter().any(|link| self.shares.is_writable(link)) {
            self.show_around(&route.end, Origin::Caller);
            self.show_rustup(&route.end);
        }
        let is_seen = self.sees(&entry);
        if is_seen {
            self.shares.add_name(&entry);
        }
        self.search_path.push((entry, is_seen));
    }

    /// Shows the installation that the real `path` is part of, if there is one.
    fn show_around(&mut self, path: &Path, origin: Origin) {
        let Some(installation) = Installation::around(path) else {
            return;
        };
        let prefix = &installation.prefix;
        if !self.shares.contains(prefix) {
            let may_show = origin == Origin::Caller || installation.kind == Kind::Python;
            if !may_show || self.shares.is_personal(prefix) {
                return;
            }
            self.add(prefix, installation.private_entries());
        }
        for base in installation.base() {
            self.show_base(&base);
        }
    }

    /// Shows the Python that a virtual environment was made from.
    fn show_base(&mut self, path: &Path) {
        let base = Route::to(path).and_then(|route| Installation::around(&route.end));
        if let Some(base) = base.filter(|base| base.kind == Kind::Python) {
            self.show_around(&base.prefix.join("bin"), Origin::Project);
        }
        self.shares.add_name(path);
    }

    /// rustup's proxies choose the toolchain in the guest, as they do here.
    fn show_rustup(&mut self, directory: &Path) {
        let variable = |name: &str| self.caller.get(OsStr::new(name));
        let home = variable("RUSTUP_HOME").map(PathBuf::from);
        let home = home.or_else(|| Some(Path::new(variable("HOME")?).join(".rustup")));
        let Some(home) = home.and_then(|home| home.canonicalize().ok()) else {
            return;
        };
        let is_own = |it: &Path| it.parent().is_some_and(|it| !self.shares.is_personal(it));
        if !directory.join("rustup").is_file()
            || !home.join("toolchains").is_dir()
            || !(self.shares.contains(directory) || is_own(directory))
        {
            return;
        }
        let chosen = variable("RUSTUP_TOOLCHAIN").cloned();
        let variables = &mut self.found.variables;
        variables.extend(chosen.map(|value| ("RUSTUP_TOOLCHAIN".into(), value)));
        variables.insert("RUSTUP_HOME".into(), home.clone().into());
        self.add(directory, Vec::new());
        self.add(&home, installation::all_but(&home, &RUSTUP_PARTS));
    }

    fn add(&mut self, directory: &Path, hidden: Vec<PathBuf>) {
        if !self.shares.contains(directory) && self.shares.add_toolchain(directory, hidden) {
            self.found.directories.push(directory.into());
        }
    }

    fn add_command(&mut self, command: &OsStr) {
        let mut origin = Origin::Caller;
        let mut next = self.look_up(command);
        while let Some(program) = next.filter(|_| self.found.programs.len() < MAX_CHAIN) {
            self.reach(&program, &mut origin);
            let executable = Executable::open(&program);
            self.found.programs.push(program);
            next = executable.and_then(|it| match it.command_for_env() {
                Some(name) => self.look_up(&name),
                None => find_program(it.interpreter()?.as_ref(), Some("".as_ref())),
            });
        }
    }

    /// The file that the caller's shell would run, unless the guest has its own.
    fn look_up(&mut self, name: &OsStr) -> Option<PathBuf> {
        if name.as_encoded_bytes().contains(&b'/') {
            let is_the_guests = Path::new(name).has_root() && belongs_to_guest(name.as_ref());
            return find_program(name, None).filter(|_| !is_the_guests);
        }
        let mut entries = self.search_path.iter_mut().filter(|_| name != "vmpl");
        entries.find_map(|(entry, is_passed)| {
            let program = find_program(Path::new(".").join(entry).join(name).as_ref(), None)?;
            // It may be a link to something that the guest can see.
            *is_passed = true;
            Some(program)
        })
    }

    fn reach(&mut self, program: &Path, origin: &mut Origin) {
        let Some(route) = Route::to(program) else {
            return;
        };
        let end = route.end.clone();
        for stop in route.stops() {
            self.show_around(&stop, *origin);
            if self.shares.is_writable(&stop) {
                *origin = Origin::Project;
            }
        }
        self.shares.add_name(program);
        if !self.shares.contains(&end) {
            let missing = self.needed_by(&end);
            self.found.missing.extend(missing);
        }
    }

    /// The least that a program of an unknown kind is likely to run with.
    fn needed_by(&self, program: &Path) -> Vec<PathBuf> {
        if let Some(cellar) = program.ancestors().find(|it| it.ends_with(CELLAR)) {
            return cellar.parent().into_iter().map(PathBuf::from).collect();
        }
        let directory = program.parent().unwrap_or(program);
        let prefix = directory.parent().unwrap_or(directory);
        let parts = ["lib", "lib64", "libexec", "pkg"].map(|name| prefix.join(name));
        let parts = Vec::from_iter(parts.into_iter().filter(|part| part.is_dir()));
        let (is_bin, is_shims) = (directory.ends_with("bin"), directory.ends_with("shims"));
        match self.shares.is_personal(prefix) {
            false if is_shims || is_bin && !parts.is_empty() => vec![prefix.into()],
            true if is_bin => [vec![directory.into()], parts].concat(),
            _ => vec![directory.into()],
        }
    }

    fn finish(mut self) -> Toolchains {
        for name in ACTIVATED.map(OsString::from) {
            let value = self.caller.get(&name).filter(|it| self.sees(it.as_ref()));
            self.found
                .variables
                .extend(value.map(|it| (name, it.clone())));
        }
        let mut entries = vec![Path::new(PREFIX).join("bin")];
        for (entry, is_passed) in self.search_path {
            if is_passed && !entries.contains(&entry) {
                entries.push(entry);
            }
        }
        let entries = Vec::from_iter(entries.iter().map(|entry| entry.as_os_str()));
        let search_path = entries.join(OsStr::new(":"));
        self.found.variables.insert("PATH".into(), search_path);
        self.found.missing.dedup();
        self.found
    }
}
