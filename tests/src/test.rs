//! What a test is given.

use std::cell::{OnceCell, RefCell};
use std::ffi::OsStr;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::rc::Rc;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use crate::cores::{self, Cores};
use crate::extent::stretched;
use crate::guest::Guest;
use crate::machine::Machine;
use crate::process::{self, Output};
use crate::runner::Places;
use crate::worker::{Worker, idle_workers};

const HOST_LIMIT: Duration = Duration::from_secs(240);
const WAIT_LIMIT: Duration = Duration::from_secs(60);

/// A failure to boot is kept, so that it is waited for only once.
type Idle = (Vec<String>, Result<Machine, String>);

/// The shared guests that no test is using, each with its options. The counters belong to a whole
/// guest, so each serves one test at a time.
pub(crate) fn idle_guests() -> MutexGuard<'static, Vec<Idle>> {
    static IDLE: Mutex<Vec<Idle>> = Mutex::new(Vec::new());
    IDLE.lock().expect("nothing panics under this lock")
}

/// How to link a C test program.
#[derive(Clone, Copy, Debug)]
pub enum Link {
    Dynamic,
    Static,
    /// Dynamically, against the dist's `vmpl.h` and `libvmpl.so`.
    Libvmpl,
}

/// One test's directory and guests.
pub struct Test {
    places: &'static Places,
    dir: PathBuf,
    shared: OnceCell<Guest>,
    unusual: OnceCell<Guest>,
    private: RefCell<Vec<Rc<Guest>>>,
    worker: OnceCell<Worker>,
    /// Files of which the guest may remember an earlier size and contents, for a second.
    rewritten: RefCell<Vec<PathBuf>>,
    cores: RefCell<Option<Cores>>,
}

impl Test {
    pub(crate) fn new(places: &'static Places, name: &str) -> Self {
        let dir = places
            .scratch
            .join(name.replace(|c: char| !c.is_alphanumeric() && c != '_', "-"));
        fs::create_dir(&dir).expect("test names are unique");
        Self {
            places,
            dir,
            shared: OnceCell::new(),
            unusual: OnceCell::new(),
            private: RefCell::default(),
            worker: OnceCell::new(),
            rewritten: RefCell::default(),
            cores: RefCell::new(Some(Cores::take(1))),
        }
    }

    /// Runs `body` while no other test runs, so that the host has a core for each of two vCPUs.
    pub fn alone<T>(&self, body: impl FnOnce() -> T) -> T {
        self.with_cores(*cores::COUNT, body)
    }

    /// Runs `body`, which only waits for time to pass, and lets another test work meanwhile.
    pub fn idly<T>(&self, body: impl FnOnce() -> T) -> T {
        self.with_cores(0, body)
    }

    fn with_cores<T>(&self, count: usize, body: impl FnOnce() -> T) -> T {
        self.cores.take();
        let cores = (count > 0).then(|| Cores::take(count));
        let result = body();
        drop(cores);
        self.cores.replace(Some(Cores::take(1)));
        result
    }

    /// A fresh directory with the same path on the host and in the guest. Commands start in it.
    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// `target/dist`. The guest does not see it, but has `vmpl` and `libvmpl.so` on its paths.
    pub fn dist(&self) -> &Path {
        &self.places.dist
    }

    /// A file that `cargo xtask build` makes for the tests alone.
    pub fn test_file(&self, name: &str) -> PathBuf {
        self.dist().with_file_name("test-files").join(name)
    }

    /// Where the emulator keeps the certificates of this run's guests, once one has asked for a report.
    pub fn chip(&self) -> PathBuf {
        self.places.chip()
    }

    /// Writes a file in the test's directory.
    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
        let path = self.dir.join(name);
        if path.exists() {
            self.rewritten.borrow_mut().push(path.clone());
        }
        fs::write(&path, contents).unwrap_or_else(|e| panic!("{}: {e}", path.display()));
        path
    }

    /// Writes an executable file in the test's directory.
    pub fn write_script(&self, name: &str, contents: &str) -> PathBuf {
        let path = self.write(name, contents);
        fs::set_permissions(&path, fs::Permissions::from_mode(0o755)).expect("the file is ours");
        path
    }

    /// The shared guest. Leave it as you found it, or use [`Test::boot`].
    pub fn guest(&self) -> &Guest {
        self.shared.get_or_init(|| {
            let options = self.places.shared_options.iter().map(String::as_str);
            self.take_guest(&Vec::from_iter(options))
        })
    }

    /// A guest that is shared among the tests that ask for these options of `vmpl boot`.
    pub fn guest_with(&self, options: &[&str]) -> &Guest {
        let guest = self.unusual.get_or_init(|| self.take_guest(options));
        assert_eq!(guest.machine.borrow().options, options, "one kind per test");
        guest
    }

    fn take_guest(&self, options: &[&str]) -> Guest {
        let mut idle = idle_guests();
        let found = idle.iter().rposition(|(its, _)| its == options);
        let found = found.map(|index| idle.remove(index).1);
        drop(idle);
        match found.unwrap_or_else(|| Machine::boot(self.places, options)) {
            Ok(machine) => Guest::new(machine, self.dir.clone()),
            Err(why) => {
                let options = Vec::from_iter(options.iter().map(ToString::to_string));
                idle_guests().push((options, Err(why.clone())));
                panic!("{why}");
            }
        }
    }

    /// A shared worker, at no added delay. It goes on to the next test only if this one passes.
    pub fn worker(&self) -> &Worker {
        self.worker.get_or_init(|| {
            let idle = idle_workers().pop();
            idle.unwrap_or_else(|| Worker::start(self, self.places))
        })
    }

    /// Runs a script in the shared guest.
    #[track_caller]
    pub fn sh(&self, script: impl AsRef<str>) -> Output {
        let refresh = |path| format!("stat --cached=never {path:?} >/dev/null; ");
        let refresh = String::from_iter(self.rewritten.take().iter().map(refresh));
        self.guest().sh(refresh + script.as_ref())
    }

    /// Boots a guest for this test alone, with more options for `vmpl boot`.
    #[track_caller]
    pub fn boot(&self, options: &[&str]) -> Rc<Guest> {
        let machine = Machine::boot(self.places, options).unwrap_or_else(|why| panic!("{why}"));
        let guest = Rc::new(Guest::new(machine, self.dir.clone()));
        self.private.borrow_mut().push(Rc::clone(&guest));
        guest
    }

    /// Runs the dist's `vmpl` on the host.
    #[track_caller]
    pub fn vmpl(&self, args: impl IntoIterator<Item: AsRef<OsStr>>) -> Output {
        self.run(self.vmpl_command().args(args), b"")
    }

    /// The dist's `vmpl`, set to start in the test's directory and with the system's programs.
    pub fn vmpl_command(&self) -> Command {
        let mut command = Command::new(self.places.vmpl());
        command
            .current_dir(&self.dir)
            .env("PATH", crate::SYSTEM_PATH);
        command
    }

    /// Runs a command on the host under a time limit.
    #[track_caller]
    pub fn run(&self, command: &mut Command, input: &[u8]) -> Output {
        match process::run(command, input, stretched(HOST_LIMIT)) {
            Ok(outcome) => outcome.in_time(format_args!("{command:?}")),
            Err(error) => panic!("cannot run {command:?}: {error}"),
        }
    }

    /// Puts `tests/programs/NAME.c`, compiled, at `NAME` in the test's directory.
    #[track_caller]
    pub fn compile(&self, name: &str, link: Link) -> PathBuf {
        static COMPILING: Mutex<()> = Mutex::new(());
        let built = self.places.scratch.join(format!("{name}.{link:?}"));
        let turn = COMPILING.lock().unwrap_or_else(PoisonError::into_inner);
        if !built.exists() {
            self.gcc(name, link, &built);
        }
        drop(turn);
        // A process of its own: a child forked while we had the copy open could not let it run.
        let program = self.dir.join(name);
        let mut cp = Command::new("cp");
        cp.arg("--remove-destination").arg(built).arg(&program);
        self.run(&mut cp, b"").expect_success();
        program
    }

    #[track_caller]
    fn gcc(&self, name: &str, link: Link, program: &Path) {
        let mut gcc = Command::new("gcc");
        gcc.args(["-O2", "-Wall", "-Wextra", "-Werror", "-pthread", "-o"])
            .arg(program)
            .arg(format!("{}/programs/{name}.c", env!("CARGO_MANIFEST_DIR")));
        match link {
            Link::Dynamic => &mut gcc,
            Link::Static => gcc.arg("-static"),
            Link::Libvmpl => gcc
                .arg("-I")
                .arg(self.dist().join("include"))
                .arg("-L")
                .arg(self.dist().join("lib"))
                .arg("-lvmpl"),
        };
        self.run(&mut gcc, b"").expect_success();
    }

    /// Checks every guest that the test used, and hands on the shared ones that are still sound.
    pub(crate) fn finish(self, mut problems: Vec<String>) -> Result<(), String> {
        let private = self.private.into_inner();
        let shared = [self.shared, self.unusual].map(OnceCell::into_inner);
        let guests = || {
            private
                .iter()
                .map(Rc::as_ref)
                .chain(shared.iter().flatten())
        };
        problems.extend(guests().filter_map(|guest| guest.machine.borrow_mut().check().err()));
        if !problems.is_empty() {
            problems.extend(guests().map(|guest| guest.machine.borrow().last_words()));
        }
        match self.worker.into_inner() {
            Some(worker) if !problems.is_empty() => problems.push(worker.last_words()),
            Some(worker) if worker.is_running() => {
                worker.network.line.set_round_trip(Duration::ZERO);
                idle_workers().push(worker);
            }
            _ => {}
        }
        for guest in shared.into_iter().flatten() {
            let machine = guest.machine.into_inner();
            if machine.reusable() {
                idle_guests().push((machine.options.clone(), Ok(machine)));
            }
        }
        if problems.is_empty() {
            Ok(())
        } else {
            Err(problems.join("\n"))
        }
    }
}

/// Polls `condition` until it holds. `what` completes the sentence "waited until …".
#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let (start, limit) = (Instant::now(), stretched(WAIT_LIMIT));
    while !condition() {
        assert!(
            start.elapsed() < limit,
            "waited {limit:?} in vain until {what}"
        );
        thread::sleep(Duration::from_millis(10));
    }
}
