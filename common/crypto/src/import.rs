//! The enclave kernel's side of the C interface to `export`. `direct` documents each function.
//!
//! During a syscall the vector registers hold the program's values. The object file uses only XMM0 to
//! XMM15, by instructions that leave their upper halves alone; xtask checks that. Restoring the sixteen
//! after each call keeps the program's values, and keeps round keys from the program.

#![expect(unsafe_code, reason = "a C interface, and the vector registers")]

use core::arch::asm;
use core::mem::MaybeUninit;

use crate::State;

// SAFETY: `export` defines them so. Only integers and pointers cross, which both targets pass alike.
#[expect(
    improper_ctypes,
    reason = "one compiler lays out the slices of both sides"
)]
unsafe extern "C" {
    safe fn vmpl_sha256(bytes: &&[u8], hash: &mut [u8; 32]);
    safe fn vmpl_derive_key(secret: &&[u8], salt: &&[u8], purpose: &&[u8], key: &mut [u8; 32]);
    safe fn vmpl_cipher(key: &[u8; 32], state: &mut State);
    fn vmpl_seal(
        cipher: &State,
        nonce: &[u8; 12],
        associated: &&[u8],
        data: &mut &mut [u8],
        tag: &mut [u8; 16],
    );
    fn vmpl_open(
        cipher: &State,
        nonce: &[u8; 12],
        associated: &&[u8],
        data: &mut &mut [u8],
        tag: &[u8; 16],
    ) -> bool;
}

fn with_vector_registers<T>(call: impl FnOnce() -> T) -> T {
    let mut saved = MaybeUninit::<[u128; 16]>::uninit();
    // SAFETY: `saved` has room for all sixteen, and the monitor starts the kernel with SSE switched on.
    unsafe {
        asm!(
            ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15",
            r"movups [{} + 16 * \n], xmm\n",
            ".endr",
            in(reg) saved.as_mut_ptr(),
            options(nostack, preserves_flags),
        );
    }
    let result = call();
    // SAFETY: they were saved above. Code for this target keeps nothing in these registers.
    unsafe {
        asm!(
            ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15",
            r"movups xmm\n, [{} + 16 * \n]",
            ".endr",
            in(reg) saved.as_ptr(),
            options(nostack, preserves_flags),
        );
    }
    result
}

pub fn sha256(bytes: &[u8]) -> [u8; 32] {
    let mut hash = [0; 32];
    with_vector_registers(|| vmpl_sha256(&bytes, &mut hash));
    hash
}

pub fn derive_key(secret: &[u8], salt: &[u8], purpose: &[u8]) -> [u8; 32] {
    let mut key = [0; 32];
    with_vector_registers(|| vmpl_derive_key(&secret, &salt, &purpose, &mut key));
    key
}

pub struct Cipher(State);

impl Cipher {
    pub fn new(key: &[u8; 32]) -> Self {
        let mut state = State(MaybeUninit::uninit());
        with_vector_registers(|| vmpl_cipher(key, &mut state));
        Self(state)
    }

    pub fn seal(&self, nonce: &[u8; 12], associated: &[u8], mut data: &mut [u8]) -> [u8; 16] {
        let mut tag = [0; 16];
        // SAFETY: `vmpl_cipher` has filled the state.
        with_vector_registers(|| unsafe {
            vmpl_seal(&self.0, nonce, &associated, &mut data, &mut tag)
        });
        tag
    }

    #[must_use]
    pub fn open(
        &self,
        nonce: &[u8; 12],
        associated: &[u8],
        mut data: &mut [u8],
        tag: &[u8; 16],
    ) -> bool {
        // SAFETY: `vmpl_cipher` has filled the state.
        with_vector_registers(|| unsafe { vmpl_open(&self.0, nonce, &associated, &mut data, tag) })
    }
}
