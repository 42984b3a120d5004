//! Runs this program confined, and has it try one thing that each part of a policy forbids.

use std::fs::File;
use std::hint::black_box;
use std::io::{self, Write};
use std::net::{Ipv4Addr, TcpListener};
use std::process::Output;

use rustix::process::{Resource, Rlimit, setrlimit};
use vmpl_abi::device::PROTECTION_KEYS;
use vmpl_command::doctor::{Finding, last_words};
use vmpl_process::exit;
use vmpl_supervisor::records;

use super::Experiment;

const POLICY: &str = r#"version = 1
[syscalls]
default = "allow"
rule = [{ names = ["getsid"], action = "deny", errno = "EDOM" }]
[files]
read = ["?/usr", "?/lib", "?/lib64", "?/etc/ld.so.cache"]
[net]
[code]
execute_only = "strict"
"#;

/// What the probe prints when all else was refused, before it reads its code.
const REFUSED: &str = "refused";

pub(super) const ENCLAVE: &str = "--enclave";

/// `place` is the option of `vmpl run` that says where.
pub(super) fn run(place: &str) -> Finding {
    match confine(place, POLICY, Experiment::SelfTest)
        .map_err(|error| error.to_string())
        .and_then(|output| judge(&output, place != ENCLAVE))
    {
        Ok(()) if place == ENCLAVE => Finding::Ok(
            "a program ran in an enclave, and was refused a syscall, a file and a port".into(),
        ),
        Ok(()) => Finding::Ok(
            "a confined program ran, and was refused a syscall, a file, a port and its own code"
                .into(),
        ),
        Err(reason) if records::image_policy().is_ok_and(|policy| policy.is_some()) => {
            Finding::Warning(format!("{reason}; the image's policy may forbid this test"))
        }
        Err(reason) => Finding::Failure(format!("{reason}; please report this, with these lines")),
    }
}

/// Runs `experiment` under the policy `text`, with the `vmpl run` that users have.
pub(super) fn confine(place: &str, text: &str, experiment: Experiment) -> io::Result<Output> {
    let (policy, mut writer) = io::pipe()?;
    writer.write_all(text.as_bytes())?;
    drop(writer);

    let mut options = vec!["--policy=/dev/stdin", "--timeout=60s", place];
    if place == ENCLAVE {
        options.push("--execute-only=off");
    } else if super::guest::reached_protection().is_ok_and(|it| it == PROTECTION_KEYS) {
        // "strict" refuses to run on protection keys alone, where the checks still have things to say.
        options.push("--execute-only=auto");
    }
    experiment.start(&options, policy.into())
}

fn judge(output: &Output, hides_code: bool) -> Result<(), String> {
    let crashed = exit::of(output.status) == exit::signaled(libc::SIGSEGV);
    match String::from_utf8_lossy(&output.stdout).trim() {
        REFUSED if crashed || !hides_code => Ok(()),
        REFUSED => Err("a confined program was not refused its own code".into()),
        "" => Err(format!(
            "a confined program did not run: {}",
            last_words(output)
        )),
        what => Err(format!("a confined program was not refused {what}")),
    }
}

#[expect(unsafe_code, reason = "reads its own code")]
pub(super) fn probe() -> u8 {
    let call = rustix::process::getsid(None)
        .map(drop)
        .map_err(io::Error::from);
    let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).map(drop);
    let attempts = [
        ("a syscall", call, libc::EDOM),
        ("a file", File::open("/").map(drop), libc::EACCES),
        ("a port", port, libc::EACCES),
    ];
    let mut attempts = attempts.into_iter();
    let passed = attempts.find(|(_, result, errno)| {
        result.as_ref().err().and_then(io::Error::raw_os_error) != Some(*errno)
    });
    println!("{}", passed.map_or(REFUSED, |(what, ..)| what));

    let no_core = Rlimit {
        current: Some(0),
        maximum: Some(0),
    };
    let _ = setrlimit(Resource::Core, no_core);
    // SAFETY: the address is mapped. If it cannot be read, the process ends, as it is meant to.
    black_box(unsafe { (probe as *const u8).read_volatile() });
    0
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;
    use std::process::ExitStatus;

    use super::*;

    #[test]
    fn only_four_refusals_pass() {
        let verdict = |code: i32, stdout: &str| {
            judge(
                &Output {
                    status: ExitStatus::from_raw(code << 8),
                    stdout: stdout.into(),
                    stderr: "vmpl: why\n".into(),
                },
                true,
            )
        };
        assert_eq!(verdict(139, "refused\n"), Ok(()));
        for (code, stdout, ending) in [
            (0, "refused\n", "its own code"),
            (139, "a port\n", "not refused a port"),
            (139, "", "did not run: why"),
        ] {
            assert!(verdict(code, stdout).unwrap_err().ends_with(ending));
        }
    }
}
