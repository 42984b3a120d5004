//! Builds the guest's file system.

use std::collections::BTreeSet;
use std::ffi::{CStr, CString};
use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::{chown, chroot, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::mount::{self, MountFlags};
use vmpl_wire::PREFIX;
use vmpl_wire::plan::{Node, Plan, User};

/// Where the root is mounted before it becomes the root.
pub const NEW_ROOT: &str = "/new";
pub const PLAIN: MountFlags = MountFlags::NOSUID.union(MountFlags::NODEV);
const KERNEL: MountFlags = PLAIN.union(MountFlags::NOEXEC);

const OWN_MOUNTS: [(&str, &str, MountFlags, &CStr); 9] = [
    ("proc", "/proc", KERNEL, c""),
    ("sysfs", "/sys", KERNEL, c""),
    ("cgroup2", "/sys/fs/cgroup", KERNEL, c""),
    (
        "devpts",
        "/dev/pts",
        MountFlags::NOSUID,
        c"gid=5,mode=620,ptmxmode=666",
    ),
    ("tmpfs", "/dev/shm", PLAIN, c"mode=1777"),
    ("mqueue", "/dev/mqueue", KERNEL, c""),
    ("tmpfs", "/tmp", PLAIN, c"mode=1777"),
    ("tmpfs", "/var/tmp", PLAIN, c"mode=1777"),
    ("tmpfs", "/etc", PLAIN, c"mode=755"),
];

/// With the home directory, all of the guest's memory that a command can write to.
const SCRATCH: [&str; 4] = ["/tmp", "/var/tmp", "/dev/shm", "/run"];

const OWN_LINKS: [(&str, &str); 5] = [
    ("/dev/fd", "/proc/self/fd"),
    ("/dev/stdin", "/proc/self/fd/0"),
    ("/dev/stdout", "/proc/self/fd/1"),
    ("/dev/stderr", "/proc/self/fd/2"),
    ("/var/run", "/run"),
];

pub fn mount(source: &str, kind: &str, path: &Path, flags: MountFlags, data: &CStr) -> Result<()> {
    let attempt = || -> io::Result<()> {
        if !path.is_dir() {
            fs::create_dir_all(path)?;
        }
        let data = Some(data).filter(|data| !data.is_empty());
        Ok(mount::mount(source, path, kind, flags, data)?)
    };
    attempt().with_context(|| format!("cannot mount {}", path.display()))
}

pub fn mount_devices() -> Result<()> {
    let path = Path::new("/dev");
    mount("devtmpfs", "devtmpfs", path, MountFlags::NOSUID, c"")
}

pub fn command_line() -> Result<String> {
    mount("proc", "proc", "/proc".as_ref(), KERNEL, c"")?;
    let text = fs::read_to_string("/proc/cmdline")?;
    // While one mount shows all of it, even a hidden one, Linux lets a user namespace mount another.
    mount::unmount("/proc", mount::UnmountFlags::empty())?;
    Ok(text)
}

pub fn build(plan: &Plan) -> Result<()> {
    mount("tmpfs", "tmpfs", NEW_ROOT.as_ref(), PLAIN, c"mode=755")?;
    leave_initrd().context("cannot leave the initrd")?;
    for (kind, path, flags, data) in OWN_MOUNTS {
        mount(kind, kind, path.as_ref(), flags, data)?;
    }
    for (path, target) in OWN_LINKS {
        symlink(target, path)?;
    }
    // The home directory may be, or lie beneath, a link on the way to a share.
    for (path, node) in &plan.nodes {
        if let Node::Link(target) = node
            && Path::new(&plan.home).starts_with(path)
        {
            fs::create_dir_all(target)?;
            create(path.as_ref(), node)?;
        }
    }
    let User { uid, gid, .. } = plan.user;
    let owned = CString::new(format!("mode=755,uid={uid},gid={gid}"))?;
    mount("tmpfs", "tmpfs", plan.home.as_ref(), PLAIN, &owned)?;
    // First, so that the links among the nodes lead somewhere.
    for share in &plan.mounts {
        fs::create_dir_all(&share.path)?;
    }
    for (path, node) in &plan.nodes {
        create(path.as_ref(), node).with_context(|| format!("cannot create {}", path.display()))?;
    }
    seal_stand_ins(plan).context("cannot make the way to a share read-only")?;
    for (index, share) in plan.mounts.iter().enumerate() {
        let mut flags = PLAIN;
        flags.set(MountFlags::RDONLY, !share.writable);
        mount(
            &vmpl_wire::plan::tag(index),
            "virtiofs",
            share.path.as_ref(),
            flags,
            c"",
        )?;
    }
    Ok(())
}

/// The real path of the home directory.
pub fn home(plan: &Plan) -> PathBuf {
    fs::canonicalize(&plan.home).unwrap_or_else(|_| plan.home.clone().into())
}

pub fn scratch(plan: &Plan) -> Vec<PathBuf> {
    SCRATCH
        .iter()
        .map(PathBuf::from)
        .chain([home(plan)])
        .collect()
}

/// The directories on the way to a share have the names of the host's, but what is moved there would
/// be lost. So they are read-only, even where they lie in a writable place.
fn seal_stand_ins(plan: &Plan) -> io::Result<()> {
    let shares = plan.mounts.iter().map(|share| &share.path);
    let paths = shares.chain(plan.nodes.iter().map(|(path, _)| path));
    let (home, scratch) = (home(plan), scratch(plan));
    let mut tops = BTreeSet::<PathBuf>::new();
    for path in paths.map(Path::new) {
        let is_top = |it: &&Path| scratch.iter().any(|place| it.parent() == Some(place));
        let Some(top) = path.ancestors().skip(1).find(is_top) else {
            continue;
        };
        // Programs keep caches beside their toolchains, as in ~/.cargo.
        let is_hidden = top
            .file_name()
            .is_some_and(|it| it.as_encoded_bytes().starts_with(b"."));
        if is_hidden && top.starts_with(&home) && !Path::new(&plan.directory).starts_with(top) {
            let mut way = path
                .ancestors()
                .skip(1)
                .take_while(|it| it.starts_with(top));
            way.try_for_each(|it| chown(it, Some(plan.user.uid), Some(plan.user.gid)))?;
        } else {
            tops.insert(top.into());
        }
    }
    tops.iter().try_for_each(|top| {
        // The home directory may be mounted beneath.
        mount::mount_bind_recursive(top, top)?;
        make_read_only(top)
    })
}

fn make_read_only(mount_point: &Path) -> io::Result<()> {
    let flags = MountFlags::BIND | MountFlags::RDONLY | PLAIN;
    Ok(mount::mount_remount(mount_point, flags, c"")?)
}

/// Moves to [`NEW_ROOT`], since the initrd's is not a mount that programs can pivot away from.
pub fn leave_initrd() -> Result<()> {
    mount(
        "tmpfs",
        "tmpfs",
        &Path::new(NEW_ROOT).join("run"),
        PLAIN,
        c"mode=755",
    )?;
    std::env::set_current_dir(NEW_ROOT)?;
    for (from, to) in [("/dev", "/dev"), ("/vmpl", PREFIX)] {
        let to = format!(".{to}");
        fs::create_dir_all(from)?;
        fs::create_dir_all(&to)?;
        mount::mount_bind(from, to)?;
    }
    mount::mount_move(".", "/")?;
    chroot(".")?;
    Ok(std::env::set_current_dir("/")?)
}

fn create(path: &Path, node: &Node) -> io::Result<()> {
    let attempt = || match node {
        Node::Directory => fs::create_dir(path),
        Node::File(bytes) => fs::write(path, bytes),
        Node::Link(target) => symlink(target, path),
    };
    match (attempt(), path.parent()) {
        (Err(error), Some(parent)) if error.kind() == ErrorKind::NotFound => {
            fs::create_dir_all(parent)?;
            attempt()
        }
        // The way to a share may have made the directory, or lead through our own /var/run.
        (Err(error), _) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
        (result, _) => result,
    }
}

/// Makes our copies of the host's files and directories read-only.
pub fn seal(plan: &Plan) -> Result<()> {
    for path in ["/", "/etc", PREFIX] {
        if plan.mounts.iter().all(|share| share.path != path) {
            make_read_only(path.as_ref())
                .with_context(|| format!("cannot make {path} read-only"))?;
        }
    }
    Ok(())
}

/// Waits until the host has every write of the processes that have ended.
///
/// Call it on the main thread. For process 1 the file servers do not flush the host's whole disk.
pub fn flush() {
    rustix::fs::sync();
}
