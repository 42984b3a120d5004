//! A helper in the supervisor's process group, which sees two things that the supervisor cannot.
//!
//! A signal does not say whether it was sent to a process or to its group. If the witness has it
//! too, it went to the group, and forwarding it would give the program a second one.
//!
//! And while the supervisor is stopped, it cannot notice that the program alone was continued.

use std::fs;
use std::io::{self, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rustix::process::{Pid, WaitOptions, getpid, waitpid};
use vmpl_process::signals;

// Any other request is the number of a signal to look for.
const WATCH: u8 = 0xfe;
const REST: u8 = 0xff;

const WATCH_INTERVAL: Duration = Duration::from_millis(100);
/// A witness that someone has stopped must not hold up the supervisor.
const PATIENCE: Duration = Duration::from_secs(2);

pub struct Witness {
    pub pid: Pid,
    socket: UnixStream,
}

impl Witness {
    /// Signals must be blocked. The child drops `owned` and the parent gets it back: a second
    /// holder would keep the sandbox alive.
    pub fn start<T>(program: Pid, owned: T) -> io::Result<(Self, T)> {
        let (socket, theirs) = UnixStream::pair()?;
        socket.set_read_timeout(Some(PATIENCE))?;
        let supervisor = getpid();
        let Some(pid) = vmpl_process::fork()? else {
            drop((socket, owned));
            // Not "vmpl", or a signal to all of that name would pass for one to the group.
            let _ = rustix::thread::set_name(c"signal-witness");
            // It ends with an error when the supervisor's end of the socket closes.
            let _ = serve(theirs, supervisor, program);
            vmpl_process::exit_child(0);
        };
        Ok((Self { pid, socket }, owned))
    }

    /// Whether the `signal` that the supervisor has just taken went to the whole group. Linux
    /// signals the newest member first, so the witness has it by now.
    pub fn saw(&self, signal: i32) -> bool {
        let mut answer = [0];
        let asked = self.send(signal.cast_unsigned() as u8);
        if asked
            .and_then(|()| (&self.socket).read_exact(&mut answer))
            .is_err()
        {
            // A late answer would be taken for that of the next question.
            let _ = self.socket.shutdown(Shutdown::Both);
        }
        answer == [1]
    }

    /// Stops the supervisor with `signal`, until it or the program is continued or the deadline comes.
    pub fn stop_supervisor(&self, signal: i32) {
        let _ = self.send(WATCH);
        signals::suffer(signal);
        let _ = self.send(REST);
    }

    fn send(&self, request: u8) -> io::Result<()> {
        (&self.socket).write_all(&[request])
    }
}

impl Drop for Witness {
    fn drop(&mut self) {
        signals::send(self.pid.as_raw_pid(), libc::SIGKILL);
        let _ = waitpid(Some(self.pid), WaitOptions::empty());
    }
}

fn serve(mut socket: UnixStream, supervisor: Pid, program: Pid) -> io::Result<()> {
    loop {
        let mut request = [0];
        match socket.read_exact(&mut request).map(|()| request) {
            Ok([WATCH]) => socket.set_read_timeout(Some(WATCH_INTERVAL))?,
            Ok([REST]) => socket.set_read_timeout(None)?,
            Ok([signal]) => socket.write_all(&[signals::take_pending(signal.into()).into()])?,
            Err(error) if error.kind() != ErrorKind::WouldBlock => return Err(error),
            Err(_) if is_stopped(program) => {}
            Err(_) => signals::send(supervisor.as_raw_pid(), libc::SIGCONT),
        }
    }
}

fn is_stopped(pid: Pid) -> bool {
    let stat = fs::read(format!("/proc/{}/stat", pid.as_raw_pid())).unwrap_or_default();
    // The state follows the name, in which the program can put anything.
    let after_name = stat.rsplit(|&byte| byte == b')').next();
    matches!(after_name, Some([b' ', b'T' | b't', ..]))
}
