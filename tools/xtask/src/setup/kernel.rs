//! Debian's guest kernel and its headers: unpacked, never installed, since that would put the
//! kernel into the host's boot loader.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::apt::Apt;
use super::debian;
use crate::cache::{Cache, Entry};
use crate::command::{self, Run};
use crate::files;

const SERIES: &str = "6.12";
pub const SOURCE: &str = "linux-source-6.12";
const FLAVOUR: &str = "cloud-amd64";

pub struct Kernel {
    /// The packages' files, as they would be below `/`.
    pub root: PathBuf,
    /// As `uname -r` gives it.
    pub release: String,
}

impl Kernel {
    pub fn get(cache: &Cache) -> Result<Self> {
        Self::at(&cache.once(&format!("linux-{SERIES}-{FLAVOUR}"), fetch)?)
    }

    /// The kernel that has been put in `dir`.
    pub fn at(dir: &Path) -> Result<Self> {
        Ok(Self {
            release: files::read_text(&dir.join("release"))?,
            root: dir.join("root"),
        })
    }

    pub fn image(&self) -> PathBuf {
        self.root.join(format!("boot/vmlinuz-{}", self.release))
    }

    pub fn config(&self) -> PathBuf {
        self.root.join(format!("boot/config-{}", self.release))
    }

    pub fn headers(&self) -> PathBuf {
        self.root
            .join(format!("usr/src/linux-headers-{}", self.release))
    }

    /// Puts the packages' files in the root of another system, which has a merged `/usr`.
    pub fn copy_to(&self, root: &Path) -> Result<()> {
        for (from, to) in [("boot", ""), ("usr", ""), ("lib", "usr")] {
            let paths = [self.root.join(from), root.join(to)];
            command::new("cp").arg("--archive").args(paths).run()?;
        }
        let makefile = self.headers().join("Makefile");
        let text = files::read_text(&makefile)?.replace(&*self.root.to_string_lossy(), "");
        files::write(&root.join(makefile.strip_prefix(&self.root)?), text)
    }

    /// One of the kernel's own modules, such as `net/core/failover`, decompressed.
    pub fn module(&self, name: &str) -> Result<Vec<u8>> {
        let path = self
            .root
            .join(format!("lib/modules/{}/kernel/{name}.ko.xz", self.release));
        command::new("xz")
            .args(["--decompress", "--stdout"])
            .arg(path)
            .read_bytes()
    }
}

/// Unpacks `parts` of Debian's source in `entry`, or all of it if none is named.
pub fn source(entry: &Entry, parts: &[&str]) -> Result<PathBuf> {
    let package = entry.path("package");
    debian::package(entry, debian::STABLE, SOURCE, &package)?;
    entry.run(
        "unpacking Linux's source",
        command::new("tar")
            .args(["--extract", "--no-same-owner", "--file"])
            .arg(package.join(format!("usr/src/{SOURCE}.tar.xz")))
            .args(parts.iter().map(|part| format!("{SOURCE}/{part}"))),
    )?;
    files::remove(&package)?;
    Ok(entry.path(SOURCE))
}

fn fetch(entry: &Entry) -> Result<()> {
    let apt = Apt::open(entry, "deb", &["bookworm", "bookworm-security"])?;
    let latest = format!("linux-image-{SERIES}-{FLAVOUR}");
    let depends = apt.tool("apt-cache").args(["depends", &latest]).read();
    let depends = depends.context("apt's sources must include Debian 12's security updates")?;
    let abi = depends
        .split_whitespace()
        .skip(1)
        .find_map(|word| {
            word.strip_prefix("linux-image-")?
                .strip_suffix(FLAVOUR)?
                .strip_suffix('-')
        })
        .with_context(|| format!("{latest} depends on no kernel"))?;
    let kernel = Kernel {
        root: entry.path("root"),
        release: format!("{abi}-{FLAVOUR}"),
    };

    entry.run(
        &format!("downloading Linux {}", kernel.release),
        apt.tool("apt-get").arg("download").args([
            format!("linux-image-{}", kernel.release),
            format!("linux-headers-{}", kernel.release),
            format!("linux-headers-{abi}-common"),
            format!("linux-kbuild-{abi}"),
        ]),
    )?;
    apt.close()?;
    for package in files::list(entry.dir())? {
        let package = entry.path(package);
        command::new("dpkg-deb")
            .arg("--extract")
            .arg(&package)
            .arg(&kernel.root)
            .run()?;
        files::remove(&package)?;
    }

    // The one absolute path in the headers.
    let makefile = kernel.headers().join("Makefile");
    let moved = format!("{}/usr/src/", kernel.root.display());
    files::write(
        &makefile,
        files::read_text(&makefile)?.replace("/usr/src/", &moved),
    )?;
    files::write(&entry.path("release"), kernel.release)
}
