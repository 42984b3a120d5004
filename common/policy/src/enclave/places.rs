//! The keys of `[enclave]` that hold paths.

use std::os::unix::ffi::OsStringExt;
use std::path::{Component, Path, PathBuf};

use vmpl_bundle::{DIRECTORY, Encrypted, Manifest, SECRETS, Untrusted, is_within};

use super::{Enclave, check, text};
use crate::PathEntry;
use crate::error::{Lines, quote};
use crate::value::{Result, Value};

const PATHS: &str = "a list of paths, like [\"/usr/lib/python3.11\", \"app.py\"]";

/// Where a bundle has what a policy calls `path`. `None` if `..` leads out of `/app` or the root.
pub fn in_bundle(path: &Path) -> Option<PathBuf> {
    let top = Path::new(if path.has_root() { "/" } else { DIRECTORY });
    let mut place = top.to_owned();
    for component in path.components() {
        match component {
            Component::ParentDir if place == top => return None,
            Component::ParentDir => _ = place.pop(),
            Component::Normal(name) => place.push(name),
            _ => {}
        }
    }
    Some(place)
}

/// Whether the enclave's kernel provides `place`, so that no bundle can.
pub fn is_kernels(place: &Path) -> bool {
    let own = ["/dev", "/proc", SECRETS];
    own.iter().any(|it| place.starts_with(it))
}

fn place(written: &str, value: Value) -> Result<PathBuf> {
    let refuse = |why: &str| Err(value.mistake(format!("{} {why}", quote(written))));
    let Some(place) = in_bundle(written.as_ref()) else {
        return refuse("leads out of the policy's directory; move it in, or give its full path");
    };
    let is_long = place.as_os_str().len() >= 4096 || place.iter().any(|it| it.len() > 255);
    match written.chars().next() {
        None => refuse("is no path"),
        Some('?') => refuse("cannot be optional: a bundle has a file or lacks it"),
        Some('~') => refuse("would differ from user to user; give its full path"),
        _ if is_long || written.contains('\0') => refuse("is no path that Linux takes"),
        _ => Ok(place),
    }
}

/// The `path` and the `from` of an entry.
fn mount(entry: Value, path: Option<Value>, from: Option<Value>) -> Result<[Vec<u8>; 2]> {
    let lacks = |what| entry.mistake(format!("this entry needs {what}"));
    let path = path.ok_or_else(|| lacks("a `path`, where the program sees it"))?;
    let from = from.ok_or_else(|| lacks("a `from`, the operator's directory"))?;
    let path = place(text(path, "a path")?, path)?;
    let written = text(from, "a path")?;
    if !(1..4096).contains(&written.len()) || written.starts_with('~') {
        return Err(from.expected("a relative or a full path"));
    }
    let parts = Path::new(written).components();
    let from = match PathBuf::from_iter(parts.filter(|it| *it != Component::CurDir)) {
        from if from.as_os_str().is_empty() => ".".into(),
        from => from,
    };
    Ok([path, from].map(|it| it.into_os_string().into_vec()))
}

fn entries<'a>(list: Option<Value<'a>>, wanted: &str) -> Result<Vec<Value<'a>>> {
    list.map_or(Ok(Vec::new()), |it| Ok(it.list(wanted)?.collect()))
}

impl Enclave {
    /// The secrets have been read.
    pub(super) fn read_mounts(
        &mut self,
        encrypted: Option<Value>,
        untrusted: Option<Value>,
    ) -> Result<()> {
        let wanted = "a list like [{ path = \"/data\", from = \"data\", key = \"db-key\" }]";
        for entry in entries(encrypted, wanted)? {
            let keys = ["path", "from", "key"];
            let [path, from, key] = entry.table()?.fields("in `encrypted`", keys)?;
            let [path, from] = mount(entry, path, from)?;
            let key = key.ok_or_else(|| entry.mistake("this entry needs a `key`"))?;
            let name = key.string().filter(|it| self.secrets.contains(*it));
            let key = name.ok_or_else(|| key.expected("one of the names in `secrets`"))?;
            if self.encrypted.iter().any(|it| it.from == from) {
                return Err(entry.mistake("each encrypted directory needs a `from` of its own"));
            }
            let key = key.to_owned();
            self.encrypted.push(Encrypted { path, from, key });
            self.check_mounts(entry)?;
        }
        for entry in entries(
            untrusted,
            "a list like [{ path = \"/out\", from = \"out\" }]",
        )? {
            let [path, from] = entry.table()?.fields("in `untrusted`", ["path", "from"])?;
            let [path, from] = mount(entry, path, from)?;
            self.untrusted.push(Untrusted { path, from });
            self.check_mounts(entry)?;
        }
        self.encrypted.sort_by(|a, b| a.path.cmp(&b.path));
        self.untrusted.sort_by(|a, b| a.path.cmp(&b.path));
        Ok(())
    }

    fn check_mounts(&self, last: Value) -> Result<()> {
        let so_far = Manifest {
            owner: self.owner,
            secrets: self.secrets.iter().cloned().collect(),
            encrypted: self.encrypted.clone(),
            untrusted: self.untrusted.clone(),
            ..Manifest::default()
        };
        check(so_far, last)
    }

    /// Whether `place` is in an encrypted or an untrusted directory.
    pub fn is_mounted(&self, place: &Path) -> bool {
        let place = place.as_os_str().as_encoded_bytes();
        self.mounts().any(|it| is_within(place, it))
    }

    fn mounts(&self) -> impl Iterator<Item = &[u8]> {
        let encrypted = self.encrypted.iter().map(|it| &it.path[..]);
        encrypted.chain(self.untrusted.iter().map(|it| &it.path[..]))
    }

    /// The mounts have been read.
    pub(super) fn read_files(
        &mut self,
        trusted: Option<Value>,
        exclude: Option<Value>,
        inline: Option<Value>,
        lines: &Lines,
    ) -> Result<()> {
        for item in entries(exclude, PATHS)? {
            self.exclude.insert(place(text(item, PATHS)?, item)?);
        }
        for item in entries(trusted, PATHS)? {
            let path = self.trusted_place(text(item, PATHS)?, item)?;
            if self.exclude.contains(&path) {
                return Err(item.mistake("this path is in `exclude` too"));
            }
            self.trusted.push(PathEntry {
                path,
                optional: false,
                line: lines.line(item.offset()),
            });
        }
        let inline = inline.map(Value::table).transpose()?;
        for item in inline.iter().flat_map(|it| it.values()) {
            let path = self.trusted_place(item.key(), item)?;
            let wanted = "an entry of `inline` takes the file's text, as a string";
            let text = item.string().ok_or_else(|| item.mistake(wanted))?;
            let bytes = path.as_os_str().as_encoded_bytes();
            let own = ["/tmp", DIRECTORY, SECRETS].map(str::as_bytes);
            let next = self.inline.range(path.clone()..).next();
            if self.mounts().chain(own).any(|it| is_within(it, bytes))
                || next.is_some_and(|it| it.0.starts_with(&path))
                || path.ancestors().any(|it| self.inline.contains_key(it))
            {
                return Err(item.mistake("a directory or another file has this place"));
            }
            // TOML keeps the line endings of the file in a string of several lines.
            self.inline.insert(path, text.replace("\r\n", "\n"));
        }
        Ok(())
    }

    fn trusted_place(&self, written: &str, value: Value) -> Result<PathBuf> {
        let place = place(written, value)?;
        let why = if place.parent().is_none() {
            "would be the whole machine; list what the program needs"
        } else if is_kernels(&place) {
            "cannot be trusted: an enclave has its own /dev, /proc and /run/secrets"
        } else if self.is_mounted(&place) {
            "cannot be trusted: it lies in an encrypted or untrusted directory"
        } else {
            return Ok(place);
        };
        Err(value.mistake(format!("{} {why}", quote(written))))
    }
}
