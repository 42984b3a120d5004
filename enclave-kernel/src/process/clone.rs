//! `fork`, `vfork` and new threads.

use linux_raw_sys::general::*;
use vmpl_outside::Report;

use super::{MAX_PID, Process, Thread};
use crate::memory::TOP;
use crate::prelude::*;
use crate::signal::Signal;

/// What a thread shares with its process. Two processes can share only memory and descriptors.
const THREAD: u32 = CLONE_THREAD | CLONE_VM | CLONE_SIGHAND | CLONE_FS | CLONE_FILES;
const NAMESPACES: u32 = CLONE_NEWNS
    | CLONE_NEWCGROUP
    | CLONE_NEWUTS
    | CLONE_NEWIPC
    | CLONE_NEWUSER
    | CLONE_NEWPID
    | CLONE_NEWNET;

/// The start of `clone_args`.
#[derive(Default, FromBytes, IntoBytes)]
#[repr(C)]
struct Request {
    flags: u64,
    pidfd: Address,
    child_tid: Address,
    parent_tid: Address,
    exit_signal: u64,
    stack: u64,
    stack_size: u64,
    tls: u64,
}

impl Task<'_> {
    pub fn sys_clone(
        &self,
        flags: u32,
        stack: u64,
        parent_tid: Address,
        child_tid: Address,
        tls: u64,
    ) -> Result<u64> {
        let (flags, exit_signal) = ((flags & !CSIGNAL).into(), (flags & CSIGNAL).into());
        self.spawn(Request {
            flags,
            pidfd: parent_tid,
            child_tid,
            parent_tid,
            exit_signal,
            stack,
            stack_size: 0,
            tls,
        })
    }

    pub fn sys_clone3(&self, address: Address, size: u64) -> Result<u64> {
        let known = size_of::<Request>() as u64;
        require((known..=PAGE).contains(&size), EINVAL)?;
        let rest = self.get_bytes(address + known, (size - known) as usize)?;
        require(rest.iter().all(|&byte| byte == 0), EINVAL)?;
        self.spawn(self.get(address)?)
    }

    fn spawn(&self, request: Request) -> Result<u64> {
        let waited_for = self.thread.call.borrow().vfork.clone();
        if let Some(child) = waited_for {
            return self.await_exec(child);
        }
        let (kernel, flags) = (self.kernel, request.flags as u32);
        let is_thread = flags & THREAD == THREAD;
        require(flags & NAMESPACES == 0, EPERM)?;
        require(
            is_thread || flags & (CLONE_THREAD | CLONE_SIGHAND | CLONE_FS) == 0,
            EINVAL,
        )?;
        require(
            request.flags & !CLONE_CLEAR_SIGHAND <= u32::MAX.into(),
            EINVAL,
        )?;
        require(flags & CLONE_SETTLS == 0 || request.tls < TOP, EPERM)?;
        let exit_signal = (request.exit_signal != 0)
            .then(|| Signal::new(request.exit_signal))
            .transpose()?;
        self.check_task_count()?;
        kernel.reserve_memory()?;
        if flags & CLONE_PIDFD != 0 {
            self.check_free_descriptor()?;
        }

        let tid = kernel.processes.new_id();
        let process = if is_thread {
            self.process.clone()
        } else {
            self.copy_process(tid, flags, exit_signal)?
        };
        if request.flags & CLONE_CLEAR_SIGHAND != 0 {
            process.actions.borrow_mut().forget_handlers();
        }
        let thread = Rc::new(Thread {
            name: self.thread.name.clone(),
            regs: self.thread.regs.clone(),
            extended: RefCell::new(self.with_extended(|it| Box::new(it.clone()))),
            blocked: self.thread.blocked.clone(),
            is_signaled: Cell::new(true),
            ..Thread::new(kernel, tid, process.clone())
        });
        kernel.processes.add(&thread);
        self.prepare_child(&thread, &request);
        thread.wake();
        if flags & CLONE_PIDFD != 0 {
            self.put(
                request.pidfd,
                &(self.open_pidfd(process.clone(), 0)? as u32),
            )?;
        }
        if flags & CLONE_VFORK == 0 || is_thread {
            return Ok(tid.into());
        }
        // A handler would run on the stack that the child is using.
        process.holds_parent.set(true);
        self.thread.saved_mask.set(Some(self.thread.blocked.get()));
        self.set_mask(u64::MAX);
        self.await_exec(process)
    }

    fn await_exec(&self, child: Rc<Process>) -> Result<u64> {
        if !child.holds_parent.get() {
            return Ok(child.pid.into());
        }
        child.queue.add(self.thread);
        self.thread.call.borrow_mut().vfork = Some(child);
        Err(WAIT)
    }

    fn check_task_count(&self) -> Result {
        let (table, is_root) = (
            &self.kernel.processes,
            self.process.credentials.borrow().is_root(),
        );
        // One that has ended counts until it is waited for.
        let count = table
            .threads
            .borrow()
            .len()
            .max(table.processes.borrow().len()) as u64;
        if self
            .kernel
            .policy
            .tasks
            .is_some_and(|limit| count >= limit.into())
        {
            self.report(Report::TaskLimit);
            return Err(EAGAIN);
        }
        require(
            count < u64::from(MAX_PID / 4) && (is_root || count < self.process.limit(RLIMIT_NPROC)),
            EAGAIN,
        )
    }

    fn copy_process(
        &self,
        pid: u32,
        flags: u32,
        exit_signal: Option<Signal>,
    ) -> Result<Rc<Process>> {
        let (ours, space) = (self.process, self.memory().space);
        let space = match flags & CLONE_VM {
            0 => Rc::new(space.fork(self.kernel)?),
            _ => {
                space.users.update(|it| it + 1);
                space
            }
        };
        let parent = if flags & CLONE_PARENT == 0 {
            Rc::downgrade(ours)
        } else {
            ours.parent.borrow().clone()
        };
        let child = Rc::new(Process {
            parent: RefCell::new(parent.clone()),
            group: ours.group.clone(),
            session: ours.session.clone(),
            descriptors: ours.descriptors.clone(),
            directory: ours.directory.clone(),
            umask: ours.umask.clone(),
            credentials: ours.credentials.clone(),
            program: ours.program.clone(),
            limits: ours.limits.clone(),
            settings: ours.settings.for_child(),
            actions: ours.actions.clone(),
            exit_signal: Cell::new(exit_signal),
            ..Process::new(self.kernel, pid, space)
        });
        if flags & CLONE_FILES == 0 {
            child.unshare_descriptors();
        }
        parent
            .upgrade()
            .inspect(|it| _ = it.children.borrow_mut().insert(pid, child.clone()));
        Ok(child)
    }

    fn prepare_child(&self, child: &Rc<Thread>, request: &Request) {
        let (has, tid) = (
            |flag: u32| request.flags & u64::from(flag) != 0,
            child.tid.get(),
        );
        let mut regs = child.regs.borrow_mut();
        regs.gprs.rax = 0;
        if request.stack != 0 {
            regs.rsp = request.stack.wrapping_add(request.stack_size);
        }
        if has(CLONE_SETTLS) {
            child.extended.borrow_mut().fs_base = request.tls;
        }
        if has(CLONE_CHILD_CLEARTID) {
            child.clear_on_exit.set(request.child_tid);
        }
        if !has(CLONE_VM) {
            child.rseq.inherit(&self.thread.rseq);
        }
        if !has(CLONE_VM) || has(CLONE_VFORK) {
            child.alt_stack.set(self.thread.alt_stack.get());
        }
        // Linux ignores a bad address for either.
        if has(CLONE_CHILD_SETTID) {
            let _ = Task::new(self.kernel, child).put(request.child_tid, &tid);
        }
        if has(CLONE_PARENT_SETTID) {
            let _ = self.put(request.parent_tid, &tid);
        }
    }

    pub fn sys_set_tid_address(&self, address: Address) -> Result<u64> {
        self.thread.clear_on_exit.set(address);
        Ok(self.thread.tid.get().into())
    }
}
