//! The toolchains of the plan. Init leaves them in a file, since any supervisor in the guest needs them.

use std::ffi::OsString;
use std::fs::File;
use std::io;

/// It is read-only by the time that any command runs.
const PATH: &str = "/run/vmpl/toolchains";

pub fn publish(directories: &[OsString]) -> io::Result<()> {
    crate::write(File::create(PATH)?, &directories)
}

/// A guest that got no plan has none.
pub fn read() -> Vec<OsString> {
    File::open(PATH).and_then(crate::read).unwrap_or_default()
}
