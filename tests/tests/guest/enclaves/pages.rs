//! An enclave's memory follows its program's, and Linux gets all of it back.

use vmpl_tests::{Link, Test, Trial, amount, trials, wait_until};

use super::{Background, RUN, canary, guest, sh, with_bad_linux};

pub fn trials() -> Vec<Trial> {
    trials![
        every_page_comes_back_zeroed_however_it_ends,
        memory_grows_and_shrinks_and_is_charged_to_the_cgroup,
        running_out_of_memory_ends_only_the_program,
        enclaves_in_a_row_leak_nothing,
    ]
}

fn every_page_comes_back_zeroed_however_it_ends(t: &Test) {
    std::fs::copy(t.test_file("bad-linux.ko"), t.dir().join("bad-linux.ko")).unwrap();
    let before = guest(t).closed_to_linux();
    for ending in [
        "kill -USR1 $supervisor",
        "kill -USR2 $supervisor",
        "kill -KILL $server",
        "kill -KILL $supervisor",
    ] {
        sh(t, "insmod bad-linux.ko role=watch").expect_success();
        canary::sing(t, RUN, 7).end(ending);
        wait_until("the pages are open", || {
            guest(t).closed_to_linux() == before
        });
        let log = sh(t, "rmmod bad_linux && dmesg -t | grep bad-linux: | tail -1").expect_success();
        let [_, given, returned, dirty] = log.split_whitespace().collect::<Vec<_>>()[..] else {
            panic!("{log}");
        };
        assert!(given.parse::<u32>().unwrap() > 3 * 256);
        assert_eq!((returned, dirty), (given, "0"), "{ending}");
    }
}

fn memory_grows_and_shrinks_and_is_charged_to_the_cgroup(t: &Test) {
    t.compile("enclosed", Link::Static);
    t.write("limit.toml", "version = 1\n[limits]\nmemory = '256MiB'\n");
    let before = guest(t).closed_to_linux().len();
    let enclave = Background::start(t, &format!("{RUN} -p limit.toml -- ./enclosed breathe"));
    // In MiB: what the RMP has closed, and what the cgroup is charged.
    let sizes = || {
        let charged = enclave
            .sh("set -- $server; cat /sys/fs/cgroup$(cut -d: -f3 /proc/$1/cgroup)/memory.current");
        let charged = charged.expect_success().trim().parse::<usize>().unwrap();
        [
            (guest(t).closed_to_linux().len() - before) >> 8,
            charged >> 20,
        ]
    };
    let step = |lines| {
        enclave
            .sh(&format!(
                "echo >$d/in; until [ $(wc -l <$d/out) = {lines} ]; do sleep 0.02; done"
            ))
            .expect_success();
    };
    assert!(matches!(sizes(), [..8, ..8]), "{:?}", sizes());
    step(2);
    assert!(matches!(sizes(), [64..76, 64..76]), "{:?}", sizes());
    step(3);
    wait_until("it has shrunk", || matches!(sizes(), [..12, ..12]));
    assert_eq!(enclave.end("echo >$d/in").0, 0);
}

fn running_out_of_memory_ends_only_the_program(t: &Test) {
    t.compile("enclosed", Link::Static);
    t.write("limit.toml", "version = 1\n[limits]\nmemory = '32MiB'\n");
    for (command, hint) in [
        ("-p limit.toml -- ./enclosed take_all_memory", "32MiB"),
        (
            "-p limit.toml -- sh -c 'cat /dev/zero >/tmp/zeros'",
            "32MiB",
        ),
        ("-- ./enclosed take_all_memory", "--memory"),
    ] {
        let output = sh(t, format!("{RUN} {command}")).exits(137);
        assert!(
            output.err().contains("memory") && output.err().contains(hint),
            "{output:?}"
        );
    }
    assert_eq!(
        sh(t, format!("{RUN} -- echo next")).expect_success(),
        "next\n"
    );
}

fn enclaves_in_a_row_leak_nothing(t: &Test) {
    const FREE: &str = "sync; echo 3 >/proc/sys/vm/drop_caches; echo >/proc/sys/vm/stat_refresh
        awk '/^SUnreclaim|^VmallocUsed|^Percpu/ { sum += $2 } END { print sum }' /proc/meminfo";
    let kept_by_linux = || sh(t, FREE).expect_success().trim().parse::<i64>().unwrap();
    let script = format!("for n in $(seq 20); do {RUN} -- true || exit; done");
    let (closed, mut sizes) = (guest(t).closed_to_linux(), Vec::new());
    for _ in 0..amount(1, 25) {
        let (output, pages) = with_bad_linux(t, "role=watch", &script);
        output.expect_success();
        assert!(
            matches!(pages[..], [given @ (4000..), returned, 0] if given == returned),
            "{pages:?}"
        );
        sizes.push(kept_by_linux());
    }
    assert!(guest(t).closed_to_linux() == closed);
    let growth = sizes[sizes.len() - 1] - sizes[0];
    eprint!("Linux's own memory grew by {growth} KiB; ");
    assert!(growth < 1024, "{sizes:?}");
}
