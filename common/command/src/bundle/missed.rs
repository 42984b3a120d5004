//! Names the paths that the program looked for, and its bundle lacks.
//!
//! Programs probe many that exist nowhere. Only the operator's machine can tell which do, so the
//! supervisor sends all of them here, one on a line.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{BufRead, BufReader, Read, Seek};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::MemfdFlags;
use vmpl_bundle::DIRECTORY;
use vmpl_process::exit;
use vmpl_process::message::say;

/// More than an honest supervisor sends.
const MAX_SIZE: u64 = 16 << 20;
const MAX_NAMED: usize = 10;
/// Of a run that has failed, so many of the last are named although they are not here either.
const LAST: usize = 3;
/// Every run looks for these, and none needs them. Each is a part of a path, with a slash at its end.
#[rustfmt::skip]
const NOISE: [&str; 11] = [
    "/etc/ld.so.", "/glibc-hwcaps/", "/tls/", "/x86_64/", "/haswell/", "/avx512_1/", "/xeon_phi/",
    "/nscd/", "__pycache__/", "pyvenv.cfg/", "/sitecustomize.",
];
/// Most do as well without these, so they are named only for a failure that nothing else explains.
#[rustfmt::skip]
const OPTIONAL: [&str; 10] = [
    "/usr/lib/locale/", "/usr/share/locale/", "/gconv/", "/etc/localtime/", "/etc/nsswitch.conf/",
    "/etc/passwd/", "/etc/group/", "/openssl.cnf/", "/selinux/", "/sys/",
];

pub struct Missed(File);

impl Missed {
    pub fn new() -> Result<Self> {
        let file = rustix::fs::memfd_create(c"missed", MemfdFlags::CLOEXEC);
        Ok(Self(file.context("cannot make a temporary file")?.into()))
    }

    pub fn writer(&self) -> Result<File> {
        Ok(self.0.try_clone()?)
    }

    /// `status` is that of the run.
    pub fn tell(mut self, status: u8) {
        // A memfd cannot fail to.
        let _ = self.0.rewind();
        let lines = BufReader::new(self.0.take(MAX_SIZE)).split(b'\n');
        let paths = lines.map_while(Result::ok);
        let paths = Vec::from_iter(paths.map(|it| PathBuf::from(OsStr::from_bytes(&it))));
        // A service always ends so.
        let is_stopped = [exit::TIMED_OUT, exit::signaled(2), exit::signaled(15)].contains(&status);
        let has_failed = status != 0 && !is_stopped;
        let exists = |path: &Path| path.symlink_metadata().is_ok();
        summary(&paths, has_failed, exists)
            .into_iter()
            .for_each(say);
    }
}

/// As `trusted` would have it.
fn spelling(path: &Path) -> &Path {
    path.strip_prefix(DIRECTORY).unwrap_or(path)
}

fn summary(paths: &[PathBuf], has_failed: bool, exists: impl Fn(&Path) -> bool) -> Vec<String> {
    let is_among = |parts: &[&str], path: &Path| {
        let text = format!("{}/", path.display());
        parts.iter().any(|it| text.contains(it))
    };
    // Python looks for each directory of packages, whether it imports from there or not.
    let is_optional =
        |it: &Path| is_among(&OPTIONAL, it) || it.to_string_lossy().ends_with("-packages");
    let paths = paths.iter().filter(|it| !is_among(&NOISE, it));
    let (present, absent): (Vec<_>, Vec<_>) =
        paths.map(|it| spelling(it)).partition(|it| exists(it));
    let (optional, mut present): (Vec<_>, Vec<_>) =
        present.into_iter().partition(|it| is_optional(it));
    if has_failed && present.is_empty() {
        present = optional;
    }
    // The last are the likeliest cause.
    let list = |paths: &[&Path], most: usize| {
        let last = &paths[paths.len().saturating_sub(most)..];
        Vec::from_iter(last.iter().map(|it| it.display().to_string())).join(", ")
    };
    let mut lines = Vec::new();
    if !present.is_empty() {
        let more = present.len().saturating_sub(MAX_NAMED);
        let more = (more > 0).then(|| format!(" and {more} more"));
        lines.push(format!(
            "the program looked for {}{}, which the bundle lacks; add what it needs to `trusted`",
            list(&present, MAX_NAMED),
            more.unwrap_or_default()
        ));
    }
    let absent = Vec::from_iter(absent.into_iter().filter(|it| !is_optional(it)));
    if has_failed && !absent.is_empty() {
        lines.push(format!(
            "the last paths that the program missed, and that this machine lacks too: {}",
            list(&absent, LAST)
        ));
    }
    lines
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lines(paths: &[&str], has_failed: bool) -> Vec<String> {
        let paths = Vec::from_iter(paths.iter().map(PathBuf::from));
        summary(&paths, has_failed, |it| !it.starts_with("/no"))
    }

    #[test]
    fn a_success_names_only_what_could_be_added() {
        let noise = [
            "/etc/ld.so.cache",
            "/app/__pycache__/a.pyc",
            "/usr/dist-packages",
            "/no/a",
        ];
        assert_eq!(lines(&noise, false), [""; 0]);
        let found = lines(
            &[&noise[..], &["/app/model.bin", "/usr/lib/x"]].concat(),
            false,
        );
        assert_eq!(found.len(), 1);
        assert!(
            found[0].contains("for model.bin, /usr/lib/x, which"),
            "{found:?}"
        );
    }

    #[test]
    fn the_loaders_probes_explain_no_failure() {
        let probes = ["/etc/ld.so.cache", "/no/x86_64", "/no/tls/libc.so.6"];
        assert_eq!(lines(&probes, true), [""; 0]);
    }

    #[test]
    fn a_failure_also_names_the_last_few() {
        let found = lines(&["/etc/passwd", "/no/1", "/no/2", "/no/3", "/no/4"], true);
        assert!(found[0].contains("/etc/passwd"), "{found:?}");
        assert!(found[1].ends_with(": /no/2, /no/3, /no/4"), "{found:?}");
    }
}
