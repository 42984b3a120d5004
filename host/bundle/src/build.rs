//! From a policy to a bundle.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use vmpl_bundle::{CHUNK, Entry, HASHES_PER_PAGE, Hash, Head, Identity, Kind, Manifest};
use vmpl_crypto::sha256;
use vmpl_files::destinations::Destinations;
use vmpl_policy::Source;

use crate::contents::{Contents, DEFAULT_PATH, is_owner_key};
use crate::{rules, shown};

pub struct Built {
    pub identity: Identity,
    /// What the user should know.
    pub notes: Vec<String>,
}

/// Afterwards `output` is the whole bundle, or else what it was before.
pub fn build(policy_path: &Path, output: &Path, is_debug: bool) -> Result<Built> {
    let source = Source::read(policy_path)?;
    let (policy, name) = (source.parse()?, &source.name);
    let enclave = policy.enclave.as_ref().with_context(|| {
        format!("{name} has no [enclave] section; `vmpl enclave learn` writes one")
    })?;
    let mut destinations = Destinations::default();
    destinations.spare("the policy", policy_path)?;
    let destination = destinations.claim(output)?;
    let old = output.metadata().ok().filter(|it| it.is_file());
    ensure!(
        old.is_none() || !is_owner_key(output).unwrap_or(false),
        "cannot write {}: it is an owner's key",
        shown(output)
    );

    // An output that holds anything but a bundle may be an input, and is then spared below.
    let empty_output = old.filter(|it| it.len() == 0).map(|_| output);
    let left_out = Vec::from_iter(empty_output.into_iter().chain([policy_path]));
    let mut contents = Contents::new(enclave, &source.directory, &left_out)?;
    let program = contents.add_command().context("cannot pack the command")?;
    let mut trusted = Vec::from_iter(&enclave.trusted);
    trusted.sort_by_key(|it| &it.path);
    for entry in trusted {
        let added = contents.add(&entry.path);
        added.with_context(|| format!("{name}:{}: cannot pack this entry", entry.line))?;
    }
    let notes = contents.finish()?;

    let mut manifest = Manifest {
        is_debug,
        policy: policy.text_for_bundle(),
        program: program.into_os_string().into_vec(),
        ..enclave.manifest()
    };
    manifest.rules = rules::compile(&manifest.policy)?;
    if !enclave.env.contains_key("PATH") {
        (manifest.environment).push(format!("PATH={DEFAULT_PATH}").into());
    }
    manifest.environment.sort();
    for (place, kind) in &contents.files {
        if !contents.inline.contains_key(Path::new(place)) {
            destinations.spare("a trusted file", &contents.on_host(place.as_ref()))?;
        }
        let (path, kind) = (place.clone().into_vec(), kind.clone());
        manifest.files.push(Entry { path, kind });
    }
    // The head has its length already. Only these hashes change.
    manifest.table = vec![Hash::default(); manifest.chunks().div_ceil(HASHES_PER_PAGE) as usize];
    let draft = manifest.encode().context("cannot make this bundle")?;
    let identity = destination.replace_with(|file| {
        write(file, &draft, &contents).map_err(|error| io::Error::other(format!("{error:#}")))
    })?;
    Ok(Built { identity, notes })
}

/// Reads each byte once, so the hashes are those of what is written, whatever changes meanwhile.
fn write(file: &File, draft: &[u8], contents: &Contents) -> Result<Identity> {
    // By this a later build knows what an interrupted one has left.
    file.write_all_at(draft, 0)?;
    let head = Head::parse(draft)?;
    let mut writer = Writer {
        file,
        table_at: head.len,
        contents_at: head.contents_start(),
        page: Vec::new(),
        pages: Vec::new(),
    };
    for (place, kind) in &contents.files {
        let (place, &Kind::File { size, .. }) = (Path::new(place), kind) else {
            continue;
        };
        let path = contents.on_host(place);
        let open = || {
            let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
            File::options().read(true).custom_flags(flags).open(&path)
        };
        match contents.inline.get(place) {
            Some(text) => writer.copy(text.as_bytes(), size, place)?,
            None => writer.copy(open().with_context(|| shown(&path))?, size, &path)?,
        }
    }
    writer.end_page()?;
    let manifest = Manifest {
        table: writer.pages,
        ..head.manifest
    };
    let head = manifest.encode()?;
    file.write_all_at(&head, 0)?;
    Ok(Head::parse(&head)?.identity)
}

struct Writer<'a> {
    file: &'a File,
    table_at: u64,
    contents_at: u64,
    /// The hashes that are not yet in the table.
    page: Vec<Hash>,
    pages: Vec<Hash>,
}

impl Writer<'_> {
    fn copy(&mut self, mut from: impl Read, size: u64, name: &Path) -> Result<()> {
        let (mut chunk, mut left) = (Vec::with_capacity(CHUNK as usize), size);
        loop {
            chunk.clear();
            let read = (&mut from).take(CHUNK).read_to_end(&mut chunk);
            let count = read.with_context(|| shown(name))? as u64;
            ensure!(
                count == left.min(CHUNK),
                "{} changed while it was packed",
                shown(name)
            );
            if count == 0 {
                return Ok(());
            }
            self.file.write_all_at(&chunk, self.contents_at)?;
            (self.contents_at, left) = (self.contents_at + count, left - count);
            self.page.push(sha256(&chunk));
            if self.page.len() as u64 == HASHES_PER_PAGE {
                self.end_page()?;
            }
        }
    }

    fn end_page(&mut self) -> io::Result<()> {
        let page = std::mem::take(&mut self.page).into_flattened();
        self.file.write_all_at(&page, self.table_at)?;
        self.table_at += page.len() as u64;
        self.pages.extend((!page.is_empty()).then(|| sha256(&page)));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_that_has_grown_or_shrunk_is_refused() {
        let file = tempfile::tempfile().unwrap();
        let mut writer = Writer {
            file: &file,
            table_at: 0,
            contents_at: 0,
            page: Vec::new(),
            pages: Vec::new(),
        };
        for (size, now) in [(0, 1), (5, 4), (CHUNK, CHUNK + 1), (CHUNK + 1, CHUNK)] {
            let error = writer.copy(io::repeat(0).take(now), size, "a".as_ref());
            assert_eq!(
                error.unwrap_err().to_string(),
                "a changed while it was packed"
            );
        }
    }
}
