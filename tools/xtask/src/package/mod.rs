//! `cargo xtask dist`: the .deb, the tarball, and the archive of their source.

mod crates;
mod deb;
mod notices;

use std::env;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::cache::Entry;
use crate::command::{self, Run};
use crate::project::{Project, path_from_env};
use crate::setup::qemu;
use crate::{dist, files, module};

pub const VERSION: &str = env!("CARGO_PKG_VERSION");
/// The one directory in each tarball.
pub const TOP: &str = concat!("vmpl-", env!("CARGO_PKG_VERSION"));
const SOURCE: &str = concat!("vmpl-", env!("CARGO_PKG_VERSION"), "-source.tar.gz");

/// Where each shell looks, below a prefix.
pub const COMPLETIONS: [(&str, &str); 3] = [
    ("bash", "share/bash-completion/completions/vmpl"),
    ("fish", "share/fish/vendor_completions.d/vmpl.fish"),
    ("zsh", "share/zsh/vendor-completions/_vmpl"),
];

pub struct Packages {
    pub deb: PathBuf,
    pub tarball: PathBuf,
    pub source: PathBuf,
}

pub fn run(project: &Project) -> Result<()> {
    let packages = build(project)?;
    for path in [packages.deb, packages.tarball, packages.source] {
        println!("{}", path.display());
    }
    Ok(())
}

pub fn build(project: &Project) -> Result<Packages> {
    ensure!(
        path_from_env("VMPL_QEMU").is_none(),
        "a package must come with its emulator's source: unset VMPL_QEMU"
    );
    let time = time(project)?;
    dist::build(project, &[])?;
    let stage = project.work.lock("package")?;
    stage.clear()?;
    let prefix = stage.path(TOP);
    fill(project, &prefix)?;
    let built_using = notices::write(project, &prefix.join("share/doc/vmpl"))?;

    let out = project.target.join("packages");
    let packages = Packages {
        deb: out.join(format!("vmpl_{VERSION}_amd64.deb")),
        tarball: out.join(format!("{TOP}-x86_64-linux.tar.gz")),
        source: out.join(SOURCE),
    };
    tar(&stage, &time, &packages.tarball)?;
    files::copy(&deb::build(&stage, &built_using, &time)?, &packages.deb)?;

    stage.clear()?;
    copy_sources(project, &prefix)?;
    let qemu = qemu::tarball(&project.cache)?;
    files::copy(&qemu, &prefix.join(qemu.file_name().unwrap_or_default()))?;
    tar(&stage, &time, &packages.source)?;
    stage.clear()?;
    Ok(packages)
}

/// The dist, and what only an installation needs.
fn fill(project: &Project, prefix: &Path) -> Result<()> {
    files::mirror(&project.dist(), prefix, |_| true)?;
    command::new("strip")
        .arg(prefix.join("libexec/vmpl").join(qemu::BINARY))
        .run()?;

    for (shell, name) in COMPLETIONS {
        let script = project.vmpl().args(["completions", shell]).read()?;
        files::write(&prefix.join(name), script)?;
    }
    let man = prefix.join("share/man");
    crate::release::cargo(project, "run", crate::release::HOST)?
        .args(["--quiet", "--package", "vmpl-manual", "--"])
        .arg(&man)
        .run()?;
    command::new("gzip")
        .args(["--best", "--no-name", "--recursive"])
        .arg(man)
        .run()?;
    let doc = prefix.join("share/doc/vmpl");
    files::mirror(&project.root.join("docs"), &doc.join("docs"), |_| true)?;
    for name in ["README.md", "CHANGELOG.md"] {
        files::copy(&project.root.join(name), &doc.join(name))?;
    }

    let dkms = prefix.join("src").join(TOP);
    files::mirror(&project.root.join("guest-module"), &dkms, module::is_source)?;
    files::write(
        &dkms.join("dkms.conf"),
        expand(include_str!("../../../packaging/dkms.conf"), &[]),
    )
}

/// Replaces `@VERSION@`, and `@NAME@` for each of `values`.
fn expand(template: &str, values: &[(&str, &str)]) -> String {
    let values = [("VERSION", VERSION)].into_iter().chain(values.to_vec());
    values.fold(template.into(), |text, (name, value)| {
        text.replace(&format!("@{name}@"), value)
    })
}

fn git(project: &Project, arguments: &str) -> Command {
    let mut git = command::new("git");
    git.args(arguments.split(' ')).current_dir(project.root);
    git
}

/// The time of every file in a package, so that the same files give the same package.
fn time(project: &Project) -> Result<String> {
    let commit = git(project, "log -1 --format=%ct").read();
    let commit = commit.context("packages are made from a git checkout")?;
    Ok(env::var("SOURCE_DATE_EPOCH").unwrap_or(commit.trim().into()))
}

/// Copies the files that git tracks, as they are now.
pub fn copy_sources(project: &Project, to: &Path) -> Result<()> {
    let names = git(project, "ls-files -z").read_bytes()?;
    let names = names.split(|&byte| byte == 0).map(OsStr::from_bytes);
    names
        .filter(|name| project.root.join(name).is_file())
        .try_for_each(|name| files::copy(&project.root.join(name), &to.join(name)))
}

/// Archives [`TOP`] in `stage`.
fn tar(stage: &Entry, time: &str, to: &Path) -> Result<()> {
    const NAME: &str = "archive.tar.gz";
    let mut tar = command::new("tar");
    tar.args(["--create", "--gzip", "--sort=name", "--format=gnu"])
        .args(["--owner=root:0", "--group=root:0", "--mode=u=rwX,go=rX"])
        .args([&format!("--mtime=@{time}"), "--file", NAME, TOP]);
    stage.run(&format!("writing {}", to.display()), &mut tar)?;
    files::copy(&stage.path(NAME), to)
}
