//! The input as a program, and as the interpreter of another.

use syscalls::x86_64::Sysno;

use super::without_leaks;
use crate::elf::Program;
use crate::{Setup, frames};

pub fn seeds() -> Vec<Vec<u8>> {
    let mut movable = Program::default();
    (movable.header.kind, movable.data.file_size) = (3, 0x100);
    vec![
        Program::default().file(),
        movable.file(),
        movable.with_interpreter(b"/program\0"),
        b"#!/program -x\n".into(),
    ]
}

pub fn run(file: &[u8]) {
    for path in ["/input", "/dynamic"] {
        without_leaks(|| {
            let dynamic = Program::default().with_interpreter(b"/input\0");
            let setup = Setup::default().file("/input", file);
            let mut enclave = setup.file("/dynamic", &dynamic).start();
            let (at, before) = (enclave.text(path), frames());
            if enclave.call(Sysno::execve, &[at]).is_err() {
                assert_eq!(enclave.read(at, path.len()).unwrap(), path.as_bytes());
                let cached = file.len().div_ceil(4096).cast_signed() + 2;
                assert!(frames() <= before + cached, "a failed exec keeps frames");
                return enclave;
            }
            let (stack, entry) = (enclave.regs.rsp, enclave.regs.rip);
            assert!(stack.is_multiple_of(16) && enclave.get::<u64>(stack) >= 1);
            // These fault, and the program may die of it.
            enclave.read(entry, 1);
            enclave.write(entry.wrapping_add(2 << 20), &[1]);
            enclave
        });
    }
}
