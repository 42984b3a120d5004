//! A Python interpreter on either side of a share, which a test leads step by step.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use vmpl_tests::Test;

/// In seconds.
const LIMIT: &str = "900";

const INTERPRETER: &str = r#"
import errno, json, mmap, os, re, signal, sqlite3, struct, subprocess, sys, time
from fcntl import *
def rw(name): return os.open(name, os.O_RDWR | os.O_CREAT)
def read(name):
    with open(name) as file: return file.read()
def write(name, text):
    with open(name, 'w') as file: file.write(text)
def remove(*directories):
    for name in filter(os.path.exists, directories):
        for entry in os.listdir(name): os.remove(f'{name}/{entry}')
        os.rmdir(name)
def sh(script): return subprocess.getoutput(script)
def attempt(code):
    try: return eval(code, globals())
    except OSError as error: return errno.errorcode[error.errno]
    except Exception as error: return repr(error)
for line in sys.stdin:
    source = json.loads(line)
    try: code = compile(source, '', 'eval')
    except SyntaxError: code = compile(source, '', 'exec')
    print(json.dumps(str(attempt(code))), flush=True)
"#;

pub struct Peer {
    process: Child,
    answers: BufReader<ChildStdout>,
}

impl Peer {
    pub fn on_host(t: &Test) -> Self {
        Self::start(Command::new("timeout").arg(LIMIT).current_dir(t.dir()))
    }

    /// `vmpl` ends in `run` or `boot`, and its options.
    pub fn in_guest(vmpl: &mut Command) -> Self {
        Self::start(vmpl.args(["--timeout", LIMIT, "--"]))
    }

    fn start(command: &mut Command) -> Self {
        command.args(["/usr/bin/python3", "-c", INTERPRETER]);
        command.stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut process = command.stderr(Stdio::piped()).spawn().unwrap();
        let answers = BufReader::new(process.stdout.take().unwrap());
        Self { process, answers }
    }

    pub fn send(&mut self, source: &str) {
        let line = serde_json::to_string(source).unwrap();
        // If it has ended, `answer` says why.
        let _ = writeln!(self.process.stdin.as_ref().unwrap(), "{line}");
    }

    /// The value of what was sent, or the name of its errno.
    #[track_caller]
    pub fn answer(&mut self) -> String {
        let mut line = String::new();
        self.answers.read_line(&mut line).unwrap();
        match serde_json::from_str(&line) {
            Ok(answer) => answer,
            Err(_) => panic!("the peer has ended: {line} {:?}", self.finish()),
        }
    }

    #[track_caller]
    pub fn gets(&mut self, source: &str, expected: &str) {
        self.send(source);
        assert_eq!(self.answer(), expected, "{source}");
    }

    #[track_caller]
    pub fn does(&mut self, statements: &str) {
        self.gets(&format!("{statements}\npass"), "None");
    }

    /// Returns the exit status and stderr.
    pub fn finish(&mut self) -> (Option<i32>, String) {
        self.process.stdin.take();
        let errors = self.process.stderr.take().map(std::io::read_to_string);
        let status = self.process.wait().unwrap();
        (
            status.code(),
            errors.and_then(Result::ok).unwrap_or_default(),
        )
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        // An error means that it is gone.
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
