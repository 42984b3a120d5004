//! Delegates a cgroup to a command that is not root's, so that `vmpl run` can enforce `[limits]`.

use std::fs;
use std::io;
use std::os::unix::fs::chown;
use std::path::Path;

use vmpl_cli::boot::FILES_DIR;
use vmpl_cli::boot::wire::Launch;
use vmpl_cli::run::WANTS_CGROUP;

const TOP: &str = "/sys/fs/cgroup";

/// The user may make cgroups beside the command's own, and move its processes there. Init moves
/// too, so that the command starts there.
pub fn delegate(launch: &Launch) -> io::Result<()> {
    if launch.user.uid == 0 || !Path::new(FILES_DIR).join(WANTS_CGROUP).exists() {
        return Ok(());
    }
    let delegated = Path::new(TOP).join("user");
    let command = delegated.join("command");
    fs::create_dir_all(&command)?;
    for cgroup in [Path::new(TOP), &delegated] {
        fs::write(cgroup.join("cgroup.subtree_control"), "+memory +pids")?;
    }
    for path in [&delegated, &delegated.join("cgroup.procs")] {
        chown(path, Some(launch.user.uid), Some(launch.user.gid))?;
    }
    fs::write(command.join("cgroup.procs"), "0")
}
