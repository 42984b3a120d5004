//! Builds `host/file-server/`, a workspace of its own.
//!
//! It is built in a copy in the cache, so that all checkouts share its dependencies. Cargo would take
//! one checkout's files for another's if they only shared a target directory.

use std::path::Path;
use std::process::Command;

use anyhow::Result;

use crate::cache::Entry;
use crate::files;
use crate::project::Project;

pub const BINARY: &str = "virtiofsd";
const SERVER: &str = "host/file-server";
/// The one crate that it takes from the product's workspace.
const PROTECTION: &str = "common/protection";

/// The copy, which other runs keep out of.
pub struct Build<'a> {
    project: &'a Project,
    entry: Entry,
}

impl<'a> Build<'a> {
    pub fn take(project: &'a Project) -> Result<Self> {
        let entry = project.cache.lock("file-server")?;
        let is_source = |name: &Path| !name.starts_with("target");
        for dir in [SERVER, PROTECTION] {
            let copy = entry.path("tree").join(dir);
            files::mirror(&project.root.join(dir), &copy, is_source)?;
        }
        Ok(Self { project, entry })
    }

    pub fn cargo(&self, arguments: &str) -> Command {
        let mut cargo = self.project.cargo(arguments);
        cargo.current_dir(self.entry.path("tree").join(SERVER));
        cargo.env("CARGO_TARGET_DIR", self.entry.path("build"));
        cargo
    }
}

pub fn build(project: &Project, out: &Entry) -> Result<()> {
    let source = project.root.join(SERVER);
    let key = files::Key::default().tree(&source.join("src"))?;
    let key = key.tree(&project.root.join(PROTECTION))?;
    let key = key.file(&source.join("Cargo.toml"))?;
    let key = key.file(&source.join("Cargo.lock"))?;
    out.step(BINARY, &key.finish(), || {
        let build = Build::take(project)?;
        let mut cargo = build.cargo("build --release --locked");
        build.entry.run("building the file server", &mut cargo)?;
        let built = build.entry.path("build/release").join(BINARY);
        files::copy(&built, &out.path(BINARY))
    })
}
