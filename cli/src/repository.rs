//! What a program could change to have the user's next git command run its code, unconfined.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs;
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail};

use crate::boot::SYSTEM_PATH;
use crate::route::Route;

pub const GIT: &str = ".git";
/// In the index, the mode of a submodule.
const GITLINK: &[u8] = b"160000 ";

/// git takes a directory with either for a repository.
pub const MARKS: [&str; 2] = [GIT, "HEAD"];
/// Seconds. A FIFO in `.git` would hold git up for good.
const GIT_LIMIT: u32 = 20;

/// What must stay as it is of the repository that a directory belongs to.
#[derive(Default)]
pub struct Repository {
    /// The real path of the work tree. No other repository may appear in it, since git would obey
    /// that one's settings wherever it lies nearer.
    pub work_tree: Option<PathBuf>,
    /// Some do not exist, and must not come to. Links in them are not resolved.
    pub protected: BTreeSet<PathBuf>,
    visited: BTreeSet<PathBuf>,
}

impl Repository {
    /// Empty if the real path `directory` is in none.
    pub fn around(directory: &Path) -> Result<Self> {
        let has_git = |path: &&Path| path.join(GIT).symlink_metadata().is_ok();
        let mut found = Self::default();
        if let Some(top) = directory.ancestors().find(has_git) {
            found.work_tree = Some(top.into());
            let context = || format!("cannot examine the repository in {}", top.display());
            found.add_work_tree(top).with_context(context)?;
        }
        // Hooks may be kept at the top of the tree, and the tree must stay writable all the same.
        found
            .protected
            .retain(|path| !directory.starts_with(end(path)));
        Ok(found)
    }

    /// Lifts the protection of the real path `named`. False if that has none of its own.
    pub fn release(&mut self, named: &Path) -> bool {
        let is_among = self.protected.iter().any(|path| end(path) == named);
        if is_among {
            self.protected.retain(|path| !end(path).starts_with(named));
            self.work_tree.take_if(|_| named.ends_with(GIT));
        }
        is_among
    }

    fn add(&mut self, path: &Path) {
        self.protected.insert(path.into());
    }

    fn add_work_tree(&mut self, top: &Path) -> Result<()> {
        let name = top.join(GIT);
        self.add(&name);
        if !name.exists() || !top.canonicalize().is_ok_and(|it| self.visited.insert(it)) {
            return Ok(());
        }
        let own = named_in(&name, "gitdir: ", top).unwrap_or(name);
        let common = named_in(&own.join("commondir"), "", &own).unwrap_or(own.clone());
        let mut hooks = vec![common.join("hooks")];
        for path in [&own, &common, &common.join("config")] {
            self.add(path);
        }
        for (origin, key, value) in settings(top)? {
            if key == b"core.hookspath" {
                hooks.push(top.join(value));
            } else {
                self.add(&top.join(origin).with_file_name(value));
            }
        }
        // A hook is often a link into the work tree.
        for directory in hooks {
            self.add(&directory);
            for hook in fs::read_dir(directory).into_iter().flatten().flatten() {
                if hook.file_type().is_ok_and(|kind| kind.is_symlink()) {
                    self.add(&hook.path());
                }
            }
        }
        // `git status` runs git in each submodule, as soon as there is a `.git` in it.
        for entry in git(top, &["ls-files", "--stage", "-z"])?.split(|&byte| byte == 0) {
            if let Some((_, path)) = split(entry, b'\t').filter(|_| entry.starts_with(GITLINK)) {
                self.add_work_tree(&top.join(OsStr::from_bytes(path)))?;
            }
        }
        Ok(())
    }
}

pub fn is_mark(path: &Path) -> bool {
    MARKS.iter().any(|mark| path.ends_with(mark))
}

/// The outermost entry on the way from `top` to `path` that is a mark, or lies beside a `HEAD` as a
/// bare repository's settings do.
pub fn part_around<'a>(path: &'a Path, top: &Path) -> Option<&'a Path> {
    let way = path.ancestors().take_while(|it| *it != top);
    let way = way.filter(|it| it.starts_with(top));
    way.filter(|it| is_mark(it) || it.with_file_name("HEAD").is_file())
        .last()
}

fn end(path: &Path) -> PathBuf {
    Route::to(path).map_or(path.into(), |route| route.end)
}

/// The path that `file` holds after `prefix`, from `start`.
fn named_in(file: &Path, prefix: &str, start: &Path) -> Option<PathBuf> {
    let text = file.is_file().then(|| fs::read(file))?.ok()?;
    let path = text.strip_prefix(prefix.as_bytes())?.trim_ascii_end();
    Some(start.join(OsStr::from_bytes(path)))
}

/// The file, key and value of each setting that names hooks or more settings.
fn settings(top: &Path) -> Result<Vec<(PathBuf, Vec<u8>, PathBuf)>> {
    let keys = r"^(core\.hookspath|include(if\..*)?\.path)$";
    let options = ["--null", "--show-origin", "--type=path", "--get-regexp"];
    let output = git(top, &[&["config"], &options[..], &[keys]].concat())?;
    let fields = Vec::from_iter(output.split(|&byte| byte == 0));
    let path = |bytes| PathBuf::from(OsStr::from_bytes(bytes));
    let settings = fields.as_chunks().0.iter().filter_map(|[origin, setting]| {
        let (key, value) = split(setting, b'\n')?;
        let origin = origin.strip_prefix(b"file:")?;
        Some((path(origin), key.to_vec(), path(value)))
    });
    Ok(settings.collect())
}

fn split(bytes: &[u8], separator: u8) -> Option<(&[u8], &[u8])> {
    let at = bytes.iter().position(|&byte| byte == separator)?;
    Some((&bytes[..at], &bytes[at + 1..]))
}

/// Empty where there is no git, or the repository is one that git cannot use.
#[expect(unsafe_code, reason = "set-up between fork and exec")]
fn git(top: &Path, arguments: &[&str]) -> Result<Vec<u8>> {
    let mut git = Command::new("git");
    // The caller's PATH may lead into the project, where an earlier run could have left a `git`.
    git.env("PATH", SYSTEM_PATH).current_dir(top);
    // These are set where we are called from a hook.
    for name in ["GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE"] {
        git.env_remove(name);
    }
    // An earlier run may even have made the repository, so it gets to start no monitor, hook or fetch.
    git.env("GIT_ALLOW_PROTOCOL", "none")
        .env("GIT_NO_LAZY_FETCH", "1");
    git.args(["-c", "core.fsmonitor=", "-c", "core.hooksPath=/dev/null"]);
    // Its owner's git will use it, even if ours would not.
    git.args(["-c", "safe.directory=*"]).args(arguments);
    // SAFETY: it only makes a system call.
    unsafe {
        git.pre_exec(|| {
            libc::alarm(GIT_LIMIT);
            Ok(())
        })
    };
    match git.stdin(Stdio::null()).stderr(Stdio::null()).output() {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
        Err(error) => Err(error).context("cannot run git"),
        Ok(output) if output.status.code().is_none() => bail!("git did not finish"),
        Ok(output) => Ok(output.stdout),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What is protected for a program in `directory`, after `script` has run in an empty one.
    fn protected(script: &str, directory: &str) -> Vec<String> {
        let guard = tempfile::tempdir().unwrap();
        let root = guard.path().canonicalize().unwrap();
        let mut shell = Command::new("sh");
        let shell = shell.args(["-ec", script]).current_dir(&root);
        assert!(shell.status().unwrap().success());
        let paths = Repository::around(&root.join(directory)).unwrap().protected;
        let paths = paths.iter().flat_map(|it| Route::to(it).unwrap().stops());
        let paths = BTreeSet::from_iter(paths);
        let inside = paths.iter().filter_map(|it| it.strip_prefix(&root).ok());
        let names = inside.map(|it| it.to_str().unwrap().to_owned());
        names.filter(|name| !name.contains("git/")).collect()
    }

    #[test]
    fn the_repository_may_lie_above_the_directory() {
        assert_eq!(protected("mkdir a", "a"), [""; 0]);
        assert_eq!(protected("git init -q; mkdir a", "a"), [".git"]);
    }

    #[test]
    fn whatever_git_is_led_to_is_protected() {
        let script = "git init -q --separate-git-dir=real.git; mkdir tools real.git/hooks -p
            ln -s ../../tools/check real.git/hooks/pre-commit
            git config core.hooksPath tools/hooks; git config include.path ../local.conf
            git update-index --add --cacheinfo 160000,$(printf %040d 1),vendor/library";
        let expected = [
            ".git",
            "local.conf",
            "real.git",
            "tools/check",
            "tools/hooks",
            "vendor/library/.git",
        ];
        assert_eq!(protected(script, ""), expected);
    }

    #[test]
    fn hooks_at_the_top_leave_the_tree_writable() {
        let script = "git init -q; git config core.hooksPath .";
        assert_eq!(protected(script, ""), [".git"]);
    }
}
