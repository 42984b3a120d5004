//! What an image leaves to its host.

use std::io::{Seek, Write};
use std::process::Command;

use igvm_build::{Contents, Fingerprint, Init, Opening};

const OURS: &[u8] = b"\x7fELF...vmpl-init runs only as the first process of a vmpl guest...";
const THEIRS: &[u8] = b"\x7fELF...";

/// Takes each file's name, number of links and contents.
fn archive(files: &[(&str, u32, &[u8])]) -> Vec<u8> {
    let mut archive = Vec::new();
    for &(name, links, contents) in files {
        let entry = cpio::NewcBuilder::new(name).mode(0o100_755).nlink(links);
        let mut writer = entry.write(&mut archive, contents.len() as u32);
        writer.write_all(contents).unwrap();
        writer.finish().unwrap();
    }
    cpio::newc::trailer(archive).unwrap()
}

fn packed(program: &str, bytes: &[u8]) -> Vec<u8> {
    let mut input = tempfile::tempfile().unwrap();
    input.write_all(bytes).unwrap();
    input.rewind().unwrap();
    let output = Command::new(program).stdin(input).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    output.stdout
}

#[test]
fn our_init_is_found_under_any_name_even_if_a_later_file_replaces_it() {
    let (stock, own) = (("init", 1, OURS), ("./init", 1, THEIRS));
    for (archives, expected) in [
        (&[stock][..], Init::Vmpl),
        (&[own], Init::Other),
        (&[stock, own], Init::Vmpl),
        (&[own, stock], Init::Vmpl),
        (&[("sbin/next", 1, OURS), own], Init::Vmpl),
        (&[("init", 2, OURS), own], Init::Vmpl),
        (&[("notes", 1, &OURS[4..]), own], Init::Other),
    ] {
        let initrd = archives.iter().flat_map(|&file| archive(&[file]));
        assert_eq!(Init::of(&Vec::from_iter(initrd)), expected, "{archives:?}");
    }
}

#[test]
fn packed_archives_are_opened_and_anything_else_is_unreadable() {
    let [ours, theirs] = [OURS, THEIRS].map(|init| archive(&[("init", 1, init)]));
    for program in ["gzip", "xz", "zstd"] {
        let (packed_ours, packed_theirs) = (packed(program, &ours), packed(program, &theirs));
        let cut_short = &packed_theirs[..packed_theirs.len() - 9];
        for (parts, expected) in [
            (&[&packed_theirs[..]][..], Init::Other),
            (&[&theirs, &[0; 512], &packed_ours], Init::Vmpl),
            (&[&packed_theirs, &ours], Init::Vmpl),
            (&[&packed_ours, &packed_theirs], Init::Vmpl),
            (&[&packed_theirs, b"BZh91AY&SY"], Init::Unreadable),
            (&[&packed(program, &packed_ours)], Init::Unreadable),
            (&[cut_short], Init::Unreadable),
        ] {
            assert_eq!(Init::of(&parts.concat()), expected, "{program}: {parts:?}");
        }
    }
    assert_eq!(Init::of(&ours[..130]), Init::Unreadable);
}

#[test]
fn the_command_line_must_lead_to_nothing_that_the_host_supplies() {
    let opening = |line: &str, initrd: &[u8], init| {
        let contents = Contents {
            has_enclave_kernel: false,
            kernel: Fingerprint::of(b"kernel"),
            initrd: Fingerprint::of(initrd),
            command_line: line.replace("HASH", &"3f".repeat(32)),
            policy: None,
        };
        contents.opening(init)
    };
    let disk = |word: &str| Some(Opening::Disk(word.into()));
    let console = |word: &str| Some(Opening::Console(word.into()));
    let verity = "root=/dev/dm-0 roothash=HASH";
    let table =
        "root=/dev/dm-0 dm-mod.create=\"r,,,ro,0 8 verity 1 8:0 8:1 512 512 8 1 sha256 HASH -\"";
    for (line, expected) in [
        ("quiet rdinit=/init", None),
        (verity, None),
        ("root=/dev/vda", disk("root=/dev/vda")),
        ("a=\" -- \" \"root=/dev/vda\"", disk("root=/dev/vda")),
        ("root=/dev/vda roothash=HASH", disk("root=/dev/vda")),
        ("root=/dev/mapper/vg-root", disk("root=/dev/mapper/vg-root")),
        ("root=/dev/dm-0 key=HASH", disk("root=/dev/dm-0")),
        ("resume=/dev/vdb", disk("resume=/dev/vdb")),
        ("rdinit=/bin/sh", console("rdinit=/bin/sh")),
        ("systemd.debug-shell=1", console("systemd.debug-shell=1")),
        ("quiet 1", console("1")),
        ("rd.shell", console("rd.shell")),
        (
            "systemd.unit=rescue.target",
            console("systemd.unit=rescue.target"),
        ),
        ("rd.shell=0 rd.emergency=halt systemd.unit=my.target", None),
        ("systemd.mask=emergency.service", None),
        ("rd.break=0", console("rd.break=0")),
        (table, None),
        (
            &format!("{table} ignore_corruption"),
            disk("root=/dev/dm-0"),
        ),
        (
            &format!("{verity} systemd.verity=0"),
            disk("root=/dev/dm-0"),
        ),
        ("root=/dev/dm-0 usrhash=HASH", disk("root=/dev/dm-0")),
        ("root=/dev/dm-0 verity key=HASH", disk("root=/dev/dm-0")),
    ] {
        assert_eq!(opening(line, b"own", Some(Init::Other)), expected, "{line}");
    }
    let ours = Some(Init::Vmpl);
    assert_eq!(opening("", b"x", ours), Some(Opening::HostsCommand));
    assert_eq!(opening(verity, b"x", ours), disk("root=/dev/dm-0"));
    assert_eq!(opening(verity, b"x", None), Some(Opening::UnknownInitrd));
    assert_eq!(opening("", b"", None), Some(Opening::NoInitrd));
    assert_eq!(opening(verity, b"", None), disk("root=/dev/dm-0"));
    assert_eq!(opening(table, b"", None), None);
}
