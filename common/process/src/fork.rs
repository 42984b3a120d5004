//! `fork` without `exec`.

#![expect(unsafe_code, reason = "fork is sound only with one thread")]

use std::ffi::c_char;
use std::io;

use nix::unistd::ForkResult;
use rustix::process::Pid;

unsafe extern "C" {
    /// glibc clears it, for good, before it starts a second thread.
    static mut __libc_single_threaded: c_char;
}

/// Returns the child's id, and `None` in the child, which may do anything.
///
/// # Panics
///
/// If this process has ever had a second thread: the child could inherit a lock that nobody frees.
pub fn fork() -> io::Result<Option<Pid>> {
    // SAFETY: glibc writes it only while there is one thread, which would be this one.
    assert!(unsafe { __libc_single_threaded } != 0, "fork with threads");
    // SAFETY: there is no other thread.
    Ok(match unsafe { nix::unistd::fork() }? {
        ForkResult::Parent { child } => Pid::from_raw(child.as_raw()),
        ForkResult::Child => None,
    })
}

/// Ends a forked child without running its parent's exit handlers.
pub fn exit_child(status: u8) -> ! {
    // SAFETY: _exit has no preconditions.
    unsafe { libc::_exit(status.into()) }
}
