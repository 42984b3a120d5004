//! `cargo xtask test-install`: installs vmpl in each way, and uses it as a user who is not root.

mod dkms;
mod root;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;
use std::{env, os};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;

use self::root::{Root, USER};
use crate::cache::Entry;
use crate::command::{self, Run};
use crate::files;
use crate::package::{self, COMPLETIONS, Packages, TOP, VERSION};
use crate::project::{Project, path_from_env};

#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum Way {
    /// The .deb, with dpkg
    Deb,
    /// The tarball, below /opt
    Tarball,
    /// The module's source, installed by DKMS in a guest that boots Debian from a disk
    Dkms,
    /// `cargo install --git`, which builds everything anew
    Cargo,
}

struct Trial<'a> {
    project: &'a Project,
    packages: &'a Packages,
    scratch: &'a Entry,
    root: Root,
}

pub fn run(project: &Project, ways: &[Way]) -> Result<()> {
    let packages = package::build(project)?;
    let scratch = project.work.lock("test-install")?;
    for way in if ways.is_empty() {
        Way::value_variants()
    } else {
        ways
    } {
        let (name, start) = (format!("{way:?}").to_lowercase(), Instant::now());
        scratch.clear()?;
        let extra = match way {
            Way::Dkms => dkms::PACKAGES,
            _ => &[],
        };
        let trial = Trial {
            project,
            packages: &packages,
            scratch: &scratch,
            root: Root::new(&project.cache, &packages.deb, extra, scratch.path("root"))?,
        };
        match way {
            Way::Deb => trial.deb(),
            Way::Tarball => trial.tarball(),
            Way::Dkms => trial.dkms(),
            Way::Cargo => trial.cargo(),
        }
        .with_context(|| {
            format!(
                "{name} failed; its files are in {}",
                scratch.dir().display()
            )
        })?;
        eprintln!("xtask: {name}: passed in {} s", start.elapsed().as_secs());
    }
    scratch.clear()
}

impl Trial<'_> {
    fn deb(&self) -> Result<()> {
        let usr = self.root.dir.join("usr");
        let before = files::list(&usr)?;
        self.install_deb()?;
        self.runs()?;
        self.has_the_rest(&usr)?;
        let mut purge = self.root.as_root("dpkg --purge vmpl");
        self.scratch.run("removing the package", &mut purge)?;
        ensure!(files::list(&usr)? == before, "the removal changed /usr");
        Ok(())
    }

    fn install_deb(&self) -> Result<()> {
        files::copy(&self.packages.deb, &self.root.dir.join("vmpl.deb"))?;
        let mut install = self.root.as_root("dpkg --install vmpl.deb");
        let log = self.scratch.run("installing the package", &mut install);
        log.map(drop)
    }

    fn tarball(&self) -> Result<()> {
        files::copy(&self.packages.tarball, &self.root.dir.join("vmpl.tar.gz"))?;
        let script = format!(
            "mkdir -p /opt /usr/local/bin; tar -C /opt -xf vmpl.tar.gz
             ln -s /opt/{TOP}/bin/vmpl /usr/local/bin"
        );
        self.root.as_root(&script).run()?;
        self.runs()?;
        self.has_the_rest(&self.root.dir.join("opt").join(TOP))
    }

    fn cargo(&self) -> Result<()> {
        // Not below the checkout, where cargo would find its configuration.
        let outside = tempfile::tempdir()?;
        let repository = outside.path().join("vmpl");
        package::copy_sources(self.project, &repository)?;
        for step in ["init --quiet", "add --force .", "commit --quiet -m vmpl"] {
            command::new("git")
                .args("-c user.name=vmpl -c user.email= -c init.defaultBranch=main".split(' '))
                .args(step.split(' '))
                .env("GIT_CONFIG_GLOBAL", "/dev/null")
                .current_dir(&repository)
                .run()?;
        }
        let mut install = command::cargo();
        install
            .args(["install", "--locked", "vmpl", "--git"])
            .arg(format!("file://{}", repository.display()))
            .arg("--root")
            .arg(self.root.dir.join("usr/local"))
            .arg("-vv")
            .env("CARGO_HOME", cargo_home(outside.path())?)
            .env_remove("CARGO_TARGET_DIR")
            .env_remove("VMPL_DIST")
            .current_dir(outside.path());
        let log = self.scratch.run("running cargo install", &mut install)?;
        ensure!(
            log.contains(&format!("Installed package `vmpl v{VERSION} ")),
            "tools/installer/Cargo.toml does not have the version {VERSION}"
        );
        outside.close()?;
        self.runs()?;
        prints(
            self.root.as_user("HOME=/nonexistent vmpl --version"),
            &format!("vmpl {VERSION}\n"),
        )
    }

    fn runs(&self) -> Result<()> {
        eprintln!("xtask: vmpl run -- /bin/echo hi");
        let script = "id -u; vmpl --version; vmpl run -- /bin/echo hi";
        let expected = format!("{USER}\nvmpl {VERSION}\nhi\n");
        prints(self.root.as_user(script), &expected)
    }

    /// What a package has besides the command.
    fn has_the_rest(&self, prefix: &Path) -> Result<()> {
        let documents = [
            "share/man/man1/vmpl-run.1.gz",
            "share/man/man3/vmpl_init.3.gz",
            "share/man/man5/vmpl-policy.5.gz",
            "share/doc/vmpl/copyright",
        ];
        for name in documents.into_iter().chain(COMPLETIONS.map(|(_, at)| at)) {
            let is_empty = files::read(&prefix.join(name))?.is_empty();
            ensure!(!is_empty, "{name} is empty");
        }
        let flags = command::new("pkgconf")
            .args(["--cflags", "--libs", &format!("vmpl = {VERSION}")])
            .env("PKG_CONFIG_LIBDIR", prefix.join("lib/pkgconfig"))
            .env_remove("PKG_CONFIG_PATH")
            .read()?;
        let program = "#include <vmpl.h>\nint main(void) { return vmpl_init(0); }\n";
        files::write(&self.scratch.path("app.c"), program)?;
        let mut cc = command::new("cc");
        cc.arg("app.c").args(flags.split_whitespace());
        self.scratch.run("linking with libvmpl", &mut cc).map(drop)
    }
}

fn prints(mut command: Command, expected: &str) -> Result<()> {
    let output = command.read()?;
    ensure!(output == expected, "expected {expected:?}, got {output:?}");
    Ok(())
}

/// One in `dir`, with the user's mirrors and crates. Cargo would keep its clone in the real one.
fn cargo_home(dir: &Path) -> Result<PathBuf> {
    let real = path_from_env("CARGO_HOME").or_else(|| Some(env::home_dir()?.join(".cargo")));
    let (real, home) = (real.context("no home directory")?, dir.join("cargo"));
    files::create_dir(&home)?;
    for name in ["config", "config.toml", "registry"] {
        if real.join(name).exists() {
            os::unix::fs::symlink(real.join(name), home.join(name))?;
        }
    }
    Ok(home)
}
