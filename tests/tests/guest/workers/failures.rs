//! When the link or either side fails, the other ends in time with the reason, and keeps what was acknowledged.

use std::fs;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use vmpl_tests::{Test, Trial, slowdown, trials, wait_until};

use super::{Client, sh};
use crate::host_shell::read;
use crate::observation::assert_shows;
use crate::processes::{descendants, is_alive};

pub fn trials() -> Vec<Trial> {
    trials![
        both_sides_give_up_on_a_cut_link,
        a_client_gives_up_on_a_stalled_worker,
        a_worker_goes_on_after_its_client_is_killed,
        a_client_says_that_its_worker_has_died;
        long:
        a_job_outlasts_a_short_cut_and_a_long_silence,
    ]
}

/// As the docs state them.
const CLIENTS_LIMIT: Duration = Duration::from_secs(15);
const WORKERS_LIMIT: Duration = Duration::from_secs(30);
const SLACK: Duration = Duration::from_secs(15);

/// Adds each number to one file with `fsync` and to another with `close`, and then says it.
const WRITER: &str = r#"use IO::Handle; $| = 1; open SYNCED, '>synced';
for ($n = 1;; $n++) {
    syswrite SYNCED, "$n\n" and SYNCED->sync or die;
    open CLOSED, '>>closed' and syswrite CLOSED, "$n\n" and close CLOSED or die;
    print "$n\n";
    select undef, undef, undef, 0.02;
}"#;

/// A job that is under way, and the moment of a failure.
struct Failure<'a> {
    t: &'a Test,
    client: Client<'a>,
    /// How much the worker had logged by then.
    logged: usize,
    start: Instant,
}

impl<'a> Failure<'a> {
    fn during_a_job(t: &'a Test, cause: impl FnOnce(&Client)) -> Self {
        t.write("writer", WRITER);
        let mut client = Client::start(t, "client", "perl writer");
        client.says("\n5\n");
        let logged = t.worker().log().len();
        cause(&client);
        let start = Instant::now();
        Self {
            t,
            client,
            logged,
            start,
        }
    }

    #[track_caller]
    fn is_within(&self, limit: Duration) {
        let elapsed = self.start.elapsed();
        assert!(elapsed < limit + SLACK * slowdown(), "it took {elapsed:?}");
    }

    #[track_caller]
    fn ends_the_client(&mut self, limit: Duration, reason: &str) {
        let err = self.t.idly(|| {
            let err = self.client.exits(125);
            self.is_within(limit);
            err
        });
        assert_eq!(err.lines().count(), 1, "{err}");
        assert_shows(&err, &[reason]);
    }

    #[track_caller]
    fn ends_the_job(&self, limit: Duration) {
        let has_failed = || self.t.worker().log()[self.logged..].contains("has failed: ");
        self.t.idly(|| {
            wait_until("the worker gives the job up", has_failed);
            self.is_within(limit);
        });
    }

    #[track_caller]
    fn loses_nothing(&self) {
        let acknowledged = self.client.out();
        for name in ["synced", "closed"] {
            assert!(read(self.t, name).starts_with(&acknowledged), "{name}");
        }
    }
}

#[track_caller]
fn takes_the_next_job(t: &Test) {
    assert_eq!(sh(t, "$RUN echo next").exits(0).out(), "next\n");
}

fn both_sides_give_up_on_a_cut_link(t: &Test) {
    let line = &t.worker().network.line;
    let mut failure = Failure::during_a_job(t, |_| line.set_cut(true));
    failure.ends_the_client(CLIENTS_LIMIT, "the link is down");
    failure.ends_the_job(WORKERS_LIMIT);
    failure.loses_nothing();
    line.set_cut(false);
    takes_the_next_job(t);
}

fn a_client_gives_up_on_a_stalled_worker(t: &Test) {
    let is_emulator = |pid: &u32| {
        let program = fs::read_link(format!("/proc/{pid}/exe"));
        program.is_ok_and(|it| it.to_string_lossy().contains("qemu"))
    };
    let emulator = descendants(t.worker().id()).into_iter().find(is_emulator);
    let emulator = Pid::from_raw(emulator.unwrap().cast_signed()).unwrap();
    let signal = |signal| kill_process(emulator, signal).unwrap();
    let mut failure = Failure::during_a_job(t, |_| signal(Signal::STOP));
    failure.ends_the_client(CLIENTS_LIMIT, "the worker has stalled");
    failure.loses_nothing();
    signal(Signal::CONT);
    takes_the_next_job(t);
}

fn a_worker_goes_on_after_its_client_is_killed(t: &Test) {
    let mut children = Vec::new();
    let failure = Failure::during_a_job(t, |client| {
        children = descendants(client.process.0.id());
        client.process.signal(Signal::KILL);
    });
    failure.ends_the_job(Duration::ZERO);
    assert!(!children.is_empty());
    wait_until("the server is gone", || {
        !children.iter().any(|&it| is_alive(it))
    });
    failure.loses_nothing();
    takes_the_next_job(t);
}

fn a_client_says_that_its_worker_has_died(t: &Test) {
    let mut failure = Failure::during_a_job(t, |_| t.worker().kill());
    failure.ends_the_client(Duration::ZERO, "connection");
    failure.loses_nothing();
}

/// A program that says nothing has not stalled, nor has a client that is stopped gone.
fn a_job_outlasts_a_short_cut_and_a_long_silence(t: &Test) {
    let mut client = Client::start(t, "client", "sh -c 'echo ready; read line; echo $line'");
    client.says("ready");
    let (line, sleep) = (&t.worker().network.line, std::thread::sleep);
    let server = descendants(client.process.0.id());
    let signal = |signal| {
        for pid in server
            .iter()
            .filter_map(|it| Pid::from_raw(it.cast_signed()))
        {
            kill_process(pid, signal).unwrap();
        }
        client.process.signal(signal);
    };
    t.idly(|| {
        line.set_cut(true);
        sleep(CLIENTS_LIMIT / 3);
        line.set_cut(false);
        sleep(CLIENTS_LIMIT + SLACK / 3);
        signal(Signal::STOP);
        sleep(WORKERS_LIMIT + SLACK);
        signal(Signal::CONT);
    });
    client.send("still there\n");
    client.exits(0);
    assert_eq!(client.out(), "ready\nstill there\n");
}
