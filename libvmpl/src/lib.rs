//! `libvmpl.so`: the C interface, which `include/vmpl.h` documents, and the `LD_PRELOAD` entry.
//!
//! Policies are read by the supervisor, so that no parser is loaded into the program.

#![expect(unsafe_code, reason = "this is a C library, and runs before main")]

mod location;
mod preload;
mod spawn;
mod time_limit;

use std::ffi::{CStr, OsStr, OsString, c_char, c_int, c_uint};
use std::os::unix::ffi::OsStrExt;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;
use std::{env, fs, mem, thread};

use nix::errno::Errno;
use nix::sched::{CloneFlags, unshare};
use vmpl_abi::device::ENTER_SHARED_MEMORY;
use vmpl_device::Device;
use vmpl_error::Error;
use vmpl_handoff::library::{Handover, Supervise};

const VMPL_ENTER_SHARED_MEMORY: c_uint = 1;

/// The sandbox that the last `vmpl_init` made.
static PREPARED: Mutex<Option<Handover>> = Mutex::new(None);

enum Failure {
    Ours(Error),
    /// The supervisor has given the reason on stderr.
    Reported {
        errno: c_int,
    },
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Ours(error)
    }
}

/// # Safety
///
/// `policy_path` is null or a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vmpl_init(policy_path: *const c_char) -> c_int {
    // SAFETY: the caller's promise.
    let path = (!policy_path.is_null()).then(|| unsafe { CStr::from_ptr(policy_path) });
    match init(path.map(|path| OsStr::from_bytes(path.to_bytes()).into())) {
        Ok(()) => 0,
        Err(Failure::Ours(Error { errno, .. }) | Failure::Reported { errno }) => -errno,
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn vmpl_enter_user() -> c_int {
    enter(0).map_or_else(|error| -error.errno, |()| 0)
}

#[unsafe(no_mangle)]
pub extern "C" fn vmpl_enter_user_flags(flags: c_uint) -> c_int {
    let flags = match flags {
        0 => 0,
        VMPL_ENTER_SHARED_MEMORY => ENTER_SHARED_MEMORY,
        _ => return -libc::EINVAL,
    };
    enter(flags).map_or_else(|error| -error.errno, |()| 0)
}

fn init(policy: Option<OsString>) -> Result<(), Failure> {
    let prepare = |value| *PREPARED.lock().unwrap_or_else(PoisonError::into_inner) = value;
    prepare(None);
    // A confined caller learns so here, before it makes calls that its policy may punish.
    Device::open()?;
    let output = |name| variable(name).filter(|path| !path.is_empty());
    let answer = spawn::supervisor(Supervise {
        policy: policy.or_else(|| variable("VMPL_POLICY")),
        log: output("VMPL_LOG"),
        report: output("VMPL_REPORT"),
    })?;
    let handover = answer.map_err(|errno| Failure::Reported { errno })?;
    prepare(Some(handover));
    Ok(())
}

fn variable(name: &str) -> Option<OsString> {
    // SAFETY: getauxval has no preconditions.
    let set_id = unsafe { libc::getauxval(libc::AT_SECURE) } != 0;
    env::var_os(name).filter(|_| !set_id)
}

/// Entry begins with a step that cannot be undone, so what the module would refuse is tested first.
fn enter(flags: u32) -> Result<(), Error> {
    let device = Device::open()?;
    let prepared = PREPARED
        .lock()
        .unwrap_or_else(PoisonError::into_inner)
        .clone();
    let handover = prepared.ok_or_else(|| Error::new(libc::ESRCH, "no sandbox is prepared"))?;
    if flags & ENTER_SHARED_MEMORY == 0 {
        check_alone()?;
    } else if handover.execute_only {
        let message = "unconfined threads cannot run execute-only code";
        return Err(Error::new(libc::EINVAL, message));
    }
    if handover.restrictions.refuse_jit {
        check_no_writable_code()?;
    }
    if let Some(supervisor) = handover.timekeeper {
        time_limit::obey(supervisor);
    }
    if let Err(error) = vmpl_confine::enter(&device, handover.ticket, flags, &handover.restrictions)
    {
        time_limit::ignore();
        return Err(error);
    }
    // The policy is not for our own calls, and freeing memory may make one.
    if !handover.may_close {
        // The descriptor is of no use to a confined task.
        mem::forget(device);
    }
    mem::forget(handover);
    Ok(())
}

fn check_alone() -> Result<(), Error> {
    // `pthread_join` returns a moment before Linux has let go of the thread.
    for wait_ms in [0, 1, 4, 15, 30, 50] {
        thread::sleep(Duration::from_millis(wait_ms));
        // This changes nothing: Linux only tests whether anyone shares the address space. If
        // something else refuses the call, the module decides alone.
        if unshare(CloneFlags::CLONE_VM) != Err(Errno::EINVAL) {
            return Ok(());
        }
    }
    let message = "cannot enter the sandbox: another thread is already running";
    Err(Error::new(libc::EBUSY, message))
}

/// `jit = false` judges only what is mapped later.
fn check_no_writable_code() -> Result<(), Error> {
    let refuse = |reason| {
        Error::new(
            libc::EOPNOTSUPP,
            format!("the policy has jit = false, and {reason}"),
        )
    };
    let maps = fs::read("/proc/thread-self/maps");
    let maps = maps.map_err(|error| refuse(format!("/proc cannot be read: {error}")))?;
    let lines = maps.split(|&byte| byte == b'\n');
    let mut modes = lines.filter_map(|line| line.split(|&byte| byte == b' ').nth(1));
    if modes.any(|mode| matches!(mode, [_, b'w', b'x', _])) {
        return Err(refuse(
            "this process has writable code, such as an executable stack".into(),
        ));
    }
    Ok(())
}
