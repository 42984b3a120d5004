//! Chooses the trusted files: whole packages of what is installed, and of the user's own files those
//! that the run has read. It asks the builder what is packed already, and lists only the rest.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use vmpl_command::learn::looks_secret;
use vmpl_policy::Enclave;
use vmpl_wire::learned::Op;

use super::start::best_name;
use super::{Asked, Run, remark};
use crate::contents::{CACHE, Contents, holds_key, source_of};

/// Each entry of these is a package.
const PACKAGES: [&str; 3] = ["site-packages", "dist-packages", "node_modules"];
/// The starts of names in Python's library that are large, and that few programs use.
const RARE: [&str; 5] = ["config-", "ensurepip", "idlelib", "site-packages", "test"];

/// Their texts on this machine would neither fit the enclave, nor be the same on the next.
fn usual_text(path: &Path) -> Option<String> {
    Some(match path.to_str()? {
        "/etc/hosts" => "127.0.0.1 localhost\n::1 localhost\n".into(),
        "/etc/hostname" => format!("{}\n", vmpl_wire::HOSTNAME),
        "/etc/nsswitch.conf" => "passwd: files\ngroup: files\nhosts: files dns\n".into(),
        "/etc/resolv.conf" => format!("nameserver {}\n", vmpl_wire::slirp::RESOLVER),
        "/etc/passwd" => "root:x:0:0::/:/bin/sh\napp:x:1000:1000::/tmp:/bin/sh\n".into(),
        "/etc/group" => "root:x:0:\napp:x:1000:\n".into(),
        _ => return None,
    })
}

fn entries(directory: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.map(|it| it.path())
}

fn is_rare(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    RARE.iter().any(|it| name.starts_with(it)) && path.is_dir()
}

fn is_python_library(directory: &Path) -> bool {
    let name = directory.file_name().unwrap_or_default().to_string_lossy();
    name.starts_with("py") && directory.join("os.py").is_file()
}

/// The installed directory that `file` is best packed with, since a later run may use more of it.
fn package(file: &Path) -> Option<&Path> {
    let pairs = || file.ancestors().zip(file.ancestors().skip(1));
    let is_store = |it: &Path| PACKAGES.iter().any(|name| it.ends_with(name));
    if let Some((entry, _)) = pairs().find(|it| is_store(it.1)) {
        return Some(entry).filter(|it| *it != file && !it.ends_with("__pycache__"));
    }
    let (entry, library) = pairs().find(|it| is_python_library(it.1))?;
    (!is_rare(entry)).then_some(library)
}

impl Run {
    fn is_installed(&self, path: &Path) -> bool {
        let is_environment = |it: &Path| it.join("pyvenv.cfg").is_file();
        path.starts_with("/usr") && !path.starts_with(&self.project)
            || self.guest.toolchains.iter().any(|it| path.starts_with(it))
            || package(path).is_some()
            || path.ancestors().any(is_environment)
    }
}

/// A file that the program has reached.
struct Input {
    name: PathBuf,
    real: PathBuf,
}

/// In the order of the run, so that a library comes before those that it needs.
fn reached(run: &Run, written: &BTreeSet<PathBuf>, new: &Enclave) -> Vec<Input> {
    let named = run.names.iter();
    let named = named.filter_map(|it| Some((best_name(it)?, it.real.clone()?)));
    let used = run.uses.iter().map(|it| (it.path.clone(), it.path.clone()));
    let with_source = named.chain(used).flat_map(|(name, real)| {
        let source = source_of(&name).zip(source_of(&real));
        source.into_iter().chain([(name, real)])
    });
    let mut seen = BTreeSet::new();
    let inputs = with_source.filter(|(name, real)| {
        seen.insert(name.clone())
            && real.exists()
            && !real.ancestors().any(|it| written.contains(it))
            && ![name, real]
                .iter()
                .any(|it| run.is_fleeting(it) || new.is_mounted(&run.place(it)))
    });
    inputs.map(|(name, real)| Input { name, real }).collect()
}

/// Returns the places to add to `trusted`.
pub(super) fn choose(
    run: &Run,
    asked: &Asked,
    written: &BTreeSet<PathBuf>,
    new: &mut Enclave,
    notes: &mut Vec<String>,
) -> Result<BTreeSet<PathBuf>> {
    let is_read = |op| matches!(op, Op::Read | Op::Execute);
    let read = run.uses.iter().filter(|it| is_read(it.op));
    let read = read.flat_map(|it| source_of(&it.path).into_iter().chain([it.path.clone()]));
    let read = BTreeSet::from_iter(read);
    for path in read
        .iter()
        .filter(|path| !new.trusted.iter().any(|it| path.starts_with(&it.path)))
    {
        if let Some(text) = usual_text(path) {
            new.inline.entry(path.clone()).or_insert(text);
        }
    }
    let inputs = reached(run, written, new);
    let (files, directories): (Vec<_>, Vec<_>) = inputs.iter().partition(|it| it.real.is_file());
    let packages = BTreeSet::from_iter(files.iter().filter_map(|it| package(&it.real)));
    for library in packages.iter().filter(|it| is_python_library(it)) {
        let rare = entries(library)
            .filter(|it| is_rare(it))
            .map(|it| run.place(&it));
        let is_listed = |it: &PathBuf| new.trusted.iter().any(|own| it.starts_with(&own.path));
        new.exclude
            .extend(Vec::from_iter(rare.filter(|it| !is_listed(it))));
    }
    // Python looks for a user's packages there, and other programs for their settings.
    if let Some(home) = run.guest.home.as_ref().filter(|home| {
        let is_hidden = |name| read.iter().any(|it| it.starts_with(home.join(name)));
        [".local", ".config", ".cache"].into_iter().any(is_hidden)
    }) {
        let home = run.place(home).to_string_lossy().into_owned();
        new.env.entry("HOME".into()).or_insert(home);
    }

    let mut chooser = Chooser {
        run,
        enclave: new,
        contents: Contents::new(new, &run.project, &[])?,
        chosen: BTreeSet::new(),
        left: BTreeMap::new(),
    };
    let command = chooser.contents.add_command();
    command.context("no bundle can run this command")?;
    for entry in &new.trusted {
        // `build` will say what is wrong with it.
        let _ = chooser.contents.add(&entry.path);
    }
    packages.iter().for_each(|it| chooser.trust(it, true));
    let files = Vec::from_iter(
        files
            .into_iter()
            .filter(|it| chooser.admits(it, &read, asked)),
    );
    let used = BTreeSet::from_iter(files.iter().map(|it| it.real.as_path()));
    let listed = run.uses.iter().filter(|it| it.op == Op::List);
    let listed = BTreeSet::from_iter(listed.map(|it| it.path.as_path()));
    let parents = used.iter().flat_map(|it| it.ancestors().skip(1));
    let candidates = parents.chain(directories.iter().map(|it| it.real.as_path()));
    for directory in BTreeSet::from_iter(candidates) {
        chooser.consider_directory(directory, &used, listed.contains(directory));
    }
    files.iter().for_each(|it| chooser.trust(&it.name, false));

    let reads_cache = |it: &&Input| it.name.ends_with("ldconfig");
    if files.iter().any(reads_cache)
        || chooser
            .chosen
            .iter()
            .any(|it| chooser.contents.is_only_cached(it))
    {
        chooser.trust(CACHE.as_ref(), false);
    }
    for named in run.names.iter().filter(|it| it.real.is_some()) {
        let rest = named.path.strip_prefix(&run.project);
        if rest.is_ok_and(|it| vmpl_policy::in_bundle(it).is_none()) {
            chooser.leave(OUTSIDE, &named.path);
        }
    }
    let left = chooser.left.into_iter();
    notes.extend(left.filter_map(|(why, names)| remark(&why, names)));
    Ok(chooser.chosen)
}

const SECRET: &str = "these look like secrets, and a bundle is public, so they are left out; have \
    the program read them from /run/secrets";
const UNREAD: &str = "these were looked at and not read, so they are left out";
const PARTLY: &str = "these were listed, and a bundle has only the files in them that were read";
const OUTSIDE: &str = "the working directory will be /app, so the program must name these by their \
    full paths";

struct Chooser<'a> {
    run: &'a Run,
    enclave: &'a Enclave,
    /// What a bundle would hold so far.
    contents: Contents<'a>,
    chosen: BTreeSet<PathBuf>,
    /// Names, by what the user should know of them.
    left: BTreeMap<String, Vec<String>>,
}

impl Chooser<'_> {
    fn leave(&mut self, why: &str, path: &Path) {
        let names = self.left.entry(why.into()).or_default();
        names.push(self.run.name(path));
    }

    fn trust(&mut self, path: &Path, is_directory: bool) {
        let place = self.run.place(path);
        let is_there = match is_directory {
            true => self.contents.has_whole(&place),
            false => self.contents.has(&place),
        };
        if is_there || self.enclave.exclude.contains(&place) || place.to_str().is_none() {
            return;
        }
        match self.contents.add(&place) {
            Ok(()) => _ = self.chosen.insert(place),
            Err(error) => self.leave(&format!("{error:#}. Left out"), path),
        }
    }

    fn admits(&mut self, file: &Input, read: &BTreeSet<PathBuf>, asked: &Asked) -> bool {
        let (run, real) = (self.run, &file.real);
        let place = run.place(real);
        let is_own_bytecode = real.starts_with(&run.project) && source_of(real).is_some();
        if real == Path::new(CACHE) || is_own_bytecode && !self.contents.is_portable(&place) {
            return false;
        }
        if run.is_installed(real) || self.contents.has(&place) {
            return true;
        }
        let home = run.guest.home.as_deref();
        let is_secret = [&file.name, real]
            .iter()
            .any(|it| looks_secret(it, &run.project, home))
            || asked.stand_ins.contains(real)
            || self.contents.is_named_like_secret(&place)
            || holds_key(real);
        match (read.contains(real), is_secret) {
            (true, false) => return true,
            (true, true) => self.leave(SECRET, &file.name),
            (false, _) if usual_text(real).is_some() => {}
            (false, _) => self.leave(UNREAD, &file.name),
        }
        false
    }

    /// Trusts it whole if that packs nothing but what was `used`.
    fn consider_directory(&mut self, directory: &Path, used: &BTreeSet<&Path>, is_listed: bool) {
        let (run, place) = (self.run, self.run.place(directory));
        let is_own = directory.starts_with(&run.project);
        let is_cache = directory.ends_with("__pycache__");
        // Even an empty one: the next build would pack whatever was installed since.
        let is_store = PACKAGES.iter().any(|it| directory.ends_with(it));
        if run.project.starts_with(directory) || is_cache || is_store || !directory.is_dir() {
            return;
        }
        // On this machine, the guest's own directories hold other things, or will tomorrow.
        let is_the_guests = !is_own && !run.is_installed(directory) && !is_listed
            || ["/tmp", "/var/tmp"]
                .iter()
                .any(|it| directory == Path::new(it))
            || run.guest.home.as_deref() == Some(directory);
        if is_the_guests {
            return;
        }
        let is_worth_it = is_listed || entries(directory).take(2).count() != 1;
        let mut inside = used
            .range(directory..)
            .take_while(|it| it.starts_with(directory));
        if is_worth_it && is_all_used(directory, used, is_own) {
            self.trust(directory, true);
        } else if is_listed
            && !run.is_installed(directory)
            && !self.contents.has_whole(&place)
            // Python lists each directory that it imports from.
            && !inside.any(|it| it.extension().is_some_and(|it| it == "py"))
        {
            self.leave(PARTLY, directory);
        }
    }
}

/// The builder leaves out the `__pycache__` of a directory that `is_own`.
fn is_all_used(directory: &Path, used: &BTreeSet<&Path>, is_own: bool) -> bool {
    entries(directory).all(|it| {
        let is_directory = it.is_dir() && !it.is_symlink();
        used.contains(it.as_path())
            || is_own && it.ends_with("__pycache__")
            || is_directory && is_all_used(&it, used, is_own)
    })
}
