//! `exec`, of sound files and of others.

use vmpl_enclave_host::elf::{CODE, DATA, ENTRY, Program as Elf};

use crate::prelude::*;

/// Checks that the caller lives on as it was.
fn refusal(file: &[u8]) -> Errno {
    let setup = Setup::default().file("/out/new", file);
    let mut enclave = setup.file("/out/text", &[b'x'; 100]).start();
    let path = enclave.text("new");
    let errno = enclave.call(execve, &[path]).unwrap_err();
    assert_eq!(enclave.read(path, 3).unwrap(), b"new");
    errno
}

#[test]
fn a_program_starts_at_its_entry_with_its_arguments_and_zeroed_data() {
    let mut elf = Elf::default();
    elf.data.file_size = 4;
    let mut enclave = Setup::default().file("/program", &elf.file()).start();
    assert_eq!(enclave.regs.rip, ENTRY);
    let [count, first, end] = enclave.get::<[u64; 3]>(enclave.regs.rsp);
    assert_eq!((count, end), (1, 0));
    assert_eq!(enclave.read(first, 8).unwrap(), b"program\0");
    assert_eq!(enclave.read(DATA, 8).unwrap(), b"\x7fELF\0\0\0\0");
    assert_eq!(enclave.read(CODE, 5).unwrap(), b"\x7fELF\x02");
    assert_eq!(enclave.write(CODE, b"x"), None);
    assert_eq!(enclave.ending(), Some(Ending::Signaled(SIGSEGV as u8)));
}

#[test]
fn a_malformed_header_or_segment_is_enoexec() {
    let changes: [fn(&mut Elf); _] = [
        |it| it.header.identity[0] = 0,
        |it| it.header.identity[4] = 1,
        |it| it.header.identity[5] = 2,
        |it| it.header.kind = 1,
        |it| it.header.machine = 183,
        |it| it.header.entry_size = 55,
        |it| it.header.count = 0,
        |it| it.header.count = 100,
        |it| it.header.count = u16::MAX,
        |it| it.header.table_offset = 1 << 40,
        |it| it.header.table_offset = u64::MAX,
        |it| (it.code.kind, it.data.kind) = (0, 0),
        |it| it.code.file_size += 1,
        |it| it.code.offset = 1,
        |it| it.code.offset = !0xfff,
        |it| it.data.address = 0xffff_8000_0000_0000,
        |it| it.data.address = (1 << 47) - PAGE,
        |it| it.data.memory_size = u64::MAX,
        |it| (it.data.offset, it.data.file_size) = (1 << 20, 1),
    ];
    for (n, change) in changes.into_iter().enumerate() {
        let mut elf = Elf::default();
        change(&mut elf);
        assert_eq!(refusal(&elf.file()), ENOEXEC, "change {n}");
    }
}

#[test]
fn a_file_that_ends_within_its_headers_is_enoexec() {
    for len in [0, 4, 63, 64, size_of::<Elf>() - 1] {
        assert_eq!(refusal(&Elf::default().file()[..len]), ENOEXEC, "{len}");
    }
}

#[test]
fn a_bad_interpreter_is_refused_as_linux_does() {
    let cases: [(&[u8], _); _] = [
        (b"/program", ENOEXEC),
        (b"/missing\0", ENOENT),
        (b"/out\0", EACCES),
        (b"/out/text\0", ELIBBAD),
    ];
    for (name, errno) in cases {
        assert_eq!(refusal(&Elf::default().with_interpreter(name)), errno);
    }
    assert_eq!(refusal(b"#!\n"), ENOEXEC);
    assert_eq!(refusal(b"#!/out/new\n"), ELOOP);
}

#[test]
fn a_first_program_that_cannot_start_is_reported() {
    let enclave = Setup::default().file("/program", b"\x7fELF\0").start();
    assert_eq!(enclave.next, Next::Ended);
    assert_eq!(enclave.ending(), Some(Ending::NotStarted(ENOEXEC)));
}
