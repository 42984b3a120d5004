//! Linux's own record of calls to a function of the module: the proof that a path ran.

use vmpl_tests::Test;

const TRACING: &str = "/sys/kernel/tracing";

/// A kprobe in the shared guest. It goes when it is dropped.
pub struct Kprobe<'a> {
    t: &'a Test,
    function: &'a str,
}

impl<'a> Kprobe<'a> {
    /// `fields` say what to record, as in `Documentation/trace/kprobetrace.rst`.
    pub fn at(t: &'a Test, function: &'a str, fields: &str) -> Self {
        let probe = Self { t, function };
        probe.sh(&format!(
            "echo 'p:{function} vmpl:{function} {fields}' >>kprobe_events
            echo 1 >events/kprobes/{function}/enable"
        ));
        probe
    }

    /// Records only the hits whose fields meet `condition`. All are still counted.
    pub fn only(self, condition: &str) -> Self {
        let function = self.function;
        self.sh(&format!(
            "echo '{condition}' >events/kprobes/{function}/filter"
        ));
        self
    }

    /// A line for each hit since the last call. The hits of other probes are lost.
    pub fn take(&self) -> Vec<String> {
        let lines = self.sh(&format!(
            "grep -F ' {}: ' trace || :; echo >trace",
            self.function
        ));
        lines.lines().map(str::to_owned).collect()
    }

    /// How often it has been hit.
    pub fn count(&self) -> u64 {
        let line = self.sh(&format!("grep -w {} kprobe_profile", self.function));
        line.split_whitespace().nth(1).unwrap().parse().unwrap()
    }

    fn sh(&self, script: &str) -> String {
        let mount = format!("[ -e {TRACING}/trace ] || mount -t tracefs none {TRACING}");
        let script = format!("set -e; {mount}; cd {TRACING}\n{script}");
        self.t.sh(script).expect_success()
    }
}

impl Drop for Kprobe<'_> {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            let function = self.function;
            self.sh(&format!(
                "echo 0 >events/kprobes/{function}/enable; echo -:{function} >>kprobe_events"
            ));
        }
    }
}
