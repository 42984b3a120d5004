//! Joins the tests to `libtest-mimic`.

use std::env;
use std::fs;
use std::io;
use std::panic::{self, AssertUnwindSafe};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::OnceLock;
use std::time::Instant;

use libtest_mimic::{Arguments, Trial};

use crate::cores;
use crate::test::{Test, idle_guests};
use crate::worker::idle_workers;

static PLACES: OnceLock<Places> = OnceLock::new();

pub(crate) struct Places {
    pub dist: PathBuf,
    /// This run's own directory, and every guest's working directory.
    pub scratch: PathBuf,
    /// More options of `vmpl boot` for the shared guest.
    pub shared_options: Vec<String>,
}

impl Places {
    fn create(agent: &Path, shared_options: Vec<String>) -> io::Result<Self> {
        let target = agent
            .ancestors()
            .nth(2)
            .expect("the agent is in target/PROFILE");
        let runs = target.canonicalize()?.join("guest-tests");
        fs::create_dir_all(&runs)?;
        let scratch = tempfile::Builder::new()
            .prefix("run-")
            .tempdir_in(runs)?
            .keep();
        let places = Self {
            dist: env::var_os("VMPL_TEST_DIST").map_or_else(|| target.join("dist"), PathBuf::from),
            scratch,
            shared_options,
        };
        fs::copy(agent, places.agent())?;
        Ok(places)
    }

    pub fn vmpl(&self) -> PathBuf {
        self.dist.join("bin/vmpl")
    }

    pub fn chip(&self) -> PathBuf {
        self.scratch.join("chip")
    }

    pub fn agent(&self) -> PathBuf {
        self.scratch.join("agent")
    }
}

/// Makes a trial of a test. [`trials!`](crate::trials) does so for plain functions.
pub fn trial(name: impl Into<String>, body: impl FnOnce(&Test) + Send + 'static) -> Trial {
    let name = name.into();
    Trial::test(name.clone(), move || {
        let test = Test::new(PLACES.get().expect("trials run under `main`"), &name);
        let start = Instant::now();
        let panicked = panic::catch_unwind(AssertUnwindSafe(|| body(&test))).err();
        let message = panicked.map(|payload| match payload.downcast::<String>() {
            Ok(text) => *text,
            Err(other) => other
                .downcast_ref::<&str>()
                .unwrap_or(&"panicked")
                .to_string(),
        });
        let outcome = test.finish(Vec::from_iter(message));
        eprint!("{name}: {:.1} s ", start.elapsed().as_secs_f64());
        Ok(outcome?)
    })
}

/// Runs the trials that the command line selects. `agent` is the built `vmpl-test-agent`.
pub fn main(agent: &str, trials: Vec<Trial>) -> ExitCode {
    // The others take the cores of tests that only wait.
    run(agent, Vec::new(), trials, 2 * *cores::COUNT)
}

/// As [`main`], but one at a time, and with more options of `vmpl boot` for the shared guest.
pub fn main_with(agent: &str, options: Vec<String>, trials: Vec<Trial>) -> ExitCode {
    run(agent, options, trials, 1)
}

fn run(agent: &str, options: Vec<String>, trials: Vec<Trial>, at_once: usize) -> ExitCode {
    heed_signals();
    let mut arguments = Arguments::from_args();
    arguments.test_threads.get_or_insert(at_once);
    let places = PLACES
        .get_or_init(|| Places::create(Path::new(agent), options).expect("scratch directory"));
    // The report of a failed trial has the message, but not the place.
    panic::set_hook(Box::new(|info| {
        if let Some(location) = info.location() {
            eprint!("at {location}: ");
        }
    }));

    let conclusion = libtest_mimic::run(&arguments, trials);
    idle_guests().clear();
    idle_workers().clear();
    if conclusion.has_failed() {
        eprintln!("The files of this run are in {}", places.scratch.display());
    } else if let Err(error) = fs::remove_dir_all(&places.scratch) {
        eprintln!("cannot remove {}: {error}", places.scratch.display());
    }
    conclusion.exit_code()
}

/// A background job starts with some signals ignored. `vmpl` would inherit that, and honour it.
#[expect(unsafe_code, reason = "there is no safe way to set a signal's action")]
fn heed_signals() {
    use libc::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGTTIN, SIGTTOU};
    for signal in [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGTTIN, SIGTTOU] {
        // SAFETY: the default action runs none of our code.
        unsafe { libc::signal(signal, libc::SIG_DFL) };
    }
}
