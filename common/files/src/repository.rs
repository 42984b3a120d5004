//! What a program could change to have the user's next git command run its code, unconfined.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs;
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};

use crate::SYSTEM_PATH;
use crate::route::Route;

pub const GIT: &str = ".git";
/// In the index, the mode of a submodule.
const GITLINK: &[u8] = b"160000 ";

/// git takes a directory with either for a repository.
pub const MARKS: [&str; 2] = [GIT, "HEAD"];
/// Seconds. A FIFO in `.git` would hold git up for good.
const GIT_LIMIT: u32 = 20;
/// The names that git runs from a directory of hooks, as in githooks(5).
const HOOKS: &str = "applypatch-msg commit-msg fsmonitor-watchman p4-changelist p4-post-changelist
    p4-pre-submit p4-prepare-changelist post-applypatch post-checkout post-commit post-index-change
    post-merge post-receive post-rewrite post-update pre-applypatch pre-auto-gc pre-commit
    pre-merge-commit pre-push pre-rebase pre-receive prepare-commit-msg proc-receive
    push-to-checkout reference-transaction sendemail-validate update";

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
        check_not_closed(&directory.join(GIT))?;
        if let Some(top) = directory.ancestors().find(has_git) {
            found.work_tree = Some(top.into());
            let context = || format!("cannot examine the repository in {}", top.display());
            found.add_work_tree(top).with_context(context)?;
        }
        // Hooks may be kept at the top of the tree, and the rest of it must stay writable.
        let is_around = |path: &PathBuf| directory.starts_with(end(path));
        for path in Vec::from_iter(found.protected.extract_if(.., is_around)) {
            found.protected.extend(hooks_in(&end(&path)));
        }
        Ok(found)
    }

    /// Lifts the protection of the real path `named`. False if that has none of its own.
    pub fn release(&mut self, named: &Path) -> bool {
        let before = self.protected.len();
        for hook in hooks_in(named) {
            self.protected.remove(&hook);
        }
        if self.protected.iter().any(|path| end(path) == named) {
            self.protected.retain(|path| !end(path).starts_with(named));
            self.work_tree.take_if(|_| named.ends_with(GIT));
        }
        self.protected.len() < before
    }

    fn add(&mut self, path: &Path) -> Result<()> {
        self.protected.insert(path.into());
        check_not_closed(path)
    }

    fn add_work_tree(&mut self, top: &Path) -> Result<()> {
        let name = top.join(GIT);
        self.add(&name)?;
        if !name.exists() || !top.canonicalize().is_ok_and(|it| self.visited.insert(it)) {
            return Ok(());
        }
        let own = named_in(&name, "gitdir: ", top).unwrap_or(name);
        let common = named_in(&own.join("commondir"), "", &own).unwrap_or(own.clone());
        let mut hooks = vec![common.join("hooks")];
        for path in [&own, &common, &common.join("config")] {
            self.add(path)?;
        }
        for (origin, key, value) in settings(top)? {
            if key == b"core.hookspath" {
                hooks.push(top.join(value));
            } else {
                self.add(&top.join(origin).with_file_name(value))?;
            }
        }
        // A hook is often a link into the work tree.
        for directory in hooks {
            self.add(&directory)?;
            for hook in fs::read_dir(directory).into_iter().flatten().flatten() {
                if hook.file_type().is_ok_and(|kind| kind.is_symlink()) {
                    self.add(&hook.path())?;
                }
            }
        }
        // `git status` runs git in each submodule, as soon as there is a `.git` in it.
        for entry in git(top, &["ls-files", "--stage", "-z"])?.split(|&byte| byte == 0) {
            if let Some((_, path)) = split(entry, b'\t').filter(|_| entry.starts_with(GITLINK)) {
                self.add_work_tree(&top.join(OsStr::from_bytes(path)))?;
            }
        }
        // A linked work tree has its own copy of the hooks that are tracked.
        let records = fs::read_dir(common.join("worktrees")).into_iter().flatten();
        for record in records.flatten().map(|entry| entry.path()) {
            let name = named_in(&record.join("gitdir"), "", &record);
            if let Some(linked) = name.as_deref().and_then(Path::parent)
                && end(linked).starts_with(top)
            {
                self.add_work_tree(linked)?;
            }
        }
        Ok(())
    }
}

fn hooks_in(directory: &Path) -> impl Iterator<Item = PathBuf> {
    HOOKS.split_whitespace().map(|name| directory.join(name))
}

/// Fails if `path` is, or lies behind, a directory of the caller's that is closed to the caller. One
/// run could close it to hide what the next must protect, and that one could open it again.
fn check_not_closed(path: &Path) -> Result<()> {
    if fs::read_dir(path).is_err_and(|error| error.kind() == ErrorKind::PermissionDenied) {
        let end = end(path);
        let mut way = end.ancestors();
        if let Some((closed, found)) = way.find_map(|it| Some((it, it.metadata().ok()?))) {
            ensure!(
                found.uid() != rustix::process::geteuid().as_raw(),
                "cannot see what git would run from {}; open it with `chmod u+rx`",
                closed.display()
            );
        }
    }
    Ok(())
}

pub fn is_mark(path: &Path) -> bool {
    MARKS.iter().any(|mark| path.ends_with(mark))
}

/// The outermost entry on the way from `top` to `path` that is a mark, or lies beside a `HEAD` as a
/// bare repository's settings do.
pub fn part_around<'a>(
    path: &'a Path,
    top: &Path,
    is_file: impl Fn(&Path) -> bool,
) -> Option<&'a Path> {
    let way = path.ancestors().take_while(|it| *it != top);
    let way = way.filter(|it| it.starts_with(top));
    way.filter(|it| is_mark(it) || is_file(&it.with_file_name("HEAD")))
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
            nix::unistd::alarm::set(GIT_LIMIT);
            Ok(())
        })
    };
    let output = match git.env("LC_ALL", "C").stdin(Stdio::null()).output() {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        output => output.context("cannot run git")?,
    };
    ensure!(output.status.code().is_some(), "git did not finish");
    // An earlier run may have closed the way to an included file, and the next could open it again.
    let complaints = String::from_utf8_lossy(&output.stderr);
    let mut fatal = complaints.lines().flat_map(|it| it.strip_prefix("fatal: "));
    if let Some(reason) = fatal.find(|it| it.ends_with("Permission denied")) {
        bail!("git: {reason}");
    }
    Ok(output.stdout)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn protected(script: &str, directory: &str) -> Vec<String> {
        protected_but(&[], script, directory)
    }

    /// What is protected for a program in `directory`, after `script` has run in an empty one.
    fn protected_but(named: &[&str], script: &str, directory: &str) -> Vec<String> {
        let guard = tempfile::tempdir().unwrap();
        let root = guard.path().canonicalize().unwrap();
        let mut shell = Command::new("sh");
        let shell = shell.args(["-ec", script]).current_dir(&root);
        assert!(shell.status().unwrap().success());
        let mut repository = Repository::around(&root.join(directory)).unwrap();
        for name in named {
            assert!(repository.release(&root.join(name)));
        }
        let paths = repository.protected;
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
    fn hooks_at_the_top_leave_the_rest_of_the_tree_writable() {
        let script = "git init -q; git config core.hooksPath .";
        let hooks = HOOKS.split_whitespace();
        let expected = Vec::from_iter([".git"].into_iter().chain(hooks));
        assert!(expected.contains(&"pre-commit"));
        assert_eq!(protected(script, ""), expected);
        assert_eq!(protected_but(&[""], script, ""), [".git"]);
    }

    #[test]
    fn a_linked_work_tree_within_keeps_its_hooks() {
        let script = "git init -q main; cd main; git config core.hooksPath hooks
            git -c user.name=A -c user.email=a@example.org commit -q --allow-empty -m first
            git worktree add -q trees/inside; git worktree add -q ../outside";
        let expected = [
            "main/.git",
            "main/hooks",
            "main/trees/inside/.git",
            "main/trees/inside/hooks",
        ];
        assert_eq!(protected(script, "main"), expected);
    }
}
