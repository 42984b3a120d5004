//! The paths of `[files]`.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::path::{Component, Path, PathBuf};

use rustix::fs::{Mode, OFlags};
use rustix::process::Pid;
use vmpl_confine::{FileAccess, Grant};
use vmpl_error::Error;
use vmpl_policy::{Escaped, Files, PathEntry, Policy};

use super::launch;

/// Every dynamic program is started through it, and nobody thinks of listing it.
const LOADER: &str = "/lib64/ld-linux-x86-64.so.2";
/// Linux follows no more for one path.
const MAX_LINKS: u32 = 40;

fn entries(files: &Files) -> impl Iterator<Item = (&PathEntry, FileAccess)> {
    let lists = [
        (&files.read, FileAccess::Read),
        (&files.write, FileAccess::Write),
        (&files.exec, FileAccess::Exec),
    ];
    let lists = lists.into_iter();
    lists.flat_map(|(list, access)| list.iter().map(move |entry| (entry, access)))
}

pub(super) fn grants(files: &Files) -> Vec<Grant> {
    let listed = entries(files).map(|(entry, access)| Grant {
        path: reachable(&entry.path).into(),
        access,
        optional: entry.optional,
    });
    listed.chain([launch::grant(LOADER.into())]).collect()
}

/// Refuses a policy with a path that leads nowhere, or wherever an earlier run has chosen. `advice`
/// follows the message about a missing one.
pub fn check_paths(policy: &Policy, advice: &str) -> Result<(), Error> {
    let writable = policy.files.iter().flat_map(|files| &files.write);
    let writable = Vec::from_iter(writable.flat_map(|it| reachable(&it.path).canonicalize()));
    let is_missing =
        |error: &io::Error| matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory);
    for (entry, _) in policy.files.iter().flat_map(entries) {
        let path = reachable(&entry.path);
        let reason = match fs::metadata(&path).map(|_| link_out_of(&writable, &path, MAX_LINKS)) {
            Ok(None) => continue,
            Ok(Some(link)) => format!(
                "follows the link \"{}\" out of a directory in `write`, where the program can \
                 redirect it; name its target instead",
                Escaped(&link.to_string_lossy())
            ),
            Err(error) if is_missing(&error) && entry.optional => continue,
            Err(error) if is_missing(&error) => format!(
                "does not exist; create it, or mark it as optional with a leading `?`{advice}"
            ),
            Err(error) => format!("cannot be reached: {error}"),
        };
        let (name, line, path) = (policy.name(), entry.line, path.to_string_lossy());
        let message = format!("{name}:{line}: \"{}\" in [files] {reason}", Escaped(&path));
        return Err(Error::new(libc::EINVAL, message));
    }
    Ok(())
}

/// A link on the way to `path` that lies in one of the `writable` directories, and leaves it.
fn link_out_of(writable: &[PathBuf], path: &Path, links_left: u32) -> Option<PathBuf> {
    path.ancestors().find_map(|link| {
        // With a final slash or dot, Linux would follow it.
        let link: PathBuf = link.components().collect();
        let text = link.read_link().ok()?;
        let home = std::path::absolute(&link)
            .ok()?
            .parent()?
            .canonicalize()
            .ok()?;
        let target = link.canonicalize().ok()?;
        if writable
            .iter()
            .any(|it| home.starts_with(it) && !target.starts_with(it))
        {
            return Some(link);
        }
        link_out_of(writable, &home.join(text), links_left.checked_sub(1)?)
    })
}

/// Lets `..` lead out of a directory that does not exist. A fresh guest has only what is shared
/// with it, and that need not include the directory of the policy.
fn reachable(path: &Path) -> PathBuf {
    let mut result = PathBuf::new();
    for component in path.components() {
        if component == Component::ParentDir && matches!(result.try_exists(), Ok(false)) {
            result.pop();
        } else {
            result.push(component);
        }
    }
    result
}

/// Holds `path` open if it is in `/proc`. Linux drops unused entries there when memory is short, and
/// makes new inodes for them, which Landlock's rule does not know.
pub(super) fn pin(path: &Path, first: Pid) -> Option<OwnedFd> {
    let inside = path.strip_prefix("/proc").ok()?;
    let path = match inside.strip_prefix("self") {
        Ok(rest) => Path::new(&format!("/proc/{}", first.as_raw_pid())).join(rest),
        Err(_) => path.to_owned(),
    };
    let path: PathBuf = path.components().collect();
    rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_path_is_refused_with_its_line_unless_it_is_optional() {
        let check = |entry: &str| {
            let text = format!("version = 1\n[files]\nread = ['/usr',\n'{entry}']");
            check_paths(&Policy::parse(&text, "p.toml").unwrap(), "; advice")
        };
        for missing in ["/no/such", "/dev/null/x"] {
            let message = check(missing).unwrap_err().to_string();
            let start = format!("p.toml:4: \"{missing}\" in [files] does not exist");
            assert!(message.starts_with(&start), "{message}");
            assert!(message.ends_with("; advice"), "{message}");
            check(&format!("?{missing}")).unwrap();
        }
    }

    #[test]
    fn a_link_that_the_program_can_redirect_may_not_widen_an_entry() {
        let directory = tempfile::tempdir().unwrap();
        let root = directory.path().display();
        fs::create_dir_all(directory.path().join("w/real")).unwrap();
        for (link, target) in [
            ("w/planted", "/usr"),
            ("w/inside", "real"),
            ("users", "/usr"),
            ("indirect", "w/planted/bin"),
        ] {
            std::os::unix::fs::symlink(target, directory.path().join(link)).unwrap();
        }
        let check = |entry| {
            let text = format!(
                "version = 1\nfiles = {{ write = ['{root}/w'], exec = ['?{root}/{entry}'] }}"
            );
            check_paths(&Policy::parse(&text, "p.toml").unwrap(), "")
        };
        for entry in ["w/planted", "w/planted/", "w/planted/bin", "indirect"] {
            let message = check(entry).unwrap_err().to_string();
            assert!(message.contains("/w/planted\" out of"), "{message}");
        }
        for entry in ["w/inside", "users"] {
            check(entry).unwrap();
        }
    }

    #[test]
    fn only_a_missing_directory_is_left_without_linux() {
        assert_eq!(reachable("/no/such/../../usr".as_ref()), Path::new("/usr"));
        assert_eq!(reachable("/bin/../x".as_ref()), Path::new("/bin/../x"));
    }
}
