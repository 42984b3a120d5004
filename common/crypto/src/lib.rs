//! AES-256-GCM, SHA-256 and HKDF from RustCrypto, by the processor's own instructions.
//!
//! The enclave kernel's target has no vector registers, so Rust cannot compile those instructions for
//! it. This crate is therefore built twice: for Linux's target, as an object file with a C interface
//! (`export`), and for the kernel's, as calls of that object (`import`). Everyone else calls the
//! crates (`direct`).

#![no_std]

#[cfg(not(target_os = "none"))]
mod direct;
#[cfg(all(feature = "export", not(target_os = "none")))]
mod export;
#[cfg(target_os = "none")]
mod import;

#[cfg(not(target_os = "none"))]
pub use direct::{Cipher, derive_key, sha256};
#[cfg(target_os = "none")]
pub use import::{Cipher, derive_key, sha256};

/// Room for a `direct::Cipher`, whose layout the kernel's side does not know.
#[cfg(any(feature = "export", target_os = "none"))]
#[repr(C, align(16))]
struct State(core::mem::MaybeUninit<[u8; 1088]>);
