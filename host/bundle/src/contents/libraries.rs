//! Finds shared libraries in the order that glibc's loader does.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use vmpl_policy::Enclave;

use super::Contents;
use super::dynamic::Dynamic;
use super::way::Way;
use crate::shown;

pub const CACHE: &str = "/etc/ld.so.cache";
/// Where the loader looks by itself, on Debian and its like,
#[rustfmt::skip]
const MULTIARCH: [&str; 4] = ["/lib/x86_64-linux-gnu", "/usr/lib/x86_64-linux-gnu", "/lib", "/usr/lib"];
/// and elsewhere.
const OTHERWISE: [&str; 4] = ["/lib64", "/usr/lib64", "/lib", "/usr/lib"];

pub struct Loader {
    /// Those of `LD_PRELOAD`.
    pub preloaded: Vec<OsString>,
    /// Those of `LD_LIBRARY_PATH`.
    asked: Vec<PathBuf>,
    built_in: [&'static str; 4],
    /// The libraries for which this machine's cache names another directory than those.
    cached: BTreeMap<OsString, PathBuf>,
    /// The command's `RPATH`, which holds for all that it loads later too.
    inherited: Vec<PathBuf>,
    done: BTreeSet<PathBuf>,
    /// Each with a file that needs it.
    missing: BTreeMap<OsString, PathBuf>,
}

impl Loader {
    pub fn new(enclave: &Enclave) -> Self {
        let words = |name| {
            let list = enclave.env.get(name).map_or("", String::as_str);
            list.split([':', ';', ' ']).filter(|it| !it.is_empty())
        };
        let is_multiarch = Path::new(MULTIARCH[1]).is_dir();
        let built_in = if is_multiarch { MULTIARCH } else { OTHERWISE };
        let mut cached = cached(&std::fs::read(CACHE).unwrap_or_default());
        cached.retain(|name, path| !built_in.iter().any(|it| Path::new(it).join(name) == *path));
        Self {
            preloaded: words("LD_PRELOAD").map(Into::into).collect(),
            asked: words("LD_LIBRARY_PATH").map(Into::into).collect(),
            built_in,
            cached,
            inherited: Vec::new(),
            done: BTreeSet::new(),
            missing: BTreeMap::new(),
        }
    }
}

/// The first entry for each name, of those that every x86-64 processor can use.
fn cached(cache: &[u8]) -> BTreeMap<OsString, PathBuf> {
    const HEADER_SIZE: usize = 48;
    const X86_64: u32 = 0x0303;
    let word = |bytes: &[u8], at: usize| Some(u32::from_le_bytes(*bytes.get(at..)?.first_chunk()?));
    let string = |at: u32| {
        let bytes = cache.get(at as usize..)?.split(|&it| it == 0).next()?;
        Some(OsStr::from_bytes(bytes))
    };
    let entry = |entry: &[u8; 24]| {
        (word(entry, 0)? == X86_64 && entry[16..] == [0; 8]).then_some(())?;
        let (name, path) = (string(word(entry, 4)?)?, string(word(entry, 8)?)?);
        Some((name.into(), path.into()))
    };
    let count = (cache.strip_prefix(b"glibc-ld.so.cache1.1")).and_then(|rest| word(rest, 0));
    let entries = cache.get(HEADER_SIZE..).unwrap_or_default().as_chunks().0;
    let entries = entries.iter().take(count.unwrap_or(0) as usize);
    entries.rev().filter_map(entry).collect()
}

/// The directories of an `RPATH` or a `RUNPATH` of the file that was loaded as `place`.
fn directories(list: Option<&OsString>, place: &Path) -> Vec<PathBuf> {
    let origin = place.parent().unwrap_or(place).as_os_str().as_bytes();
    let expand = |entry: &[u8]| {
        let rest = (entry.strip_prefix(b"$ORIGIN")).or(entry.strip_prefix(b"${ORIGIN}"));
        let entry = rest.map_or(entry.to_vec(), |rest| [origin, rest].concat());
        OsStr::from_bytes(&entry).into()
    };
    let entries = list
        .iter()
        .flat_map(|it| it.as_bytes().split(|&it| it == b':'));
    entries.map(expand).collect()
}

impl Contents<'_> {
    /// For the ELF file at `end`, which is loaded as `place`.
    pub(super) fn add_libraries(
        &mut self,
        place: &Path,
        end: &Path,
        is_command: bool,
    ) -> Result<()> {
        let first = (
            place.to_owned(),
            end.to_owned(),
            self.loader.inherited.clone(),
        );
        // The loader takes each name once, breadth first.
        let (mut queue, mut loaded) = (VecDeque::from([first]), BTreeSet::new());
        let mut is_first = true;
        while let Some((place, end, inherited)) = queue.pop_front() {
            let is_new = self.loader.done.insert(place.clone());
            let dynamic = is_new.then(|| Dynamic::read(&self.on_host(&end)));
            let Some(dynamic) = dynamic.flatten() else {
                continue;
            };
            // A program's `$ORIGIN` has its links resolved, and a library's has not.
            let origin = dynamic.interpreter.as_ref().map_or(&place, |_| &end);
            let runpath = directories(dynamic.runpath.as_ref(), origin);
            let rpath = dynamic.rpath.as_ref().filter(|_| runpath.is_empty());
            let rpath = [directories(rpath, origin), inherited].concat();
            if std::mem::take(&mut is_first) && is_command {
                self.loader.inherited.clone_from(&rpath);
            }
            let searched = match runpath.is_empty() {
                true => [&rpath[..], &self.loader.asked].concat(),
                false => [&self.loader.asked[..], &runpath].concat(),
            };
            let interpreter = dynamic.interpreter.map(PathBuf::into_os_string);
            let names = interpreter.into_iter().chain(dynamic.needed);
            for name in names.filter(|it| loaded.insert(it.clone())) {
                if let Some((found, way)) = self.add_library(&name, &searched)? {
                    queue.push_back((found, way.end, rpath.clone()));
                    continue;
                }
                ensure!(
                    !is_command,
                    "{} needs {}, which was not found; set LD_LIBRARY_PATH in `env`",
                    self.name(&place),
                    shown(name.as_ref())
                );
                self.loader.missing.entry(name).or_insert(place.clone());
            }
        }
        Ok(())
    }

    pub(super) fn add_preloaded(&mut self, name: &OsStr) -> Result<()> {
        let found = self.add_library(name, &self.loader.asked.clone())?;
        let missing = || format!("{} of LD_PRELOAD was not found", shown(name.as_ref()));
        let (place, way) = found.with_context(missing)?;
        self.add_libraries(&place, &way.end, false)
    }

    /// Returns the path by which the loader finds it.
    fn add_library(&mut self, name: &OsStr, first: &[PathBuf]) -> Result<Option<(PathBuf, Way)>> {
        let fit = |place: PathBuf| {
            let way = self.find(&place).ok().filter(Way::is_file)?;
            Dynamic::read(&self.on_host(&way.end))?;
            Some((place, way))
        };
        let named = match name.as_bytes().contains(&b'/') {
            true => fit(name.into()),
            false => first.iter().find_map(|it| fit(it.join(name))),
        };
        let cached = self.loader.cached.get(name).filter(|_| named.is_none());
        let cached = cached.cloned().and_then(fit);
        let is_cached = cached.is_some();
        let mut built_in = self.loader.built_in.iter();
        let built_in = || built_in.find_map(|it| fit(Path::new(it).join(name)));
        let Some((place, way)) = named.or(cached).or_else(built_in) else {
            return Ok(None);
        };
        self.keep(&way)?;
        if is_cached {
            self.add(CACHE.as_ref())?;
            self.notes.insert(format!(
                "the loader needs {CACHE} to find {}, so the identity changes with any library of \
                 this machine; to avoid that, set LD_LIBRARY_PATH in `env`",
                shown(&place)
            ));
        }
        Ok(Some((place, way)))
    }

    /// Whether a `dlopen` of its name alone finds the library only by this machine's cache.
    pub fn is_only_cached(&self, place: &Path) -> bool {
        let cached = place.file_name().and_then(|it| self.loader.cached.get(it));
        cached.is_some_and(|it| it == place)
    }

    /// One that is packed elsewhere may have been loaded by the time that it is needed.
    pub(super) fn missing_libraries(&self) -> Vec<String> {
        let names = self.files.keys().filter_map(|it| Path::new(it).file_name());
        let names = BTreeSet::from_iter(names);
        let missing = self.loader.missing.iter();
        let missing = missing.filter(|it| !names.contains(it.0.as_os_str()));
        let note = |(name, user): (&OsString, &PathBuf)| {
            let (name, user) = (shown(name.as_ref()), self.name(user));
            format!("{user} cannot be loaded: it needs {name}, which was not found")
        };
        missing.map(note).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn this_machines_cache_has_libc_and_a_damaged_one_has_nothing() {
        let cache = std::fs::read(CACHE).unwrap();
        assert!(cached(&cache)[OsStr::new("libc.so.6")].is_file());
        for size in [0, 22, 47, 100] {
            assert!(cached(&cache[..size]).is_empty());
        }
    }
}
