//! Boots Debian 12 from a root disk, where DKMS builds, installs and removes the module.

use std::os::unix::fs::symlink;
use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::Trial;
use crate::command::{self, Run};
use crate::files;
use crate::initrd::Initrd;
use crate::package::VERSION;
use crate::setup::kernel::Kernel;
use crate::setup::packages;

/// A system that boots, and what DKMS and the kernel's build tools run.
pub const PACKAGES: &[&str] = &[
    "base-files",
    "bash",
    "dkms",
    "findutils",
    "grep",
    "libelf1",
    "mawk",
    "sed",
    "systemd-sysv",
    "udev",
    "util-linux",
];
const TIME_LIMIT: &str = "45m";
const SERVICE: &str = concat!(
    "[Unit]\nSuccessAction=poweroff\nFailureAction=poweroff\n",
    "[Service]\nType=oneshot\nStandardOutput=file:/report\nStandardError=tty\n",
    "ExecStart=/dkms.sh ",
    env!("CARGO_PKG_VERSION"),
    "\n",
);

impl Trial<'_> {
    pub(super) fn dkms(&self) -> Result<()> {
        packages::install(&self.project.cache, &["e2fsprogs"])?;
        let kernel = Kernel::get(&self.project.cache)?;
        self.install_deb()?;
        kernel.copy_to(&self.root.dir)?;
        self.configure_system()?;
        let mut mke2fs = command::new("/sbin/mke2fs");
        mke2fs.args(["-t", "ext4", "-d"]).arg(&self.root.dir);
        self.scratch
            .run("making a root disk", mke2fs.args(["root.img", "2G"]))?;

        let vmpl = self.project.dist().join("bin/vmpl");
        let mut build = command::new(&vmpl);
        build.args(["image", "build", "-o", "disk.igvm", "--initrd"]);
        build.arg(self.initrd_without_module()?);
        build.arg("--append=root=/dev/vda rw systemd.wants=trial.service");
        self.scratch.run("building its image", &mut build)?;
        let mut boot = command::new(&vmpl);
        boot.args("boot --image disk.igvm --initrd initrd --disk root.img".split(' '));
        boot.args(["--console", "console", "--timeout", TIME_LIMIT]);
        self.scratch.run("running DKMS in a guest", &mut boot)?;

        let mut debugfs = command::new("/sbin/debugfs");
        debugfs.args(["-R", "cat /report"]);
        let report = debugfs.arg(self.scratch.path("root.img")).read()?;
        let expected = expected_report(&kernel.release);
        ensure!(report == expected, "expected\n{expected}got\n{report}");
        Ok(())
    }

    /// Adds our service, and the little that the packages' scripts would have done.
    fn configure_system(&self) -> Result<()> {
        let root = &self.root.dir;
        symlink("mawk", root.join("usr/bin/awk"))?;
        // Without this file, systemd waits for answers about the first boot.
        files::write(&root.join("etc/machine-id"), "")?;
        // A login prompt would hang up the console, on which the service writes.
        let units = root.join("etc/systemd/system");
        files::write(&units.join("trial.service"), SERVICE)?;
        symlink("/dev/null", units.join("serial-getty@.service"))?;
        let script = self
            .project
            .root
            .join("tools/xtask/src/test_install/dkms.sh");
        files::copy(&script, &root.join("dkms.sh"))
    }

    /// The module cannot be unloaded, so the initrd's own must never load.
    fn initrd_without_module(&self) -> Result<PathBuf> {
        let ours = files::read(&self.project.dist().join("share/vmpl/initrd"))?;
        let mut overlay = Initrd::default();
        overlay.add("modules/vmpl.ko", 0o644, Vec::new());
        let path = self.scratch.path("initrd");
        files::write(&path, [ours, overlay.finish()?].concat())?;
        Ok(path)
    }
}

fn expected_report(release: &str) -> String {
    let installed = format!(
        "status [vmpl/{VERSION}, {release}, x86_64: installed], \
         file /lib/modules/{release}/updates/dkms/vmpl.ko.xz"
    );
    format!(
        "boot: status [], file none, device none\n\
         install: {installed}, device none\n\
         modprobe: {installed}, device 666\n\
         hi\n\
         mkdir: status 1\n\
         remove: status [], file none, device 666\n"
    )
}
