//! The guest's `/etc`: a copy of what programs need from the host's, and a few files of its own.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use vmpl_files::route::Route;
use vmpl_wire::plan::Node;
use vmpl_wire::plan::User;
use vmpl_wire::{HOSTNAME, slirp};

use super::shares::{SYSTEM, Shares};

/// Files and whole trees. A final `*` matches any ending. Nothing here may be a usual place for
/// credentials, as `gitconfig`, `pip.conf`, `environment` and `maven/settings.xml` are.
const WANTED: &[&str] = &[
    "alternatives",
    "bash.bashrc",
    "crypto-policies",
    "debian_version",
    "fonts",
    "gai.conf",
    "groff",
    "group",
    "inputrc",
    "java-*",
    "ld.so.cache",
    "ld.so.conf*",
    "locale.alias",
    "localtime",
    "lsb-release",
    "magic*",
    "manpath.config",
    "maven/logging",
    "maven/m2.conf",
    "mime.types",
    "networks",
    "os-release",
    "passwd",
    "perl",
    "pki/ca-trust/extracted",
    "pki/tls/cert.pem",
    "pki/tls/certs",
    "pki/tls/openssl.cnf",
    "profile",
    "protocols",
    "python*",
    "rpc",
    "services",
    "shells",
    "ssl/ca-bundle.pem",
    "ssl/cert.pem",
    "ssl/certs",
    "ssl/openssl.cnf",
    "terminfo",
    "timezone",
    "vim",
];
const SOURCES: &str = "passwd: files\ngroup: files\nhosts: files";
const MAX_FILE_SIZE: u64 = 2 << 20;

#[derive(Default)]
pub struct Etc {
    /// By path below `/etc`.
    pub nodes: BTreeMap<PathBuf, Node>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Account {
    pub name: String,
    pub home: String,
}

impl Account {
    /// For `passwd`.
    pub fn line(&self, User { uid, gid, .. }: &User) -> String {
        format!("{}:x:{uid}:{gid}::{}:/bin/sh\n", self.name, self.home)
    }
}

impl Etc {
    pub fn gather(host: &Path, network: bool) -> Self {
        let mut etc = Self::own(network);
        etc.copy_directory(host, Path::new(""));
        etc.hide_password_hashes("passwd");
        etc.hide_password_hashes("group");
        etc
    }

    pub fn for_foreign_root(network: bool) -> Self {
        let mut etc = Self::own(network);
        // The image must not choose the supervisor's name server.
        etc.nodes
            .entry("resolv.conf".into())
            .or_insert(Node::File(Vec::new()));
        etc
    }

    /// Only the files that are not the host's.
    fn own(network: bool) -> Self {
        let nodes = BTreeMap::new();
        let mut etc = Self { nodes };
        etc.write("hostname", format!("{HOSTNAME}\n"));
        let hosts = format!("127.0.0.1 localhost\n127.0.1.1 {HOSTNAME}\n::1 localhost\n");
        etc.write("hosts", hosts);
        let mut sources = SOURCES.to_owned();
        if network {
            sources += " dns";
            etc.write("resolv.conf", format!("nameserver {}\n", slirp::RESOLVER));
        }
        etc.write("nsswitch.conf", sources + "\n");
        let mounts = Node::Link("/proc/self/mounts".into());
        etc.nodes.insert("mtab".into(), mounts);
        etc
    }

    /// Adds `lines` to `hosts`. With `are_all`, no other name exists.
    pub fn add_hosts(&mut self, lines: &str, are_all: bool) {
        self.write("hosts", self.read("hosts") + lines);
        if are_all {
            self.write("nsswitch.conf", format!("{SOURCES}\n"));
        }
    }

    /// By their whole paths, and with the links that lead to `shares`.
    pub fn into_nodes(self, shares: &Shares) -> BTreeMap<PathBuf, Node> {
        let ours = self.nodes.into_iter();
        let ours = ours.map(|(path, it)| (Path::new("/etc").join(path), it));
        let links = shares.links.iter();
        ours.chain(links.map(|(path, target)| (path.clone(), Node::Link(target.into()))))
            .collect()
    }

    /// Copies only what every user of the host may read, whoever the caller is.
    fn copy_directory(&mut self, host: &Path, directory: &Path) {
        let entries = fs::read_dir(host.join(directory)).into_iter().flatten();
        for entry in entries.flatten() {
            let path = directory.join(entry.file_name());
            if !is_wanted(&path) {
                continue;
            }
            let metadata = match stands_in_for_link(host, &path) {
                true => fs::metadata(entry.path()),
                false => entry.metadata(),
            };
            let Ok(metadata) = metadata else {
                continue;
            };
            let others = metadata.permissions().mode() & 0o7;
            let node = if metadata.is_symlink() {
                let target = fs::read_link(entry.path());
                target.ok().map(|target| Node::Link(target.into()))
            } else if metadata.is_dir() && others & 0o5 == 0o5 {
                self.copy_directory(host, &path);
                Some(Node::Directory)
            } else if metadata.is_file() && others & 0o4 != 0 && metadata.len() <= MAX_FILE_SIZE {
                let bytes = fs::read(entry.path()).ok();
                bytes.filter(|b| !holds_private_key(b)).map(Node::File)
            } else {
                None
            };
            self.nodes.extend(node.map(|node| (path, node)));
        }
    }

    fn read(&self, name: &str) -> String {
        match self.nodes.get(Path::new(name)) {
            Some(Node::File(bytes)) => String::from_utf8_lossy(bytes).into_owned(),
            _ => String::new(),
        }
    }

    fn write(&mut self, name: &str, text: String) {
        self.nodes.insert(name.into(), Node::File(text.into()));
    }

    fn hide_password_hashes(&mut self, name: &str) {
        let text = self.read(name);
        let lines = text.lines().filter_map(|line| {
            let (name, rest) = line.split_once(':')?;
            Some(format!("{name}:x:{}\n", rest.split_once(':')?.1))
        });
        self.write(name, lines.collect());
    }

    /// Finds `user` in `passwd`, or adds an entry if the host knows it only from elsewhere.
    pub fn account(&mut self, user: &User) -> Account {
        let passwd = self.read("passwd");
        let uid = user.uid;
        if let Some((name, home)) = find_account(&passwd, uid) {
            // Service accounts live in places such as / and /usr/sbin.
            let home = match home == "/root" || home.starts_with("/home/") {
                true => home.into(),
                false => format!("/home/{name}"),
            };
            let name = name.into();
            return Account { name, home };
        }
        let name = format!("user{uid}");
        let home = format!("/home/{name}");
        let account = Account { name, home };
        self.write("passwd", passwd + &account.line(user));
        account
    }
}

/// Whether `path` is in [`WANTED`], lies below an entry, or leads to one.
fn is_wanted(path: &Path) -> bool {
    WANTED.iter().any(|wanted| {
        let mut parts = wanted.split('/').zip(path);
        parts.all(|(pattern, name)| match pattern.strip_suffix('*') {
            Some(start) => name.as_encoded_bytes().starts_with(start.as_bytes()),
            None => name == pattern,
        })
    })
}

/// Whether `path` is a link that would lead nowhere in the guest, so that a copy of its public
/// target takes its place. Several systems keep their certificates that way.
fn stands_in_for_link(host: &Path, path: &Path) -> bool {
    let link = host.join(path);
    let is_there = |stop: &PathBuf| match stop.strip_prefix(host) {
        Ok(below) => is_wanted(below),
        Err(_) => SYSTEM.iter().any(|system| stop.starts_with(system)),
    };
    let is_open = |it: &Path| {
        it.metadata()
            .is_ok_and(|it| it.permissions().mode() & 0o1 != 0)
    };
    // Alternatives lead to programs, which `--share` may show.
    let is_candidate = link.is_symlink() && !path.starts_with("alternatives");
    let Some(route) = is_candidate.then(|| Route::to(&link)).flatten() else {
        return false;
    };
    // A whole tree is copied only for a name on the list, so that no link can bring in the rest.
    let is_listed = WANTED
        .iter()
        .any(|wanted| Path::new(wanted).starts_with(path));
    (is_listed || route.end.is_file())
        && route.end.ancestors().skip(1).all(is_open)
        && !route.stops().all(|stop| is_there(&stop))
}

/// The caller's home directory by each account of it, and that of whoever ran sudo.
pub fn homes() -> Vec<PathBuf> {
    let passwd = fs::read_to_string("/etc/passwd").unwrap_or_default();
    let sudo = std::env::var("SUDO_UID")
        .ok()
        .and_then(|uid| uid.parse().ok());
    let uids = sudo
        .into_iter()
        .chain([rustix::process::geteuid().as_raw()]);
    let listed = uids.filter_map(|uid| Some(find_account(&passwd, uid)?.1.into()));
    listed.chain(std::env::home_dir()).collect()
}

/// Returns the name and the home directory.
fn find_account(passwd: &str, uid: u32) -> Option<(&str, &str)> {
    passwd
        .lines()
        .find_map(|line| match line.split(':').collect::<Vec<_>>()[..] {
            [name, _, id, _, _, home, _] if id.parse() == Ok(uid) => Some((name, home)),
            _ => None,
        })
}

/// Servers' keys get filed among the certificates.
fn holds_private_key(bytes: &[u8]) -> bool {
    String::from_utf8_lossy(bytes).contains("PRIVATE KEY-----")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn gather(files: &[(&str, u32, &str)]) -> Etc {
        let host = tempfile::tempdir().unwrap();
        let set_mode =
            |path: &Path, mode| fs::set_permissions(path, PermissionsExt::from_mode(mode));
        for &(name, mode, text) in files {
            let path = host.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            for parent in Path::new(name).ancestors().skip(1) {
                set_mode(&host.path().join(parent), 0o755).unwrap();
            }
            fs::write(&path, text).unwrap();
            set_mode(&path, mode).unwrap();
        }
        Etc::gather(host.path(), false)
    }

    #[test]
    fn only_listed_public_files_are_copied() {
        let copied = ["ssl/certs/ca.pem", "python3.11/site.py", "services"];
        let left = [
            ("shadow", 0o644, "hash"),
            ("passwd-", 0o644, "backup"),
            ("ssl/private/key", 0o644, "key"),
            ("ssl/certs/both.pem", 0o644, "-----BEGIN PRIVATE KEY-----"),
            ("java-17/jmx.password", 0o640, "secret"),
            ("resolv.conf", 0o644, "nameserver"),
        ];
        let etc = gather(&[&copied.map(|name| (name, 0o644, "text"))[..], &left].concat());
        for name in copied {
            assert_eq!(etc.read(name), "text");
        }
        for (name, ..) in left {
            assert!(!etc.nodes.contains_key(Path::new(name)), "{name}");
        }
    }

    #[test]
    fn a_link_that_would_dangle_becomes_its_public_target() {
        let guard = tempfile::tempdir().unwrap();
        let script =
            "chmod 755 .; umask 022; mkdir -p etc/ssl etc/extracted pem; mkdir -m 700 closed
            echo bundle >etc/extracted/bundle; echo one >pem/one; echo secret >closed/file
            ln -s ../../pem etc/ssl/certs; ln -s ../extracted/bundle etc/ssl/cert.pem
            ln -s one pem/hash; ln -s ../closed/file pem/closed; ln -s .. pem/all
            ln -s /usr/share/zoneinfo/UTC etc/localtime";
        let mut shell = std::process::Command::new("sh");
        shell.args(["-ec", script]).current_dir(guard.path());
        assert!(shell.status().unwrap().success());
        let etc = Etc::gather(&guard.path().join("etc"), false);
        let copies = ["ssl/cert.pem", "ssl/certs/one", "ssl/certs/hash"].map(|it| etc.read(it));
        assert_eq!(copies, ["bundle\n", "one\n", "one\n"]);
        for link in ["ssl/certs/closed", "ssl/certs/all", "localtime"] {
            assert!(
                matches!(etc.nodes[Path::new(link)], Node::Link(_)),
                "{link}"
            );
        }
    }

    #[test]
    fn password_hashes_stay_on_the_host() {
        let etc = gather(&[("passwd", 0o644, "me:$6$hash:7:8::/home/me:/bin/sh\n")]);
        assert_eq!(etc.read("passwd"), "me:x:7:8::/home/me:/bin/sh\n");
    }

    #[test]
    fn every_user_has_a_name_and_a_home() {
        let passwd = "me:x:7:7::/home/mine:/bin/sh\nbin:x:2:2::/bin:/bin/false\n";
        let mut etc = gather(&[("passwd", 0o644, passwd)]);
        let mut home = |uid| {
            let user = User {
                uid,
                ..User::default()
            };
            etc.account(&user).home
        };
        assert_eq!(home(7), "/home/mine");
        assert_eq!(home(2), "/home/bin");
        assert_eq!(home(9), "/home/user9");
        assert!(etc.read("passwd").contains("\nuser9:x:9:0::/home/user9:"));
    }
}
