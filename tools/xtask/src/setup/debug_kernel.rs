//! Debian's guest kernel, built from its source with the checks that find a module's mistakes.

use std::os::unix::fs::symlink;
use std::path::Path;
use std::thread;

use anyhow::{Result, ensure};

use super::kernel::{self, Kernel};
use crate::cache::{Cache, Entry};
use crate::command::{self, Run};
use crate::files::{self, Key};

/// What differs from Debian's configuration, once its modules are off.
const CHANGES: &str = include_str!("debug_kernel.config");

/// An SNP guest takes its first #VC before KASAN has shadow memory, and the handler decodes the
/// instruction with this code. Instrumented, it dies of a triple fault.
const UNCHECKED: [&str; 3] = [
    "KASAN_SANITIZE_maccess.o=n",
    "KASAN_SANITIZE_insn.o=n",
    "KASAN_SANITIZE_inat.o=n",
];

pub fn get(cache: &Cache) -> Result<Kernel> {
    let stock = Kernel::get(cache)?;
    let key = Key::default().bytes(&stock.release).bytes(CHANGES);
    let key = key.bytes(UNCHECKED.concat()).finish();
    let name = format!("linux-debug-{key}");
    Kernel::at(&cache.once(&name, |entry| build(entry, &stock))?)
}

/// Leaves the files where Debian's packages would have them.
fn build(entry: &Entry, stock: &Kernel) -> Result<()> {
    let source = kernel::source(entry, &[])?;
    let root = entry.path("root");
    let jobs = format!("-j{}", thread::available_parallelism()?);
    let make = |targets: &[&str]| {
        let mut make = command::new("make");
        make.arg(&jobs)
            .args(UNCHECKED)
            .args(targets)
            .current_dir(&source);
        make
    };

    let config = source.join(".config");
    files::copy(&stock.config(), &config)?;
    entry.run("configuring Linux", &mut make(&["mod2noconfig"]))?;
    // Of two lines for one option, the later counts.
    files::write(&config, files::read_text(&config)? + CHANGES)?;
    entry.run("adding the checks", &mut make(&["olddefconfig"]))?;
    let lost = lost(CHANGES, &files::read_text(&config)?).join(", ");
    ensure!(lost.is_empty(), "Linux's configuration dropped {lost}");

    entry.run(
        "building the debug kernel, which takes about half an hour on two cores",
        &mut make(&["bzImage", "modules"]),
    )?;
    entry.run(
        "collecting its modules",
        make(&["modules_install", "DEPMOD=true"]).env("INSTALL_MOD_PATH", &root),
    )?;
    let release = make(&["--silent", "kernelrelease"]).read()?;
    files::write(&entry.path("release"), release.trim())?;
    let built = Kernel::at(entry.dir())?;
    files::copy(&source.join("arch/x86/boot/bzImage"), &built.image())?;
    files::create_dir(built.headers().parent().unwrap_or(Path::new("")))?;
    Ok(symlink(&source, built.headers())?)
}

/// Kconfig drops, without a word, an option whose dependencies are not met.
fn lost<'a>(wanted: &'a str, config: &str) -> Vec<&'a str> {
    let asked = wanted.lines().filter(|line| line.starts_with("CONFIG_"));
    asked
        .filter(|line| !config.lines().any(|kept| kept == *line))
        .collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_option_that_did_not_take_is_named() {
        let wanted = "# Why\nCONFIG_A=y\nCONFIG_B=y\n";
        let config = "CONFIG_A=y\n# CONFIG_B is not set\nCONFIG_BB=y\n";
        assert_eq!(super::lost(wanted, config), ["CONFIG_B=y"]);
    }
}
