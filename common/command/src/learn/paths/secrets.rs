//! Finds the secrets that an entry for a directory would open, so that `deny` can close them again.
//!
//! It goes by the usual names, and so cannot find them all.

use std::collections::{BTreeSet, VecDeque};
use std::fs;
use std::path::{Path, PathBuf};

use super::places::Places;

#[rustfmt::skip]
const NAMES: [&str; 19] = [
    ".aws", ".envrc", ".git-credentials", ".gnupg", ".netrc", ".npmrc", ".pgpass", ".pypirc",
    ".secrets", ".ssh", "credentials.json", "id_ecdsa", "id_ed25519", "id_rsa", "secrets",
    "secrets.json", "secrets.toml", "secrets.yaml", "secrets.yml",
];
const ENDINGS: [&str; 6] = [".env", ".key", "key.pem", ".p12", ".pfx", ".tfstate"];
const SAMPLES: [&str; 4] = [".dist", ".example", ".sample", ".template"];
/// These are closed whether they exist or not: only the guest could tell.
#[rustfmt::skip]
const IN_HOME: [&str; 10] = [
    ".cache/huggingface/token", ".cargo/credentials.toml", ".config/gcloud", ".config/gh",
    ".config/git/credentials", ".docker/config.json", ".gem/credentials",
    ".gradle/gradle.properties", ".local/share/keyrings", ".m2/settings.xml",
];
const IN_SYSTEM: [&str; 4] = [
    "/etc/gshadow",
    "/etc/shadow",
    "/etc/ssh",
    "/etc/ssl/private",
];
/// A directory that holds one of these has other people's files, or generated ones.
const NOT_THE_USERS: [&str; 2] = ["pyvenv.cfg", "CACHEDIR.TAG"];

fn is_secret(name: &str) -> bool {
    let ends = |endings: &[&str]| endings.iter().any(|it| name.ends_with(it));
    NAMES.contains(&name) || ends(&ENDINGS) || name.starts_with(".env.") && !ends(&SAMPLES)
}

/// Whether `path` is a secret beneath `root`, or lies in one.
pub fn is_in_one(path: &Path, root: &Path) -> bool {
    let mut names = path.iter().skip(root.iter().count());
    names.any(|name| name.to_str().is_some_and(is_secret))
}

/// The same for any file, by all that is known of `home` and the system too.
pub fn looks_secret(path: &Path, project: &Path, home: Option<&Path>) -> bool {
    let in_home = home.iter().flat_map(|home| IN_HOME.map(|it| home.join(it)));
    let mut known = in_home.chain(IN_SYSTEM.map(PathBuf::from));
    let root = Some(project).filter(|it| path.starts_with(it));
    is_in_one(path, root.unwrap_or("/".as_ref())) || known.any(|it| path.starts_with(it))
}

/// Those beneath `directory`. It does not look into what the run has `made`.
pub fn beneath(directory: &Path, made: &BTreeSet<&Path>, places: &Places) -> Vec<PathBuf> {
    let in_home = places
        .home
        .iter()
        .flat_map(|home| IN_HOME.iter().chain(&NAMES).map(|it| home.join(it)));
    let known = in_home.chain(IN_SYSTEM.map(PathBuf::from));
    let mut found = Vec::from_iter(known.filter(|it| it.starts_with(directory)));
    let mut queue = VecDeque::from(places.project_beneath(directory));
    while let Some(directory) = queue.pop_front() {
        let is_top = places.root_of(&directory) == Some(&directory);
        if made.contains(directory.as_path()) || !is_top && is_not_the_users(&directory) {
            continue;
        }
        for entry in fs::read_dir(&directory).into_iter().flatten().flatten() {
            let (path, Ok(kind)) = (entry.path(), entry.file_type()) else {
                continue;
            };
            let can_be_listed = path.to_str().is_some_and(|it| !it.contains('*'));
            // A link opens nothing, and `deny` would close what it leads to.
            if kind.is_symlink() || !can_be_listed {
                continue;
            }
            if is_in_one(&path, &directory) && !is_not_the_users(&path) {
                found.push(path);
            } else if kind.is_dir() {
                queue.push_back(path);
            }
        }
    }
    found
}

fn is_not_the_users(directory: &Path) -> bool {
    [".git", "node_modules"]
        .iter()
        .any(|it| directory.ends_with(it))
        || NOT_THE_USERS.iter().any(|it| directory.join(it).exists())
}
