//! Promise 8: a scan of all that VMPL1 can read finds nothing of an enclave's memory or registers.

use vmpl_tests::{Guest, Link, Test, Trial, trials, variants};

use super::{ALLOW_ALL, Background, RUN, address_of, guest, with_bad_linux_in};

pub fn trials() -> Vec<Trial> {
    trials![
        no_marker_is_found_while_an_enclave_runs_or_after_it,
        the_same_scan_finds_those_of_a_sandbox,
    ]
}

/// Starts `programs/canary.c`. Each test needs seeds of its own, since a guest is shared.
pub(super) fn sing<'a>(t: &'a Test, launcher: &str, seed: u64) -> Background<'a> {
    t.compile("canary", Link::Static);
    t.write("all.toml", ALLOW_ALL);
    Background::start(
        t,
        &format!("SEED={seed} {launcher} -p all.toml -- ./canary sing"),
    )
}

fn scan(t: &Test, seed: u64) -> [u64; 2] {
    scan_in(guest(t), t, seed)
}

/// How often Linux finds the marker that is in memory, and the one that is in registers. `guest` has 512 MiB.
pub fn scan_in(guest: &Guest, t: &Test, seed: u64) -> [u64; 2] {
    let mut closed = vec![0; (512 << 20) >> 12];
    for page in guest.closed_to_linux() {
        closed
            .get_mut(page as usize >> 12)
            .into_iter()
            .for_each(|it| *it = 1);
    }
    // A new name each time, since the guest caches the share.
    let file = tempfile::NamedTempFile::new_in(t.dir()).unwrap();
    std::fs::write(&file, &closed).unwrap();
    let shared = ["__start_bss_decrypted", "__start_bss_decrypted_unused"]
        .map(address_of)
        .join(",");
    let parameters = format!(
        "role=scan seed={seed} shared={shared} closed={}",
        file.path().display()
    );
    let found = with_bad_linux_in(guest, t, &parameters, ":").1;
    let readable = closed.iter().filter(|&&it| it == 0).count() as u64;
    assert!(
        found[0] > readable - 1024,
        "{} of {readable} pages were read",
        found[0]
    );
    [found[1], found[2]]
}

fn no_marker_is_found_while_an_enclave_runs_or_after_it(t: &Test) {
    const SEED: u64 = 0x1d0_5eed_0000_0100;
    let endings = [
        ("kill -KILL $server", 137),
        ("kill -USR1 $supervisor", 0),
        ("kill -USR2 $supervisor", 132),
    ];
    for (index, (ending, status)) in endings.into_iter().enumerate() {
        let canary = sing(t, RUN, SEED);
        if variants(1, 0..3).any(|it| it == index) {
            assert_eq!(scan(t, SEED), [0, 0], "while it runs");
        }
        assert_eq!(canary.end(ending).0, status);
        assert_eq!(scan(t, SEED), [0, 0], "after `{ending}`");
    }
}

fn the_same_scan_finds_those_of_a_sandbox(t: &Test) {
    const SEED: u64 = 0x1d0_5eed_0000_0200;
    let canary = sing(t, "vmpl run", SEED);
    let [in_memory, in_registers] = scan(t, SEED);
    assert!(
        in_memory > 3 << 17 && in_registers >= 8,
        "{in_memory} and {in_registers}"
    );
    assert_eq!(canary.end("kill -USR1 $supervisor").0, 0);
}
