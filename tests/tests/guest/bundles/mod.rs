//! Bundles and sealed services. A guest runs one bundle, so nearly each test boots its own.

mod attested;
mod files;
mod operator;
mod relay;
mod sealed;

use std::fs::File;
use std::process::{Command, Stdio};

use vmpl_tests::{Output, Test, Trial, slowdown, wait_until};

use crate::host_shell::{bash, read, sh};
use crate::processes::Running;

pub fn trials() -> Vec<Trial> {
    let topics = [
        attested::trials(),
        files::trials(),
        operator::trials(),
        sealed::trials(),
    ];
    topics.into_iter().flatten().collect()
}

const ROOT: &str = "--root state/vmpl/test-chip/ark.pem";
const KEY: &str = "0123456789abcdef0123456789abcdef";

/// Makes `NAME.bundle`, whose `[enclave]` has `lines`. Returns its identity.
#[track_caller]
fn build(t: &Test, name: &str, lines: &str) -> String {
    t.write("app.toml", format!("version = 1\n[enclave]\n{lines}"));
    let built = sh(t, &format!("vmpl enclave build app.toml -o {name}.bundle"));
    built.exits(0).out().trim().into()
}

/// The lines of `[enclave]` for one secret, which is `key`.
fn secret(t: &Test) -> String {
    let owner = sh(t, "vmpl enclave keygen -o owner.key").exits(0).out();
    t.write("key", KEY);
    format!("owner = '{}'\nsecrets = ['key']\n", owner.trim())
}

/// `vmpl enclave run` or `serve` in the background. Its streams are the files `out` and `err`.
struct Listening<'a> {
    t: &'a Test,
    process: Running,
    address: String,
}

impl<'a> Listening<'a> {
    /// Returns once it has said where it listens.
    #[track_caller]
    fn start(t: &'a Test, arguments: &str) -> Self {
        let limit = 300 * slowdown();
        let line = format!("exec vmpl enclave {arguments} --listen 0 --timeout {limit}");
        let (mut command, file) = (bash(t, &line), |it| File::create(t.dir().join(it)));
        command.stdin(Stdio::null());
        command.stdout(file("out").unwrap());
        command.stderr(file("err").unwrap());
        let (mut process, mut address) = (Running::start(command), None);
        wait_until("the enclave listens", || {
            let err = read(t, "err");
            assert!(process.0.try_wait().unwrap().is_none(), "{err}");
            let found = err
                .split_whitespace()
                .find(|it| it.starts_with("127.0.0.1:"));
            address = found.map(|it| it.trim_end_matches(':').to_owned());
            address.is_some() && err.ends_with('\n')
        });
        let address = address.unwrap();
        Self {
            t,
            process,
            address,
        }
    }

    /// Gives `app.bundle` the secret of [`secret`].
    #[track_caller]
    fn provision(&self) {
        let options = "--bundle app.bundle --key owner.key --secret key=key";
        let line = format!("vmpl enclave provision {} {ROOT} {options}", self.address);
        sh(self.t, &line).expect_success();
    }

    fn client(&self) -> Command {
        let line = format!(
            "exec vmpl enclave call {} {ROOT} --bundle app.bundle",
            self.address
        );
        bash(self.t, &line)
    }

    #[track_caller]
    fn call(&self, request: &str) -> Output {
        self.t.run(&mut self.client(), request.as_bytes())
    }

    /// Returns its stdout and stderr.
    #[track_caller]
    fn exits(mut self, status: i32) -> (String, String) {
        let (code, err) = (self.process.code(), read(self.t, "err"));
        assert_eq!(code, Some(status), "{err}");
        (read(self.t, "out"), err)
    }
}
