//! Debian packages: the only step that needs root.

use std::fs;
use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result, ensure};

use crate::cache::Cache;
use crate::command::{self, Run};

pub const BUILD: &[&str] = &[
    // gcc 12, which the kernel's headers insist on, binutils, make, patch and the static libc.
    "build-essential",
    // Fetching and unpacking.
    "ca-certificates",
    "debian-archive-keyring",
    "xz-utils",
    // QEMU.
    "libglib2.0-dev",
    "libslirp-dev",
    "ninja-build",
    "pkgconf",
    "python3",
    "python3-venv",
    "zlib1g-dev",
    // The kernel's objtool.
    "libelf1",
    // The file server.
    "libcap-ng-dev",
    "libseccomp-dev",
];

/// Linters, and programs that tests run in the guest, which has the host's.
pub const TEST: &[&str] = &[
    "cpio",
    "e2fsprogs",
    "gdb",
    "git",
    "gnutls-bin",
    "gpg",
    "groff-base",
    "jq",
    "kmod",
    "mount",
    "iproute2",
    "musl-tools",
    "nodejs",
    "openjdk-17-jre-headless",
    "openssl",
    "strace",
    "procps",
    "python3-numpy",
    "python3-pip",
    "shellcheck",
    "sqlite3",
    "tzdata",
    "util-linux",
    "zstd",
];

/// For building Linux itself.
pub const KERNEL: &[&str] = &["bc", "bison", "flex", "libelf-dev", "libssl-dev"];

/// Installs those of `wanted` that are missing.
pub fn install(cache: &Cache, wanted: &[&str]) -> Result<()> {
    let _lock = cache.lock("packages")?;
    let missing = missing(&known()?, wanted);
    if missing.is_empty() {
        return Ok(());
    }

    let names = missing.join(" ");
    eprintln!("xtask: installing these Debian packages as root: {names}");
    let root = fs::metadata("/proc/self")?.uid() == 0;
    let apt_get = || {
        let mut apt_get = command::new(if root { "env" } else { "sudo" });
        apt_get.args((!root).then_some("env"));
        apt_get.args([
            "DEBIAN_FRONTEND=noninteractive",
            "apt-get",
            "-q",
            "-o",
            "DPkg::Lock::Timeout=300",
        ]);
        apt_get
    };
    // One unreachable source fails the update, and is seldom the one that we need.
    if let Err(error) = apt_get().arg("update").run() {
        eprintln!("xtask: {error:#}");
    }
    apt_get()
        .args(["install", "--yes", "--no-install-recommends", "--no-remove"])
        .args(missing)
        .run()
        .with_context(|| format!("as root, run `apt-get install {names}`, then try again"))
}

/// As [`install`], but leaves the installing to the user.
pub fn require(wanted: &[&str]) -> Result<()> {
    let names = missing(&known()?, wanted).join(" ");
    ensure!(
        names.is_empty(),
        "as root, run `apt-get install {names}`, then try again"
    );
    Ok(())
}

fn known() -> Result<String> {
    command::new("dpkg-query")
        .args([
            "--show",
            "--showformat",
            "${db:Status-Status} ${Architecture} ${Package}\n",
        ])
        .read()
        .context("set-up needs Debian 12")
}

fn missing<'a>(known: &str, wanted: &[&'a str]) -> Vec<&'a str> {
    let installed: Vec<&str> = known
        .lines()
        .filter_map(|line| {
            line.strip_prefix("installed amd64 ")
                .or(line.strip_prefix("installed all "))
        })
        .collect();
    wanted
        .iter()
        .copied()
        .filter(|name| !installed.contains(name))
        .collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn removed_and_foreign_packages_are_missing() {
        let known = "installed amd64 a\ninstalled all b\nconfig-files amd64 c\ninstalled i386 d\n";
        assert_eq!(
            super::missing(known, &["a", "b", "c", "d", "e"]),
            ["c", "d", "e"]
        );
    }
}
