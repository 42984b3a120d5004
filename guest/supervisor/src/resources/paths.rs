//! The paths of `[files]`.

use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::path::{Component, Path, PathBuf};

use rustix::fs::{Mode, OFlags};
use rustix::process::Pid;
use vmpl_confine::{FileAccess, Grant};
use vmpl_error::Error;
use vmpl_files::mount_table::{self, Mount};
use vmpl_files::route::Route;
use vmpl_policy::{Escaped, Files, PathEntry, Policy, covers_by_name};

use super::launch;
use crate::tree::{self, home};

/// Every dynamic program is started through it, and nobody thinks of listing it.
const LOADER: &str = "/lib64/ld-linux-x86-64.so.2";
/// Linux follows no more for one path.
const MAX_LINKS: u32 = 40;

/// Landlock would have to open these to a name in them, with their devices and sealed file systems.
const NO_PLACE_FOR_NAMES: [&str; 2] = ["/", "/dev"];

/// The path for the program.
pub(super) fn locate(entry: &PathEntry) -> PathBuf {
    match home().zip(entry.in_home()) {
        Some((home, rest)) => reachable(&home.join(rest)),
        None => reachable(&entry.path),
    }
}

/// What each entry allows, but for those of `deny`.
fn entries(files: &Files) -> impl Iterator<Item = (&PathEntry, Grant)> {
    let names = Vec::from_iter(files.create.iter().map(locate));
    let lists = [
        (&files.read, FileAccess::Read),
        (&files.write, FileAccess::Write),
        (&files.create, FileAccess::Write),
        (&files.exec, FileAccess::Exec),
    ];
    let entries = lists
        .into_iter()
        .flat_map(|(list, access)| list.iter().map(move |it| (it, access)));
    entries.map(move |(entry, access)| {
        let path = locate(entry);
        // What lies in an entry of `create` may be missing too, or be replaced.
        let outermost = path
            .ancestors()
            .filter(|it| names.iter().any(|name| covers_by_name(name, it)))
            .last();
        let is_directory = |it: &&Path| tree::metadata(it).is_ok_and(|it| it.is_dir());
        let directory = outermost.and_then(|it| it.ancestors().skip(1).find(is_directory));
        let name = directory.and_then(|it| path.strip_prefix(it).ok());
        let name = name.filter(|it| it.iter().all(|name| name != ".."));
        let grant = Grant {
            path: name.and(directory).unwrap_or(&path).into(),
            name: name.map(Into::into),
            access,
            optional: entry.optional,
        };
        (entry, grant)
    })
}

pub(super) fn grants(files: &Files) -> Vec<Grant> {
    let shares = shares_beside_image();
    // An image's link to `/proc/PID/root` leads nowhere yet, if that is to be the program's id.
    let is_settled = |grant: &Grant| {
        let path = Path::new(&grant.path);
        shares
            .as_ref()
            .is_ok_and(|it| it.is_empty() || path.exists() && link_into_share(it, path).is_none())
    };
    let listed = entries(files).map(|(_, grant)| grant).filter(is_settled);
    // In a foreign root, that name may lead to a directory or to a secret.
    let loader = Some(PathBuf::from(LOADER)).filter(|it| launch::is_program(it));
    listed.chain(loader.map(launch::grant)).collect()
}

/// Refuses a policy with a path that leads nowhere, or wherever an earlier run has chosen. `advice`
/// follows the message about a missing one.
pub fn check_paths(policy: &Policy, advice: &str) -> Result<(), Error> {
    let Some(files) = &policy.files else {
        return Ok(());
    };
    if let Some(entry) = files
        .entries()
        .find(|it| it.in_home().is_some() && home().is_none())
    {
        return Err(unfit(policy, entry, "needs an absolute path in HOME"));
    }
    let writable = entries(files).filter(|(_, it)| it.access == FileAccess::Write);
    let writable =
        Vec::from_iter(writable.filter_map(|(_, grant)| grant.resolved_by(tree::canonicalize)));
    let shares = shares_beside_image().map_err(|error| Error::os("list the mounts", error))?;
    let is_missing =
        |error: &io::Error| matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory);
    for (entry, grant) in entries(files) {
        let path = Path::new(&grant.path);
        let has_no_place = grant.name.is_some()
            && tree::canonicalize(path)
                .is_ok_and(|real| NO_PLACE_FOR_NAMES.map(Path::new).contains(&&*real));
        if let Some(link) = link_into_share(&shares, path) {
            let link = Escaped(&link.to_string_lossy()).to_string();
            let reason =
                format!("follows the image's link \"{link}\" to a share; name its target instead");
            return Err(unfit(policy, entry, &reason));
        }
        let reason = match tree::metadata(path).map(|_| link_out_of(&writable, path, MAX_LINKS)) {
            _ if has_no_place => format!(
                "would be made in {}, where `create` cannot; make it first, and use `write`{advice}",
                path.display()
            ),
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
        return Err(unfit(policy, entry, &reason));
    }
    Ok(())
}

pub(super) fn unfit(policy: &Policy, entry: &PathEntry, reason: &str) -> Error {
    let (name, line, path) = (policy.name(), entry.line, locate(entry));
    let path = Escaped(&path.to_string_lossy()).to_string();
    Error::new(
        libc::EINVAL,
        format!("{name}:{line}: \"{path}\" in [files] {reason}"),
    )
}

/// Empty unless the root is an image's, as with `--rootfs`.
fn shares_beside_image() -> io::Result<Vec<PathBuf>> {
    let is_image = !tree::is_remote()
        && rustix::fs::statfs("/").is_ok_and(|it| it.f_type == libc::OVERLAYFS_SUPER_MAGIC);
    let table = is_image
        .then(mount_table::read)
        .transpose()?
        .unwrap_or_default();
    let mounts = mount_table::parse(&table).ok_or(ErrorKind::InvalidData)?;
    // Parts of the image, such as `/etc`, are mounted on themselves.
    let is_share = |it: &Mount| it.whole && matches!(it.kind, b"virtiofs" | b"overlay");
    let points = mounts.into_iter().filter(is_share).map(|it| it.path);
    Ok(points.filter(|it| it.parent().is_some()).collect())
}

/// A link outside the `shares` by which `path` leads into one, or to a directory above it.
fn link_into_share(shares: &[PathBuf], path: &Path) -> Option<PathBuf> {
    let route = (!shares.is_empty()).then(|| Route::to(path))??;
    let is_shared = |path: &Path| shares.iter().any(|it| path.starts_with(it));
    let is_exposed = is_shared(&route.end) || shares.iter().any(|it| it.starts_with(&route.end));
    // `/dev/stdout` and `/proc/self` are ours.
    let is_images = |link: &PathBuf| {
        !is_shared(link) && !link.starts_with("/dev") && !link.starts_with("/proc")
    };
    route
        .links
        .into_iter()
        .find(is_images)
        .filter(|_| is_exposed)
}

/// A link on the way to `path` that lies in one of the `writable` directories, and leaves it.
fn link_out_of(writable: &[PathBuf], path: &Path, links_left: u32) -> Option<PathBuf> {
    path.ancestors().find_map(|link| {
        // With a final slash or dot, Linux would follow it.
        let link: PathBuf = link.components().collect();
        let text = tree::read_link(&link).ok()?;
        let home = tree::canonicalize(std::path::absolute(&link).ok()?.parent()?).ok()?;
        let (place, target) = (
            home.join(link.file_name()?),
            tree::canonicalize(&link).ok()?,
        );
        if writable
            .iter()
            .any(|it| covers_by_name(it, &place) && !covers_by_name(it, &target))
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
        let is_missing = |it| tree::metadata(it).is_err_and(|it| it.kind() == ErrorKind::NotFound);
        if component == Component::ParentDir && is_missing(&result) {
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
    use std::fs;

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
    fn an_entry_of_create_is_a_name_and_so_is_what_lies_in_it() {
        let directory = tempfile::tempdir().unwrap();
        let top = directory.path();
        fs::create_dir_all(top.join("used/build/bin")).unwrap();
        std::os::unix::fs::symlink("/usr", top.join("planted")).unwrap();
        std::os::unix::fs::symlink("planted", top.join("users")).unwrap();
        let policy = |lists: &str| {
            let lists = lists.replace('@', top.to_str().unwrap());
            Policy::parse(&format!("version = 1\nfiles = {{ {lists} }}"), "p").unwrap()
        };
        let lists = "create = ['@/clean/build', '@/used/build'], exec = ['@/used/build/bin']";
        let found = grants(&policy(lists).files.unwrap()).into_iter();
        let found = Vec::from_iter(found.filter_map(|it| Some((PathBuf::from(it.path), it.name?))));
        let expected = [
            ("", "clean/build"),
            ("used", "build"),
            ("used", "build/bin"),
        ];
        assert_eq!(
            found,
            expected.map(|(path, name)| (top.join(path), name.into()))
        );
        for (lists, reason) in [
            ("create = ['/no/such']", "would be made in /,"),
            (
                "create = ['@/planted'], read = ['@/users']",
                "/planted\" out of",
            ),
        ] {
            let message = check_paths(&policy(lists), "").unwrap_err().to_string();
            assert!(message.contains(reason), "{message}");
        }
    }

    #[test]
    fn only_a_missing_directory_is_left_without_linux() {
        assert_eq!(reachable("/no/such/../../usr".as_ref()), Path::new("/usr"));
        assert_eq!(reachable("/bin/../x".as_ref()), Path::new("/bin/../x"));
    }
}
