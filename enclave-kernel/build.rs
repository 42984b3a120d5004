use vmpl_abi::proxy::IMAGE_BASE;

/// The monitor maps both kernels alike.
const SCRIPT: &str = "../proxy-kernel/image.ld";
const CRYPTO: &str = "VMPL_CRYPTO_OBJECT";

fn main() {
    println!("cargo::rerun-if-changed={SCRIPT}");
    println!("cargo::rustc-link-arg-bins=--defsym=IMAGE_BASE={IMAGE_BASE:#x}");
    // Read when the script runs, so that a checkout can move.
    let directory = std::env::var("CARGO_MANIFEST_DIR").expect("cargo sets it");
    println!("cargo::rustc-link-arg-bins=--script={directory}/{SCRIPT}");

    // vmpl-crypto calls an object file that xtask builds. A check, which links nothing, has none.
    println!("cargo::rerun-if-env-changed={CRYPTO}");
    if let Ok(object) = std::env::var(CRYPTO) {
        println!("cargo::rerun-if-changed={object}");
        println!("cargo::rustc-link-arg-bins={object}");
    }
}
