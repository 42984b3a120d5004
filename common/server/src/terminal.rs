//! The few things that an enclave may ask of a terminal. Typing into it is not among them.

use std::os::fd::AsFd;

use rustix::io::Errno;
use rustix::termios::{self, QueueSelector};
use vmpl_outside::{HandleId, Reply, Terminal};
use vmpl_shared::Bytes;

use crate::handles::Handles;
use crate::{Answer, done, raw};

const TERMIOS_SIZE: usize = 36;
const TERMIOS2_SIZE: usize = size_of::<libc::termios2>();
const WINSIZE_SIZE: usize = size_of::<libc::winsize>();

impl Handles {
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
        let fd = self.get(id)?.fd.as_fd();
        let action = match action {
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
