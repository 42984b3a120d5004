//! `fcntl` and `ioctl`.

use linux_raw_sys::general::*;
use linux_raw_sys::ioctl::{FIOASYNC, FIOCLEX, FIONBIO, FIONCLEX, FIONREAD};

use super::Stream;
use super::pipe::End;
use crate::prelude::*;

/// The flags that `F_SETFL` changes.
const SETTABLE: u32 = O_APPEND | O_NONBLOCK | O_DIRECT | O_NOATIME | FASYNC;

impl Task<'_> {
    pub fn sys_fcntl(&self, fd: u32, command: u32, argument: u64) -> Result<u64> {
        let (file, number) = (self.any_file(fd)?, argument as u32);
        match command {
            F_DUPFD | F_DUPFD_CLOEXEC => {
                require(
                    u64::from(number) < self.process.limit(RLIMIT_NOFILE),
                    EINVAL,
                )?;
                self.install_from(number, file, command == F_DUPFD_CLOEXEC)
            }
            F_GETFD => self.close_on_exec(fd, None).map(u64::from),
            F_SETFD => self
                .close_on_exec(fd, Some(number & FD_CLOEXEC != 0))
                .map(|_| 0),
            F_GETFL => Ok((file.flags.get() | O_LARGEFILE).into()),
            _ if file.flags.get() & O_PATH != 0 => Err(EBADF),
            F_SETFL => {
                file.flags.update(|it| it & !SETTABLE | number & SETTABLE);
                Ok(0)
            }
            F_GETLK | F_SETLK | F_SETLKW | F_OFD_GETLK | F_OFD_SETLK | F_OFD_SETLKW => self
                .lock_bytes(&file, command, Address(argument))
                .map(|()| 0),
            F_GETPIPE_SZ | F_SETPIPE_SZ => {
                let wanted = (command == F_SETPIPE_SZ).then_some(number);
                file.object_as::<End>()
                    .ok_or(EBADF)?
                    .resize(wanted)
                    .map(|it| it as u64)
            }
            // nginx asks for SIGIO, and relies on epoll.
            F_SETOWN | F_GETOWN => Ok(0),
            _ => Err(EINVAL),
        }
    }

    pub fn sys_ioctl(&self, fd: u32, command: u32, argument: Address) -> Result {
        let file = self.file(fd)?;
        match command {
            FIOCLEX | FIONCLEX => self.close_on_exec(fd, Some(command == FIOCLEX)).map(drop),
            FIONBIO | FIOASYNC => {
                let (flag, is_on) = (
                    if command == FIONBIO {
                        O_NONBLOCK
                    } else {
                        FASYNC
                    },
                    self.get::<u32>(argument)? != 0,
                );
                file.flags
                    .update(|it| if is_on { it | flag } else { it & !flag });
                Ok(())
            }
            FIONREAD => self.put(
                argument,
                &(file.object.unread(self, &file)?.min(i32::MAX as u64) as u32),
            ),
            _ => file
                .object_as::<Stream>()
                .ok_or(ENOTTY)?
                .control(self, command, argument),
        }
    }
}
