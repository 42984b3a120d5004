//! One job after another: what each finds, and what happens to those that come meanwhile.

use vmpl_tests::{Link, Test, Trial, trials};

use super::{Client, sh};
use crate::auto_code::json_lines;
use crate::boot::assert_message;
use crate::observation::assert_shows;

pub fn trials() -> Vec<Trial> {
    trials![
        a_job_finds_nothing_of_the_last,
        a_busy_worker_queues_or_refuses_and_says_which,
        a_job_that_passes_its_memory_limit_ends_alone,
        a_job_that_takes_all_memory_does_not_end_the_worker;
        long:
        a_hundred_jobs_follow_one_another,
    ]
}

/// Says what an earlier run of it has left, and then leaves the same.
const LEAVE: &str = r#"
look() {
    for place in /tmp /var/tmp /dev/shm "$HOME"; do test -e "$place/.left" && echo file; done
    cat /proc/[0-9]*/comm | grep -x sleep
}
look; echo then
./residue
for place in /tmp /var/tmp /dev/shm "$HOME"; do echo >"$place/.left"; done
setsid sleep 1000 >/dev/null 2>&1 &
until grep -qx sleep /proc/$!/comm; do :; done
look"#;

fn a_job_finds_nothing_of_the_last(t: &Test) {
    t.compile("residue", Link::Static);
    t.write("leave", LEAVE);
    for _ in 0..2 {
        let found = sh(t, "$RUN sh leave").expect_success();
        assert_eq!(found, "then\nall zero\nfile\nfile\nfile\nfile\nsleep\n");
    }
}

fn a_busy_worker_queues_or_refuses_and_says_which(t: &Test) {
    let mut first = Client::start(
        t,
        "first",
        "sh -c 'echo ready; read line; echo first >>order'",
    );
    first.says("ready");
    let mut second = Client::start(t, "second", "sh -c 'echo second >>order'");
    second.says("ahead");
    assert_message(sh(t, "$RUN sh -c 'echo third >>order'"), 125, "busy");
    first.send("\n");
    first.exits(0);
    second.exits(0);
    assert_eq!(sh(t, "cat order").out(), "first\nsecond\n");
}

fn runs_out_of_memory(t: &Test, options: &str) {
    t.compile("residue", Link::Static);
    let output = sh(
        t,
        &format!("$RUN {options} --report report ./residue for ever"),
    );
    assert_shows(&output.exits(137).err(), &["memory"]);
    assert_eq!(json_lines(t, "report")[0]["cause"], "memory");
    assert_eq!(sh(t, "$RUN ./residue").expect_success(), "all zero\n");
}

fn a_job_that_passes_its_memory_limit_ends_alone(t: &Test) {
    t.write("p.toml", "version = 1\nlimits.memory = '32MiB'");
    runs_out_of_memory(t, "-p p.toml");
    let peak = json_lines(t, "report")[0]["peak_memory_bytes"].as_u64();
    assert!((16 << 20..40 << 20).contains(&peak.unwrap()), "{peak:?}");
}

fn a_job_that_takes_all_memory_does_not_end_the_worker(t: &Test) {
    runs_out_of_memory(t, "");
}

fn a_hundred_jobs_follow_one_another(t: &Test) {
    let script = "for n in $(seq 100); do $RUN echo $n; done | cmp - <(seq 100)";
    assert_eq!(sh(t, script).exits(0).err(), "");
}
