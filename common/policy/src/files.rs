//! The `[files]` section.

use std::fmt::{self, Display, Formatter};
use std::path::{Path, PathBuf};

use crate::Escaped;
use crate::error::Lines;
use crate::value::{Result, Value};

/// The lists as they were written: `read` does not repeat what the others imply.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Files {
    pub read: Vec<PathEntry>,
    pub write: Vec<PathEntry>,
    pub exec: Vec<PathEntry>,
    /// Like `write`, but for a name: what has it may be missing, and may be made and removed. A
    /// final `*` stands for any ending.
    pub create: Vec<PathEntry>,
    /// It wins over the other lists.
    pub deny: Vec<PathEntry>,
}

/// Displays as it is written in a policy.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PathEntry {
    /// It keeps a leading `~`, since only the guest knows the home directory.
    pub path: PathBuf,
    /// It began with `?`, and so may be missing.
    pub optional: bool,
    pub line: usize,
}

impl Display for PathEntry {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let mark = if self.optional { "?" } else { "" };
        write!(f, "\"{mark}{}\"", Escaped(&self.path.to_string_lossy()))
    }
}

impl PathEntry {
    /// The rest of the path, if it starts at the home directory.
    pub fn in_home(&self) -> Option<&Path> {
        self.path.strip_prefix("~").ok()
    }
}

impl Files {
    /// Of all lists.
    pub fn entries(&self) -> impl Iterator<Item = &PathEntry> {
        let lists = [
            &self.read,
            &self.write,
            &self.create,
            &self.exec,
            &self.deny,
        ];
        lists.into_iter().flatten()
    }

    /// Makes relative paths start at `directory`.
    pub(crate) fn anchor(&mut self, directory: &Path) {
        let Self {
            read,
            write,
            exec,
            create,
            deny,
        } = self;
        for entry in [read, write, exec, create, deny].into_iter().flatten() {
            if entry.in_home().is_none() {
                entry.path = directory.join(&entry.path).components().collect();
            }
        }
    }
}

/// Whether `path` is at or beneath `entry`, in which a final `*` stands for any ending.
pub fn covers_by_name(entry: &Path, path: &Path) -> bool {
    let [own, other] = [entry, path].map(|it| it.as_os_str().as_encoded_bytes());
    path.starts_with(entry)
        || own
            .strip_suffix(b"*")
            .is_some_and(|start| other.starts_with(start))
}

pub(crate) fn section(section: Value, lines: &Lines) -> Result<Files> {
    let keys = ["read", "write", "exec", "create", "deny"];
    let lists = section.table()?.fields("in [files]", keys)?;
    if let [None, None, None, None, Some(deny)] = lists {
        return Err(deny.mistake(
            "[files] allows only what it lists, so `deny` alone leaves nothing; to allow the \
             rest, add write = [\"/\"] and exec = [\"/\"]",
        ));
    }
    let list =
        |list: Option<Value>, stars| list.map_or(Ok(Vec::new()), |it| paths(it, stars, lines));
    let [read, write, exec, create, deny] = lists;
    Ok(Files {
        read: list(read, Stars::Literal)?,
        write: list(write, Stars::Literal)?,
        exec: list(exec, Stars::Literal)?,
        create: list(create, Stars::AtTheEnd)?,
        deny: list(deny, Stars::Refused)?,
    })
}

/// Where a path may be missing, one that was meant as a pattern would match nothing without a word.
#[derive(Clone, Copy, PartialEq)]
enum Stars {
    Literal,
    /// One may stand for the rest of the last name.
    AtTheEnd,
    Refused,
}

fn paths(list: Value, stars: Stars, lines: &Lines) -> Result<Vec<PathEntry>> {
    const WANTED: &str = "a list of paths, like [\"/usr\", \"out\", \"?/opt\"]";
    let entry = |item: Value| {
        let written = item.string().ok_or_else(|| item.expected(WANTED))?;
        let path = written.strip_prefix('?').unwrap_or(written);
        if path.is_empty() || path.contains('\0') {
            return Err(item.expected(WANTED));
        }
        if stars == Stars::Refused && path.contains('*') {
            return Err(item.mistake("`deny` has no patterns; name each file, or their directory"));
        }
        let start = path
            .strip_suffix('*')
            .filter(|it| !it.is_empty() && !it.ends_with('/'));
        if stars == Stars::AtTheEnd && start.unwrap_or(path).contains('*') {
            return Err(item.mistake("`*` can only end a name that has begun, as in \"out/tmp.*\""));
        }
        Ok(PathEntry {
            path: path.into(),
            optional: written.starts_with('?'),
            line: lines.line(item.offset()),
        })
    };
    list.list(WANTED)?.map(entry).collect()
}
