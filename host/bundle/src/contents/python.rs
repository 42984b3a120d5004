//! Python uses a `.pyc` only if its source has the date that it records, and compiling takes long.

use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use vmpl_bundle::Kind;

use super::Contents;
use super::refusals::start_of;

/// The first magic number of Python 3.7, whose header has flags.
const HAS_FLAGS: u16 = 3392;

/// `a/__pycache__/b.cpython-311.pyc` is made from `a/b.py`.
pub fn source_of(compiled: &Path) -> Option<PathBuf> {
    let directory = compiled.parent().filter(|it| it.ends_with("__pycache__"))?;
    let name = compiled.file_name()?.to_str()?.strip_suffix(".pyc")?;
    Some(directory.with_file_name(format!("{}.py", name.split('.').next()?)))
}

/// The source's date and size. `None` if it records the source's hash instead.
fn recorded(start: &[u8]) -> Option<[u32; 2]> {
    let words = start.first_chunk::<16>()?.as_chunks().0;
    let [magic, second, third, fourth] = [0, 1, 2, 3].map(|at| u32::from_le_bytes(words[at]));
    match (magic as u16 >= HAS_FLAGS, second) {
        (true, 0) => Some([third, fourth]),
        (true, _) => None,
        (false, _) => Some([second, third]),
    }
}

impl Contents<'_> {
    /// Gives each source the date that a packed and valid `.pyc` expects.
    pub(super) fn date_sources(&mut self) -> io::Result<()> {
        let mut dates = Vec::new();
        for (place, kind) in &self.files {
            let place = Path::new(place);
            let source = source_of(place).filter(|it| self.has(it));
            let (Kind::File { .. }, Some(Ok(way))) = (kind, source.map(|it| self.find(&it))) else {
                continue;
            };
            if self.inline.contains_key(place) || self.inline.contains_key(&way.end) {
                continue;
            }
            let now = fs::metadata(self.on_host(&way.end))?;
            let now = [now.mtime().cast_unsigned() as u32, now.len() as u32];
            if recorded(&start_of(&self.on_host(place))?) == Some(now) {
                dates.push((way.end, now[0]));
            }
        }
        for (source, date) in dates {
            if let Some(Kind::File { modified, .. }) = self.files.get_mut(source.as_os_str()) {
                *modified = date;
            }
        }
        Ok(())
    }

    /// Whether a `.pyc` of the project holds neither a date nor the project's path.
    pub fn is_portable(&self, place: &Path) -> bool {
        let check = || {
            self.find(place)
                .ok()
                .filter(|it| it.is_file() && it.end == place)?;
            let path = self.on_host(place);
            recorded(&start_of(&path).ok()?).is_none().then_some(())?;
            // The name that it was compiled under follows its length, of one byte or of four.
            let name = source_of(place)?.into_os_string().into_encoded_bytes();
            let (length, bytes) = ((name.len() as u32).to_le_bytes(), fs::read(path).ok()?);
            let forms = [&length[..1], &length].map(|it| [it, &name].concat());
            Some((forms.iter()).any(|form| bytes.windows(form.len()).any(|it| it == form)))
        };
        check().unwrap_or(false)
    }

    /// `directory` is a `__pycache__` of the project.
    pub(super) fn add_portable_bytecode(&mut self, directory: &Path) -> Result<()> {
        if !matches!(self.look(directory)?, Kind::Directory { .. }) {
            return Ok(());
        }
        for place in self.entries(directory)? {
            if self.is_portable(&place) {
                self.keep(&self.find(&place)?)?;
            } else if let Some(packages) =
                place.ancestors().find(|it| it.ends_with("site-packages"))
            {
                let packages = self.name(packages);
                let note = format!(
                    "the .pyc files in {packages} hold this directory's path, so they are left \
                     out, and Python compiles at each start. To avoid that, run with that Python, \
                     in the policy's directory: -m compileall -qf --invalidation-mode checked-hash \
                     -d /app/{packages} {packages}"
                );
                self.notes.insert(note);
            }
        }
        Ok(())
    }
}
