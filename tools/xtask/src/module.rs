//! Builds a kernel module out of tree, in a copy of its source.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

use crate::cache::Entry;
use crate::command;
use crate::files::{self, Key};
use crate::project::Project;

/// Builds `directory` of the project below `out`, and returns the path of `module`.
pub fn build(project: &Project, directory: &str, module: &str, out: &Entry) -> Result<PathBuf> {
    let kernel = project.kernel()?;
    let source = project.root.join(directory);
    let key = Key::default()
        .bytes(&kernel.release)
        .tree(&source)?
        .finish();
    let build = out.path("build");
    out.step("built", &key, || {
        // The files of another kernel may be older than our objects.
        out.step("kernel", &kernel.release, || files::remove(&build))?;
        files::mirror(&source, &build, is_source)?;

        let mut make = command::new("make");
        make.arg("-C")
            .arg(kernel.headers())
            .arg(format!("-j{}", std::thread::available_parallelism()?))
            .arg(format!("M={}", build.display()))
            // The module is measured, so it must not depend on where it was built.
            .arg(format!(
                "KCPPFLAGS=-ffile-prefix-map={}=. -ffile-prefix-map={}=",
                build.display(),
                kernel.root.display()
            ))
            // BTF would need pahole, and the guest has no use for it.
            .args(["CONFIG_DEBUG_INFO_BTF_MODULES=", "modules"])
            .env("LC_ALL", "C");
        let outcome = out.run(&format!("building {module}"), &mut make);

        // objtool and modpost only warn, and only when they run: keep no object that drew a warning.
        let log = outcome
            .as_ref()
            .map_or_else(|error| error.to_string(), String::clone);
        if log.to_lowercase().contains("warning:") {
            files::remove(&build)?;
            bail!("{module} does not build without warnings:\n{log}");
        }
        outcome.map(drop)
    })?;
    Ok(build.join(module))
}

pub fn is_source(name: &Path) -> bool {
    let name = name.to_string_lossy();
    !name.ends_with(".mod.c")
        && [".c", ".h", ".S", "Kbuild"]
            .iter()
            .any(|end| name.ends_with(end))
}
