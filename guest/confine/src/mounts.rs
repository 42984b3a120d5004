//! Gives a sandbox that runs as root a copy of the mounts in which it cannot configure the kernel,
//! open raw devices, or replace the system's programs.

use std::cmp::Reverse;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use libc::{MOUNT_ATTR_NODEV as NODEV, MOUNT_ATTR_RDONLY as READ_ONLY};
use rustix::fs::{AtFlags, CWD, Mode, OFlags, StatxFlags};
use rustix::io::Errno;
use rustix::mount::{
    self, FsMountFlags, FsOpenFlags, MountAttrFlags, MountPropagationFlags, MoveMountFlags,
    OpenTreeFlags,
};
use rustix::thread::{UnshareFlags, unshare_unsafe};
use vmpl_error::Error;
use vmpl_files::mount_table::{self, Mount};

use crate::{cannot, directories};

/// File systems whose files are the kernel's controls, wherever they are mounted.
const CONTROLS: [&[u8]; 16] = [
    b"binfmt_misc",
    b"bpf",
    b"cgroup",
    b"configfs",
    b"debugfs",
    b"devtmpfs",
    b"efivarfs",
    b"fusectl",
    b"nfsd",
    b"pstore",
    b"resctrl",
    b"securityfs",
    b"selinuxfs",
    b"smackfs",
    b"sysfs",
    b"tracefs",
];

/// The controls in `/proc`. The rest stays writable, for the sake of `/proc/self`.
const PROC_CONTROLS: [&str; 9] = [
    "acpi",
    "bus",
    "driver",
    "dynamic_debug",
    "fs",
    "irq",
    "scsi",
    "sys",
    "sysrq-trigger",
];

/// The devices that still open, besides pseudo-terminals. Our own refuses a confined caller itself.
const DEVICES: [&str; 7] = [
    "/dev/null",
    "/dev/zero",
    "/dev/full",
    "/dev/random",
    "/dev/urandom",
    "/dev/tty",
    vmpl_abi::device::PATH,
];

/// Where the kernel's helpers and our own programs are, with their libraries and settings.
const SYSTEM: [&str; 8] = [
    "/bin",
    "/boot",
    "/etc",
    "/lib",
    "/lib64",
    "/run/vmpl",
    "/sbin",
    "/usr",
];

pub(super) fn isolate() -> Result<(), Error> {
    leave_namespaces().map_err(cannot("make a mount namespace, which root needs"))?;
    let table = mount_table::read().map_err(cannot("list the mounts"))?;
    let mounts = mount_table::parse(&table).ok_or(io::ErrorKind::InvalidData);
    let mut mounts = mounts.map_err(cannot("list the mounts"))?;
    // Deepest first, since guarding one may copy those beneath it.
    mounts.sort_by_key(|mount| Reverse(mount.path.as_os_str().len()));

    let mut view = View::default();
    view.close_devices().map_err(cannot("close the devices"))?;
    for mount in mounts {
        let guarded = view.guard(&mount);
        guarded.map_err(cannot(format_args!("guard {}", mount.path.display())))?;
    }
    // A mount point cannot be renamed, and so `/run/vmpl` cannot be moved aside with its parent.
    view.bind("/run", "/run", 0, 0)
        .map_err(cannot("guard /run"))?;
    for path in SYSTEM {
        let guarded = view.bind(path, path, READ_ONLY, 0);
        guarded.map_err(cannot(format_args!("guard {path}")))?;
    }
    directories::reopen(&view.covered)
}

#[expect(unsafe_code, reason = "unshare")]
fn leave_namespaces() -> io::Result<()> {
    // SAFETY: only unsharing the descriptor table could break another thread.
    unsafe { unshare_unsafe(UnshareFlags::NEWNS | UnshareFlags::NEWCGROUP) }?;
    // Our changes must not get out, and later mounts must not come in unguarded.
    let private = MountPropagationFlags::PRIVATE | MountPropagationFlags::REC;
    Ok(mount::mount_change("/", private)?)
}

#[derive(Default)]
struct View {
    /// The paths that now lead to a new mount.
    covered: Vec<PathBuf>,
}

impl View {
    fn close_devices(&mut self) -> io::Result<()> {
        change(open("/".as_ref())?.as_fd(), libc::AT_RECURSIVE, NODEV, 0)?;
        for path in DEVICES {
            self.bind(path, path, READ_ONLY, NODEV)?;
        }
        // Mounted by itself, the usual node would not find the `pts` beside it.
        self.bind("/dev/pts/ptmx", "/dev/ptmx", READ_ONLY, NODEV)
    }

    fn guard(&mut self, mount: &Mount) -> io::Result<()> {
        let special = matches!(mount.kind, b"proc" | b"cgroup2" | b"devpts");
        if !special && !CONTROLS.contains(&mount.kind) {
            return Ok(());
        }
        let Some(top) = open_unless_hidden(mount)? else {
            return Ok(());
        };
        match mount.kind {
            b"proc" if mount.whole => PROC_CONTROLS.iter().try_for_each(|name| {
                let path = mount.path.join(name);
                self.bind(&path, &path, READ_ONLY, 0)
            }),
            // `clone3` can start a child in any cgroup that it can name, even on a read-only
            // mount. A new mount shows only those from our own down.
            b"cgroup2" => self.attach(read_only_mount("cgroup2")?, &mount.path),
            // To read a file there is enough to get an attestation report.
            b"configfs" => self.attach(read_only_mount("tmpfs")?, &mount.path),
            b"devpts" => change(top.as_fd(), 0, 0, NODEV),
            _ => change(top.as_fd(), 0, READ_ONLY, 0),
        }
    }

    /// Mounts `from`, if it exists, on `to`. Mounts beneath it keep their attributes. A symbolic
    /// link is not followed: it becomes a mount point, which nobody can replace.
    fn bind(
        &mut self,
        from: impl AsRef<Path>,
        to: impl AsRef<Path>,
        set: u64,
        clear: u64,
    ) -> io::Result<()> {
        let flags = OpenTreeFlags::OPEN_TREE_CLONE
            | OpenTreeFlags::OPEN_TREE_CLOEXEC
            | OpenTreeFlags::AT_RECURSIVE
            | OpenTreeFlags::AT_SYMLINK_NOFOLLOW;
        let tree = match mount::open_tree(CWD, from.as_ref(), flags) {
            Err(Errno::NOENT) => return Ok(()),
            tree => tree?,
        };
        change(tree.as_fd(), 0, set, clear)?;
        self.attach(tree, to.as_ref())
    }

    fn attach(&mut self, tree: OwnedFd, path: &Path) -> io::Result<()> {
        mount::move_mount(tree, "", CWD, path, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?;
        self.covered.push(path.to_owned());
        Ok(())
    }
}

fn open(path: &Path) -> rustix::io::Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    rustix::fs::open(path, flags, Mode::empty())
}

/// `None` if another mount lies over it, so that no path leads there.
fn open_unless_hidden(mount: &Mount) -> io::Result<Option<OwnedFd>> {
    let top = match open(&mount.path) {
        Err(Errno::NOENT | Errno::NOTDIR) => return Ok(None),
        top => top?,
    };
    let found = rustix::fs::statx(&top, "", AtFlags::EMPTY_PATH, StatxFlags::MNT_ID)?;
    Ok((found.stx_mnt_id == mount.id).then_some(top))
}

fn read_only_mount(kind: &str) -> rustix::io::Result<OwnedFd> {
    let context = mount::fsopen(kind, FsOpenFlags::FSOPEN_CLOEXEC)?;
    mount::fsconfig_create(&context)?;
    let attributes = MountAttrFlags::MOUNT_ATTR_RDONLY | MountAttrFlags::MOUNT_ATTR_NODEV;
    mount::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, attributes)
}

#[expect(unsafe_code, reason = "rustix has no mount_setattr")]
fn change(mount: BorrowedFd, flags: i32, set: u64, clear: u64) -> io::Result<()> {
    let attributes = libc::mount_attr {
        attr_set: set,
        attr_clr: clear,
        propagation: 0,
        userns_fd: 0,
    };
    // SAFETY: Linux only reads the string, and the structure up to the size given.
    let result = unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            mount.as_raw_fd(),
            c"".as_ptr(),
            flags | libc::AT_EMPTY_PATH,
            &raw const attributes,
            size_of_val(&attributes),
        )
    };
    match result {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
