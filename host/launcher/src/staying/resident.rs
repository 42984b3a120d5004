//! A sandbox that only sleeps, and so halves the time that every other takes to start.
//!
//! Protected code runs from private copies of its pages, which go with their last user. Without a
//! resident, each run would have those of the loader and libc made, and translated, anew.

use std::io;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use vmpl_wire::channels::Target;
use vmpl_wire::plan::{Confinement, Outputs, Plan, Sandbox, Stdio};
use vmpl_wire::{Sender, ToGuest};

use crate::boot::Setting;
use crate::channels::{Opener, Slots};

/// It lasts as long as the socket that is returned. If it fails, the other runs are only slower.
pub fn start(setting: &Setting, opener: &Opener) -> io::Result<Option<UnixStream>> {
    // No program of an image's may run unasked.
    if setting.image.is_some() {
        return Ok(None);
    }
    let outputs = Outputs {
        log: None,
        report: None,
        trace: None,
        learned: None,
        missed: None,
    };
    let plan = Plan {
        command: vec!["/bin/sleep".into(), "infinity".into()],
        confinement: Some(Confinement {
            sandbox: Sandbox::default(),
            policy: None,
            outputs,
            protected: Vec::new(),
            own_files: Vec::new(),
            work_tree: None,
            notice: None,
        }),
        environment: Vec::new(),
        directory: "/".into(),
        needs_cgroup: setting.needs_cgroup,
        umask: 0o77,
        stdio: Stdio {
            on_terminal: [false; 3],
            merged: true,
            terminal: None,
        },
        unreadable_stdin: None,
        changes: None,
        now: Duration::ZERO,
    };
    let (ours, theirs) = UnixStream::pair()?;
    Sender::new(ours.try_clone()?).send(&ToGuest::Plan(Box::new(plan)))?;
    opener.open(Target::Run, theirs, Slots::new(1).take());
    Ok(Some(ours))
}
