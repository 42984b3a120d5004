//! Runs one program on one side in the guest.

use std::env;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use vmpl_tests::{FAST_PATHS, Test};

use crate::cases::{Cases, REPORT};
use crate::compare::Side;
use crate::suite::Program;
use crate::worker;

/// Where the guest has the kernel's selftests.
pub const SELFTESTS: &str = "/run/selftests";
pub const NOBODY: u32 = 65534;
const USUAL_CALLS: &str = "/run/usual-calls.toml";
const ALL_CALLS: &str = "/run/all-calls.toml";
/// Holds a program, so that whatever it leaves running can be ended.
const CGROUP: &str = "/sys/fs/cgroup/compat";

/// Goes before a command that is to run on copies of its files, in an enclave's own memory.
const IN_PRIVATE_DIRECTORY: &str = r#"-- sh -c 'cp -a . /tmp/own && cd /tmp/own && exec "$@"' -"#;

pub const CLEAN_UP: Duration = Duration::from_secs(60);

/// What `cargo xtask` has prepared.
pub struct Inputs {
    /// Debian's packages, unpacked.
    pub root: PathBuf,
    /// The quick slice has none, nor has a run on a worker.
    pub selftests: Option<PathBuf>,
    pub logs: PathBuf,
    /// Turn every fast path on.
    pub fast: bool,
    pub enclave: bool,
    /// The enclaves are a worker's.
    pub worker: bool,
}

impl Inputs {
    pub fn from_env() -> Self {
        let path = |name| env::var_os(name).map(PathBuf::from);
        let required = |name| path(name).expect("run this with `cargo xtask compat`");
        Self {
            root: required("VMPL_COMPAT_ROOT"),
            selftests: path("VMPL_COMPAT_SELFTESTS"),
            logs: required("VMPL_COMPAT_LOGS"),
            fast: path("VMPL_COMPAT_FAST").is_some(),
            enclave: path("VMPL_COMPAT_ENCLAVE").is_some(),
            worker: path("VMPL_COMPAT_WORKER").is_some(),
        }
    }

    pub fn boot_options(&self) -> Vec<String> {
        let shares = [&self.root].into_iter().chain(&self.selftests);
        let shares = shares.map(|dir| format!("--share={}:static", dir.display()));
        let image = self.enclave.then(|| "--enclave".into());
        shares
            .chain(["--memory=1536M".into()])
            .chain(image)
            .collect()
    }

    /// Puts Debian's tree in the place of the host's, unless this guest has it already.
    fn set_up(&self, t: &Test) -> String {
        let root = self.root.display();
        // The mm selftests skip a third of their cases without swap.
        let extras = |dir: &Path| {
            let (selftests, driver) = (dir.display(), t.dist().with_file_name("test-files/brd.ko"));
            fs::copy(driver, t.dir().join("brd.ko")).expect("`cargo xtask build` leaves brd.ko");
            format!(
                "mount --mkdir --bind '{selftests}' {SELFTESTS}
                 insmod brd.ko rd_nr=1 rd_size=131072
                 mkswap -q /dev/ram0
                 swapon /dev/ram0"
            )
        };
        let selftests = self.selftests.as_deref().map(extras).unwrap_or_default();
        let speed = if self.fast { FAST_PATHS } else { "" };
        format!(
            r#"if [ ! -e {ALL_CALLS} ]; then
                 {selftests}
                 cp -a /etc /run/etc
                 rm -rf /run/etc/ld.so.cache /run/etc/java-* /run/etc/python*
                 for name in java-17-openjdk python3.11; do
                   [ ! -e '{root}'/etc/$name ] || cp -R '{root}'/etc/$name /run/etc
                 done
                 mount --bind /run/etc /etc
                 mount --bind '{root}/usr' /usr
                 mkdir {CGROUP}
                 printf "version = 1\n{speed}" >{USUAL_CALLS}
                 printf '[syscalls]\ndefault = "allow"\n' | cat {USUAL_CALLS} - >{ALL_CALLS}
               fi"#
        )
    }
}

/// Runs `program`, and returns its cases. The names of its logs begin with `name`.
pub fn run(t: &Test, inputs: &Inputs, name: &str, program: &Program, side: Side) -> Cases {
    let once = |name: &str, options: &str| {
        let on_worker = inputs.worker && side == Side::Confined;
        let options = if inputs.enclave && !on_worker {
            &format!("--enclave {options}")
        } else {
            options
        };
        let vmpl = match side {
            Side::Unconfined => String::new(),
            Side::Confined if on_worker => format!("vmpl run --on … {options}"),
            Side::Confined if program.all_calls => format!("vmpl run -p {ALL_CALLS} {options}"),
            Side::Confined => format!("vmpl run -p {USUAL_CALLS} {options}"),
        };
        let (status, log) = match on_worker {
            true => worker::execute(t, inputs, program, options),
            false => execute(t, inputs, program, &vmpl),
        };
        let file = inputs.logs.join(format!("{name}.{side}.log"));
        let text = format!("$ {vmpl} {}\n{log}\nstatus {status}\n", program.command);
        fs::create_dir_all(file.parent().expect("it is in a directory")).unwrap();
        fs::write(file, text).unwrap();
        program.format.parse(&log, status == 0)
    };
    // Protected code is meant to differ from Linux's, and suites read their own.
    let mut cases = once(name, "--execute-only off --");
    if program.also_by_default {
        let (options, how) = match inputs.enclave {
            true => (IN_PRIVATE_DIRECTORY, "in the private /tmp"),
            false => ("--", "with the default execute_only"),
        };
        let again = match side {
            Side::Unconfined => cases.clone(),
            Side::Confined => once(&format!("{name}.default"), options),
        };
        let rename = |(case, passed)| (format!("{case}, {how}"), passed);
        cases.extend(again.into_iter().map(rename));
    }
    cases
}

/// The status of `program` with `vmpl` before it, and what it printed.
fn execute(t: &Test, inputs: &Inputs, program: &Program, vmpl: &str) -> (u8, String) {
    let mut copies = String::new();
    for (name, text) in &program.files {
        copies += &format!("cp '{}' .\n", t.write(name, text).display());
    }
    let (set_up, prepare, command) = (inputs.set_up(t), &program.prepare, &program.command);
    let user = match program.as_nobody {
        true => format!("setpriv --reuid={NOBODY} --regid={NOBODY} --clear-groups"),
        false => String::new(),
    };
    let seconds = program.limit.as_secs();
    // The log is a file, because what the program leaves running would hold a pipe open.
    let script = format!(
        r#"set -e
           {set_up}
           rm -rf /tmp/work
           mkdir -m 777 /tmp/work
           cd /tmp/work
           echo 0 >/proc/sys/vm/nr_hugepages
           {copies}{prepare}
           status=0
           (echo 0 >{CGROUP}/cgroup.procs
            exec timeout -v -s KILL {seconds} {user} {vmpl} {command}) </dev/null >/run/log 2>&1 || status=$?
           echo 1 >{CGROUP}/cgroup.kill
           until read -r _ populated <{CGROUP}/cgroup.events && [ $populated = 0 ]; do sleep 0.1; done
           echo $status
           cat /run/log
           [ ! -e {REPORT} ] || cat {REPORT}"#
    );
    let printed = t
        .guest()
        .start_with(script, b"", program.limit + CLEAN_UP)
        .wait()
        .expect_success();
    let (status, log) = printed.split_once('\n').expect("the status comes first");
    (status.parse().expect("it is a number"), log.into())
}
