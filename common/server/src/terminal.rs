//! The few things that an enclave may ask of a terminal. Typing into it is not among them.

use std::os::fd::AsFd;

use rustix::io::Errno;
use rustix::termios::{self, QueueSelector};
use vmpl_outside::{HandleId, Reply, Terminal};
use vmpl_shared::Bytes;

use crate::handles::Handles;
use crate::{Answer, Keyboard, done, raw};

const TERMIOS_SIZE: usize = 36;
const TERMIOS2_SIZE: usize = size_of::<libc::termios2>();
const WINSIZE_SIZE: usize = size_of::<libc::winsize>();

impl Handles {
    /// EIO for a terminal whose keys are not for the worker, as for one that has hung up.
    pub fn check_keyboard(&self, id: HandleId) -> rustix::io::Result<()> {
        let is_closed = self
            .namespace
            .as_ref()
            .is_some_and(|it| it.keyboard == Keyboard::Closed);
        let is_terminal = || self.all.get(&id).is_some_and(|it| termios::isatty(&it.fd));
        (!is_closed || !is_terminal())
            .then_some(())
            .ok_or(Errno::IO)
    }

    pub fn terminal(
        &mut self,
        id: HandleId,
        action: Terminal,
        payload: &Bytes,
        room: &Bytes,
    ) -> Answer {
        self.drain(id);
        // A worker could set a serial line so that it never drains.
        let waits = self.namespace.is_none();
        let keyboard = self.namespace.as_ref().map(|it| it.keyboard);
        let fd = self.get(id)?.fd.as_fd();
        let action = match action {
            // In a guest, these would reach only the guest's own terminal.
            Terminal::SetSize if keyboard.is_some() => return done(termios::tcgetattr(fd)),
            Terminal::SetMode { .. } | Terminal::Discard(_)
                if keyboard.is_some_and(|it| it != Keyboard::Keys) =>
            {
                return done(termios::tcgetattr(fd));
            }
            Terminal::Unread if keyboard == Some(Keyboard::Closed) && termios::isatty(fd) => {
                return Err(Errno::IO);
            }
            Terminal::SetMode { when: when @ 1..3 } if !waits => {
                if when == 2 {
                    termios::tcflush(fd, QueueSelector::IFlush)?;
                }
                Terminal::SetMode { when: 0 }
            }
            _ => action,
        };
        let queues = [
            QueueSelector::IFlush,
            QueueSelector::OFlush,
            QueueSelector::IOFlush,
        ];
        let (request, returned) = match (action, payload.len()) {
            (Terminal::GetMode, 0) => (libc::TCGETS2, TERMIOS2_SIZE),
            (Terminal::SetMode { when: when @ 0..3 }, TERMIOS_SIZE) => {
                (libc::TCSETS + u64::from(when), 0)
            }
            (Terminal::SetMode { when: when @ 0..3 }, TERMIOS2_SIZE) => {
                (libc::TCSETS2 + u64::from(when), 0)
            }
            (Terminal::GetSize, 0) => (libc::TIOCGWINSZ, WINSIZE_SIZE),
            (Terminal::SetSize, WINSIZE_SIZE) => (libc::TIOCSWINSZ, 0),
            (Terminal::Unread, 0) => (libc::FIONREAD, size_of::<libc::c_int>()),
            (Terminal::Drain, 0) if !waits => return done(termios::tcgetattr(fd)),
            (Terminal::Drain, 0) => return done(termios::tcdrain(fd)),
            (Terminal::Discard(queue @ 0..3), 0) => {
                return done(termios::tcflush(fd, queues[usize::from(queue)]));
            }
            _ => return Err(Errno::INVAL),
        };
        let mut argument = [0; TERMIOS2_SIZE];
        payload.read(&mut argument[..payload.len()]);
        #[expect(unsafe_code, reason = "passes Linux's structures on as they are")]
        // SAFETY: none of these requests reads or writes more than a `termios2`, or follows a pointer.
        unsafe { raw::ioctl(fd, request, &mut argument) }?;
        (returned <= room.len())
            .then(|| room.write(&argument[..returned]))
            .ok_or(Errno::INVAL)?;
        Ok((Reply::Done, returned))
    }
}
