//! A bundle is public, so what is known to be secret never gets into one.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use vmpl_bundle::DIRECTORY;
use vmpl_command::learn::looks_secret;

use super::{Contents, is_own};

/// With these, a file of the project still counts as named like a secret.
const ENDINGS: [&str; 6] = ["", ".bin", ".hex", ".key", ".secret", ".txt"];

const PACKAGES: [&str; 3] = ["site-packages", "dist-packages", "node_modules"];

/// The first bytes of a regular file.
pub(super) fn start_of(path: &Path) -> io::Result<Vec<u8>> {
    let mut start = Vec::new();
    File::open(path)?.take(256).read_to_end(&mut start)?;
    Ok(start)
}

/// Whether `vmpl enclave keygen` has written the file, however it was saved since.
pub fn is_owner_key(path: &Path) -> io::Result<bool> {
    let mut start = start_of(path)?;
    start.retain(u8::is_ascii_graphic);
    let version = start.strip_prefix(b"vmplownerkey").and_then(<[u8]>::first);
    Ok(version.is_some_and(u8::is_ascii_digit))
}

/// Whether the file is that, or begins with a private key in PEM.
pub fn holds_key(path: &Path) -> bool {
    let start = start_of(path).unwrap_or_default();
    String::from_utf8_lossy(&start).contains("PRIVATE KEY-----")
        || is_owner_key(path).unwrap_or(false)
}

impl Contents<'_> {
    pub(super) fn refuse_secret(&self, place: &Path) -> Result<()> {
        const ADVICE: &str = "and a bundle is public; move it, or add it to `exclude`";
        let name = || self.name(place);
        let is_key = is_owner_key(&self.on_host(place)).with_context(name)?;
        ensure!(!is_key, "{} is an owner's key, {ADVICE}", name());
        ensure!(
            !self.is_named_like_secret(place),
            "{} is named like one of `secrets`, {ADVICE}",
            name()
        );
        let is_listed = self.enclave.trusted.iter().any(|it| it.path == place);
        ensure!(
            is_listed || !self.may_be_secret(place),
            "{} looks like a secret, {ADVICE}; if it is none, list it in `trusted` by itself",
            name()
        );
        Ok(())
    }

    /// Packages come with sample keys, which are no secret of the user's.
    fn may_be_secret(&self, place: &Path) -> bool {
        let is_packaged = place.starts_with("/usr")
            || PACKAGES.iter().any(|dir| place.iter().any(|it| it == *dir));
        !is_packaged
            && (looks_secret(place, DIRECTORY.as_ref(), None)
                || is_own(place) && holds_key(&self.on_host(place)))
    }

    pub fn is_named_like_secret(&self, place: &Path) -> bool {
        let name = place.file_name().unwrap_or_default().to_string_lossy();
        let endings = match is_own(place) {
            true => &ENDINGS[..],
            // A secret may well be called `env` or `passwd`.
            false if place.starts_with("/usr") => &[],
            false => &ENDINGS[..1],
        };
        let mut stems = endings.iter().filter_map(|it| name.strip_suffix(it));
        stems.any(|it| self.enclave.secrets.contains(it))
    }
}
