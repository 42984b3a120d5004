//! Where a path lies, and how a policy names it so that it means the same in another checkout.

use std::path::{Component, Path, PathBuf};

use vmpl_policy::PathEntry;
use vmpl_wire::learned::Guest;

/// Everybody's: the names in them are rarely the same twice.
const TEMPORARY: [&str; 3] = ["/tmp", "/var/tmp", "/dev/shm"];

pub struct Places {
    pub home: Option<PathBuf>,
    pub toolchains: Vec<PathBuf>,
    /// Where the policy lies.
    policy: PathBuf,
    /// The directories that make up the project, the innermost first.
    roots: Vec<PathBuf>,
}

impl Places {
    /// The run started in `directory`.
    pub fn new(guest: Guest, policy: &Path, directory: &Path) -> Self {
        let home = guest
            .home
            .filter(|it| !is_temporary(it) && it.parent().is_some());
        // `/home` is no project, but one may well keep a home directory of its own.
        let is_project = |path: &&Path| {
            let is_top = path.components().count() <= 2;
            let holds_home = |home: &PathBuf| home == path || is_top && home.starts_with(path);
            path.parent().is_some() && !is_temporary(path) && !home.iter().any(holds_home)
        };
        let work_tree = directory.ancestors().find(|it| it.join(".git").exists());
        let roots = [Some(directory), Some(policy), work_tree]
            .into_iter()
            .flatten();
        let mut roots = Vec::from_iter(roots.filter(is_project).map(PathBuf::from));
        roots.sort_by_key(|it| std::cmp::Reverse(it.components().count()));
        Self {
            home,
            toolchains: guest.toolchains,
            policy: policy.into(),
            roots,
        }
    }

    /// The innermost of the project's directories that holds `path`.
    pub fn root_of(&self, path: &Path) -> Option<&Path> {
        let mut roots = self.roots.iter().map(PathBuf::as_path);
        roots.find(|root| path.starts_with(root))
    }

    /// Whether it is in the project, and a clean checkout may lack it.
    pub fn is_part_of_project(&self, path: &Path) -> bool {
        self.root_of(path).is_some() && !self.roots.iter().any(|root| root.starts_with(path))
    }

    /// What an entry for `directory` covers of the project, which is all that the host and the guest
    /// are sure to see alike.
    pub fn project_beneath(&self, directory: &Path) -> Vec<PathBuf> {
        match self.root_of(directory) {
            Some(_) => vec![directory.into()],
            None => Vec::from_iter(
                self.roots
                    .iter()
                    .filter(|it| it.starts_with(directory))
                    .cloned(),
            ),
        }
    }

    /// The rest of a path that is in the home directory.
    pub fn in_home<'a>(&self, path: &'a Path) -> Option<&'a Path> {
        path.strip_prefix(self.home.as_ref()?).ok()
    }

    /// Whether an entry for it would open all of the user's files.
    pub fn holds_home(&self, path: &Path) -> bool {
        let holds = self.home.as_ref().is_some_and(|it| it.starts_with(path));
        holds && self.root_of(path).is_none() && !is_temporary(path)
    }

    pub fn holds_policy(&self, path: &Path) -> bool {
        self.policy.starts_with(path)
    }

    /// As the policy is to have it.
    pub fn name(&self, path: &Path) -> String {
        let travels = |root: &PathBuf| self.policy.starts_with(root) && path.starts_with(root);
        let name = if self.roots.iter().any(travels) {
            relative(&self.policy, path)
        } else if let Some(rest) = self.in_home(path) {
            Path::new("~").join(rest).components().collect()
        } else {
            path.into()
        };
        name.to_string_lossy().into_owned()
    }

    /// What an entry of the policy names, as far as that shows without following links.
    pub fn path(&self, entry: &PathEntry) -> PathBuf {
        let in_home = self.home.as_ref().zip(entry.in_home());
        let whole = in_home.map_or(entry.path.clone(), |(home, rest)| home.join(rest));
        let mut path = PathBuf::new();
        for component in whole.components() {
            match component {
                Component::ParentDir => _ = path.pop(),
                name => path.push(name),
            }
        }
        path
    }
}

pub fn is_temporary(directory: &Path) -> bool {
    TEMPORARY.iter().any(|it| directory == Path::new(it))
}

fn relative(from: &Path, to: &Path) -> PathBuf {
    let shared = from.iter().zip(to).take_while(|(a, b)| a == b).count();
    let up = from.iter().skip(shared).map(|_| "..".as_ref());
    let path = PathBuf::from_iter(up.chain(to.iter().skip(shared)));
    match path.as_os_str().as_encoded_bytes() {
        [] => ".".into(),
        // These mean something else at the start of an entry.
        [b'?' | b'~', ..] => Path::new(".").join(path),
        _ => path,
    }
}
