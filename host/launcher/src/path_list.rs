//! A list of paths that the host hands the guest, as a file in [`FILES_DIR`]. Each is ended by a NUL.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::FILES_DIR;

/// It holds the file's name.
pub struct PathList(&'static str);

/// The toolchains that the host shows by itself.
pub const TOOLCHAINS: PathList = PathList("toolchains");
/// What the host keeps the program from changing, besides repositories. Absent under `vmpl boot`.
pub const HOST_PROTECTS: PathList = PathList("host-protects");

impl PathList {
    /// On the host, the name and contents of the file.
    pub fn file<'a>(&self, paths: impl IntoIterator<Item = &'a PathBuf>) -> (String, Vec<u8>) {
        let ended = |path: &PathBuf| [path.as_os_str().as_bytes(), b"\0"].concat();
        (self.0.into(), paths.into_iter().flat_map(ended).collect())
    }

    /// In the guest. `None` if the host gave no such file.
    pub fn read(&self) -> Option<Vec<PathBuf>> {
        let list = std::fs::read(Path::new(FILES_DIR).join(self.0)).ok()?;
        let names = list.split(|&byte| byte == 0).filter(|it| !it.is_empty());
        Some(names.map(|name| OsStr::from_bytes(name).into()).collect())
    }
}
