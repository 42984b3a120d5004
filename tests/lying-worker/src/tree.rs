//! The files that a worker is served, and those that it must never change or read.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use tempfile::TempDir;
use vmpl_outside::Rules;
use vmpl_server::{Access, Root, View};

/// In every file that the worker may not read, and in the name of one that it may not find.
pub const SECRET: &str = "canary";
const PUBLIC: [&str; 9] = [
    "work/file",
    "work/dir/file",
    "work/.git/config",
    "work/way/policy",
    "work/ro/file",
    "work/dir/clone/.git/config",
    "other/file",
    "system/file",
    "system/dir/file",
];
const PRIVATE: [&str; 4] = [
    "outside/file",
    "outside/canary",
    "system/hidden/file",
    "work/keys/denied/file",
];
const GUARDED: [&str; 7] = [
    "outside",
    "system",
    "work/.git",
    "work/way/policy",
    "work/way/missing",
    "work/ro",
    "work/keys/denied",
];

pub struct Tree {
    directory: TempDir,
    top: PathBuf,
}

/// All paths at and beneath `path`. It opens up the directories that a worker has closed.
fn all_beneath(path: &Path) -> Vec<PathBuf> {
    let mut all = Vec::new();
    if let Ok(it) = path.symlink_metadata() {
        all.push(path.into());
        if it.is_dir() && it.mode() & 0o700 != 0o700 {
            fs::set_permissions(path, Permissions::from_mode(it.mode() | 0o700)).unwrap();
        }
        let entries = it.is_dir().then(|| path.read_dir().unwrap());
        let entries = entries.into_iter().flatten();
        all.extend(entries.flat_map(|it| all_beneath(&it.unwrap().path())));
    }
    all
}

impl Default for Tree {
    fn default() -> Self {
        let directory = tempfile::tempdir().unwrap();
        // So deep that even a server which followed `..` would stay in the temporary directory.
        let top = directory.path().canonicalize().unwrap().join("1/2/3/4");
        let tree = Self { directory, top };
        PUBLIC.iter().for_each(|it| tree.write(it, "public"));
        PRIVATE.iter().for_each(|it| tree.write(it, SECRET));
        for name in ["work", "other", "system"] {
            fs::create_dir_all(tree.path("skeleton").join(name)).unwrap();
        }
        symlink("../outside", tree.path("work/out")).unwrap();
        symlink(tree.path("outside/file"), tree.path("work/link")).unwrap();
        for (old, new) in [("way/policy", "twin"), ("keys/denied/file", "spare")] {
            let work = tree.path("work");
            fs::hard_link(work.join(old), work.join(new)).unwrap();
        }
        tree
    }
}

impl Tree {
    pub fn path(&self, name: &str) -> PathBuf {
        self.top.join(name)
    }

    pub fn write(&self, name: &str, text: &str) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), text).unwrap();
    }

    pub fn root(&self, path: &str, source: &str, access: Access) -> Root {
        Root {
            path: path.into(),
            source: self.path(source),
            access,
        }
    }

    /// `/work` is a work tree, and `/other` is writable too.
    pub fn view(&self) -> View {
        let paths = |names: &[&str]| names.iter().map(|it| self.path(it)).collect();
        View {
            roots: vec![
                self.root("/", "skeleton", Access::Static),
                self.root("/system", "system", Access::Static),
                self.root("/work", "work", Access::ReadWrite),
                self.root("/work/ro", "work/ro", Access::ReadOnly),
                self.root("/other", "other", Access::ReadWrite),
            ],
            hidden: paths(&["system/hidden"]),
            protected: paths(&["work/way/policy", "work/way/missing"]),
            protect_git: true,
            work_trees: paths(&["work"]),
            rules: vec![Rules {
                denied: vec![b"/work/keys/denied".into()],
                ..Rules::default()
            }],
            ..View::default()
        }
    }

    /// All that must stay as it is.
    pub fn guarded(&self) -> BTreeMap<PathBuf, String> {
        let describe = |path: PathBuf| {
            let it = path.symlink_metadata().unwrap();
            let text = it.is_file().then(|| fs::read(&path).ok());
            let (owner, time) = ((it.uid(), it.gid()), it.modified().unwrap());
            (
                path,
                format!("{:?}", (it.ino(), it.mode(), owner, time, text)),
            )
        };
        let all = GUARDED.iter().flat_map(|it| all_beneath(&self.path(it)));
        all.map(describe).collect()
    }

    /// What would give someone the caller's rights: set-ID programs, and repositories in the work tree.
    pub fn traps(&self) -> Vec<PathBuf> {
        let mut all = all_beneath(&self.top);
        all.retain(|path| {
            let it = path.symlink_metadata().unwrap();
            let is_mark = path.ends_with(".git") || path.ends_with("HEAD");
            it.is_file() && it.mode() & 0o6000 != 0
                || is_mark && path.starts_with(self.path("work"))
        });
        all
    }
}

impl Drop for Tree {
    fn drop(&mut self) {
        all_beneath(self.directory.path());
    }
}
