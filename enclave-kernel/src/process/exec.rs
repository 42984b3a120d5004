//! `exec`. The new address space is built whole before the old one is given up.

use linux_raw_sys::auxvec::*;
use linux_raw_sys::general::{
    AT_EMPTY_PATH, AT_FDCWD, AT_SYMLINK_NOFOLLOW, RLIMIT_STACK, S_IFLNK, SIGCHLD,
};
use vmpl_abi::run::Regs;
use vmpl_outside::MAX_PATH;

use super::Program;
use super::elf::{Elf, Header, Segment};
use crate::file::transferred;
use crate::fs::{Follow, Mapping};
use crate::memory::{Area, Memory, Piece, Rights, Space, TOP};
use crate::prelude::*;
use crate::signal::Signal;
use crate::time::TICK;
use crate::{Extended, FIXED_FLAGS, xsave_size};

/// How much of a file decides what it is.
const HEAD: u64 = 256;
const MAX_SCRIPTS: usize = 5;
const MAX_STRING: usize = 128 << 10;
const MAX_NAME: usize = 15;
/// Where a movable program with an interpreter goes, give or take chance.
const PROGRAM_BASE: u64 = 0x5555_5540_0000;
const FIRST_STACK_SIZE: u64 = 128 << 10;

#[derive(Clone)]
pub struct Command {
    pub path: Vec<u8>,
    pub arguments: Vec<Vec<u8>>,
    pub environment: Vec<Vec<u8>>,
}

/// The interpreter that a script's first line names, and the one argument for it, if any.
fn interpreter_line(head: &[u8]) -> Result<Vec<Vec<u8>>> {
    let is_blank = |it: &u8| matches!(it, b' ' | b'\t');
    let trim = |text: &[u8]| {
        let start = text
            .iter()
            .position(|it| !is_blank(it))
            .unwrap_or(text.len());
        text[start
            ..text
                .iter()
                .rposition(|it| !is_blank(it))
                .map_or(start, |it| it + 1)]
            .to_vec()
    };
    let whole = head[2..]
        .split(|it| matches!(it, b'\n' | 0))
        .next()
        .unwrap_or_default();
    let words = Vec::from_iter(trim(whole).splitn(2, is_blank).map(trim));
    let is_cut = whole.len() as u64 == HEAD - 2 && words.len() == 1;
    require(!words[0].is_empty() && !is_cut, ENOEXEC).map(|()| words)
}

impl Task<'_> {
    pub fn sys_execveat(
        &self,
        start: i32,
        path: Address,
        arguments: Address,
        environment: Address,
        flags: u32,
    ) -> Result {
        only(flags, AT_EMPTY_PATH | AT_SYMLINK_NOFOLLOW)?;
        let (at, node) = self.find(start, path, flags)?;
        require(node.kind() != S_IFLNK, ELOOP)?;
        let path = match self.get_path(path)? {
            path if path.starts_with(b"/") || start == AT_FDCWD => path,
            path if path.is_empty() => format!("/dev/fd/{start}").into(),
            path => [format!("/dev/fd/{start}/").as_bytes(), &path].concat(),
        };
        let file = self.open_to_execute(at, node)?;
        let mut room = (self.process.limit(RLIMIT_STACK) / 4).clamp(128 << 10, 6 << 20) as usize;
        let (arguments, environment) = (
            self.get_strings(arguments, &mut room)?,
            self.get_strings(environment, &mut room)?,
        );
        self.execute(
            file,
            Command {
                path,
                arguments,
                environment,
            },
        )
    }

    fn get_strings(&self, array: Address, room: &mut usize) -> Result<Vec<Vec<u8>>> {
        let mut strings = Vec::new();
        while array != Address::NULL
            && let Some(address) = self
                .get::<Address>(array + 8 * strings.len() as u64)?
                .non_null()
        {
            self.kernel.reserve_memory()?;
            let string = self
                .get_string(address, MAX_STRING)
                .map_err(|it| if it == EFAULT { it } else { E2BIG })?;
            *room = room
                .checked_sub(string.len() + 1 + size_of::<Address>())
                .ok_or(E2BIG)?;
            strings.push(string);
        }
        Ok(strings)
    }

    fn open_program(&self, path: &[u8]) -> Result<Rc<File>> {
        let (at, node) = self.walk(AT_FDCWD, path, Follow::Yes)?.existing()?;
        self.open_to_execute(at, node)
    }

    pub fn execute_path(&self, command: Command) -> Result {
        self.execute(self.open_program(&command.path)?, command)
    }

    /// Whether it is a script without a `#!` line.
    pub fn is_text(&self, path: &[u8]) -> bool {
        let head = self
            .open_program(path)
            .and_then(|it| self.read_part(&it, (0, HEAD)));
        head.is_ok_and(|it| {
            !it.starts_with(b"#!") && it.iter().take_while(|&&it| it != b'\n').all(|&it| it != 0)
        })
    }

    /// At most `len` bytes from `offset` on. The caller has put a limit on `len`.
    fn read_part(&self, file: &File, (offset, len): (u64, u64)) -> Result<Vec<u8>> {
        let pieces = Vec::from_iter(
            (0..len.div_ceil(PAGE)).map(|_| Piece::new(Frame::zeroed(), 0, PAGE as usize)),
        );
        let mut into = self.kernel_buffer(&pieces);
        into.limit(len);
        let result = file.object.read(self, file, &mut into, Some(offset));
        self.kernel_buffer(&pieces)
            .take(transferred(&into, result)?)
    }

    fn read_elf(&self, file: &File) -> Result<Elf> {
        let header = Header::parse(&self.read_part(file, (0, HEAD))?)?;
        Elf::parse(&header, &self.read_part(file, header.table())?)
    }

    fn execute(&self, mut file: Rc<File>, mut command: Command) -> Result {
        if command.arguments.is_empty() {
            command.arguments.push(Vec::new());
        }
        let mut path = command.path.clone();
        for depth in 0.. {
            let head = self.read_part(&file, (0, HEAD))?;
            if !head.starts_with(b"#!") {
                break;
            }
            require(depth < MAX_SCRIPTS, ELOOP)?;
            let words = interpreter_line(&head)?;
            let script = core::mem::replace(&mut path, words[0].clone());
            command
                .arguments
                .splice(..1, words.into_iter().chain([script]));
            file = self.open_program(&path)?;
        }
        let elf = self.read_elf(&file)?;
        let interpreter = elf.interpreter.map(|part| {
            require(part.1 <= MAX_PATH as u64, ENOEXEC)?;
            let file = self.open_program(
                self.read_part(&file, part)?
                    .strip_suffix(&[0])
                    .ok_or(ENOEXEC)?,
            )?;
            self.read_elf(&file)
                .map(|elf| (file, elf))
                .map_err(|_| ELIBBAD)
        });
        let memory = Memory {
            kernel: self.kernel,
            space: Rc::new(Space::new(self.kernel.machine.clone())),
        };
        let (program, entry) =
            self.build(&memory, (file, elf), interpreter.transpose()?, &command)?;
        self.replace_program(memory.space, program, entry);
        Ok(())
    }

    /// A whole number of pages, of so many bits.
    fn random_offset(&self, bits: u32) -> u64 {
        self.kernel.machine.random() % (1 << bits) * PAGE
    }

    /// Also returns where to start.
    fn build(
        &self,
        memory: &Memory,
        (file, elf): (Rc<File>, Elf),
        interpreter: Option<(Rc<File>, Elf)>,
        command: &Command,
    ) -> Result<(Program, u64)> {
        let (space, limit) = (&memory.space, self.process.limit(RLIMIT_STACK));
        let top = TOP - self.random_offset(22);
        space.stack_limit.set(limit);
        space.ceiling.set(
            top - limit.clamp(256 << 20, 1 << 44).next_multiple_of(PAGE) - self.random_offset(28),
        );
        let base = PROGRAM_BASE + self.random_offset(28);
        let bias = self.load(memory, &file, &elf, interpreter.is_some().then_some(base))?;
        let is_among_libraries = elf.is_movable && interpreter.is_none();
        let heap = if is_among_libraries {
            base
        } else {
            elf.span.end.wrapping_add(bias)
        } + self.random_offset(13);
        space.heap.set((heap, heap));
        let loaded = interpreter
            .map(|(file, elf)| Ok((self.load(memory, &file, &elf, None)?, elf.entry)))
            .transpose()?;
        let entry = elf.entry.wrapping_add(bias);

        let (ids, kernel) = (self.process.credentials.borrow().clone(), self.kernel);
        let auxiliary = [
            (AT_PHDR, elf.table.0.wrapping_add(bias)),
            (AT_PHENT, size_of::<Segment>() as u64),
            (AT_PHNUM, elf.table.1),
            (AT_BASE, loaded.map_or(0, |it| it.0)),
            (AT_ENTRY, entry),
            (AT_PAGESZ, PAGE),
            (AT_CLKTCK, 1_000_000_000 / TICK),
            (AT_HWCAP, kernel.cpuid(1, 0)[3].into()),
            // WRFSBASE and its like are on.
            (AT_HWCAP2, 2),
            (
                AT_MINSIGSTKSZ,
                xsave_size(kernel.machine.xsave_features()) as u64 + 1024,
            ),
            (AT_UID, ids.user.real.into()),
            (AT_EUID, ids.user.effective.into()),
            (AT_GID, ids.group.real.into()),
            (AT_EGID, ids.group.effective.into()),
            // Up to the id that no running thread shares.
            (AT_RSEQ_FEATURE_SIZE, 28),
            (AT_RSEQ_ALIGN, 32),
            (AT_SECURE, 0),
            (AT_FLAGS, 0),
        ];
        let (mut program, image) = self.lay_out_stack(top, command, &auxiliary);
        let rights = if elf.wants_executable_stack {
            Rights::all()
        } else {
            Rights::DATA
        };
        self.check_code(rights)?;
        let mut stack = Area::new(top, rights, None);
        stack.is_stack = true;
        space.map(Address(program.stack).page() - FIRST_STACK_SIZE, stack)?;
        memory.write(Address(program.stack), &image)?;
        program.file = Some(file);
        Ok((
            program,
            loaded.map_or(entry, |(bias, entry)| entry.wrapping_add(bias)),
        ))
    }

    fn check_code(&self, rights: Rights) -> Result {
        require(
            !self.kernel.policy.refuse_jit || !rights.contains(Rights::WRITE | Rights::EXECUTE),
            EACCES,
        )
    }

    /// Maps the segments, near `base` if they can move. Returns by how much they have.
    fn load(&self, memory: &Memory, file: &Rc<File>, elf: &Elf, base: Option<u64>) -> Result<u64> {
        let (space, len) = (&memory.space, elf.span.end - elf.span.start);
        let start = match elf.is_movable {
            true => base
                .map_or_else(|| space.place(len + elf.alignment - PAGE), Ok)?
                .next_multiple_of(elf.alignment),
            false => elf.span.start,
        };
        require(
            start + len <= TOP && space.is_free(&(start..start + len)),
            ENOMEM,
        )?;
        let mapping = Mapping::new(self, file.clone(), false, Rights::READ)?;
        for segment in &elf.segments {
            let (address, rights) = (
                Address(start + (segment.address - elf.span.start)),
                segment.rights(),
            );
            let (file_end, end) = (
                address.0 + segment.file_size,
                (address.0 + segment.memory_size).next_multiple_of(PAGE),
            );
            let zeros = if segment.file_size == 0 {
                address.page()
            } else {
                file_end.next_multiple_of(PAGE)
            };
            self.check_code(rights)?;
            if segment.file_size > 0 {
                let file = Some((mapping.clone(), Address(segment.offset).page()));
                space.map(address.page(), Area::new(zeros, rights, file))?;
                if segment.memory_size > segment.file_size && rights.contains(Rights::WRITE) {
                    memory
                        .write(Address(file_end), &vec![0; (zeros - file_end) as usize])
                        .map_err(|_| ENOEXEC)?;
                }
            }
            if zeros < end {
                space.map(zeros, Area::new(end, rights, None))?;
            }
        }
        Ok(start.wrapping_sub(elf.span.start))
    }

    /// The first contents of a stack that ends at `top`, as the System V ABI has them.
    fn lay_out_stack(
        &self,
        top: u64,
        command: &Command,
        auxiliary: &[(u32, u64)],
    ) -> (Program, Vec<u8>) {
        let random = [self.kernel.machine.random(), self.kernel.machine.random()];
        let (mut strings, mut offsets) = ([random.as_bytes(), b"x86_64\0"].concat(), Vec::new());
        for string in command
            .arguments
            .iter()
            .chain(&command.environment)
            .chain([&command.path])
        {
            offsets.push(strings.len() as u64);
            strings.extend(string.iter().chain(&[0]));
        }
        let base = top - 8 - strings.len() as u64;
        let addresses = Vec::from_iter(offsets.into_iter().map(|it| base + it));
        let (arguments, rest) = addresses.split_at(command.arguments.len());
        let (environment, path) = rest.split_at(command.environment.len());
        let mut words = [
            &[arguments.len() as u64],
            arguments,
            &[0],
            environment,
            &[0],
        ]
        .concat();
        let places = [
            (AT_RANDOM, base),
            (AT_PLATFORM, base + size_of_val(&random) as u64),
            (AT_EXECFN, path[0]),
            (AT_NULL, 0),
        ];
        words.extend(
            auxiliary
                .iter()
                .chain(&places)
                .flat_map(|&(key, value)| [key.into(), value]),
        );

        let stack = (base - words.as_bytes().len() as u64) & !15;
        let mut image = words.as_bytes().to_vec();
        image.resize((base - stack) as usize, 0);
        image.extend(strings);
        let name = command
            .path
            .rsplit(|&it| it == b'/')
            .next()
            .unwrap_or_default();
        let program = Program {
            file: None,
            name: name[..name.len().min(MAX_NAME)].into(),
            arguments: arguments[0]..rest[0],
            environment: rest[0]..path[0],
            stack,
        };
        (program, image)
    }

    /// From here on nothing can fail.
    fn replace_program(&self, space: Rc<Space>, program: Program, entry: u64) {
        let (kernel, process, thread) = (self.kernel, self.process, self.thread);
        process.halt_threads();
        process
            .threads()
            .iter()
            .filter(|it| !Rc::ptr_eq(it, thread))
            .for_each(|it| kernel.end_thread(it));
        self.release_futexes();
        kernel.processes.remove(thread);
        thread.tid.set(process.pid);
        kernel.processes.add(thread);

        process.leave_space();
        process.space.replace(space);
        process.unshare_descriptors();
        process.descriptors.borrow().close_on_exec();
        process.actions.borrow_mut().forget_handlers();
        process.timers.delete_created();
        process.credentials.borrow_mut().on_exec();
        process.has_executed.set(true);
        process.exit_signal.set(Some(Signal::of(SIGCHLD)));
        thread.alt_stack.take();
        thread.rseq.clear();
        thread.is_signaled.set(true);
        thread.name.replace(program.name.clone());
        thread.regs.replace(Regs {
            rip: entry,
            rsp: program.stack,
            rflags: FIXED_FLAGS,
            ..Regs::new_zeroed()
        });
        self.with_extended(|it| *it = Extended::default());
        process.program.replace(program);
    }
}
