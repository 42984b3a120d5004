use vmpl_abi::proxy::IMAGE_BASE;

/// The monitor maps both kernels alike.
const SCRIPT: &str = "../proxy-kernel/image.ld";

fn main() {
    println!("cargo::rerun-if-changed={SCRIPT}");
    println!("cargo::rustc-link-arg-bins=--defsym=IMAGE_BASE={IMAGE_BASE:#x}");
    // Read when the script runs, so that a checkout can move.
    let directory = std::env::var("CARGO_MANIFEST_DIR").expect("cargo sets it");
    println!("cargo::rustc-link-arg-bins=--script={directory}/{SCRIPT}");
}
