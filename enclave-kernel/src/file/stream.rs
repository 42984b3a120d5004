//! An outside file that others may be reading too: an inherited descriptor, a terminal, a FIFO.
//!
//! Nothing is read ahead, since it would be lost to them, but for a remote job's input: a round trip for each
//! byte that a shell reads would be too dear. Writes are posted.

use linux_raw_sys::general::*;
use linux_raw_sys::ioctl::*;
use vmpl_outside::{Attributes, MAX_PAYLOAD, Position, Reply, Request, Terminal as Action};

use super::{ByteQueue, READABLE, WRITABLE, when};
use crate::fs::Body;
use crate::outside::Handle;
use crate::prelude::*;

const TERMIOS_SIZE: usize = 36;
const TERMIOS2_SIZE: usize = 44;
const WINSIZE_SIZE: usize = 8;

/// To Linux, the enclave is one process. Which of its groups has the terminal is settled in here.
pub struct Terminal {
    pub foreground: Cell<u32>,
}

impl Terminal {
    pub fn new(group: u32) -> Self {
        Self {
            foreground: Cell::new(group),
        }
    }
}

pub struct Stream {
    handle: Rc<Handle>,
    /// It is always ready, and has offsets.
    is_file: bool,
    /// It may be a terminal.
    is_device: bool,
}

impl Stream {
    pub fn new(handle: Rc<Handle>, attributes: &Attributes) -> Self {
        let kind = attributes.mode & S_IFMT;
        Self {
            handle,
            is_file: matches!(kind, S_IFREG | S_IFBLK),
            is_device: kind == S_IFCHR,
        }
    }

    /// How much has been read ahead.
    fn surplus(&self) -> usize {
        self.handle.inbox.borrow().bytes.len()
    }

    fn read_surplus(&self, into: &mut Buffer) -> Result {
        let bytes = &mut self.handle.inbox.borrow_mut().bytes;
        bytes.read(into, usize::MAX).map(drop)
    }

    /// Asks once, and then relies on the server's news.
    fn is_readable(&self) -> bool {
        let mut inbox = self.handle.inbox.borrow_mut();
        if !inbox.is_readable && !inbox.is_watched {
            inbox.is_watched =
                self.handle.link.order(Request::Watch(self.handle.id)) == Err(EAGAIN);
            inbox.is_readable = !inbox.is_watched;
        }
        inbox.is_readable
    }

    /// Makes a request whose reply has exactly `len` bytes.
    fn ask(&self, action: Action, payload: &[u8], len: usize) -> Result<Vec<u8>> {
        let Handle { id, link, .. } = &*self.handle;
        let reply = link.trade(
            Request::Terminal {
                handle: *id,
                action,
            },
            payload,
            len,
        )?;
        link.believe(reply.len() == len, "a terminal's answer is cut short")
            .map(|()| reply)
    }

    pub(super) fn control(&self, task: &Task, command: u32, argument: Address) -> Result {
        require(self.is_device, ENOTTY)?;
        let mode = || self.ask(Action::GetMode, &[], TERMIOS2_SIZE);
        let set = |action, len| {
            self.ask(action, &task.get_bytes(argument, len)?, 0)
                .map(drop)
        };
        let foreground = &task.kernel.terminal.foreground;
        match command {
            TCGETS => task.put(argument, &mode()?[..TERMIOS_SIZE]),
            TCGETS2 => task.put(argument, &mode()?[..]),
            TCSETS..=TCSETSF => set(
                Action::SetMode {
                    when: (command - TCSETS) as u8,
                },
                TERMIOS_SIZE,
            ),
            TCSETS2..=TCSETSF2 => set(
                Action::SetMode {
                    when: (command - TCSETS2) as u8,
                },
                TERMIOS2_SIZE,
            ),
            TIOCGWINSZ => task.put(argument, &self.ask(Action::GetSize, &[], WINSIZE_SIZE)?[..]),
            TIOCSWINSZ => set(Action::SetSize, WINSIZE_SIZE),
            TCSBRK => self.ask(Action::Drain, &[], 0).map(drop),
            TCFLSH => self
                .ask(Action::Discard(argument.0.min(3) as u8), &[], 0)
                .map(drop),
            TIOCGPGRP => mode().and_then(|_| task.put(argument, &foreground.get())),
            TIOCGSID => mode().and_then(|_| task.put(argument, &task.process.session.get())),
            TIOCSPGRP => {
                let group = mode().and_then(|_| task.get(argument))?;
                require(!task.kernel.processes.in_group(group).is_empty(), ESRCH)
                    .map(|()| foreground.set(group))
            }
            _ => Err(ENOTTY),
        }
    }
}

/// Whoever reads the file next, outside too, goes on where the program has stopped.
impl Drop for Stream {
    fn drop(&mut self) {
        if self.is_file && self.surplus() > 0 {
            let surplus = core::mem::take(&mut self.handle.inbox.borrow_mut().bytes).len() as u64;
            self.handle.link.post(Request::Seek {
                handle: self.handle.id,
                offset: -surplus.cast_signed(),
                whence: SEEK_CUR,
            });
        }
    }
}

impl Object for Stream {
    fn has_offsets(&self) -> bool {
        self.is_file
    }

    fn read(&self, task: &Task, file: &File, into: &mut Buffer, offset: Option<u64>) -> Result {
        let handle = &self.handle;
        if into.left() == 0 {
            return Ok(());
        }
        if offset.is_none() && self.surplus() > 0 {
            self.read_surplus(into)?;
            // A file's read is short only at its end.
            if !self.is_file || into.left() == 0 || self.surplus() > 0 {
                return Ok(());
            }
        }
        let is_input =
            matches!(file.inode.body, Body::Inherited(_)) && !file.can_write() && !self.is_device;
        let reads_ahead = handle.link.is_remote && is_input && offset.is_none();
        let len = if reads_ahead {
            MAX_PAYLOAD
        } else {
            into.left().min(MAX_PAYLOAD)
        };
        require(!handle.inbox.borrow().is_watched, EAGAIN)?;
        let request = Request::Read {
            handle: handle.id,
            offset,
            len,
        };
        let result =
            handle
                .link
                .exchange(request, &[], len, |reply, bytes| match (reply, offset) {
                    (Reply::Done, None) | (Reply::Attributes(_), Some(_)) => Ok(bytes.to_vec()),
                    _ => Err(handle.link.misfit()),
                });
        let mut inbox = handle.inbox.borrow_mut();
        // With that answer, the server starts to watch it.
        (inbox.is_readable, inbox.is_watched) = (false, result == Err(EAGAIN) && !self.is_file);
        drop(inbox);
        task.kernel.expect_changes();
        // An edge-triggered watch cannot know whether more is waiting.
        result.is_ok().then(|| handle.queue.wake(READABLE));
        if !reads_ahead {
            return into.put(&result?).map(drop);
        }
        handle.inbox.borrow_mut().bytes.push(result?);
        self.read_surplus(into)
    }

    fn write(&self, _: &Task, _: &File, from: &mut Buffer, offset: Option<u64>) -> Result {
        let handle = &self.handle;
        match handle.error.get() {
            Some(EPIPE) => return Err(EPIPE),
            Some(_) => {
                return handle.error.take().map_or(Ok(()), |errno| {
                    handle.flush(vmpl_outside::Durability::None).and(Err(errno))
                });
            }
            None if offset.is_none() && !self.is_file => return handle.send(from),
            None => {}
        }
        while from.left() > 0 {
            let at = offset.map_or(Position::Current, |it| {
                Position::At(it + from.done() as u64)
            });
            handle.write(at, &from.pin(MAX_PAYLOAD)?)?;
        }
        Ok(())
    }

    fn seek(&self, _: &Task, _: &File, offset: i64, whence: u32) -> Result<u64> {
        let Handle { id, link, .. } = &*self.handle;
        require(self.is_file || self.is_device, ESPIPE)?;
        let surplus = if whence == SEEK_CUR {
            (self.surplus() as u64).cast_signed()
        } else {
            0
        };
        let offset = offset.checked_sub(surplus).ok_or(EINVAL)?;
        match link.call(Request::Seek {
            handle: *id,
            offset,
            whence,
        })? {
            Reply::Number(position) if position.cast_signed() >= 0 => {
                self.handle.inbox.borrow_mut().bytes = ByteQueue::default();
                Ok(position)
            }
            _ => Err(link.misfit()),
        }
    }

    fn poll(&self, _: &Task) -> u32 {
        when(
            self.is_file || self.surplus() > 0 || self.is_readable(),
            READABLE,
        ) | when(self.handle.can_send(), WRITABLE)
            | when(self.handle.error.get().is_some(), POLLERR)
    }

    fn queue(&self) -> Option<&WaitQueue> {
        (!self.is_file).then_some(&self.handle.queue)
    }

    fn unread(&self, _: &Task, _: &File) -> Result<u64> {
        let count = self.ask(Action::Unread, &[], size_of::<u32>())?;
        Ok(u64::from(u32::read_from_bytes(&count).unwrap_or(0)) + self.surplus() as u64)
    }
}
