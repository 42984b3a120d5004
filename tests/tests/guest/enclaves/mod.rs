//! Enclaves, in a guest with the enclave image.

mod bad_host;
mod bad_linux;
mod bad_programs;
mod bad_server;
pub mod canary;
pub mod oracle;
mod pages;
mod running;
mod speed;

use vmpl_tests::{Guest, Output, Test, Trial};

pub fn trials() -> Vec<Trial> {
    let topics = [
        bad_host::trials(),
        running::trials(),
        canary::trials(),
        bad_linux::trials(),
        bad_server::trials(),
        bad_programs::trials(),
        oracle::trials(),
        pages::trials(),
        speed::trials(),
    ];
    topics.into_iter().flatten().collect()
}

pub const RUN: &str = "vmpl run --enclave";
pub const ALLOW_ALL: &str = "version = 1\n[syscalls]\ndefault = 'allow'\n";

pub fn guest(t: &Test) -> &Guest {
    t.guest_with(&["--enclave", "--memory=512M"])
}

#[track_caller]
fn sh(t: &Test, script: impl AsRef<str>) -> Output {
    guest(t).sh(script)
}

/// Loads `tests/bad-linux` with these parameters, runs `script`, and unloads it. Also returns the
/// numbers that the module has logged.
#[track_caller]
fn with_bad_linux(t: &Test, parameters: &str, script: &str) -> (Output, Vec<u64>) {
    with_bad_linux_in(guest(t), t, parameters, script)
}

#[track_caller]
fn with_bad_linux_in(
    guest: &Guest,
    t: &Test,
    parameters: &str,
    script: &str,
) -> (Output, Vec<u64>) {
    let module = t.dir().join("bad-linux.ko");
    if !module.exists() {
        std::fs::copy(t.test_file("bad-linux.ko"), module).unwrap();
    }
    guest
        .sh(format!("dmesg -C; insmod bad-linux.ko {parameters}"))
        .expect_success();
    let output = guest.sh(script);
    let log = guest
        .sh("rmmod bad_linux && dmesg -t | sed -n 's/^bad-linux://p'")
        .expect_success();
    let numbers = log.split([' ', ',', '\n']).filter_map(|it| it.parse().ok());
    (output, numbers.collect())
}

/// Shell text for where the guest's Linux has `symbol`.
fn address_of(symbol: &str) -> String {
    format!("0x$(grep -wm1 {symbol} /proc/kallsyms | cut -c-16)")
}

/// A command in the background, which has printed a line to say that it is ready.
struct Background<'a> {
    t: &'a Test,
    /// Where the guest keeps what is known of it.
    files: String,
}

impl<'a> Background<'a> {
    /// `command` ends by executing `vmpl run`.
    #[track_caller]
    fn start(t: &'a Test, command: &str) -> Self {
        let script = format!(
            "d=$(mktemp -d); echo $d; mkfifo $d/in; touch $d/out
            ({command} <>$d/in >$d/out 2>$d/err & echo $! >$d/pid; wait $!; echo $? >$d/status) >/dev/null 2>&1 &
            until [ -s $d/out -a -s $d/pid ]; do [ ! -e $d/status ] || {{ cat $d/err >&2; exit 1; }}; sleep 0.02; done"
        );
        let files = sh(t, script).expect_success().trim().into();
        Self { t, files }
    }

    /// Runs a script in which `$supervisor` and `$server` are its processes, and `$d/in`, `$d/out` its streams.
    #[track_caller]
    fn sh(&self, script: &str) -> Output {
        let prelude = "read supervisor <$d/pid; server=$(cat /proc/$supervisor/task/*/children)";
        sh(self.t, format!("d={}; {prelude}\n{script}", self.files))
    }

    /// Returns its status and its messages, once `script` has made it end.
    #[track_caller]
    fn end(self, script: &str) -> (i32, String) {
        let output = self.sh(&format!(
            "{script}; until [ -s $d/status ]; do sleep 0.02; done
            for pid in $server; do while grep -qs '^State:.[^Z]' /proc/$pid/status; do sleep 0.02; done; done
            cat $d/err; read status <$d/status; rm -r $d; exit $status"
        ));
        (output.status, output.out())
    }
}
