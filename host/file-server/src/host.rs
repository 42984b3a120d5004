//! The only ways in which the server reaches the host's files.
//!
//! Every step goes from an open directory by one [`Name`], and follows no symbolic link. So no
//! request can lead out of the share, whatever the sandbox.

use std::ffi::{CStr, CString};
use std::fs::File;
use std::io::Result;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, IntoRawFd};
use std::path::Path;

use rustix::fs::{
    self, AtFlags, FileType, Mode, OFlags, RawDir, RawDirEntry, SeekFrom, Statx, StatxFlags,
};
use rustix::io::Errno;

/// The server's working directory.
pub const DESCRIPTORS: &str = "/proc/self/fd";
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
    let flags = OFlags::PATH | OFlags::NOFOLLOW;
    match fs::openat(directory, name.get(), flags, Mode::empty()) {
        Err(Errno::NOENT) => Ok(None),
        file => Found::new(file?.into()).map(Some),
    }
}

pub fn stat(file: &File) -> Result<Statx> {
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

/// The time at which the file was made, or zero if its file system keeps none.
pub fn birth(stat: &Statx) -> (i64, u32) {
    (stat.stx_btime.tv_sec, stat.stx_btime.tv_nsec)
}

/// A path, from [`DESCRIPTORS`], for calls that take no descriptor. It leads to `file` itself, even
/// if that is a symbolic link.
pub fn path(file: &File) -> String {
    file.as_raw_fd().to_string()
}

pub fn reopen(file: &File, flags: OFlags) -> Result<File> {
    Ok(fs::open(path(file), flags, Mode::empty())?.into())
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

/// Has a network file system send the writes that it holds back, which it does at each close.
#[expect(unsafe_code, reason = "dropping a file ignores the error")]
pub fn flush(file: File) -> Result<()> {
    // SAFETY: the descriptor is ours, and is not used again.
    match unsafe { libc::close(file.into_raw_fd()) } {
        0 => Ok(()),
        _ => Err(std::io::Error::last_os_error()),
    }
}
