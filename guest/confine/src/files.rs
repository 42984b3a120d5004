//! Turns grants into Landlock's rules about files.
//!
//! Some restrictions hold only while a file system cannot be written: cgroup files would lift the
//! limits, and `/proc/PID/mem` writes to code. Such a file system is *sealed*. Landlock can only
//! allow, so a directory above one gets no right to write, and its other entries get it instead.

use std::collections::BTreeSet;
use std::error;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use landlock::{ABI, Access, AccessFs, BitFlags, PathBeneath, RulesetCreated, RulesetCreatedAttr};
use rustix::fs::{self, Dir, FileType, FsWord, Mode, OFlags};
use rustix::io::{self, Errno};
use vmpl_error::Error;
use vmpl_files::mount_table;

use crate::{FileAccess, Grant, Restrictions};
use crate::{HANDLE, cannot};

type Rights = BitFlags<AccessFs>;
/// A device and an inode. Landlock's rules hang on inodes, by whatever path they are reached.
type Identity = (u64, u64);

/// Pipes, sockets and other objects without a path. Landlock neither judges them nor takes a rule.
const PATHLESS: [FsWord; 3] = [0x5049_5045, 0x534f_434b, 0x0904_1934];

pub(super) fn all_rights() -> Rights {
    AccessFs::from_all(ABI::V6)
}

fn rights(access: FileAccess) -> Rights {
    let read = AccessFs::ReadFile | AccessFs::ReadDir;
    match access {
        FileAccess::Read => read,
        FileAccess::Exec => read | AccessFs::Execute,
        FileAccess::Write => all_rights() & !AccessFs::Execute,
    }
}

pub(super) struct Rules {
    wanted: Vec<(Grant, Rights)>,
    seals: Seals,
}

/// `None` if Landlock need not judge files at all.
pub(super) fn rules(restrictions: &Restrictions, root: bool) -> Result<Option<Rules>, Error> {
    let mut seals = Seals::default();
    if restrictions.cgroup.is_some() {
        seals.kinds.push(libc::CGROUP2_SUPER_MAGIC);
        // Root has read-only mounts for that, and would miss the right to write in `/`.
        if !root {
            seals.find_above("cgroup2")?;
        }
    }
    if restrictions.refuse_jit {
        seals.kinds.push(libc::PROC_SUPER_MAGIC);
        seals.find_above("proc")?;
    }
    let wanted = match &restrictions.files {
        Some(grants) => grants
            .iter()
            .map(|grant| (grant.clone(), rights(grant.access)))
            .collect(),
        None if root || !seals.kinds.is_empty() => Rules::everything().wanted,
        None => return Ok(None),
    };
    Ok(Some(Rules { wanted, seals }))
}

impl Rules {
    pub(super) fn everything() -> Self {
        // `mq_open` uses a detached mount of the kernel's own, whose root is `/dev/mqueue`.
        let wanted = [("/", false), ("/dev/mqueue", true)].map(|(path, optional)| Grant {
            path: path.into(),
            name: None,
            access: FileAccess::Write,
            optional,
        });
        let wanted = wanted.map(|grant| (grant, all_rights())).into();
        let seals = Seals::default();
        Self { wanted, seals }
    }

    /// Opens one path at a time, since a policy may have more than the task may hold.
    /// `on_granted` gets the very objects on which Landlock's rules hang.
    pub(super) fn add_to(
        &self,
        ruleset: &mut RulesetCreated,
        on_granted: impl Fn(&OwnedFd, &Grant) -> std::io::Result<()>,
    ) -> Added {
        let mut add = |object: &OwnedFd, rights| {
            (&mut *ruleset).add_rule(PathBeneath::new(object, rights))?;
            Ok(())
        };
        for (grant, rights) in &self.wanted {
            let path = Path::new(&grant.path);
            let allowed = match fs::open(path, HANDLE, Mode::empty()) {
                Err(Errno::NOENT | Errno::NOTDIR) if grant.optional => continue,
                Err(errno) => Err(errno.into()),
                Ok(object) => self
                    .seals
                    .spread(&object, *rights, &mut add)
                    .and_then(|()| Ok(on_granted(&object, grant)?)),
            };
            allowed.map_err(|error| format!("{}: {error}", path.display()))?;
        }
        Ok(())
    }
}

#[derive(Default)]
struct Seals {
    kinds: Vec<FsWord>,
    /// The directories from which a path leads down to a sealed file system.
    above: BTreeSet<Identity>,
}

type Added = Result<(), Box<dyn error::Error>>;

impl Seals {
    fn find_above(&mut self, kind: &str) -> Result<(), Error> {
        let points = mount_table::mount_points(kind).map_err(cannot("list the mounts"))?;
        let paths = points.iter().flat_map(|point| point.ancestors());
        // A directory that we cannot find gets no rule either: every rule comes from a path.
        let found = paths.filter_map(|path| fs::stat(path).ok());
        self.above
            .extend(found.map(|stat| (stat.st_dev, stat.st_ino)));
        Ok(())
    }

    /// Calls `add` with rules that give `rights` beneath `object`, but write nothing sealed.
    fn spread(
        &self,
        object: &OwnedFd,
        rights: Rights,
        add: &mut impl FnMut(&OwnedFd, Rights) -> Added,
    ) -> Added {
        let (stat, kind) = (fs::fstat(object)?, fs::fstatfs(object)?.f_type);
        let rights = match FileType::from_raw_mode(stat.st_mode) {
            FileType::Symlink => return Ok(()),
            _ if PATHLESS.contains(&kind) || stat.st_nlink == 0 && is_memfd(object) => {
                return Ok(());
            }
            FileType::Directory => rights,
            _ => rights & AccessFs::from_file(ABI::V6),
        };
        let harmless = rights & AccessFs::from_read(ABI::V6);
        if rights == harmless || self.kinds.contains(&kind) {
            return add(object, harmless);
        }
        if !self.above.contains(&(stat.st_dev, stat.st_ino)) {
            return add(object, rights);
        }
        add(object, harmless)?;
        for_each_entry(object, |entry| self.spread(&entry, rights, add))
    }
}

/// `/dev/stdout` may lead to one.
fn is_memfd(object: &OwnedFd) -> bool {
    let name = crate::path_of(object);
    name.is_ok_and(|it| it.as_os_str().as_encoded_bytes().starts_with(b"/memfd:"))
}

/// Skips what the caller may not see, and what goes away meanwhile.
fn for_each_entry(directory: impl AsFd, mut visit: impl FnMut(OwnedFd) -> Added) -> Added {
    let open = |name: &_, flags| -> io::Result<_> {
        match fs::openat(&directory, name, flags, Mode::empty()) {
            Err(Errno::NOENT | Errno::ACCESS) => Ok(None),
            result => result.map(Some),
        }
    };
    let Some(listing) = open(c".", OFlags::DIRECTORY | OFlags::CLOEXEC)? else {
        return Ok(());
    };
    for entry in Dir::new(listing)? {
        let name = entry?.file_name().to_owned();
        if ![c".", c".."].contains(&name.as_c_str())
            && let Some(object) = open(name.as_c_str(), HANDLE | OFlags::NOFOLLOW)?
        {
            visit(object)?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsRawFd;
    use std::path::PathBuf;

    use super::*;

    /// The paths that get a rule, and whether it lets them be written.
    fn spread(seals: &Seals, path: &Path) -> BTreeSet<(PathBuf, bool)> {
        let mut rules = BTreeSet::new();
        let mut add = |object: &OwnedFd, rights: Rights| {
            let path = crate::path_of(object)?;
            rules.insert((path, rights.contains(AccessFs::WriteFile)));
            Ok(())
        };
        let object = fs::open(path, HANDLE, Mode::empty()).unwrap();
        seals.spread(&object, all_rights(), &mut add).unwrap();
        rules
    }

    #[test]
    fn a_right_to_write_goes_round_a_sealed_file_system() {
        let mut seals = Seals::default();
        let root = Path::new("/");
        assert_eq!(spread(&seals, root), [(root.into(), true)].into());

        seals.kinds.push(libc::PROC_SUPER_MAGIC);
        seals.find_above("proc").unwrap();
        let rules = spread(&seals, root);
        assert!(rules.contains(&("/usr".into(), true)), "{rules:?}");
        for sealed in ["/", "/proc"] {
            assert!(rules.contains(&(sealed.into(), false)), "{rules:?}");
            assert!(!rules.contains(&(sealed.into(), true)), "{rules:?}");
        }
        let inside = Path::new("/proc/sys");
        assert_eq!(spread(&seals, inside), [(inside.into(), false)].into());
    }

    #[test]
    fn a_pipe_or_a_memfd_gets_no_rule() {
        let (pipe, _) = std::io::pipe().unwrap();
        let memfd = fs::memfd_create("", fs::MemfdFlags::CLOEXEC).unwrap();
        for fd in [pipe.as_raw_fd(), memfd.as_raw_fd()] {
            let path = format!("/proc/self/fd/{fd}");
            assert_eq!(spread(&Seals::default(), path.as_ref()), [].into());
        }
    }
}
