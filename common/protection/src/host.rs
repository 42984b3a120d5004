//! The only ways in which a server reaches the host's files.
//!
//! Every step goes from an open directory by one [`Name`], and follows no symbolic link. So no
//! request can lead out of the share, whatever the sandbox.

use std::ffi::{CStr, CString};
use std::fs::File;
use std::io::Result;
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::path::Path;

use rustix::fs::{
    self, AtFlags, FileType, Mode, OFlags, RawDir, RawDirEntry, ResolveFlags, SeekFrom, Statx,
    StatxFlags,
};
use rustix::io::Errno;

/// Has Linux refuse whatever would leave the directory.
pub const BENEATH: ResolveFlags = ResolveFlags::BENEATH
    .union(ResolveFlags::NO_SYMLINKS)
    .union(ResolveFlags::NO_MAGICLINKS);
const WANTED: StatxFlags = StatxFlags::BASIC_STATS
    .union(StatxFlags::BTIME)
    .union(StatxFlags::MNT_ID);

/// The name of an entry in a directory: not a path, `.` or `..`.
#[derive(Clone, Debug, PartialEq)]
pub struct Name(CString);

impl Name {
    pub fn new(bytes: &[u8]) -> Result<Self> {
        if matches!(bytes, b"" | b"." | b"..") || bytes.contains(&b'/') {
            return Err(Errno::INVAL.into());
        }
        Ok(Self(CString::new(bytes)?))
    }

    pub fn get(&self) -> &CStr {
        &self.0
    }

    pub fn bytes(&self) -> &[u8] {
        self.0.to_bytes()
    }
}

/// Tells a file from all others, for as long as it exists.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Inode {
    pub device: (u32, u32),
    pub number: u64,
}

impl Inode {
    pub fn of(stat: &Statx) -> Self {
        Self {
            device: (stat.stx_dev_major, stat.stx_dev_minor),
            number: stat.stx_ino,
        }
    }
}

/// A file, by a descriptor that can only name it.
pub struct Found {
    pub file: File,
    pub stat: Statx,
}

impl Found {
    pub fn new(file: File) -> Result<Self> {
        let stat = stat(&file)?;
        Ok(Self { file, stat })
    }
}

pub fn open_root(path: &Path) -> Result<File> {
    Ok(fs::open(path, OFlags::PATH | OFlags::DIRECTORY, Mode::empty())?.into())
}

pub fn find(directory: &File, name: &Name) -> Result<Option<Found>> {
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    match fs::openat2(directory, name.get(), flags, Mode::empty(), BENEATH) {
        Err(Errno::NOENT) => Ok(None),
        file => Found::new(file?.into()).map(Some),
    }
}

pub fn stat(file: impl AsFd) -> Result<Statx> {
    Ok(fs::statx(file, c"", AtFlags::EMPTY_PATH, WANTED)?)
}

pub fn stat_at(directory: &File, name: &Name) -> Result<Option<Statx>> {
    match fs::statx(directory, name.get(), AtFlags::SYMLINK_NOFOLLOW, WANTED) {
        Err(Errno::NOENT) => Ok(None),
        stat => Ok(Some(stat?)),
    }
}

pub fn kind(stat: &Statx) -> FileType {
    FileType::from_raw_mode(stat.stx_mode.into())
}

/// Whether another file system or mount starts at `entry`, which is in `directory`.
pub fn is_mount(directory: &Statx, entry: &Statx) -> bool {
    let mount = |stat: &Statx| (Inode::of(stat).device, stat.stx_mnt_id);
    mount(directory) != mount(entry)
}

/// The time at which the file was made, or zero if its file system keeps none.
pub fn birth(stat: &Statx) -> (i64, u32) {
    (stat.stx_btime.tv_sec, stat.stx_btime.tv_nsec)
}

/// Calls `each` with the entries from `offset` on, while it returns true.
pub fn list(
    directory: &File,
    offset: u64,
    mut each: impl FnMut(&RawDirEntry) -> Result<bool>,
) -> Result<()> {
    fs::seek(directory, SeekFrom::Start(offset))?;
    let mut buffer = [MaybeUninit::uninit(); 4096];
    let mut entries = RawDir::new(directory, &mut buffer);
    while let Some(entry) = entries.next() {
        if !each(&entry?)? {
            break;
        }
    }
    Ok(())
}

/// Whether the files of this file system are the controls of the host's kernel and processes.
pub fn is_kernel_interface(file: impl AsFd) -> Result<bool> {
    const BINFMT_MISC: i64 = 0x4249_4e4d;
    const CONFIGFS: i64 = 0x6265_6570;
    const EFIVARFS: i64 = 0xde5e_81e4;
    let kinds = [
        libc::PROC_SUPER_MAGIC,
        libc::SYSFS_MAGIC,
        libc::CGROUP_SUPER_MAGIC,
        libc::CGROUP2_SUPER_MAGIC,
        libc::DEBUGFS_MAGIC,
        libc::TRACEFS_MAGIC,
        libc::SECURITYFS_MAGIC,
        libc::SELINUX_MAGIC,
        libc::BPF_FS_MAGIC,
        BINFMT_MISC,
        CONFIGFS,
        EFIVARFS,
    ];
    Ok(kinds.contains(&fs::fstatfs(file)?.f_type))
}
