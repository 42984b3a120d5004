//! The Debian package: the tarball's files, below `/usr`.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::{TOP, expand};
use crate::cache::Entry;
use crate::command::{self, Run};
use crate::files;

/// Makes a package of [`TOP`] in `stage`, which it uses up.
pub fn build(stage: &Entry, built_using: &str, time: &str) -> Result<PathBuf> {
    let (root, deb) = (stage.path("root"), stage.path("vmpl.deb"));
    files::create_dir(&root.join("DEBIAN"))?;
    fs::rename(stage.path(TOP), root.join("usr"))?;
    let names = files::list(&root)?;

    let mut kib = 0;
    for name in &names {
        kib += root.join(name).metadata()?.len().div_ceil(1024);
    }
    let control = expand(
        include_str!("../../../packaging/control"),
        &[
            ("SIZE", &kib.to_string()),
            ("DEPENDS", &depends(stage, &root, &names)?),
            ("BUILT_USING", built_using),
        ],
    );
    let mut md5sum = command::new("md5sum");
    let sums = md5sum.args(&names).current_dir(&root).read()?;
    files::write(&root.join("DEBIAN/control"), control)?;
    files::write(&root.join("DEBIAN/md5sums"), sums)?;
    files::write(&root.join("DEBIAN/triggers"), "activate-noawait ldconfig\n")?;

    command::new("chmod")
        .args(["--recursive", "u=rwX,go=rX,a-s"])
        .arg(&root)
        .run()?;
    stage.run(
        "writing the Debian package",
        command::new("dpkg-deb")
            .args(["--root-owner-group", "-Zgzip", "-z6", "--build"])
            .args([&root, &deb])
            .env("SOURCE_DATE_EPOCH", time),
    )?;
    Ok(deb)
}

/// The libraries that the host's programs need, at the oldest versions that have their symbols.
fn depends(stage: &Entry, root: &Path, names: &[PathBuf]) -> Result<String> {
    let is_program = |name: &&PathBuf| {
        name.starts_with("usr/bin")
            || name.starts_with("usr/libexec")
            || name.extension().is_some_and(|end| end == "so")
    };
    // dpkg-shlibdeps expects to be in a source package.
    files::write(&stage.path("debian/control"), "")?;
    let output = command::new("dpkg-shlibdeps")
        .args(["-O", "--warnings=0"])
        .args(names.iter().filter(is_program).map(|name| root.join(name)))
        .current_dir(stage.dir())
        .read()?;
    let depends = output.trim().strip_prefix("shlibs:Depends=");
    Ok(depends.context("dpkg-shlibdeps found no library")?.into())
}
