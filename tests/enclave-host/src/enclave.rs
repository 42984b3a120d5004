//! Drives the kernel as a carrier does, and acts as the program.

use std::cell::{RefCell, RefMut};
use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::PathBuf;
use std::rc::Rc;

use enclave_kernel::{Kernel, Next, Progress};
use linux_raw_sys::general::{RLIMIT_NOFILE, RLIMIT_STACK};
use syscalls::x86_64::Sysno;
use tempfile::TempDir;
use vmpl_abi::run::Regs;
use vmpl_bare_metal::exception::{Exception, PAGE_FAULT, Stop};
use vmpl_filter::{Action, Verdict};
use vmpl_outside::{Ending, Errno, Launch};
use vmpl_shared::{Bytes, PAGE_SIZE};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::elf::{DATA, DATA_SIZE, Program};
use crate::machine::Host;
use crate::{Outside, Relay, heap};

/// By default, `/program` runs in `/out`, and all is allowed.
pub struct Setup {
    pub launch: Launch,
    /// In bytes.
    pub memory: u64,
    /// In place of the pipe.
    pub stdin: Option<fs::File>,
    root: TempDir,
}

impl Default for Setup {
    fn default() -> Self {
        let root = tempfile::tempdir().unwrap();
        fs::create_dir(root.path().join("out")).unwrap();
        let owner = root.path().metadata().unwrap();
        let mut launch = Launch {
            program: b"/program".into(),
            arguments: vec![b"program".into()],
            directory: b"/out".into(),
            pid: Enclave::FIRST as u32,
            uid: owner.uid(),
            gid: owner.gid(),
            limits: [(u64::MAX, u64::MAX); 16],
            memory: 1 << 30,
            ..Launch::default()
        };
        launch.limits[RLIMIT_NOFILE as usize] = (1024, 4096);
        launch.limits[RLIMIT_STACK as usize].0 = 8 << 20;
        let allow = Verdict {
            action: Action::Allow,
            rule: 0,
        };
        launch.policy.filter = vmpl_filter::encode(&[allow; 512]).collect();
        let memory = 32 << 20;
        let setup = Self {
            launch,
            memory,
            stdin: None,
            root,
        };
        setup.file("/program", &Program::default().file())
    }
}

impl Setup {
    /// Where the host has an outside file.
    pub fn host_path(&self, path: &str) -> PathBuf {
        self.root.path().join(&path[1..])
    }

    /// Adds an outside file, which may be executed.
    pub fn file(self, path: &str, contents: &[u8]) -> Self {
        let path = self.host_path(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, contents).unwrap();
        fs::set_permissions(path, PermissionsExt::from_mode(0o755)).unwrap();
        self
    }

    pub fn start(self) -> Enclave {
        self.start_with(|_| ()).unwrap()
    }

    /// As a worker's job. The error says why there is none.
    pub fn start_job(self, relay: Relay) -> Result<Enclave, &'static str> {
        self.start_with(|it| it.move_away(relay))
    }

    /// `prepare` comes before the first request. The error is the lie that the kernel has caught.
    pub fn start_with(self, prepare: impl FnOnce(&mut Outside)) -> Result<Enclave, &'static str> {
        let mut outside = Outside::new(self.root.path(), self.launch, self.stdin);
        prepare(&mut outside);
        let (sender, receiver) = (outside.rings().0.sender(), outside.rings().1.receiver());
        let outside = Rc::new(RefCell::new(outside));
        let machine = Rc::new(Host::new(outside.clone(), self.memory));
        let mut enclave = Enclave {
            kernel: Kernel::start(machine.clone(), sender, receiver, 1)?,
            regs: Regs::new_zeroed(),
            next: Next::Idle(None),
            machine,
            outside,
            root: self.root,
            unused: DATA,
        };
        enclave.step(None);
        Ok(enclave)
    }
}

pub struct Enclave {
    /// Of the thread that is running.
    pub regs: Regs,
    /// Never [`Next::Yield`].
    pub next: Next,
    kernel: Kernel,
    pub(crate) machine: Rc<Host>,
    outside: Rc<RefCell<Outside>>,
    root: TempDir,
    unused: u64,
}

impl Enclave {
    /// The id of the first process.
    pub const FIRST: u64 = 100;

    /// Once it has served all that was posted.
    pub fn outside(&self) -> RefMut<'_, Outside> {
        let mut outside = self.outside.borrow_mut();
        outside.serve();
        outside
    }

    /// Where the host has an outside file.
    pub fn host_path(&self, path: &str) -> PathBuf {
        self.root.path().join(&path[1..])
    }

    pub fn ending(&self) -> Option<Ending> {
        self.outside().server.ending()
    }

    pub fn is_over(&self) -> bool {
        matches!(self.next, Next::Ended | Next::Fooled(_))
    }

    /// Goes on until a thread runs, or none can.
    pub fn step(&mut self, mut stop: Option<Stop>) -> Next {
        assert_eq!(stop.is_some(), self.next == Next::Run, "{:?}", self.next);
        loop {
            self.machine.effort.set(0);
            self.next = self.kernel.step(0, &mut self.regs, stop.take());
            if self.next == Next::Run {
                self.machine.check_tlb();
            }
            if matches!(self.next, Next::Run | Next::Lend(..)) || self.is_over() {
                return self.next;
            }
            let mut outside = self.outside();
            outside.send_news();
            if matches!(self.next, Next::Idle(_)) && outside.rings().1.is_empty() {
                return self.next;
            }
        }
    }

    /// Interrupts the running thread, or wakes the idle carrier.
    pub fn tick(&mut self) -> Next {
        self.step((self.next == Next::Run).then_some(Stop::Tick))
    }

    /// Plays a clone's part in the turn that has been lent, which takes `nanoseconds`.
    pub fn end_turn(&mut self, progress: Progress, nanoseconds: u64) -> Next {
        let Next::Lend(number, _) = self.next else {
            panic!("nothing is lent: {:?}", self.next);
        };
        self.machine.clock.update(|it| it + nanoseconds);
        self.next = self.kernel.end_turn(number, progress);
        self.outside().send_news();
        self.step(None)
    }

    /// Moves the host's clock, either way, and ticks.
    pub fn pass(&mut self, nanoseconds: i64) -> Next {
        let clock = &self.machine.clock;
        clock.update(|it| it.saturating_add_signed(nanoseconds));
        self.tick()
    }

    /// Makes a syscall, after which another thread may run, or none.
    pub fn enter(&mut self, call: Sysno, arguments: &[u64]) -> Next {
        let (gprs, mut all) = (&mut self.regs.gprs, [0; 6]);
        all[..arguments.len()].copy_from_slice(arguments);
        [gprs.rdi, gprs.rsi, gprs.rdx, gprs.r10, gprs.r8, gprs.r9] = all;
        gprs.rax = call as u64;
        self.step(Some(Stop::Syscall))
    }

    /// Of the last syscall of the thread that is running.
    pub fn result(&self) -> Result<u64, Errno> {
        match self.regs.gprs.rax.wrapping_neg() {
            errno @ 1..4096 => Err(Errno(errno as u16)),
            _ => Ok(self.regs.gprs.rax),
        }
    }

    /// Makes a syscall that does not wait.
    #[track_caller]
    pub fn call(&mut self, call: Sysno, arguments: &[u64]) -> Result<u64, Errno> {
        assert_eq!(self.enter(call, arguments), Next::Run, "after {call}");
        self.result()
    }

    /// Ticks until thread `tid` runs.
    #[track_caller]
    pub fn switch_to(&mut self, tid: u64) {
        for _ in 0..100 {
            let regs = self.regs;
            let running = self.call(Sysno::gettid, &[]);
            self.regs = regs;
            if running == Ok(tid) {
                return;
            }
            self.tick();
        }
        panic!("thread {tid} never runs");
    }

    /// Touches the page at `address`. `None` if the page fault has not made that possible.
    fn touch<T>(&mut self, address: u64, writes: bool, act: impl FnOnce(&Bytes) -> T) -> Option<T> {
        (self.next == Next::Run).then_some(())?;
        if self.machine.translate(address, writes).is_none() {
            let fault = Exception {
                vector: PAGE_FAULT,
                error_code: 4 | u64::from(writes) << 1,
                address,
            };
            (self.step(Some(Stop::Exception(fault))) == Next::Run).then_some(())?;
        }
        let (entry, offset) = (self.machine.translate(address, writes)?, address as usize);
        Some(heap::with_page(entry, |it| {
            act(it.part(offset % PAGE_SIZE..))
        }))
    }

    /// Reads as an instruction would. `None` if the thread has got a signal for it.
    pub fn read(&mut self, address: u64, len: usize) -> Option<Vec<u8>> {
        let mut bytes = Vec::new();
        while bytes.len() < len {
            let left = len - bytes.len();
            self.touch(address.wrapping_add(bytes.len() as u64), false, |it| {
                it.part(..left.min(it.len())).append_to(&mut bytes);
            })?;
        }
        Some(bytes)
    }

    /// Writes as an instruction would. `None` if the thread has got a signal for it.
    pub fn write(&mut self, address: u64, bytes: &[u8]) -> Option<()> {
        let mut done = 0;
        while done < bytes.len() {
            done += self.touch(address.wrapping_add(done as u64), true, |it| {
                let len = it.len().min(bytes.len() - done);
                it.write(&bytes[done..][..len]);
                len
            })?;
        }
        Some(())
    }

    #[track_caller]
    pub fn get<T: FromBytes>(&mut self, address: u64) -> T {
        T::read_from_bytes(&self.read(address, size_of::<T>()).unwrap()).unwrap()
    }

    /// Copies `value` into the program's data, which is used round and round. Returns where it is.
    pub fn put<T: IntoBytes + Immutable + ?Sized>(&mut self, value: &T) -> u64 {
        let len = size_of_val(value).next_multiple_of(8) as u64;
        if self.unused + len > DATA + DATA_SIZE {
            self.unused = DATA;
        }
        let address = self.unused;
        self.unused += len;
        self.write(address, value.as_bytes());
        address
    }

    /// The same, with a final NUL.
    pub fn text(&mut self, text: &str) -> u64 {
        self.put(format!("{text}\0").as_bytes())
    }
}
