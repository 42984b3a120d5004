//! Brings the directories that the caller holds into its new mounts. From one that stayed in the
//! old mounts, a relative path would lead to everything unguarded.

use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::path::PathBuf;
use std::{env, fs, io};

use rustix::fs::{Dir, FileType, Mode, OFlags, SeekFrom, fcntl_getfl, fstat, seek};
use rustix::io::{FdFlags, fcntl_getfd};
use vmpl_error::Error;

use crate::cannot;

const DESCRIPTORS: &str = "/proc/thread-self/fd";

/// `covered` are the paths that lead to a new mount.
pub(super) fn reopen(covered: &[PathBuf]) -> Result<(), Error> {
    // Linux has moved this one to the new namespace, but not on top of what we mounted there.
    let current = fs::read_link("/proc/thread-self/cwd");
    let current = current.map_err(cannot("find the working directory"))?;
    if covered.iter().any(|path| current.starts_with(path)) {
        env::set_current_dir(&current).map_err(cannot("enter the working directory again"))?;
    }
    for number in descriptors().map_err(cannot("list the descriptors"))? {
        let reopened = reopen_if_directory(number);
        reopened.map_err(cannot(format_args!("open directory {number} again")))?;
    }
    Ok(())
}

fn descriptors() -> io::Result<Vec<RawFd>> {
    let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
    let listing = rustix::fs::open(DESCRIPTORS, flags, Mode::empty())?;
    let own = listing.as_raw_fd();
    let mut numbers = Vec::new();
    for entry in Dir::new(listing)? {
        let number = entry?.file_name().to_string_lossy().parse().ok();
        numbers.extend(number.filter(|&number: &RawFd| number != own));
    }
    Ok(numbers)
}

#[expect(unsafe_code, reason = "these descriptors are the caller's")]
fn reopen_if_directory(number: RawFd) -> io::Result<()> {
    // SAFETY: Linux has just listed it as open.
    let old = unsafe { BorrowedFd::borrow_raw(number) };
    let was = fstat(old)?;
    if FileType::from_raw_mode(was.st_mode) != FileType::Directory {
        return Ok(());
    }
    let path = fs::read_link(format!("{DESCRIPTORS}/{number}"))?;
    let flags = fcntl_getfl(old)?;
    let new = rustix::fs::open(&path, flags | OFlags::CLOEXEC, Mode::empty())?;
    let is = fstat(&new)?;
    if (is.st_dev, is.st_ino) != (was.st_dev, was.st_ino) {
        return Err(io::Error::other("its path leads elsewhere"));
    }
    if !flags.contains(OFlags::PATH) {
        seek(&new, SeekFrom::Start(seek(old, SeekFrom::Current(0))?))?;
    }
    let on_exec = if fcntl_getfd(old)?.contains(FdFlags::CLOEXEC) {
        libc::O_CLOEXEC
    } else {
        0
    };
    // SAFETY: the number stays open throughout, for the same directory.
    match unsafe { libc::dup3(new.as_raw_fd(), number, on_exec) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}
