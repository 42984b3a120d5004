//! The three streams of a sealed service. To the program they are pipes.

use linux_raw_sys::general::{O_RDONLY, O_WRONLY, POLLHUP, S_IFIFO};
use vmpl_channel::{REQUEST_HEADER, ending};
use vmpl_outside::Ending;

use super::{Phase, Service};
use crate::file::{READABLE, WRITABLE, when};
use crate::fs::{Body, Location, Volume};
use crate::prelude::*;

/// So much is copied at a time.
const STEP: usize = 16 << 10;

#[derive(Clone)]
pub struct Standard {
    fd: u32,
    queue: Rc<WaitQueue>,
    /// For stderr: where it leads while the program loads.
    operator: Option<Rc<File>>,
}

impl Task<'_> {
    pub fn install_sealed_streams(&self, service: &Service) -> Result {
        for (fd, access) in [(0, O_RDONLY), (1, O_WRONLY), (2, O_WRONLY)] {
            let stream = Standard {
                fd,
                queue: service.readers.clone(),
                operator: self.file(fd).ok().filter(|_| fd == 2),
            };
            let body = Body::Standard(stream.clone());
            let node = self.new_inode(Volume::Unnamed as u64, S_IFIFO | 0o600, body);
            let at = Location::nowhere(format!("pipe:[{}]", node.attributes.borrow().inode));
            self.install_at(fd, File::new(node, at, access, stream), false)?;
        }
        Ok(())
    }
}

impl Service {
    /// In a clone. More than fits ends it.
    pub(super) fn reply(&self, kernel: &Kernel, fd: u32, bytes: &[u8]) {
        let mailbox = &self.mailboxes.borrow()[0];
        if !mailbox.append(fd, bytes) {
            mailbox.conclude(ending::REPLY_TOO_LARGE, 0);
            kernel.end(Ending::KilledByPolicy);
        }
    }

    /// How much of the request is left. Asking is what ends the loading.
    fn unread(&self, task: &Task) -> Result<usize> {
        if self.phase.get() != Phase::Clone {
            self.phase.set(Phase::Loaded);
            self.readers.add(task.thread);
            return Err(WAIT);
        }
        let len = self.mailboxes.borrow()[0].request_len();
        Ok(len.ok_or(EIO)? - self.position.get())
    }
}

fn service<'a>(task: &Task<'a>) -> &'a Service {
    let service = task.kernel.service.as_ref();
    service.expect("only a service has such streams")
}

impl Standard {
    fn operator(&self, task: &Task) -> Option<&Rc<File>> {
        self.operator.as_ref().filter(|_| !task.kernel.is_clone())
    }
}

impl Object for Standard {
    fn read(&self, task: &Task, _: &File, into: &mut Buffer, _: Option<u64>) -> Result {
        let service = service(task);
        require(self.fd == 0, EBADF)?;
        into.limit(service.unread(task)? as u64);
        while into.left() > 0 {
            let (start, len) = (service.position.get(), into.left().min(STEP));
            let bytes = (service.mailboxes.borrow()[0].request).read(REQUEST_HEADER + start, len);
            service.position.set(start + into.put(&bytes)?);
        }
        Ok(())
    }

    fn write(&self, task: &Task, _: &File, from: &mut Buffer, _: Option<u64>) -> Result {
        let (kernel, service) = (task.kernel, service(task));
        require(self.fd != 0, EBADF)?;
        if let Some(file) = self.operator(task) {
            return file.object.write(task, file, from, None);
        }
        while from.left() > 0 && kernel.ending.get().is_none() {
            let (bytes, mut prologue) = (from.take(STEP)?, service.prologue.borrow_mut());
            if kernel.is_clone() {
                service.reply(kernel, self.fd, &bytes);
            } else if self.fd == 1 && prologue.len() <= service.terms.reply as usize {
                prologue.extend(bytes);
            }
        }
        Ok(())
    }

    /// Many runtimes poll stdin as they start, so that must not take the snapshot.
    fn poll(&self, task: &Task) -> u32 {
        match (self.fd, self.operator(task)) {
            (0, _) => READABLE | when(task.kernel.is_clone(), POLLHUP),
            (_, Some(file)) => file.object.poll(task),
            _ => WRITABLE,
        }
    }

    fn queue(&self) -> Option<&WaitQueue> {
        let operators = self.operator.as_ref().and_then(|it| it.object.queue());
        operators.or(Some(&self.queue))
    }

    fn unread(&self, task: &Task, _: &File) -> Result<u64> {
        match self.fd {
            0 => service(task).unread(task).map(|it| it as u64),
            _ => Ok(0),
        }
    }
}
