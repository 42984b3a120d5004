//! What the targets share: seeds, made from the project's own files.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::{env, fs};

use igvm_build::{Inputs, VmsaPlace};

const HERE: &str = env!("CARGO_MANIFEST_DIR");

/// Adds `seeds` to the corpus of `target`, where cargo-fuzz keeps it.
pub fn sow(target: &str, seeds: impl IntoIterator<Item = Vec<u8>>) {
    let corpus = Path::new(HERE).join("corpus").join(target);
    fs::create_dir_all(&corpus).expect("the corpus can be made");
    for (n, seed) in seeds.into_iter().enumerate() {
        fs::write(corpus.join(format!("seed-{n}")), seed).expect("the corpus is writable");
    }
}

pub fn repository() -> PathBuf {
    Path::new(HERE).join("../..")
}

/// A file below the workspace's target directory.
pub fn built(name: &str) -> Vec<u8> {
    let target = env::var_os("VMPL_TARGET").map_or(repository().join("target"), PathBuf::from);
    let path = target.join(name);
    fs::read(&path).unwrap_or_else(|e| panic!("{}: {e}; run `cargo xtask build`", path.display()))
}

/// The real inputs of an image, cut down to their headers.
pub fn small_inputs() -> Inputs<'static> {
    static FILES: LazyLock<[Vec<u8>; 3]> = LazyLock::new(|| {
        let mut kernel = built("dist/share/vmpl/vmlinuz")[..0x600].to_vec();
        // The number of setup sectors.
        kernel[0x1f1] = 1;
        [
            headers_of(built("xtask/monitor/svsm-monitor")),
            headers_of(built("xtask/proxy/proxy-kernel")),
            kernel,
        ]
    });
    let [monitor, proxy, kernel] = &*FILES;
    Inputs {
        enclave_kernel: &[],
        monitor,
        proxy,
        kernel,
        initrd: b"initrd",
        command_line: "quiet",
        policy: "version = 1",
        vmsa: VmsaPlace::Top,
    }
}

/// Drops the sections of an ELF file, and makes the bytes of its segments zeros.
fn headers_of(mut elf: Vec<u8>) -> Vec<u8> {
    const HEADER: usize = 64;
    const SEGMENT: usize = 56;

    elf.truncate(HEADER + SEGMENT * usize::from(elf[56]));
    // e_shoff and e_shnum, then p_offset and p_filesz.
    elf[40..48].fill(0);
    elf[60..HEADER].fill(0);
    for segment in elf[HEADER..].chunks_mut(SEGMENT) {
        segment[8..16].fill(0);
        segment[32..40].fill(0);
    }
    elf
}
