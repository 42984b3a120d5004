//! The object file that gives the enclave kernel the processor's AES and SHA instructions.
//!
//! It is `vmpl-crypto`, built for Linux's target, since the kernel's has no vector registers.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Result, ensure};

use crate::cache::Entry;
use crate::command::{self, Run};
use crate::project::Project;
use crate::release::{self, HOST};
use crate::setup::bare_metal;

/// Tells the kernel's build script where the object is.
pub const VARIABLE: &str = "VMPL_CRYPTO_OBJECT";
const PROFILE: &str = "kernel-crypto";

/// Every SEV-SNP processor has these features. Naming them leaves out the crates' tests for them.
const FLAGS: [&str; 2] = [
    "-Ctarget-feature=+aes,+pclmulqdq,+sha,+ssse3,+sse4.1",
    "-Cno-redzone=yes",
];

pub fn cargo(project: &Project, verb: &str) -> Result<Command> {
    let mut cargo = release::with_profile(project, verb, PROFILE, HOST)?;
    bare_metal::without_host_flags(&mut cargo)
        .args(["--package=vmpl-crypto", "--features=export", "--config"])
        .arg(format!("target.{HOST}.rustflags = {FLAGS:?}"));
    Ok(cargo)
}

pub fn build(project: &Project, out: &Entry) -> Result<PathBuf> {
    cargo(project, "rustc")?
        .arg("--crate-type=staticlib")
        .build()?;
    // Only what the C interface needs. The rest of the archive is built-ins for hard floating point,
    // which must not take the place of the kernel's own.
    let archive = (project.target.join(HOST).join(PROFILE)).join("libvmpl_crypto.a");
    let members = command::new("ar").arg("t").arg(&archive).read()?;
    let ours = Vec::from_iter(members.lines().filter(|it| it.starts_with("vmpl_crypto-")));
    ensure!(ours.len() == 1, "LTO has not made one object: {ours:?}");
    let mut ar = command::new("ar");
    let bytes = ar.arg("p").arg(&archive).arg(ours[0]).read_bytes()?;

    // Cargo links the kernel again when the file is newer.
    let object = out.path("crypto.o");
    if std::fs::read(&object).ok().as_ref() != Some(&bytes) {
        crate::files::write(&object, bytes)?;
    }
    let mut objdump = command::new("objdump");
    objdump.args(["--disassemble", "--no-show-raw-insn"]);
    check(&objdump.arg(&object).read()?)?;
    Ok(object)
}

/// The kernel saves only XMM0 to XMM15 around a call, and cannot execute CPUID.
fn check(listing: &str) -> Result<()> {
    let instructions = Vec::from_iter(listing.lines().filter_map(|it| it.split('\t').nth(1)));
    for needed in ["aesenc", "pclmul", "sha256rnds2"] {
        let is_there = instructions.iter().any(|it| it.starts_with(needed));
        ensure!(is_there, "the kernel's cryptography does not use {needed}");
    }
    for instruction in instructions {
        // AVX's names start with v, and the x87's with f.
        let starts = ["v", "f", "cpuid", "xgetbv", "ldmxcsr"];
        ensure!(
            !starts.iter().any(|it| instruction.starts_with(it)) && !instruction.contains("%mm"),
            "the kernel's cryptography must not use `{instruction}`"
        );
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn software_ciphers_and_unsaved_registers_are_refused() {
        let good = "0:\taesenc %xmm1,%xmm0\n5:\tpclmullqlqdq %xmm1,%xmm0\nb:\tsha256rnds2 %xmm0\n";
        check(good).unwrap();
        assert!(check(&good.replace("aesenc", "pxor")).is_err());
        for bad in ["vpxor %xmm0,%xmm0,%xmm0", "cpuid", "pxor %mm0,%mm0"] {
            assert!(check(&format!("{good}f:\t{bad}\n")).is_err(), "{bad}");
        }
    }
}
