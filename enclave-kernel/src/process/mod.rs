//! Processes and threads.

mod clone;
mod credentials;
mod elf;
mod exec;
mod exit;
mod futex;
mod groups;
mod resources;
mod rseq;
mod settings;

use core::ops::Range;

use vmpl_abi::run::Regs;
use vmpl_bare_metal::exception::Exception;
use vmpl_outside::Launch;

pub use credentials::Whose;
pub use exec::Command;
pub use futex::{FutexWait, Futexes};

use crate::Extended;
use crate::file::{Descriptors, MAX_DESCRIPTORS};
use crate::memory::Space;
use crate::prelude::*;
use crate::sched::{Call, RunQueue, State};
use crate::signal::{Actions, AltStack, Pending, Signal};
use crate::time::Timers;
use credentials::Credentials;

pub const MAX_PID: u32 = 1 << 22;
/// It stands for the parent of the first process, and of orphans. No such process exists.
const INIT: u32 = 1;

pub struct Thread {
    pub tid: Cell<u32>,
    pub process: Rc<Process>,
    pub name: RefCell<Vec<u8>>,
    /// Out of date while the thread runs program code.
    pub regs: RefCell<Regs>,
    pub extended: RefCell<Box<Extended>>,
    /// Whether the processor has `extended`, and perhaps newer values.
    pub is_loaded: Cell<bool>,
    pub call: RefCell<Call>,

    pub state: Cell<State>,
    pub run_queue: Rc<RunQueue>,
    pub carrier: Cell<usize>,
    pub running_since: Cell<Option<u64>>,
    pub cpu_time: Cell<u64>,

    /// Whether it must look for signals before it runs on.
    pub is_signaled: Cell<bool>,
    pub blocked: Cell<u64>,
    /// The mask to go back to, after a call that has set one of its own.
    pub saved_mask: Cell<Option<u64>>,
    pub pending: Pending,
    pub alt_stack: Cell<AltStack>,
    pub last_fault: Cell<Option<Exception>>,

    pub rseq: rseq::Rseq,
    clear_on_exit: Cell<Address>,
    robust_list: Cell<Address>,
}

pub struct Process {
    pub pid: u32,
    /// Dead for an orphan.
    pub parent: RefCell<Weak<Process>>,
    children: RefCell<BTreeMap<u32, Rc<Process>>>,
    pub group: Cell<u32>,
    pub session: Cell<u32>,
    /// Empty once it has ended.
    pub threads: RefCell<BTreeMap<u32, Rc<Thread>>>,
    pub space: RefCell<Rc<Space>>,
    pub descriptors: RefCell<Rc<Descriptors>>,
    pub directory: RefCell<Rc<Inode>>,
    pub umask: Cell<u32>,
    pub credentials: RefCell<Credentials>,
    pub program: RefCell<Program>,
    limits: Cell<[(u64, u64); 16]>,
    settings: settings::Settings,

    pub actions: RefCell<Actions>,
    pub pending: Pending,
    /// Woken when a signal comes for it or for one of its threads.
    pub signal_queue: WaitQueue,
    pub is_stopped: Cell<bool>,
    pub timers: Timers,

    /// The status that `wait` has yet to report.
    pub status: Cell<Option<u32>>,
    /// Woken when it or one of its children changes state.
    pub queue: WaitQueue,
    exit_signal: Cell<Option<Signal>>,
    /// Its parent waits in `vfork`.
    holds_parent: Cell<bool>,
    has_executed: Cell<bool>,

    pub started: u64,
    pub cpu_time: Cell<u64>,
    pub children_time: Cell<u64>,
    /// In pages, of earlier programs and of children.
    peak: Cell<u64>,
    children_peak: Cell<u64>,
}

/// What `exec` has loaded.
#[derive(Clone, Default)]
pub struct Program {
    pub file: Option<Rc<File>>,
    pub name: Vec<u8>,
    pub arguments: Range<u64>,
    pub environment: Range<u64>,
    pub stack: u64,
}

pub struct Table {
    processes: RefCell<BTreeMap<u32, Rc<Process>>>,
    threads: RefCell<BTreeMap<u32, Rc<Thread>>>,
    first: u32,
    next: Cell<u32>,
}

impl Table {
    pub fn new(first: u32) -> Self {
        let (processes, threads) = Default::default();
        Self {
            processes,
            threads,
            first,
            next: Cell::new(first + 1),
        }
    }

    /// Those that have ended too, until they are waited for.
    pub fn all(&self) -> Vec<Rc<Process>> {
        self.processes.borrow().values().cloned().collect()
    }

    pub fn get(&self, pid: u32) -> Option<Rc<Process>> {
        self.processes.borrow().get(&pid).cloned()
    }

    /// The enclave ends with it.
    pub fn first(&self) -> Option<Rc<Process>> {
        self.get(self.first)
    }

    pub fn thread(&self, tid: u32) -> Option<Rc<Thread>> {
        self.threads.borrow().get(&tid).cloned()
    }

    /// `id` is that of a process, or of one of its threads.
    pub fn owner_of(&self, id: u32) -> Option<Rc<Process>> {
        self.get(id)
            .or_else(|| Some(self.thread(id)?.process.clone()))
    }

    pub fn in_group(&self, group: u32) -> Vec<Rc<Process>> {
        self.processes
            .borrow()
            .values()
            .filter(|it| it.group.get() == group)
            .cloned()
            .collect()
    }

    fn new_id(&self) -> u32 {
        loop {
            let id = self.next.replace(self.next.get() % MAX_PID + 1);
            if id != INIT && self.owner_of(id).is_none() {
                return id;
            }
        }
    }

    fn add(&self, thread: &Rc<Thread>) {
        let (tid, process) = (thread.tid.get(), &thread.process);
        self.threads.borrow_mut().insert(tid, thread.clone());
        process.threads.borrow_mut().insert(tid, thread.clone());
        self.processes
            .borrow_mut()
            .insert(process.pid, process.clone());
    }

    fn remove(&self, thread: &Thread) {
        self.threads.borrow_mut().remove(&thread.tid.get());
        thread
            .process
            .threads
            .borrow_mut()
            .remove(&thread.tid.get());
    }
}

impl Process {
    /// With nothing of its own yet, and no thread.
    fn new(kernel: &Kernel, pid: u32, space: Rc<Space>) -> Self {
        Self {
            pid,
            parent: RefCell::default(),
            children: RefCell::default(),
            group: Cell::new(pid),
            session: Cell::new(INIT),
            threads: RefCell::default(),
            space: RefCell::new(space),
            descriptors: RefCell::default(),
            directory: RefCell::new(kernel.fs.root.clone()),
            umask: Cell::default(),
            credentials: RefCell::default(),
            program: RefCell::default(),
            limits: Cell::default(),
            settings: Default::default(),
            actions: RefCell::default(),
            pending: Pending::default(),
            signal_queue: WaitQueue::default(),
            is_stopped: Cell::new(false),
            timers: Timers::default(),
            status: Cell::new(None),
            queue: WaitQueue::default(),
            exit_signal: Cell::new(None),
            holds_parent: Cell::new(false),
            has_executed: Cell::new(false),
            started: kernel.clock.now(),
            cpu_time: Cell::new(0),
            children_time: Cell::new(0),
            peak: Cell::new(0),
            children_peak: Cell::new(0),
        }
    }

    pub fn threads(&self) -> Vec<Rc<Thread>> {
        self.threads.borrow().values().cloned().collect()
    }

    pub fn has_ended(&self) -> bool {
        self.threads.borrow().is_empty()
    }

    pub fn parent_pid(&self) -> u32 {
        self.parent.borrow().upgrade().map_or(INIT, |it| it.pid)
    }

    /// The soft one.
    pub fn limit(&self, resource: u32) -> u64 {
        self.limits.as_array_of_cells()[resource as usize].get().0
    }
}

impl Thread {
    fn new(kernel: &Kernel, tid: u32, process: Rc<Process>) -> Self {
        Self {
            tid: Cell::new(tid),
            process,
            name: RefCell::default(),
            regs: RefCell::new(Regs::new_zeroed()),
            extended: RefCell::default(),
            is_loaded: Cell::new(false),
            call: RefCell::default(),
            state: Cell::new(State::Waiting),
            run_queue: kernel.scheduler.run_queue.clone(),
            carrier: Cell::new(0),
            running_since: Cell::new(None),
            cpu_time: Cell::new(0),
            is_signaled: Cell::new(false),
            blocked: Cell::new(0),
            saved_mask: Cell::new(None),
            pending: Pending::default(),
            alt_stack: Cell::default(),
            last_fault: Cell::new(None),
            rseq: rseq::Rseq::default(),
            clear_on_exit: Cell::default(),
            robust_list: Cell::default(),
        }
    }
}

impl Kernel {
    /// It has no program yet.
    pub(crate) fn first_thread(&self, launch: &Launch) -> Rc<Thread> {
        let mut limits = launch.limits;
        let files = &mut limits[linux_raw_sys::general::RLIMIT_NOFILE as usize];
        *files = (files.0.min(MAX_DESCRIPTORS), files.1.min(MAX_DESCRIPTORS));
        let process = Process {
            umask: Cell::new(launch.umask),
            credentials: RefCell::new(Credentials::new(launch)),
            limits: Cell::new(limits),
            actions: RefCell::new(Actions::ignoring(launch.ignored_signals)),
            ..Process::new(self, launch.pid, Rc::new(Space::new(self.machine.clone())))
        };
        let thread = Rc::new(Thread::new(self, launch.pid, Rc::new(process)));
        self.processes.add(&thread);
        Task::new(self, &thread).set_mask(launch.blocked_signals);
        thread
    }
}
