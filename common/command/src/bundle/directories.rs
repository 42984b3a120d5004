//! Finds the operator's directories that a bundle names. Its author has chosen them, so each is checked.

use std::ffi::{OsStr, OsString};
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use vmpl_bundle::Manifest;
use vmpl_files::repository::{GIT, Repository};
use vmpl_files::route::Route;

/// All that an encrypted directory holds.
pub const STORE: &str = "store";
/// What may be there before the store: its first draft, and what a new file system starts with.
const NO_DATA: [&str; 2] = ["store.new", "lost+found"];

/// The real path of each `from`, in the order of the mounts. It may be missing.
pub fn find(manifest: &Manifest, start: &Path, shares: &[PathBuf]) -> Result<Vec<OsString>> {
    let shares = Vec::from_iter(shares.iter().filter_map(|it| it.canonicalize().ok()));
    let encrypted = (manifest.encrypted.iter()).map(|it| (&it.path, &it.from, true));
    let untrusted = (manifest.untrusted.iter()).map(|it| (&it.path, &it.from, false));
    let find_one = |(path, from, is_encrypted): (&Vec<u8>, &Vec<u8>, bool)| {
        let [path, from] = [path, from].map(|it| Path::new(OsStr::from_bytes(it)));
        let found = locate(from, start, &shares).and_then(|real| {
            check_contents(&real, is_encrypted)?;
            Ok(real.into())
        });
        found.with_context(|| {
            format!(
                "cannot give the bundle {} as {}",
                from.display(),
                path.display()
            )
        })
    };
    encrypted.chain(untrusted).map(find_one).collect()
}

fn locate(from: &Path, start: &Path, shares: &[PathBuf]) -> Result<PathBuf> {
    let real = Route::to(&start.join(from)).context("its links loop")?.end;
    let named = shares.iter().filter(|it| real.starts_with(it)).max();
    ensure!(
        named.is_some() || real.starts_with(start),
        "{0} lies outside the working directory; if you mean that, pass --share {0}",
        real.display()
    );
    // We make what is missing, so the guards of the run itself would come too late.
    let top = named.map_or(start, PathBuf::as_path);
    let below = real.strip_prefix(top).unwrap_or(&real);
    let is_guarded = |it: &PathBuf| real.starts_with(it) && !top.starts_with(it);
    ensure!(
        below.iter().all(|it| it != GIT)
            && !Repository::around(top)?.protected.iter().any(is_guarded),
        "git would run what is written there; if you mean that, pass --share {}",
        real.display()
    );
    Ok(real)
}

fn check_contents(directory: &Path, is_encrypted: bool) -> Result<()> {
    match directory.metadata() {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        found => ensure!(found?.is_dir(), "it is not a directory"),
    }
    if is_encrypted && directory.join(STORE).symlink_metadata().is_err() {
        for entry in directory.read_dir()? {
            let name = entry?.file_name();
            if NO_DATA.iter().all(|it| name != *it) {
                bail!(
                    "it has files, such as {}, and is not encrypted; convert it with \
                     `vmpl enclave encrypt`",
                    name.display()
                );
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn scratch() -> (tempfile::TempDir, PathBuf, PathBuf) {
        let guard = tempfile::tempdir().unwrap();
        let outer = guard.path().canonicalize().unwrap();
        let start = outer.join("start");
        fs::create_dir(&start).unwrap();
        (guard, outer, start)
    }

    #[test]
    fn only_a_share_leads_out_of_the_working_directory() {
        let (_guard, outer, start) = scratch();
        std::os::unix::fs::symlink("..", start.join("link")).unwrap();
        let find = |from: &Path, shares: &[PathBuf]| locate(from, &start, shares);
        assert_eq!(find("a/../b".as_ref(), &[]).unwrap(), start.join("b"));
        for from in ["../x".into(), "link/x".into(), outer.join("x")] {
            let error = find(&from, &[]).unwrap_err().to_string();
            assert!(error.contains("lies outside"), "{error}");
            let shared = find(&from, std::slice::from_ref(&outer));
            assert_eq!(shared.unwrap(), outer.join("x"));
        }
    }

    #[test]
    fn a_repository_is_given_only_by_name() {
        let (_guard, outer, start) = scratch();
        let hooks = Path::new("sub/.git/hooks");
        for shares in [vec![], vec![outer]] {
            let error = locate(hooks, &start, &shares).unwrap_err().to_string();
            assert!(error.contains("git would run"), "{error}");
        }
        locate(hooks, &start, &[start.join("sub/.git")]).unwrap();
    }

    #[test]
    fn plain_files_are_not_taken_for_an_encrypted_directory() {
        let (_guard, _, data) = scratch();
        check_contents(&data.join("missing"), true).unwrap();
        fs::write(data.join("store.new"), "").unwrap();
        check_contents(&data, true).unwrap();
        fs::write(data.join("plain"), "").unwrap();
        let error = check_contents(&data, true).unwrap_err().to_string();
        assert!(error.contains("vmpl enclave encrypt"), "{error}");
        check_contents(&data, false).unwrap();
        assert!(check_contents(&data.join("plain"), false).is_err());
        fs::write(data.join(STORE), "").unwrap();
        check_contents(&data, true).unwrap();
    }
}
