//! A policy's lines, with those of the files that it includes in their places.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use vmpl_policy::{Source, quote};

use crate::{Error, logical_lines};

/// Minijail's compiler stops at 10.
const MAX_DEPTH: usize = 16;
const MAX_INCLUDES: usize = 64;
const MAX_MIB: usize = 4;
const MAX_LINES: usize = 50_000;

/// Reads a file. `None` if there is none at the path.
pub(super) type Read<'a> = &'a dyn Fn(&Path) -> Result<Option<Source>, String>;

pub(super) struct Line {
    pub place: String,
    /// Without its comment.
    pub text: String,
}

pub(super) struct Lines<'a> {
    pub lines: Vec<Line>,
    /// The includes that were not where they said, and where they were.
    pub moved: BTreeSet<String>,
    read: Read<'a>,
    /// The file that is being read, after those that led to it.
    open: Vec<PathBuf>,
    includes: usize,
    size: usize,
}

impl<'a> Lines<'a> {
    pub fn of(source: &Source, read: Read<'a>) -> Result<Self, Error> {
        let mut this = Self {
            lines: Vec::new(),
            moved: BTreeSet::new(),
            read,
            open: Vec::new(),
            includes: 0,
            size: source.text.len(),
        };
        this.add(source)?;
        Ok(this)
    }

    fn add(&mut self, source: &Source) -> Result<(), Error> {
        self.open.push(identity(source));
        for (number, text) in logical_lines(source, code)? {
            let place = format!("{}:{number}", source.name);
            let text = text.trim().to_owned();
            match text.split_once(char::is_whitespace) {
                Some(("@include", path)) => {
                    let included = self.include(source, Path::new(path.trim()));
                    self.add(&included.map_err(|why| Error::at(place, why))?)?;
                }
                _ if self.lines.len() == MAX_LINES => {
                    let why = format!("the policy has more than {MAX_LINES} lines, the limit");
                    return Err(Error::at(place, why));
                }
                _ => self.lines.push(Line { place, text }),
            }
        }
        self.open.pop();
        Ok(())
    }

    fn include(&mut self, from: &Source, path: &Path) -> Result<Source, String> {
        self.includes += 1;
        if self.includes > MAX_INCLUDES {
            return Err(format!(
                "more than {MAX_INCLUDES} files are included, the limit"
            ));
        }
        if self.open.len() > MAX_DEPTH {
            return Err(format!(
                "includes nest more than {MAX_DEPTH} deep, the limit"
            ));
        }
        let source = self.find(from, path)?;
        if self.open.contains(&identity(&source)) {
            return Err(format!("{} includes itself", source.name));
        }
        self.size += source.text.len();
        if self.size > MAX_MIB << 20 {
            return Err(format!(
                "the files have more than {MAX_MIB} MiB together, the limit"
            ));
        }
        Ok(source)
    }

    fn find(&mut self, from: &Source, path: &Path) -> Result<Source, String> {
        let named = PathBuf::from_iter(from.directory.join(path).components());
        if let Some(source) = (self.read)(&named)? {
            return Ok(source);
        }
        // In a source tree, policies name each other by where they will be installed. And libminijail
        // starts a relative path at the working directory, where the compiler starts at the file.
        let (other, there) = match path.file_name() {
            Some(name) if path.is_absolute() => {
                (from.directory.join(name), "in the same directory")
            }
            _ => (path.to_owned(), "in the working directory"),
        };
        let found = (self.read)(&other)?.filter(|source| identity(source) != identity(from));
        let source = found.ok_or_else(|| {
            let path = quote(&path.to_string_lossy());
            format!("no such file as {path} to include, nor one {there}")
        })?;
        let moved = format!("{} ({there})", path.display());
        self.moved.insert(moved);
        Ok(source)
    }
}

/// The same for every path to a file, but for links to it. Those run into [`MAX_DEPTH`] at worst.
fn identity(source: &Source) -> PathBuf {
    let name = Path::new(&source.name).file_name();
    source.directory.join(name.unwrap_or_default())
}

fn code(line: &str) -> Option<(&str, bool)> {
    let line = line.trim();
    let code = line.split('#').next().unwrap_or_default().trim_end();
    let continues = line.ends_with('\\') || code.ends_with('\\');
    (!line.starts_with('#')).then_some((code.strip_suffix('\\').unwrap_or(code), continues))
}
