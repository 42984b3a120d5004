//! The user-space side of `/dev/vmpl`: the module's ioctls, with their errors put into words.
//!
//! [`vmpl_abi::device`] defines them. The supervisor holds a [`Sandbox`], and a task enters with a ticket.

mod enclave;

use std::ffi::CStr;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::Duration;

use vmpl_abi::LowerLevel;
use vmpl_abi::device::{
    Answer, CREATE_EXECUTE_ONLY, CREATE_HOTCALLS, CREATE_INSPECT, CREATE_TRACE, Create, Enter,
    Event, Failures, IOC_ADD_PROBE, IOC_ANSWER, IOC_CREATE, IOC_END, IOC_ENTER, IOC_RELEASE,
    IOC_STATUS, IOC_TAKE_QUERY, IOC_WATCH, MODULE_ERROR, NO_FD, PATH, Probe, Query, Status, Ticket,
};
use vmpl_abi::rules::{IOC_ADD_PEER_RULE, IOC_ADD_RULE, IOC_RESTRICT, PeerRule, Restrict, Rule};
use vmpl_error::Error;
use zerocopy::{FromBytes, FromZeros, IntoBytes};

pub use enclave::{Enclave, NewEnclave};

/// Whether this is an SEV-SNP guest, real or emulated.
///
/// `/proc/cpuinfo` cannot tell: Linux shows `sev_snp` on hosts only.
pub fn in_snp_guest() -> bool {
    use std::arch::x86_64::__cpuid;

    let exists = |path| Path::new(path).exists();
    let signs = [
        PATH,
        "/sys/devices/system/cpu/sev",
        "/sys/devices/platform/sev-guest",
    ];
    if signs.into_iter().any(exists) {
        return true;
    }
    // CPUID is the last resort, since a plain VM may be shown its host's bits.
    let (hypervisor, snp) = (1 << 31, 1 << 4);
    !exists("/sys/devices/system/cpu")
        && __cpuid(1).ecx & hypervisor != 0
        && __cpuid(0x8000_0000).eax >= 0x8000_001f
        && __cpuid(0x8000_001f).eax & snp != 0
}

/// What kind of sandbox to make. [`vmpl_abi::device`] explains each flag.
#[derive(Clone, Copy, Default)]
pub struct Settings {
    /// With none, the module takes the one that has fewer sandboxes.
    pub level: Option<LowerLevel>,
    pub execute_only: bool,
    pub inspect: bool,
    pub trace: bool,
    pub hotcalls: bool,
    /// In bytes.
    pub memory_pool: u64,
    pub cpu_time: Option<Duration>,
    /// In bytes.
    pub disk: Option<u64>,
}

impl Settings {
    fn flags(self) -> u32 {
        let flags = [
            (self.execute_only, CREATE_EXECUTE_ONLY),
            (self.inspect, CREATE_INSPECT),
            (self.trace, CREATE_TRACE),
            (self.hotcalls, CREATE_HOTCALLS),
        ];
        flags.iter().filter(|it| it.0).map(|it| it.1).sum()
    }
}

/// An open `/dev/vmpl`, closed on exec.
pub struct Device(File);

impl Device {
    /// A missing device is ENODEV, so that C callers can tell it from a missing policy.
    pub fn open() -> Result<Self, Error> {
        let mut options = File::options();
        options.read(true).write(true);
        let file = options.custom_flags(libc::O_NONBLOCK).open(PATH);
        file.map(Self).map_err(|error| match error.raw_os_error() {
            Some(libc::ENOENT | libc::ENODEV | libc::ENXIO) => Error::new(
                libc::ENODEV,
                format!("{PATH} is missing: {}", why_missing()),
            ),
            Some(libc::EPERM) => Error::new(
                libc::EPERM,
                format!("{PATH} is refused: a confined program cannot start another sandbox"),
            ),
            _ => Error::os(format_args!("open {PATH}"), error),
        })
    }

    pub fn create(self, filter: &[u8], settings: Settings) -> Result<Sandbox, Error> {
        let mut create = Create {
            filter: filter.as_ptr().expose_provenance() as u64,
            // The module refuses a size that is too large.
            filter_size: filter.len().try_into().unwrap_or(u32::MAX),
            flags: settings.flags(),
            level: settings.level.map_or(0, |level| level.vmpl().into()),
            pool_pages: settings
                .memory_pool
                .div_ceil(4096)
                .try_into()
                .unwrap_or(u32::MAX),
            cpu_limit_ns: settings
                .cpu_time
                .map_or(0, |it| it.as_nanos().try_into().unwrap_or(u64::MAX)),
            disk_limit: settings.disk.unwrap_or(0),
            ..Create::new_zeroed()
        };
        match self.ioctl(IOC_CREATE, &mut create) {
            Ok(()) => Ok(Sandbox {
                device: self,
                ticket: create.ticket,
                protection: create.protection,
            }),
            Err(error) if error.raw_os_error() == Some(libc::ENOSPC) => Err(Error::new(
                libc::ENOSPC,
                "cannot create a sandbox: the guest has too many",
            )),
            Err(error) if error.raw_os_error() == Some(libc::EADDRINUSE) => Err(Error::new(
                libc::EINVAL,
                "this guest runs enclaves at level 2, so sandboxes have only level 3",
            )),
            Err(error) => Err(Error::os("create a sandbox", error)),
        }
    }

    /// Moves the calling thread into a sandbox, with no more ado: `vmpl_confine::enter` closes the ways
    /// out that lead through Linux first.
    pub fn enter(&self, ticket: Ticket, flags: u32) -> Result<(), Error> {
        let mut enter = Enter {
            ticket,
            flags,
            reserved: 0,
        };
        self.ioctl(IOC_ENTER, &mut enter)
            .map_err(|error| match error.raw_os_error() {
                Some(libc::ESRCH) => Error::new(libc::ESRCH, "the sandbox has already ended"),
                _ => Error::os("enter the sandbox", error),
            })
    }

    /// `flags` are `RESTRICT_*` bits.
    pub fn restrict(&self, ticket: Ticket, flags: u32) -> io::Result<()> {
        let mut request = Restrict {
            ticket,
            flags,
            reserved: 0,
        };
        self.ioctl(IOC_RESTRICT, &mut request)
    }

    /// For `object` or, with `name`, for that entry of it. `kinds` are `RULE_*` bits.
    pub fn add_rule(
        &self,
        ticket: Ticket,
        object: BorrowedFd,
        name: Option<&CStr>,
        kinds: u32,
    ) -> io::Result<()> {
        let mut rule = Rule {
            ticket,
            name: name.map_or(0, |name| name.as_ptr().expose_provenance() as u64),
            fd: object.as_raw_fd().cast_unsigned(),
            kinds,
        };
        self.ioctl(IOC_ADD_RULE, &mut rule)
    }

    pub fn add_peer_rule(&self, mut rule: PeerRule) -> io::Result<()> {
        self.ioctl(IOC_ADD_PEER_RULE, &mut rule)
    }

    fn ioctl<T: FromBytes + IntoBytes>(&self, request: u32, argument: &mut T) -> io::Result<()> {
        ioctl(&self.0, request, argument).map(drop)
    }
}

#[expect(unsafe_code, reason = "std has no ioctl")]
fn ioctl<T: FromBytes + IntoBytes>(file: &File, request: u32, argument: &mut T) -> io::Result<i32> {
    assert_eq!((request >> 16 & 0x3fff) as usize, size_of::<T>());
    // SAFETY: the module writes no more than the size in the request, and any bytes are a `T`.
    match unsafe { libc::ioctl(file.as_raw_fd(), request.into(), &raw mut *argument) } {
        -1 => Err(io::Error::last_os_error()),
        result => Ok(result),
    }
}

fn why_missing() -> String {
    if !in_snp_guest() {
        return "this is not an SEV-SNP guest; `vmpl run` and `vmpl boot` start one".to_owned();
    }
    let reason = fs::read_to_string(MODULE_ERROR).unwrap_or_default();
    match reason.lines().next() {
        Some(reason) => format!("the vmpl module did not load: {reason}"),
        None => "this SEV-SNP guest needs the vmpl module, and its node in /dev".to_owned(),
    }
}

/// The supervisor's hold on a sandbox. When its last copy is closed, every task is killed.
pub struct Sandbox {
    pub device: Device,
    pub ticket: Ticket,
    /// A `PROTECTION_*` value.
    pub protection: u32,
}

impl Sandbox {
    pub fn status(&self) -> Result<Status, Error> {
        let mut status = Status::new_zeroed();
        let asked = self.device.ioctl(IOC_STATUS, &mut status);
        asked.map_err(|error| Error::os("read the sandbox's status", error))?;
        Ok(status)
    }

    /// Kills every task. The events then queued are the last.
    pub fn end(&self) -> Result<Status, Error> {
        let mut status = Status::new_zeroed();
        let ended = self.device.ioctl(IOC_END, &mut status);
        ended.map_err(|error| Error::os("end the sandbox", error))?;
        Ok(status)
    }

    /// The number of a file that a task waits to run, and the file if we may read it.
    #[expect(unsafe_code, reason = "the ioctl returns a descriptor")]
    pub fn take_query(&self) -> Result<Option<(u32, Option<File>)>, Error> {
        let mut query = Query::new_zeroed();
        match self.device.ioctl(IOC_TAKE_QUERY, &mut query) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(None),
            result => result.map_err(|error| Error::os("take the sandbox's query", error))?,
        }
        // SAFETY: the module has just opened it for us, and nothing else owns it.
        let own = || unsafe { File::from_raw_fd(query.fd.cast_signed()) };
        Ok(Some((query.file, (query.fd != NO_FD).then(own))))
    }

    /// `readable` has a bit for each of the first `pages` pages of the file.
    pub fn answer(&self, file: u32, readable: &[u8], pages: u32) -> Result<(), Error> {
        assert!(pages.div_ceil(8) as usize <= readable.len());
        let mut answer = Answer {
            readable: readable.as_ptr().expose_provenance() as u64,
            pages,
            file,
        };
        let answered = self.device.ioctl(IOC_ANSWER, &mut answer);
        answered.map_err(|error| Error::os("answer the sandbox's query", error))
    }

    /// Reports each time that a task reaches the instruction at `offset` in `file`.
    pub fn add_probe(&self, file: &File, offset: u64) -> Result<(), Error> {
        let mut probe = Probe {
            offset,
            fd: file.as_raw_fd().cast_unsigned(),
            reserved: 0,
        };
        let added = self.device.ioctl(IOC_ADD_PROBE, &mut probe);
        added.map_err(|error| Error::os("add a probe", error))
    }

    /// Reports these `failures` too.
    pub fn watch(&self, mut failures: Failures) -> Result<(), Error> {
        let added = self.device.ioctl(IOC_WATCH, &mut failures);
        added.map_err(|error| Error::os("watch for refused calls", error))
    }

    /// Lets go the tasks that wait on the events read so far.
    pub fn release(&self) -> Result<(), Error> {
        let released = self.device.ioctl(IOC_RELEASE, &mut ());
        released.map_err(|error| Error::os("release the sandbox's tasks", error))
    }

    /// The oldest events that are waiting, if any.
    pub fn read_events<'a>(&self, buffer: &'a mut [Event]) -> Result<&'a [Event], Error> {
        match (&self.device.0).read(buffer.as_mut_bytes()) {
            Ok(size) => Ok(&buffer[..size / size_of::<Event>()]),
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(&[]),
            Err(error) => Err(Error::os("read the sandbox's events", error)),
        }
    }
}

/// Readable while events are waiting, and POLLPRI while a query is.
impl AsFd for Sandbox {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.device.0.as_fd()
    }
}
