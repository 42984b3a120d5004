//! Delegates a cgroup to a command that is not root's, so that `vmpl run` can enforce `[limits]`.

use std::fs;
use std::io;
use std::os::unix::fs::chown;
use std::path::Path;

use vmpl_wire::plan::Plan;

const TOP: &str = "/sys/fs/cgroup";

/// The user may make cgroups beside the command's own, and move its processes there. Init moves
/// too, so that the command starts there.
pub fn delegate(plan: &Plan) -> io::Result<()> {
    if plan.user.uid == 0 || !plan.needs_cgroup {
        return Ok(());
    }
    let delegated = Path::new(TOP).join("user");
    let command = delegated.join("command");
    fs::create_dir_all(&command)?;
    for cgroup in [Path::new(TOP), &delegated] {
        fs::write(cgroup.join("cgroup.subtree_control"), "+memory +pids")?;
    }
    for path in [&delegated, &delegated.join("cgroup.procs")] {
        chown(path, Some(plan.user.uid), Some(plan.user.gid))?;
    }
    fs::write(command.join("cgroup.procs"), "0")
}
