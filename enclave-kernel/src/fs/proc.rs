//! The parts of `/proc` that are about the enclave's own processes.

use alloc::string::{String, ToString};
use core::fmt::Write;

use linux_raw_sys::general::{AT_FDCWD, S_IFDIR, S_IFLNK, S_IFREG};

use super::directory::seek_without_end;
use super::inode::{Directory, Kind};
use super::{Body, Follow, Location, Volume};
use crate::memory::Rights;
use crate::prelude::*;
use crate::sched::State;
use crate::time::TICK;

/// A directory whose entries are made when they are looked up. It has no parent that would keep it, so
/// it keeps its parent.
pub enum Listing {
    Root,
    Of(
        Part,
        u32,
        #[expect(dead_code, reason = "it is only kept")] Rc<Inode>,
    ),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Part {
    Process,
    Threads,
    Thread,
    Descriptors,
}

/// The thread is `None` for a process that has ended.
pub type Render = fn(&Kernel, &Rc<Process>, Option<&Rc<Thread>>) -> Vec<u8>;

const TEXTS: [(&str, Render); 9] = [
    ("cmdline", |kernel, it, _| {
        region(kernel, it, it.program.borrow().arguments.clone())
    }),
    ("comm", |_, it, thread| {
        [&name(it, thread)[..], b"\n"].concat()
    }),
    ("environ", |kernel, it, _| {
        region(kernel, it, it.program.borrow().environment.clone())
    }),
    ("maps", maps),
    ("mountinfo", |_, _, _| {
        mounts(|n, path, kind| format!("{n} 1 0:{n} / {path} rw - {kind} {kind} rw\n"))
    }),
    ("mounts", |_, _, _| {
        mounts(|_, path, kind| format!("{kind} {path} {kind} rw 0 0\n"))
    }),
    ("stat", stat),
    ("statm", |_, it, _| {
        let space = it.space.borrow();
        format!("{} {} 0 0 0 0 0\n", space.size() / PAGE, space.resident().0).into()
    }),
    ("status", status),
];
const OTHERS: [&str; 5] = ["cwd", "exe", "fd", "root", "task"];

fn number(name: &[u8]) -> Option<u32> {
    str::from_utf8(name)
        .ok()?
        .parse()
        .ok()
        .filter(|it: &u32| it.to_string().as_bytes() == name)
}

impl Inode {
    /// The process whose directory this is.
    pub fn proc_id(&self) -> Option<u32> {
        match self.directory().ok()?.kind {
            Kind::Proc(Listing::Of(Part::Process, id, _)) => Some(id),
            _ => None,
        }
    }
}

impl Task<'_> {
    pub(super) fn proc_names(&self, listing: &Listing) -> Vec<Vec<u8>> {
        let numbers = |it: Vec<u32>| it.into_iter().map(|id| id.to_string().into_bytes());
        let Listing::Of(part, id, _) = listing else {
            let pids = self
                .kernel
                .processes
                .all()
                .iter()
                .map(|it| it.pid)
                .collect();
            return [b"self".into(), b"thread-self".into()]
                .into_iter()
                .chain(numbers(pids))
                .collect();
        };
        match (part, self.kernel.processes.owner_of(*id)) {
            (_, None) => Vec::new(),
            (Part::Threads, Some(it)) => {
                numbers(it.threads().iter().map(|it| it.tid.get()).collect()).collect()
            }
            (Part::Descriptors, Some(it)) => numbers(it.descriptors.borrow().numbers()).collect(),
            _ => TEXTS
                .iter()
                .map(|it| it.0)
                .chain(OTHERS)
                .map(Into::into)
                .collect(),
        }
    }

    pub(super) fn proc_child(
        &self,
        parent: &Rc<Inode>,
        listing: &Listing,
        name: &[u8],
    ) -> Option<Rc<Inode>> {
        let (pid, tid, processes) = (
            self.process.pid,
            self.thread.tid.get(),
            &self.kernel.processes,
        );
        let directory = |part, id, mode| {
            let directory = Directory::new(Kind::Proc(Listing::Of(part, id, parent.clone())));
            directory
                .name
                .replace(Some((Rc::downgrade(parent), name.into())));
            (S_IFDIR | mode, Body::Directory(directory))
        };
        let link = |target: String| (S_IFLNK | 0o777, Body::link(target.as_bytes()));
        let jump = |at, node: &Rc<Inode>| (S_IFLNK | 0o700, Body::Jump(at, node.clone()));
        let (part, id) = match listing {
            Listing::Root => (None, number(name).unwrap_or(pid)),
            Listing::Of(part, id, _) => (Some(*part), *id),
        };
        let process = processes.owner_of(id)?;
        let (mode, body) = match (part, name) {
            (None, b"self") => link(pid.to_string()),
            (None, b"thread-self") => link(format!("{pid}/task/{tid}")),
            (None, _) => directory(Part::Process, number(name)?, 0o555),
            (Some(Part::Threads), _) => {
                let tid = number(name).filter(|it| process.threads.borrow().contains_key(it))?;
                directory(Part::Thread, tid, 0o555)
            }
            (Some(Part::Descriptors), _) => {
                let file = process.descriptors.borrow().get(number(name)?)?;
                // A chain of them would take a deep stack to drop.
                (!matches!(file.inode.body, Body::Jump(..)))
                    .then(|| jump(file.location(), &file.inode))?
            }
            (Some(Part::Process), b"task") => directory(Part::Threads, id, 0o555),
            (_, b"fd") => directory(Part::Descriptors, id, 0o500),
            (_, b"root") => jump(
                Location::new(&self.kernel.fs.root, b""),
                &self.kernel.fs.root,
            ),
            (_, b"cwd") => jump(
                Location::new(&process.directory.borrow(), b""),
                &process.directory.borrow(),
            ),
            (_, b"exe") => process
                .program
                .borrow()
                .file
                .as_ref()
                .map(|it| jump(it.location(), &it.inode))?,
            _ => {
                let (name, render) = TEXTS.iter().find(|it| it.0.as_bytes() == name)?;
                (
                    S_IFREG | if *name == "environ" { 0o400 } else { 0o444 },
                    Body::Text(id, *render),
                )
            }
        };
        let node = self.new_inode(Volume::Processes as u64, mode, body);
        let (mut attributes, ids) = (node.attributes.borrow_mut(), process.credentials.borrow());
        (attributes.uid, attributes.gid) = (ids.user.effective, ids.group.effective);
        // The same at each look, so that programs can compare two names.
        attributes.inode = name
            .iter()
            .fold(parent.attributes.borrow().inode, |sum, &it| {
                sum.wrapping_mul(263).wrapping_add(it.into())
            })
            >> 1
            | 1 << 40;
        drop(attributes);
        Some(node)
    }

    /// The text of a link or a file in the caller's own directory.
    pub fn own_proc_entry(&self, name: &[u8]) -> Result<Vec<u8>> {
        let path = [b"/proc/thread-self/", name].concat();
        let (_, node) = self.walk(AT_FDCWD, &path, Follow::Never)?.existing()?;
        match node.body {
            Body::Text(_, render) => Ok(render(self.kernel, self.process, Some(self.thread))),
            _ => node.link_text().ok_or(EINVAL),
        }
    }
}

/// An open file. Its text is made anew when it is read from the start.
pub struct Text {
    id: u32,
    render: Render,
    text: RefCell<Vec<u8>>,
    position: Cell<u64>,
}

impl Text {
    pub fn new(id: u32, render: Render) -> Self {
        let (text, position) = Default::default();
        Self {
            id,
            render,
            text,
            position,
        }
    }
}

impl Object for Text {
    fn has_offsets(&self) -> bool {
        true
    }

    fn read(&self, task: &Task, _: &File, into: &mut Buffer, offset: Option<u64>) -> Result {
        let start = offset.unwrap_or(self.position.get());
        if start == 0 || self.text.borrow().is_empty() {
            let process = task.kernel.processes.owner_of(self.id).ok_or(ESRCH)?;
            let thread = process.threads.borrow().get(&self.id).cloned();
            self.text
                .replace((self.render)(task.kernel, &process, thread.as_ref()));
        }
        let len = into.put(self.text.borrow().get(start as usize..).unwrap_or_default())?;
        self.position.update(|it| {
            if offset.is_none() {
                it + len as u64
            } else {
                it
            }
        });
        Ok(())
    }

    fn seek(&self, _: &Task, _: &File, offset: i64, whence: u32) -> Result<u64> {
        seek_without_end(&self.position, offset, whence)
    }
}

fn region(kernel: &Kernel, process: &Process, range: core::ops::Range<u64>) -> Vec<u8> {
    let memory = crate::memory::Memory {
        kernel,
        space: process.space.borrow().clone(),
    };
    let mut bytes = vec![0; (range.end - range.start) as usize];
    memory
        .read(Address(range.start), &mut bytes)
        .map(|()| bytes)
        .unwrap_or_default()
}

fn mounts(line: impl Fn(usize, &str, &str) -> String) -> Vec<u8> {
    let all = [
        ("/", "outside"),
        ("/dev", "tmpfs"),
        ("/dev/shm", "tmpfs"),
        ("/proc", "proc"),
        ("/tmp", "tmpfs"),
    ];
    String::from_iter((1..).zip(all).map(|(n, (path, kind))| line(n, path, kind))).into()
}

fn name(process: &Process, thread: Option<&Rc<Thread>>) -> Vec<u8> {
    thread.map_or_else(
        || process.program.borrow().name.clone(),
        |it| it.name.borrow().clone(),
    )
}

fn state(process: &Process, thread: Option<&Rc<Thread>>) -> &'static str {
    match thread.map(|it| it.state.get()) {
        None => "Z (zombie)",
        _ if process.is_stopped.get() => "T (stopped)",
        Some(State::Waiting) => "S (sleeping)",
        _ => "R (running)",
    }
}

fn maps(_: &Kernel, process: &Rc<Process>, _: Option<&Rc<Thread>>) -> Vec<u8> {
    let (space, mut text) = (process.space.borrow(), Vec::new());
    for (&start, area) in space.areas.borrow().iter() {
        let flag = |right, letter| {
            if area.rights.contains(right) {
                letter
            } else {
                '-'
            }
        };
        let (r, w, x) = (
            flag(Rights::READ, 'r'),
            flag(Rights::WRITE, 'w'),
            flag(Rights::EXECUTE, 'x'),
        );
        let sharing = if area.shared().is_some() { 's' } else { 'p' };
        let (offset, inode, name) = match &area.file {
            Some((it, offset)) => (
                *offset,
                it.file.inode.attributes.borrow().inode,
                it.file.at.describe(&it.file.inode),
            ),
            None if area.is_stack => (0, 0, b"[stack]".into()),
            None if start == space.heap.get().0 => (0, 0, b"[heap]".into()),
            None => (0, 0, Vec::new()),
        };
        let line = format!(
            "{start:08x}-{:08x} {r}{w}{x}{sharing} {offset:08x} 00:00 {inode} ",
            area.end
        );
        let width = if name.is_empty() { 0 } else { 73 };
        text.extend([format!("{line:width$}").as_bytes(), &name, b"\n"].concat());
    }
    text
}

fn stat(kernel: &Kernel, process: &Rc<Process>, thread: Option<&Rc<Thread>>) -> Vec<u8> {
    let (space, program) = (process.space.borrow(), process.program.borrow());
    let id = thread.map_or(process.pid, |it| it.tid.get());
    let time = thread
        .filter(|_| id != process.pid)
        .map_or(&process.cpu_time, |it| &it.cpu_time);
    // By their numbers in proc(5). The others are 0.
    let mut fields = [0; 53];
    fields[4..=6].copy_from_slice(
        &[
            process.parent_pid(),
            process.group.get(),
            process.session.get(),
        ]
        .map(u64::from),
    );
    fields[8] = kernel.terminal.foreground.get().into();
    (fields[14], fields[16], fields[18]) =
        (time.get() / TICK, process.children_time.get() / TICK, 20);
    (fields[20], fields[22]) = (
        process.threads.borrow().len() as u64,
        process.started / TICK,
    );
    (fields[23], fields[24], fields[25], fields[28]) =
        (space.size(), space.resident().0, u64::MAX, program.stack);
    fields[48..=51].copy_from_slice(&[
        program.arguments.start,
        program.arguments.end,
        program.environment.start,
        program.environment.end,
    ]);
    let mut rest = format!(") {}", &state(process, thread)[..1]);
    fields[4..].iter().for_each(|it| _ = write!(rest, " {it}"));
    [
        format!("{id} (").as_bytes(),
        &name(process, thread),
        rest.as_bytes(),
        b"\n",
    ]
    .concat()
}

fn status(kernel: &Kernel, process: &Rc<Process>, thread: Option<&Rc<Thread>>) -> Vec<u8> {
    let (space, ids) = (process.space.borrow(), process.credentials.borrow());
    let [uids, gids] =
        [ids.user, ids.group].map(|it| format!("{}\t{}\t{}\t{1}", it.real, it.effective, it.saved));
    let (resident, peak) = space.resident();
    let (ignored, caught) = process.signal_dispositions();
    let fields = [
        ("Umask", format!("{:04o}", process.umask.get())),
        ("State", state(process, thread).into()),
        ("Tgid", process.pid.to_string()),
        (
            "Pid",
            thread.map_or(process.pid, |it| it.tid.get()).to_string(),
        ),
        ("PPid", process.parent_pid().to_string()),
        ("TracerPid", "0".into()),
        ("Uid", uids),
        ("Gid", gids),
        ("VmSize", format!("{:8} kB", space.size() >> 10)),
        ("VmHWM", format!("{:8} kB", peak * 4)),
        ("VmRSS", format!("{:8} kB", resident * 4)),
        ("Threads", process.threads.borrow().len().to_string()),
        (
            "SigBlk",
            format!("{:016x}", thread.map_or(0, |it| it.blocked.get())),
        ),
        ("SigIgn", format!("{ignored:016x}")),
        ("SigCgt", format!("{caught:016x}")),
        ("NoNewPrivs", "1".into()),
        (
            "Cpus_allowed_list",
            format!("0-{}", kernel.scheduler.carriers() - 1),
        ),
    ];
    let rest = String::from_iter(
        fields
            .iter()
            .map(|(key, value)| format!("{key}:\t{value}\n")),
    );
    [
        b"Name:\t",
        &name(process, thread)[..],
        b"\n",
        rest.as_bytes(),
    ]
    .concat()
}
