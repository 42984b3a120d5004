//! Holds what a program uses against `[files]` and `[net]`, since Linux refuses without a word.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use vmpl_confine::FileAccess;
use vmpl_files::repository;
use vmpl_policy::{Net, Policy};
use vmpl_wire::learned::{Entry, Key, Widened};

use super::net::verdicts::History;
use super::refusal::{Cause, Refusal};
use super::resources::{Coverage, DenyList};
use super::trace::is_restart;
use super::tree;
use super::uses::{FileOp, Use};

/// Later files count as having been there before.
const MAX_CREATED: usize = 1 << 14;

/// The image's policy, or the sandbox's own.
struct Layer {
    coverage: Coverage,
    deny: DenyList,
    net: Option<Net>,
    has_files: bool,
    jit: bool,
    is_image: bool,
    is_enforced: bool,
}

impl Layer {
    /// `None` if `policy` refuses no file and no port.
    fn new(policy: &Policy, coverage: Coverage, is_image: bool, is_enforced: bool) -> Option<Self> {
        let (has_files, jit) = (policy.files.is_some(), policy.code.jit);
        (has_files || policy.net.is_some() || !jit && is_enforced).then_some(Self {
            coverage,
            deny: DenyList::new(policy),
            net: policy.net.clone(),
            has_files,
            jit,
            is_image,
            is_enforced,
        })
    }

    /// What `deny` has to do with a use that ended with `result`.
    fn denial(&self, used: &Use, result: Result<u64, u16>) -> Option<Cause> {
        let (op, path) = match used {
            Use::File(op, path) => (Some(*op), path),
            Use::Unix(path) => (None, path),
            _ => return None,
        };
        let errno = result.err().map(i32::from);
        let counts = match self.is_enforced {
            true => matches!(errno, Some(libc::EACCES | libc::EXDEV)),
            false => passed_check(result),
        };
        if let Some(entry) = counts.then(|| self.deny.closing(path)).flatten() {
            return Some(Cause::Denied(entry.into()));
        }
        let entry = self.deny.pinning(path)?;
        let is_the_cause = match (op?, errno) {
            (FileOp::Remove, _) if !self.is_enforced => counts,
            _ if !self.is_enforced => false,
            (FileOp::Create | FileOp::Remove, Some(libc::EBUSY)) => true,
            (FileOp::Create, Some(libc::EACCES)) => {
                self.coverage.file(path.parent()?, FileAccess::Write)
            }
            _ => false,
        };
        is_the_cause.then(|| Cause::OnTheWay(entry.into()))
    }
}

pub struct Auditor {
    /// The image's comes first, since its refusal stands whatever the other says.
    layers: Vec<Layer>,
    protected: Vec<PathBuf>,
    /// Beneath it, what marks a repository is protected.
    tree: Option<PathBuf>,
    /// A policy cannot name these, since they are not there when it is applied.
    created: BTreeSet<PathBuf>,
    pub network: History,
}

impl Auditor {
    /// The image's policy is always enforced.
    pub fn new(policy: &Policy, program: Option<&Path>, is_enforced: bool) -> Self {
        let image = policy.image();
        let image = image.and_then(|it| Layer::new(it, Coverage::new(it), true, true));
        let coverage = (program.into_iter()).fold(Coverage::new(policy), Coverage::with_program);
        let own = Layer::new(policy, coverage, false, is_enforced);
        Self {
            layers: image.into_iter().chain(own).collect(),
            protected: Vec::new(),
            tree: None,
            created: BTreeSet::new(),
            network: History::default(),
        }
    }

    /// The module or the host keeps these from being changed or moved. They need not exist.
    pub fn protect(&mut self, paths: &[PathBuf]) {
        let routes = Vec::from_iter(paths.iter().filter_map(|path| tree::route(path)));
        self.protected
            .extend(routes.iter().map(|it| it.end.clone()));
        self.protected
            .extend(routes.into_iter().flat_map(|it| it.links));
    }

    pub fn protect_repositories(&mut self, tree: &Path) {
        self.tree = Some(tree.into());
    }

    /// Whether it must see calls that succeed, since nothing refuses them.
    pub fn needs_every_call(&self) -> bool {
        self.layers.iter().any(|layer| !layer.is_enforced)
    }

    /// The errnos with which a use is refused.
    pub fn errnos(&self) -> Vec<i32> {
        let enforced = || self.layers.iter().filter(|layer| layer.is_enforced);
        let errnos = [
            (libc::EACCES, enforced().next().is_some()),
            (libc::EXDEV, enforced().any(|layer| layer.has_files)),
            (
                libc::EPERM,
                enforced().any(|it| !it.coverage.outside_sockets()),
            ),
            (
                libc::EROFS,
                !self.protected.is_empty() || self.tree.is_some(),
            ),
            (
                libc::EBUSY,
                !self.protected.is_empty() || enforced().any(|it| !it.deny.is_empty()),
            ),
        ];
        Vec::from_iter(errnos.iter().filter(|it| it.1).map(|it| it.0))
    }

    /// Whether a call that ended with `result` may have been refused, whatever it used.
    pub fn may_refuse(&self, result: Result<u64, u16>) -> bool {
        result.is_err_and(|errno| self.errnos().contains(&errno.into()))
            || self.needs_every_call() && passed_check(result)
    }

    /// Of a call with these `uses` that ended with `result`.
    pub fn judge(&mut self, uses: &[Use], result: Result<u64, u16>) -> Vec<Refusal> {
        let mut refusals = Vec::new();
        for used in uses {
            refusals.extend(self.protection(used, result));
            let mut layers = self.layers.iter();
            refusals.extend(layers.find_map(|layer| {
                let counts = match layer.is_enforced {
                    true => was_refused(used, uses, result),
                    // An abstract socket may well be the sandbox's own.
                    false if is_abstract(used) => false,
                    false => !matches!(used, Use::File(..) | Use::Unix(_)) || passed_check(result),
                };
                let lacks = || counts.then(|| self.cause(layer, used, uses))?;
                Some(Refusal {
                    cause: layer.denial(used, result).or_else(lacks)?,
                    used: match layer.net.as_ref().is_some_and(Net::has_hosts) {
                        true => used.clone(),
                        false => used.without_address(),
                    },
                    by_image: layer.is_image,
                    is_enforced: layer.is_enforced,
                    is_harmless: false,
                })
            }));
            match (used, result) {
                (Use::Bind(0), Ok(_)) => self.network.has_picked_port = true,
                (Use::File(FileOp::Create, path), Ok(_))
                    if self.created.len() < MAX_CREATED && self.made(path).is_none() =>
                {
                    self.created.insert(path.clone());
                }
                _ => {}
            }
        }
        refusals
    }

    fn protection(&self, used: &Use, result: Result<u64, u16>) -> Option<Refusal> {
        let Use::File(op, path) = used else {
            return None;
        };
        let find = |is_it: &dyn Fn(&Path) -> bool| {
            let found = self.protected.iter().find(|it| is_it(it));
            found.cloned().map(Cause::Protected)
        };
        let on_the_way = || find(&|it| it.starts_with(path));
        let cause = match result.err()?.into() {
            libc::EROFS => find(&|it| path.starts_with(it))
                .or_else(|| self.repository(path))
                .or_else(|| on_the_way().filter(|_| [FileOp::Create, FileOp::Remove].contains(op))),
            libc::EBUSY => on_the_way(),
            _ => None,
        };
        Some(Refusal {
            used: used.clone(),
            cause: cause?,
            by_image: false,
            is_enforced: true,
            is_harmless: false,
        })
    }

    fn repository(&self, path: &Path) -> Option<Cause> {
        let is_file = |it: &Path| tree::metadata(it).is_ok_and(|it| it.is_file());
        let part = repository::part_around(path, self.tree.as_ref()?, is_file)?;
        Some(match tree::symlink_metadata(part) {
            Err(_) if repository::is_mark(part) => Cause::NewRepository,
            _ => Cause::Protected(part.into()),
        })
    }

    /// `None` if `layer` allows it. `all` are the uses of its call.
    fn cause(&self, layer: &Layer, used: &Use, all: &[Use]) -> Option<Cause> {
        let coverage = &layer.coverage;
        Some(Cause::Lacks(match *used {
            Use::Unix(ref path) if !coverage.outside_sockets() && self.made(path).is_none() => {
                Entry::exact(Key::Connect, "unix")
            }
            Use::File(op, ref path) => {
                let lacks = self.file(layer, op, path);
                let lacks = lacks.or_else(|| self.gained_right(layer, used, all));
                let is_sealed = !layer.jit && is_sealed_without_jit(op, path);
                return lacks.map(Cause::Lacks).or(is_sealed.then_some(Cause::Jit));
            }
            _ => self.network.lacks(layer.net.as_ref()?, used)?,
        }))
    }

    /// Landlock lets no file move to where it could be executed, unless it already can.
    fn gained_right(&self, layer: &Layer, used: &Use, all: &[Use]) -> Option<Entry> {
        let (old, new) = moved(all).filter(|_| *used == all[0])?;
        let can_run = |path| layer.coverage.landlock_runs(path);
        (can_run(new.parent()?) && !can_run(old)).then_some(())?;
        self.file(layer, FileOp::Execute, old.parent()?)
    }

    fn file(&self, layer: &Layer, op: FileOp, path: &Path) -> Option<Entry> {
        let (key, access) = match op {
            FileOp::Read | FileOp::List => (Key::Read, FileAccess::Read),
            FileOp::Execute => (Key::Exec, FileAccess::Exec),
            _ => (Key::Write, FileAccess::Write),
        };
        let is_named = match op {
            FileOp::Create => layer.coverage.name(path) || layer.coverage.way_to_name(path),
            FileOp::Remove | FileOp::Link => layer.coverage.name(path),
            FileOp::List => layer.coverage.way_to_name(path),
            _ => false,
        };
        if is_named {
            return None;
        }
        let (mut path, mut widened) = match op {
            FileOp::Create | FileOp::Remove | FileOp::Link => {
                (path.parent()?, Some(Widened::EntriesChanged))
            }
            FileOp::Scratch => (path, Some(Widened::EntriesChanged)),
            FileOp::List => (path, Some(Widened::Listed)),
            _ => (path, None),
        };
        // `/proc/self` in a policy is only the first process, and Linux has refused this one.
        let process = numbered_in(path).filter(|it| layer.is_enforced && it.starts_with("/proc"));
        if layer.coverage.file(process.unwrap_or(path), access) {
            return None;
        }
        if let Some(made) = self.made(path) {
            (path, widened) = (made.parent()?, Some(Widened::MadeByTheRun));
        } else if let Some(directory) = numbered_in(path) {
            (path, widened) = (directory, Some(Widened::NameVaries));
        } else if path.as_os_str().as_encoded_bytes().ends_with(b" (deleted)")
            && !tree::exists(path)
        {
            // Linux shows its own unnamed files in the root.
            let directory = path.parent().filter(|it| it.parent().is_some())?;
            (path, widened) = (directory, Some(Widened::MadeByTheRun));
        }
        let text = path.ancestors().find_map(Path::to_str)?;
        if path.to_str().is_none() {
            widened = Some(Widened::NotUnicode);
        }
        let text = text.into();
        Some(Entry { key, text, widened })
    }

    /// The outermost of `path` and its directories that the run has made.
    fn made<'a>(&self, path: &'a Path) -> Option<&'a Path> {
        let made = path.ancestors().filter(|it| self.created.contains(*it));
        made.last()
    }
}

/// Whether Linux asks Landlock about a file before it finds that `result`.
fn passed_check(result: Result<u64, u16>) -> bool {
    let late = [libc::EINTR, libc::ENOEXEC, libc::ENOTEMPTY, libc::ENXIO];
    (result.err()).is_none_or(|errno| late.contains(&errno.into()) || is_restart(errno))
}

/// Whether `result` can be a policy's refusal of `used`, which is one of `all`.
fn was_refused(used: &Use, all: &[Use], result: Result<u64, u16>) -> bool {
    let device = |path: &Path| Some(tree::metadata(path.parent()?).ok()?.dev());
    match (result.map_err(i32::from), used) {
        // A directory on the way is closed to the user, and the file may not even exist.
        (Err(libc::EACCES), Use::File(_, path)) => {
            !tree::symlink_metadata(path).is_err_and(|it| it.kind() == ErrorKind::PermissionDenied)
        }
        (Err(libc::EACCES), _) => true,
        (Err(libc::EPERM), _) => is_abstract(used),
        (Err(libc::EXDEV), _) => moved(all).is_some_and(|(old, new)| device(old) == device(new)),
        _ => false,
    }
}

fn is_abstract(used: &Use) -> bool {
    matches!(used, Use::Unix(name) if name.is_relative())
}

/// The old and the new name, if these are the uses of a rename or a link.
fn moved(uses: &[Use]) -> Option<(&Path, &Path)> {
    match uses {
        [
            Use::File(FileOp::Remove | FileOp::Link, old),
            Use::File(_, new),
        ] => Some((old, new)),
        _ => None,
    }
}

fn is_sealed_without_jit(op: FileOp, path: &Path) -> bool {
    match op {
        FileOp::Write => path.starts_with("/proc"),
        FileOp::Create | FileOp::Remove => path.parent() == Some("/".as_ref()),
        _ => false,
    }
}

/// The directory, if `path` is in one that has a number for each process or terminal.
fn numbered_in(path: &Path) -> Option<&'static Path> {
    ["/proc", "/dev/pts"]
        .map(Path::new)
        .into_iter()
        .find(|directory| {
            let name = path
                .strip_prefix(directory)
                .ok()
                .and_then(|it| it.iter().next());
            name.is_some_and(|name| name.as_encoded_bytes().iter().all(u8::is_ascii_digit))
        })
}

#[cfg(test)]
mod tests {
    use std::ffi::OsStr;
    use std::os::unix::ffi::OsStrExt;

    use super::*;
    use crate::net::verdicts::picked_ports;
    use crate::uses::Peer;

    fn auditor(is_enforced: bool) -> Auditor {
        let text = "version = 1\nfiles.read = ['/usr']\nnet.connect = ['tcp:80']";
        Auditor::new(&Policy::parse(text, "p").unwrap(), None, is_enforced)
    }

    fn local(port: u16) -> Peer {
        std::net::SocketAddr::from(([0; 4], port)).into()
    }

    #[test]
    fn a_policy_with_hosts_gets_remedies_with_hosts() {
        let auditor =
            &mut Auditor::new(&policy("net.connect = ['tcp:db:1', 'udp:9']"), None, false);
        assert_eq!(
            lacks(auditor, Use::Connect(local(1)), 0),
            "connect tcp:127.0.0.1:1"
        );
        auditor.network.note("db".into(), [127, 0, 0, 1].into());
        for (used, remedy) in [
            (Use::Connect(local(1)), ""),
            (Use::Connect(local(2)), "connect tcp:db:2"),
            (Use::Udp(local(53)), ""),
            (Use::Udp(local(9)), ""),
            (Use::UdpBind(9), "listen udp:9"),
            (Use::Name("other".into()), "connect tcp:other:PORT"),
        ] {
            assert_eq!(lacks(auditor, used, 0), remedy);
        }
    }

    fn file(op: FileOp, path: &[u8]) -> Use {
        Use::File(op, OsStr::from_bytes(path).into())
    }

    fn lacks(auditor: &mut Auditor, used: Use, errno: i32) -> String {
        let result = if errno == 0 {
            Ok(0)
        } else {
            Err(errno.try_into().unwrap())
        };
        String::from_iter(auditor.judge(&[used], result).iter().map(show))
    }

    fn show(refusal: &Refusal) -> String {
        let by = if refusal.by_image { "image: " } else { "" };
        match &refusal.cause {
            Cause::Lacks(entry) => format!("{by}{} {}", entry.key.name(), entry.text),
            other => format!("{by}{other:?}"),
        }
    }

    fn policy(sections: &str) -> Policy {
        Policy::parse(&format!("version = 1\n{sections}"), "p").unwrap()
    }

    #[test]
    fn the_images_refusal_comes_first_and_is_enforced_even_in_an_audit() {
        let mut own = policy("files.read = ['/usr']");
        own.bind(policy("files.read = ['/etc']\n[net]"));
        let full = &mut Auditor::new(&own, None, true);
        for (used, cause) in [
            (file(FileOp::Read, b"/usr/a"), "image: read /usr/a"),
            (file(FileOp::Read, b"/srv/a"), "image: read /srv/a"),
            (file(FileOp::Read, b"/etc/a"), "read /etc/a"),
            (Use::Connect(local(1)), "image: connect tcp:1"),
        ] {
            assert_eq!(lacks(full, used, libc::EACCES), cause);
        }
        let refused = Err(libc::EACCES as u16);
        let found = Auditor::new(&own, None, false).judge(&[Use::Bind(1)], refused);
        assert!(found[0].is_enforced && found[0].remedy().is_none());
    }

    #[test]
    fn a_protected_path_explains_changes_beneath_it_and_moves_above_it() {
        let auditor = &mut Auditor::new(&Policy::built_in(), None, true);
        assert!(auditor.errnos().is_empty());
        auditor.protect(&["/srv/a/.git".into()]);
        for (path, errno, is_cause) in [
            ("/srv/a/.git/config", libc::EROFS, true),
            ("/srv/a", libc::EBUSY, true),
            ("/srv/a/b", libc::EROFS, false),
        ] {
            let found = lacks(auditor, file(FileOp::Remove, path.as_bytes()), errno);
            assert_eq!(found == "Protected(\"/srv/a/.git\")", is_cause, "{path}");
        }
    }

    #[test]
    fn refusals_that_no_list_shows_at_a_glance_are_explained() {
        let lists = "write = ['/usr', '/proc/self'], exec = ['/usr/bin']";
        let own = policy(&format!("files = {{ {lists} }}"));
        let full = &mut Auditor::new(&own, None, true);
        let mut moving = |op, old: &[u8], new: &[u8]| {
            let uses = [file(op, old), file(FileOp::Create, new)];
            String::from_iter(full.judge(&uses, Err(libc::EXDEV as u16)).iter().map(show))
        };
        assert_eq!(
            moving(FileOp::Remove, b"/usr/lib/a", b"/usr/bin/a"),
            "exec /usr/lib"
        );
        assert_eq!(
            moving(FileOp::Link, b"/etc/a", b"/etc/b"),
            "write /etcwrite /etc"
        );
        assert_eq!(moving(FileOp::Link, b"/proc/a", b"/usr/b"), "");
        let child = || file(FileOp::Write, b"/proc/7/comm");
        assert_eq!(lacks(full, child(), libc::EACCES), "write /proc");
        let no_jit = &mut Auditor::new(&policy("code.jit = false"), None, true);
        assert_eq!(lacks(no_jit, child(), libc::EACCES), "Jit");
    }

    #[test]
    fn a_remedy_names_what_will_be_there_next_time() {
        let auditor = &mut auditor(false);
        for (used, remedy) in [
            (file(FileOp::Read, b"/usr/a"), ""),
            (file(FileOp::Execute, b"/usr/a"), "exec /usr/a"),
            (file(FileOp::Create, b"/tmp/x1"), "write /tmp"),
            (file(FileOp::Create, b"/tmp/x1/y"), "write /tmp"),
            (file(FileOp::Execute, b"/tmp/x1/y"), "exec /tmp"),
            (file(FileOp::Read, b"/tmp/x"), "read /tmp/x"),
            (file(FileOp::Remove, b"/srv/a/b"), "write /srv/a"),
            (file(FileOp::Read, b"/proc/12/maps"), "read /proc"),
            (file(FileOp::Read, b"/proc/cpuinfo"), "read /proc/cpuinfo"),
            (file(FileOp::Read, b"/srv/\xff/a"), "read /srv"),
            (file(FileOp::Read, b"/SYSV00 (deleted)"), ""),
            (file(FileOp::Attributes, b"/usr/a"), "write /usr/a"),
            (Use::Connect(local(80)), ""),
            (Use::Udp(local(53)), "connect udp"),
            (Use::Unix("/run/a".into()), "connect unix"),
            (Use::Bind(80), "listen tcp:80"),
        ] {
            assert_eq!(lacks(auditor, used, 0), remedy);
        }
    }

    #[test]
    fn a_port_that_linux_picked_stands_for_its_range() {
        let (auditor, (first, last)) = (&mut auditor(false), picked_ports().unwrap());
        let before = lacks(auditor, Use::Connect(local(last)), 0);
        assert_eq!(before, format!("connect tcp:{last}"));
        assert_eq!(lacks(auditor, Use::Bind(0), 0), "listen tcp:0");
        let after = lacks(auditor, Use::Connect(local(last)), 0);
        assert_eq!(after, format!("connect tcp:{first}-{last}"));
    }

    #[test]
    fn only_what_landlock_decides_is_reported() {
        let secret = || file(FileOp::Read, b"/secret");
        let audit = &mut auditor(false);
        assert_eq!(lacks(audit, secret(), libc::ENOENT), "");
        let refused = lacks(audit, Use::Connect(local(81)), libc::ECONNREFUSED);
        assert_eq!(refused, "connect tcp:81");
        let full = &mut auditor(true);
        assert_eq!(lacks(full, secret(), 0), "");
        assert_eq!(lacks(full, secret(), libc::EACCES), "read /secret");
        assert_eq!(lacks(full, file(FileOp::Read, b"/usr/a"), libc::EACCES), "");
    }
}
