//! The licences of all that a package holds, and where its source is.

use std::path::Path;

use anyhow::{Context, Result};

use super::{SOURCE, crates, expand};
use crate::command::{self, Run};
use crate::files::{self, Key};
use crate::project::Project;
use crate::setup::kernel::Kernel;
use crate::setup::qemu;

/// Writes `copyright` and `licences/` in `doc`. Returns the value of Debian's `Built-Using`.
pub fn write(project: &Project, doc: &Path) -> Result<String> {
    let licences = doc.join("licences");
    for name in ["LICENSE-APACHE", "LICENSE-GPL-2.0", "LICENSE-MIT"] {
        files::copy(&project.root.join(name), &licences.join(name))?;
    }
    files::write(&licences.join("crates.txt"), crates::of_vmpl(project)?)?;
    files::write(
        &licences.join("virtiofsd.txt"),
        crates::of_file_server(project)?,
    )?;
    rust(project, &licences)?;
    let qemu = qemu(project, &licences.join("qemu"))?;
    let kernel = Kernel::get(&project.cache)?;
    let linux = linux(&kernel, &licences.join("linux"))?;
    let glibc = glibc(&licences.join("glibc"))?;

    let text = expand(
        include_str!("../../../packaging/copyright"),
        &[
            ("SOURCE", SOURCE),
            ("QEMU", qemu.trim()),
            ("LINUX", &kernel.release),
            ("LINUX_SOURCE", &linux),
            ("GLIBC_SOURCE", &glibc),
        ],
    );
    files::write(&doc.join("copyright"), text)?;
    Ok(format!("{glibc}, {linux}"))
}

fn rust(project: &Project, to: &Path) -> Result<()> {
    let mut rustc = command::new("rustc");
    let toolchain = rustc
        .arg("--print=sysroot")
        .current_dir(project.root)
        .read()?;
    let notice = Path::new(toolchain.trim()).join("share/doc/rust/COPYRIGHT-library.html");
    files::copy(&notice, &to.join("rust.html"))
}

/// Returns its version.
fn qemu(project: &Project, to: &Path) -> Result<String> {
    let tarball = qemu::tarball(&project.cache)?;
    let name = format!("qemu-{}-licences", Key::default().file(&tarball)?.finish());
    let dir = project.cache.once(&name, |entry| {
        command::new("tar")
            .args(["--extract", "--strip-components=1", "--no-same-owner"])
            .args(["--wildcards", "--no-wildcards-match-slash", "--file"])
            .arg(&tarball)
            .args(["*/LICENSE", "*/COPYING.LIB", "*/VERSION"])
            .current_dir(entry.dir())
            .run()
    })?;
    for name in ["LICENSE", "COPYING.LIB"] {
        files::copy(&dir.join(name), &to.join(name))?;
    }
    files::read_text(&dir.join("VERSION"))
}

/// Returns its source package, as `NAME (= VERSION)`.
fn linux(kernel: &Kernel, to: &Path) -> Result<String> {
    // The image's package is made from one that holds only signatures.
    let name = format!("usr/share/doc/linux-headers-{}", kernel.release);
    let doc = kernel.root.join(name);
    files::copy(&doc.join("copyright"), &to.join("copyright"))?;
    let changes = command::new("zcat")
        .arg(doc.join("changelog.Debian.gz"))
        .read()?;
    let (latest, _) = changes.split_once(')').context("Linux has no changelog")?;
    Ok(latest.replace('(', "(= ") + ")")
}

/// As [`linux`].
fn glibc(to: &Path) -> Result<String> {
    let copyright = Path::new("/usr/share/doc/libc6-dev/copyright");
    files::copy(copyright, &to.join("copyright"))?;
    command::new("dpkg-query")
        .args(["--show", "--showformat"])
        .args(["${source:Package} (= ${source:Version})", "libc6-dev:amd64"])
        .read()
}
