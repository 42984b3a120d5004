//! CPython's tests of its interface to the operating system.

use crate::cases::{Format, REPORT};
use crate::suite::{Program, Suite};

/// Runs a module, less the tests whose names contain a further argument, and reports each test as
/// it ends. CPython's own runner reports only at the end, so a crash would lose every result.
const DRIVER: &str = r#"
import sys, unittest
from test import support

def flatten(suite):
    for test in suite:
        yield from flatten(test) if isinstance(test, unittest.TestSuite) else [test]

class Result(unittest.TextTestResult):
    passed = None
    def addSuccess(self, test):
        super().addSuccess(test)
        self.passed = test
    def stopTest(self, test):
        super().stopTest(test)
        print("ok" if self.passed is test else "not ok", test.id().removeprefix(module + "."), file=report)

_, path, module, *left_out = sys.argv
report = open(path, "w", buffering=1)
support.use_resources, support.verbose = [], 0
tests = flatten(unittest.defaultTestLoader.loadTestsFromName(module))
suite = unittest.TestSuite(t for t in tests if not any(word in t.id() for word in left_out))
sys.exit(not unittest.TextTestRunner(resultclass=Result).run(suite).wasSuccessful())
"#;

const QUICK: &str = "epoll fcntl mmap resource thread";
const REST: &str = "asyncore ctypes eintr errno faulthandler file file_eintr filecmp fileio fork1 \
    genericpath glob grp openpty os pathlib pipes poll popen posix posixpath pty pwd select \
    selectors shutil signal socket stat subprocess tempfile threadedtempfile threading \
    threading_local threadsignals time unicode_file wait3 wait4";

/// They call `sethostname`, `clock_settime` and the like, which the built-in policy denies.
const ADMINISTRATIVE: &[&str] = &["socket", "time"];

/// For the time that they take, on either side.
const LEFT_OUT: &[(&str, &str)] = &[
    // It repeats ProcessTestCase with select for poll.
    ("subprocess", "ProcessTestCaseNoPoll"),
    // It passes by sleeping for 30 seconds.
    ("signal", "test_siginterrupt_off"),
];

pub fn suite() -> Suite {
    let quick = QUICK.split(' ').map(|module| program(module, true));
    let rest = REST.split(' ').map(|module| program(module, false));
    Suite {
        name: "cpython",
        title: "CPython 3.11",
        floor: 2600,
        quick_floor: 90,
        least_percent: 95,
        programs: quick.chain(rest).collect(),
    }
}

fn program(module: &str, quick: bool) -> Program {
    let mut command = format!("python3 driver.py {REPORT} test.test_{module}");
    for (_, word) in LEFT_OUT.iter().filter(|(name, _)| *name == module) {
        command += &format!(" {word}");
    }
    Program {
        files: vec![("driver.py", DRIVER)],
        all_calls: ADMINISTRATIVE.contains(&module),
        quick,
        ..Program::new(format!("test_{module}"), command, Format::Lines)
    }
}
