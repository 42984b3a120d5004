//! Whatever a program does, at worst its own enclave ends, and never by a panic of the kernel.

use vmpl_tests::{Link, Test, Trial, amount, trials};

use super::{ALLOW_ALL, Background, RUN, sh};
use crate::cases;

pub fn trials() -> Vec<Trial> {
    trials![
        forbidden_instructions_and_forged_state_give_only_signals,
        random_instructions_and_syscalls_harm_no_other_enclave,
        a_fork_bomb_ends_with_a_message,
    ]
}

/// Runs `work` while another enclave computes, and checks its own results.
fn beside_a_bystander(t: &Test, work: impl FnOnce()) {
    t.compile("bystander", Link::Static);
    let bystander = Background::start(t, &format!("{RUN} -- ./bystander compute"));
    work();
    assert_eq!(bystander.end("kill $supervisor"), (0, String::new()));
}

fn forbidden_instructions_and_forged_state_give_only_signals(t: &Test) {
    // It needs `perf_event_open`.
    let cases = cases::build(t, "misbehave")
        .into_iter()
        .filter(|it| it != "a_watchpoint_on_mov_ss");
    let cases = Vec::from_iter(cases).join(" ");
    t.write("all.toml", ALLOW_ALL);
    beside_a_bystander(t, || {
        let script = format!(
            "for case in {cases}; do
                said=$({RUN} -p all.toml -- ./misbehave $case 2>&1) || echo \"$case: status $?: $said\"
            done"
        );
        assert_eq!(sh(t, script).expect_success(), "");
    });
}

fn random_instructions_and_syscalls_harm_no_other_enclave(t: &Test) {
    t.compile("run_wild", Link::Static);
    t.write("wild.toml", format!("{ALLOW_ALL}[files]\nwrite = ['/dev/zero']\nexec = ['.']\n[net]\nconnect = ['unix']\n[limits]\nmemory = '128MiB'\n"));
    beside_a_bystander(t, || {
        for case in ["random_instructions", "random_syscalls"] {
            let (count, mut finished) = (amount(4, 60), 0);
            for seed in 1..=count {
                // Each has an enclave of its own, since it may well signal its parent.
                let output = sh(
                    t,
                    format!(
                        "SEED={seed} timeout -s KILL 5 {RUN} -p wild.toml -- ./run_wild {case} </dev/null"
                    ),
                );
                assert!(
                    output.status != 125 && !output.err().contains("enclave kernel failed"),
                    "{case} {seed}: {output:?}"
                );
                finished += u32::from(output.status == 0);
            }
            eprint!("{case}: {finished} of {count} finished; ");
            assert!(finished * 2 >= count, "too many died early");
        }
    });
}

fn a_fork_bomb_ends_with_a_message(t: &Test) {
    t.compile("run_wild", Link::Static);
    t.write("small.toml", "version = 1\n[limits]\nmemory = '32MiB'\n");
    beside_a_bystander(t, || {
        let output = sh(t, format!("{RUN} -p small.toml -- ./run_wild fork_bomb")).exits(137);
        assert!(output.err().contains("memory"), "{output:?}");
    });
}
