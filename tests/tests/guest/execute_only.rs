//! `execute_only = "strict"`.

use vmpl_tests::{Link, Test, Trial, trials};

use crate::{cases, machines};

pub fn trials() -> Vec<Trial> {
    trials![
        code_cannot_be_read_under_strict_and_can_under_off,
        the_rmp_stops_a_program_that_opens_every_key,
        code_mapped_before_the_library_entered_is_protected,
        hardware_that_refuses_execute_only_is_named,
    ]
}

const STRICT: &str = "version = 1\n[code]\nexecute_only = \"strict\"\n";

fn code_cannot_be_read_under_strict_and_can_under_off(t: &Test) {
    t.write("strict.toml", STRICT);
    cases::add_swap_and_huge_pages(t);
    for case in cases::build(t, "code") {
        let strict = t.sh(format!("vmpl run -p strict.toml -- ./code {case}"));
        assert_eq!(strict.status, 0, "{case}: {}", strict.err());
        let off = t.sh(format!(
            "vmpl run -p strict.toml --execute-only off -- ./code {case}"
        ));
        assert_eq!(off.status, 1, "{case} notices no difference");
    }
}

fn the_rmp_stops_a_program_that_opens_every_key(t: &Test) {
    t.write("strict.toml", STRICT);
    t.compile("code", Link::Dynamic);
    let before = t.guest().counters();
    t.sh("vmpl run -p strict.toml -- ./code read_directly")
        .expect_success();
    assert_eq!(
        t.guest().counters().rmp_faults,
        before.rmp_faults,
        "the key comes first"
    );

    t.sh("vmpl run -p strict.toml -- ./code read_with_every_key_open")
        .expect_success();
    let after = t.guest().counters();
    assert!(after.rmp_faults[2] > before.rmp_faults[2]);
    assert_eq!(after.granted_pages[2..], before.granted_pages[2..]);
    assert_eq!(t.sh("vmpl run -- echo alive").expect_success(), "alive\n");
}

fn code_mapped_before_the_library_entered_is_protected(t: &Test) {
    t.write("strict.toml", STRICT);
    t.compile("code", Link::Dynamic);
    for case in [
        "read_directly",
        "read_with_every_key_open",
        "have_linux_read",
    ] {
        t.sh(format!(
            "VMPL_POLICY=strict.toml LD_PRELOAD=libvmpl.so ./code {case}"
        ))
        .expect_success();
    }
}

fn hardware_that_refuses_execute_only_is_named(t: &Test) {
    t.write("strict.toml", STRICT);
    t.write("required.toml", "version = 1\ncode.require_rmp = true");
    t.compile("code", Link::Dynamic);
    t.sh("vmpl run -p required.toml -- ./code read_directly")
        .expect_success();

    let guest = machines::large_and_lesser(t);
    let weaker = guest.sh("vmpl run -- ./code read_directly").exits(0);
    assert!(weaker.err().contains("keys"), "{}", weaker.err());
    guest
        .sh("vmpl run -- ./code read_with_every_key_open")
        .exits(1);
    for (entry, cause) in [
        ("vmpl run -p required.toml --", "require_rmp"),
        ("vmpl run -p strict.toml --", "\"strict\""),
        ("vmpl run --execute-only strict --", "\"strict\""),
        (
            "VMPL_POLICY=strict.toml LD_PRELOAD=libvmpl.so",
            "\"strict\"",
        ),
    ] {
        let refusal = guest.sh(format!("{entry} touch ran")).exits(125);
        assert!(refusal.err().contains(cause), "{refusal:?}");
    }
    assert!(!t.dir().join("ran").exists());
}
