//! Real files: the machine's libraries, and programs that gcc builds here.

use std::fs;
use std::process::Command;

use elf::ElfBytes;
use elf::endian::LittleEndian;
use elf::hash::gnu_hash;
use proptest::prelude::*;
use proptest::sample::Index;
use vmpl_code_map::{CodeMap, PAGE_SIZE};

const LIBC: &str = "/usr/lib/x86_64-linux-gnu/libc.so.6";
const SMALL: &str = "#include <stdio.h>\nint main(void) { return puts(\"hello\") < 0; }\n";
/// `lonely` has a page that holds only code, however the program is linked.
const LONELY: &str = r#"
    void lonely(void) { __asm__(".fill 8192, 1, 0x50; inside: .fill 8192, 1, 0x58"); }
"#;

fn build(source: &str, flags: &str) -> Vec<u8> {
    build_as("c", source, flags)
}

fn build_as(language: &str, source: &str, flags: &str) -> Vec<u8> {
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("a.c"), source).unwrap();
    let mut gcc = Command::new("gcc");
    gcc.current_dir(&dir).args(["-x", language, "a.c"]);
    let output = gcc.args(flags.split_whitespace()).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    fs::read(dir.path().join("a.out")).unwrap()
}

fn map(file: &[u8]) -> CodeMap {
    CodeMap::auto(file, file.len() as u64)
}

fn offset_of(file: &[u8], name: &str) -> u64 {
    let elf = ElfBytes::<LittleEndian>::minimal_parse(file).unwrap();
    let table = elf.symbol_table().unwrap();
    let (symbols, names) = table.or(elf.dynamic_symbol_table().unwrap()).unwrap();
    let mut symbols = symbols.iter();
    let symbol = symbols.find(|s| names.get(s.st_name as usize).unwrap() == name);
    let symbol = symbol.unwrap_or_else(|| panic!("no symbol {name}"));
    let sections = elf.section_headers().unwrap();
    let section = sections.get(symbol.st_shndx.into()).unwrap();
    symbol.st_value - section.sh_addr + section.sh_offset
}

fn without_section_headers(file: &[u8]) -> Vec<u8> {
    let mut file = file.to_vec();
    file[0x28..0x30].fill(0);
    file[0x3c..0x40].fill(0);
    file
}

/// Whether the symbol is readable. Section headers must make no difference.
#[track_caller]
fn is_readable(file: &[u8], name: &str) -> bool {
    let offset = offset_of(file, name);
    let readable = map(file).readable.contains(offset);
    let bare = map(&without_section_headers(file));
    assert_eq!(bare.readable.contains(offset), readable, "{name}");
    readable
}

#[test]
fn nearly_all_of_libc_is_protected() {
    let libc = fs::read(LIBC).unwrap();
    let found = map(&libc);
    assert!(found.protected() * 100 >= found.code.count() * 95);
    assert!(!is_readable(&libc, "malloc"));
    assert!(is_readable(&libc, "_libc_intl_domainname"));
    let file = fs::File::open(LIBC).unwrap();
    assert_eq!(CodeMap::auto(&file, libc.len() as u64), found);
}

#[test]
fn a_small_program_is_protected_whole() {
    for flags in [
        "-s",
        "-s -O2",
        "-s -no-pie",
        "-s -shared -fPIC",
        "-s -z now",
    ] {
        let file = build(SMALL, flags);
        for file in [&file, &without_section_headers(&file)] {
            let map = map(file);
            assert_eq!((map.protected(), map.code.count()), (1, 1), "{flags}");
        }
    }
}

#[test]
fn a_static_program_is_mostly_protected() {
    let file = build(SMALL, "-static");
    let map = map(&file);
    assert!(!map.readable.contains(offset_of(&file, "main")));
    assert!(map.protected() * 100 >= map.code.count() * 90);
}

#[test]
fn the_entry_of_a_static_program_that_can_throw_is_readable() {
    let source = "int main(int count, char **) { try { throw count; } catch (char) {} }";
    let file = build_as("c++", source, "-static -lstdc++");
    assert!(map(&file).readable.contains(offset_of(&file, "_start")));
}

#[test]
fn one_byte_of_data_next_to_the_start_up_stubs_is_found() {
    let source = format!("__asm__(\".text; datum: .byte 7\");\n{SMALL}");
    for flags in ["", "-no-pie", "-O2"] {
        assert!(is_readable(&build(&source, flags), "datum"), "{flags}");
    }
}

#[test]
fn a_table_is_readable_to_its_ends_though_they_are_zeros() {
    let table = r#"__asm__(".text; first: .zero 3000; .byte 1; .zero 9000; last: .byte 0");"#;
    let file = build(&format!("{table}{LONELY}{SMALL}"), "");
    assert!(is_readable(&file, "first") && is_readable(&file, "last"));
    assert!(!is_readable(&file, "inside"));
}

#[test]
fn data_in_the_code_segment_is_readable_and_the_code_is_not() {
    let source = format!("const char zeros[64] = {{0}};{LONELY}{SMALL}");
    for flags in ["-fuse-ld=gold", "-z noseparate-code"] {
        let file = build(&source, flags);
        let map = map(&file);
        assert!(map.code.contains(0) && map.readable.contains(0), "{flags}");
        assert!(is_readable(&file, "zeros"), "{flags}");
        assert!(!is_readable(&file, "inside"), "{flags}");
    }
}

#[test]
fn code_that_the_unwinder_would_read_is_readable() {
    let file = build(
        &format!("{LONELY}{SMALL}"),
        "-fno-asynchronous-unwind-tables",
    );
    assert!(is_readable(&file, "inside"));
}

#[test]
fn the_signature_before_an_rseq_handler_is_readable() {
    let function = |padding: u32| {
        format!(
            r#"void f(void) {{ __asm__(".fill {padding}, 1, 0x50; .balign 4096; .fill 4094, 1, 0x50;"
                "first: .long 0x53053053; handler: .fill 8192, 1, 0x58"); }}{LONELY}{SMALL}"#
        )
    };
    let small = build(&function(1), "");
    assert!(is_readable(&small, "first") && is_readable(&small, "handler"));
    assert!(!is_readable(&small, "inside"));

    let listed = r#"__attribute__((section("__rseq_cs"))) long descriptor[4] = {1};"#;
    let large = build(&format!("{listed}{}", function(1 << 20)), "");
    assert!(map(&large).readable.contains(offset_of(&large, "first")));
}

#[test]
fn of_a_compilers_functions_only_the_one_that_it_reads_is_readable() {
    let cc1 = Command::new("gcc").arg("-print-prog-name=cc1").output();
    let cc1 = String::from_utf8(cc1.unwrap().stdout).unwrap();
    let file = fs::read(cc1.trim()).unwrap();
    assert!(is_readable(&file, "_Z21output_section_asm_opPKc"));
    assert!(!is_readable(&file, "_Z17assemble_variableP9tree_nodeiii"));
}

#[test]
fn a_name_with_the_same_hash_is_not_taken_for_gccs() {
    let is_readable_as = |name: &str| {
        let source = format!(
            r#"void before(void) {{ __asm__(".fill 2 << 20, 1, 0x50"); }}
            void {name}(void) {{ __asm__(".fill 8192, 1, 0x50"); }}"#
        );
        is_readable(&build(&source, "-shared"), name)
    };
    let (real, other) = (
        "_Z21output_section_asm_opPKv",
        "_Z21output_section_asm_opPLU",
    );
    assert_eq!(gnu_hash(real.as_bytes()), gnu_hash(other.as_bytes()));
    assert!(is_readable_as(real) && !is_readable_as(other));
}

#[test]
fn code_that_is_written_to_is_readable() {
    let relocated = format!("void f(void) {{ __asm__(\"movabs $f, %rax\"); }}{LONELY}");
    assert_eq!(map(&build(&relocated, "-shared -z notext")).protected(), 0);
    let writable = map(&build(LONELY, "-nostdlib -static -e lonely -Wl,-N"));
    assert!(writable.code.count() > 0 && writable.protected() == 0);
}

#[test]
fn a_large_program_keeps_its_tables() {
    let source = format!(
        r#"void f(void) {{ __asm__(".fill 5 << 20, 1, 0x50"); }}
        __asm__(".text; .balign 16; datum: .byte 7; .balign 16");{LONELY}{SMALL}"#
    );
    let file = build(&source, "");
    assert!(is_readable(&file, "datum") && !is_readable(&file, "inside"));
}

/// A program without unwind entries, and with a table of each format that Go has had.
#[test]
fn go_tables_cover_their_functions() {
    let relative = "1: .long 0, 0, end - begin, 0";
    let absolute = "1: .quad begin, 0, end";
    for table in [
        format!(".long 0xfffffffb, 0; .quad 1; {absolute}"),
        format!(".long 0xfffffffa, 0; .quad 1, 0, 0, 0, 0, 0, 1f - 0b; {absolute}"),
        format!(".long 0xfffffff0, 0; .quad 1, 0, begin, 0, 0, 0, 0, 1f - 0b; {relative}"),
        format!(
            r#".long 0xfffffff1, 0; .quad 1, 0, 0, 0, 0, 0, 0, 1f - 0b; {relative};\
            .section .go.module, \"aw\"; .zero 176; .quad begin"#
        ),
    ] {
        let source = format!(
            r#"__asm__(".text; .globl begin; begin: .fill 8192, 1, 0x50; end: .byte 1;\
                .section .gopclntab, \"a\"; 0: {table}");"#
        );
        let file = build(&source, "-nostdlib -static -e begin");
        let map = map(&file);
        assert_eq!((map.protected(), map.code.count()), (2, 3), "{table}");
    }
}

#[test]
fn a_file_that_is_not_elf_is_readable_unless_strict() {
    for file in [&b""[..], b"\x7fELF", &[0xc3; 5000]] {
        let pages = (file.len() as u64).div_ceil(PAGE_SIZE) as u32;
        assert_eq!(map(file).readable.count(), pages);
        assert_eq!(CodeMap::strict(file, file.len() as u64).protected(), pages);
    }
}

#[test]
fn a_file_that_shrinks_or_boasts_exposes_more_and_never_less() {
    let file = build(&format!("{LONELY}{SMALL}"), "-z noseparate-code");
    let whole = map(&file);
    for left in (0..file.len()).step_by(97) {
        for size in [file.len() as u64, u64::MAX] {
            let map = CodeMap::auto(&file[..left], size);
            let mut pages = (0..file.len() as u64).step_by(PAGE_SIZE as usize);
            assert!(pages.all(|at| map.readable.contains(at) || !whole.readable.contains(at)));
        }
    }
}

#[test]
fn damage_anywhere_is_survived() {
    let source = format!(
        r#"__asm__(".section .gopclntab, \"a\"; .long 0xfffffff1, 0;"
            ".quad 1, 0, 4096, 0, 0, 0, 0, 72, 0, 64; .text");
        {SMALL}"#
    );
    let file = build(&source, "-s -z noseparate-code -z norelro");
    let values = prop_oneof![any::<u64>(), 0..0x3000u64, u64::MAX - 0x3000..];
    let damage = prop::collection::vec((any::<Index>(), values, 1..=8usize), 1..40);
    proptest!(ProptestConfig::with_cases(3000), |(damage in damage)| {
        let mut file = file.clone();
        for (place, value, size) in damage {
            let at = place.index(file.len() / 4 - 2) * 4;
            file[at..at + size].copy_from_slice(&value.to_le_bytes()[..size]);
        }
        for file in [&file, &without_section_headers(&file)] {
            let map = map(file);
            prop_assert!(map.protected() <= map.code.count());
        }
    });
}
