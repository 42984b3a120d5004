//! A shell on the host, for tests that use `vmpl` as a script would.

use std::fs;
use std::process::Command;

use vmpl_tests::{Output, SYSTEM_PATH, Test};

use crate::boot::EMULATED;

/// It has the dist's `vmpl`, which keeps its guests and its cache in the test's directory.
pub fn bash(t: &Test, script: &str) -> Command {
    let search_path = format!("{}:{SYSTEM_PATH}", t.dist().join("bin").display());
    let mut bash = Command::new("bash");
    bash.args(["-ec", script]).current_dir(t.dir());
    bash.env("PATH", search_path).env("LC_ALL", "C");
    bash.env_remove("XDG_RUNTIME_DIR");
    bash.env("XDG_STATE_HOME", t.dir().join("state"));
    bash.env("XDG_CACHE_HOME", t.dir().join("cache"));
    bash
}

/// The output lacks the lines which say that the machine is emulated.
#[track_caller]
pub fn sh(t: &Test, script: &str) -> Output {
    let mut output = t.run(&mut bash(t, script), b"");
    output.stderr = output.err().replace(EMULATED, "").into();
    output
}

#[track_caller]
pub fn read(t: &Test, name: &str) -> String {
    fs::read_to_string(t.dir().join(name)).unwrap()
}

/// The guest `g`. It is stopped even if the test fails.
pub struct Staying<'a>(&'a Test);

impl<'a> Staying<'a> {
    /// `start` is a script that ends in `vmpl guest start g` and options.
    #[track_caller]
    pub fn start(t: &'a Test, start: &str) -> Self {
        let guest = Self(t);
        let limit = 600 * vmpl_tests::slowdown();
        // This returns only if the guest holds none of our pipes.
        let output = t.run(
            &mut bash(t, &format!("{start} --timeout {limit} 3>&1")),
            b"",
        );
        assert_eq!(output.exits(0).err(), EMULATED);
        guest
    }

    /// `script` is for `sh` in the guest.
    #[track_caller]
    pub fn run(&self, options: &str, script: &str) -> Output {
        let script = script.replace('\'', r"'\''");
        sh(
            self.0,
            &format!("vmpl run --guest g {options} -- sh -ec '{script}'"),
        )
    }
}

impl Drop for Staying<'_> {
    fn drop(&mut self) {
        let _ = bash(self.0, "vmpl guest stop g").output();
    }
}
