use std::fs::{self, File};
use std::io::ErrorKind::PermissionDenied;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Command;

use rustix::process::{getppid, test_kill_process};
use vmpl_outside::Rules;

use super::*;

fn view(top: &Path) -> View {
    let root = |(name, access)| {
        fs::create_dir(top.join(name)).unwrap();
        fs::write(top.join(name).join("file"), "").unwrap();
        Root {
            path: Path::new("/").join(name),
            source: top.join(name),
            access,
        }
    };
    let roots = [
        ("ro", Access::ReadOnly),
        ("rw", Access::ReadWrite),
        ("other", Access::ReadWrite),
    ];
    View {
        roots: roots.map(root).into(),
        ..View::default()
    }
}

/// It binds only the thread that asks.
fn confined(view: &View, stream: &File, attempts: impl FnOnce() + Send) {
    let thread = || {
        Confinement::plan(view, [stream.as_fd()].into_iter()).enter();
        attempts();
    };
    std::thread::scope(|scope| scope.spawn(thread).join()).unwrap();
}

#[test]
fn the_server_reaches_only_its_roots_and_its_streams() {
    let guard = tempfile::tempdir().unwrap();
    let at = |name: &str| guard.path().join(name);
    let view = view(guard.path());
    for name in ["stdin", "secret"] {
        fs::write(at(name), "").unwrap();
    }
    let stdin = File::open(at("stdin")).unwrap();
    let again = format!("/proc/thread-self/fd/{}", stdin.as_raw_fd());
    let supervisors = format!("/proc/{}/environ", getppid().unwrap().as_raw_pid());
    confined(&view, &stdin, || {
        fs::write(at("rw/new"), "").unwrap();
        rustix::fs::renameat(
            rustix::fs::CWD,
            at("rw/new"),
            rustix::fs::CWD,
            at("other/new"),
        )
        .unwrap();
        fs::read(at("ro/file")).unwrap();
        fs::read(&again).unwrap();
        for refused in [
            fs::write(at("ro/file"), ""),
            fs::write(at("new"), ""),
            fs::write(&again, ""),
            fs::read(at("secret")).map(drop),
            fs::read(supervisors).map(drop),
        ] {
            assert_eq!(refused.unwrap_err().kind(), PermissionDenied);
        }
    });
}

#[test]
fn a_root_in_which_the_policy_lets_nothing_be_written_is_read_only() {
    let guard = tempfile::tempdir().unwrap();
    let mut view = view(guard.path());
    let grant = Grant {
        path: "/rw/out*".into(),
        made_from: Some(4),
        write: true,
        execute: false,
    };
    view.rules.push(Rules {
        files: Some(vec![grant]),
        ..Rules::default()
    });
    confined(&view, &File::open("/dev/null").unwrap(), || {
        fs::write(guard.path().join("rw/out"), "").unwrap();
        fs::write(guard.path().join("other/file"), "").unwrap_err();
    });
}

#[test]
fn the_server_starts_nothing_and_signals_nobody() {
    let (mut child, null) = (
        Command::new("sleep").arg("60").spawn().unwrap(),
        File::open("/dev/null").unwrap(),
    );
    let pid = rustix::process::Pid::from_child(&child);
    confined(&View::default(), &null, || {
        test_kill_process(pid).unwrap_err();
        Command::new("/bin/true").status().unwrap_err();
        UnixStream::pair().unwrap_err();
        std::os::unix::net::UnixDatagram::unbound().unwrap_err();
        // Linux itself would say that it is no terminal.
        assert_eq!(
            rustix::termios::ioctl_tiocexcl(&null),
            Err(rustix::io::Errno::PERM)
        );
        std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    });
    child.kill().and_then(|()| child.wait()).unwrap();
}
