//! The object file's side of the C interface. `import` declares the same functions.
//!
//! Both sides come from one compiler, so a slice crosses as a reference to Rust's own pair of words.

#![expect(unsafe_code, reason = "a C interface")]

use crate::{Cipher, State};

const _: () = assert!(size_of::<Cipher>() <= size_of::<State>());
const _: () = assert!(align_of::<Cipher>() <= align_of::<State>());

#[unsafe(no_mangle)]
extern "C" fn vmpl_sha256(bytes: &&[u8], hash: &mut [u8; 32]) {
    *hash = crate::sha256(bytes);
}

#[unsafe(no_mangle)]
extern "C" fn vmpl_derive_key(secret: &&[u8], salt: &&[u8], purpose: &&[u8], key: &mut [u8; 32]) {
    *key = crate::derive_key(secret, salt, purpose);
}

#[unsafe(no_mangle)]
extern "C" fn vmpl_cipher(key: &[u8; 32], state: &mut State) {
    // SAFETY: it is large enough and aligned, as asserted above.
    unsafe {
        state
            .0
            .as_mut_ptr()
            .cast::<Cipher>()
            .write(Cipher::new(key))
    };
}

#[unsafe(no_mangle)]
extern "C" fn vmpl_seal(
    cipher: &Cipher,
    nonce: &[u8; 12],
    associated: &&[u8],
    data: &mut &mut [u8],
    tag: &mut [u8; 16],
) {
    *tag = cipher.seal(nonce, associated, data);
}

#[unsafe(no_mangle)]
extern "C" fn vmpl_open(
    cipher: &Cipher,
    nonce: &[u8; 12],
    associated: &&[u8],
    data: &mut &mut [u8],
    tag: &[u8; 16],
) -> bool {
    cipher.open(nonce, associated, data, tag)
}

/// The kernel treats the exception as a panic of its own.
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // SAFETY: it only traps.
    unsafe { core::arch::asm!("ud2", options(noreturn)) }
}
