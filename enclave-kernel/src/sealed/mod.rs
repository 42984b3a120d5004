//! A sealed service: a program that can tell a client's data to that client alone.
//!
//! When the program first reads stdin, the machine takes a snapshot of this whole kernel, with its heap. Each
//! client gets a *clone*: a separate instance that starts from that copy, in memory of its own. So no id, cache
//! or count can show one clone to another. Clones share only the snapshot's pages, which are *frozen*: a clone
//! copies one before it writes. And a clone has no way to the server, so whatever it does, Linux hears nothing.
//!
//! The original instance never runs the program again. It only [serves](serving) clients.

mod mailbox;
mod serving;
mod streams;

use vmpl_bundle::Sealed;
use vmpl_channel::ending;
use vmpl_outside::Ending;

pub use serving::{Progress, Turn};
pub use streams::Standard;

use crate::prelude::*;
use mailbox::Mailbox;

pub struct Service {
    terms: Sealed,
    phase: Cell<Phase>,
    /// Those that wait for the request.
    readers: Rc<WaitQueue>,
    /// What the program has printed while it loaded. It starts each reply.
    prologue: RefCell<Vec<u8>>,
    /// One for each clone. A clone keeps only its own.
    mailboxes: RefCell<Vec<Mailbox>>,
    /// In a clone: how much of the request has been read.
    position: Cell<usize>,
    slots: serving::Slots,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Loading,
    /// The program has asked for its input.
    Loaded,
    Serving,
    Clone,
}

impl Service {
    pub fn new(terms: Sealed, carriers: usize) -> Self {
        Self {
            terms,
            phase: Cell::new(Phase::Loading),
            readers: Rc::default(),
            prologue: RefCell::default(),
            mailboxes: RefCell::default(),
            position: Cell::new(0),
            slots: serving::Slots::new(carriers),
        }
    }
}

impl Kernel {
    fn service_in(&self, phase: Phase) -> Option<&Service> {
        self.service.as_ref().filter(|it| it.phase.get() == phase)
    }

    pub(crate) fn is_serving(&self) -> bool {
        self.service_in(Phase::Serving).is_some()
    }

    pub(crate) fn is_clone(&self) -> bool {
        self.service_in(Phase::Clone).is_some()
    }

    pub(crate) fn is_due_for_snapshot(&self) -> bool {
        self.service_in(Phase::Loaded).is_some()
    }

    /// No thread is on a carrier, and nothing is borrowed. If it fails, the enclave ends.
    pub(crate) fn take_snapshot(&self) {
        let service = self.service_in(Phase::Loaded).expect("it is due");
        let (terms, clients) = (service.terms, service.terms.clients as usize);
        if self.load_all_files().is_err() {
            return self.end(Ending::NotLoaded);
        }
        self.close_recent();
        self.link.flush();
        let mailboxes = (0..clients).map(|_| Mailbox::new(self, terms));
        let Ok(mailboxes) = mailboxes.collect() else {
            return self.end(Ending::OutOfMemory);
        };
        service.mailboxes.replace(mailboxes);

        // The rest is for their copies of the kernel, and for the server.
        let share = (self.free_memory() / 2 / clients as u64).next_multiple_of(1 << 20);
        let each = (terms.memory).unwrap_or(share.clamp(1 << 20, Sealed::DEFAULT_MEMORY));
        let shared = self.machine.memory_used();
        if !self.machine.take_snapshot(clients, each) {
            return self.end(Ending::OutOfMemory);
        }
        service.phase.set(Phase::Serving);
        service.slots.open(clients, shared, each);
    }

    /// The first thing that a copy of the snapshot does, before its client has come.
    pub fn become_clone(&self, number: usize) {
        let service = self.service_in(Phase::Loaded).expect("this is a snapshot");
        service.phase.set(Phase::Clone);
        self.link.sever();
        let own = service.mailboxes.take().swap_remove(number);
        service.mailboxes.replace(vec![own]);

        for process in self.processes.all() {
            process.space.borrow().thaw();
        }
        self.scheduler.forget_spaces();
    }

    /// The second, once the request is in the mailbox.
    pub fn start_clone(&self) {
        let service = self.service_in(Phase::Clone).expect("this is a clone");
        service.reply(self, 1, &service.prologue.take());
        service.readers.wake(crate::file::READABLE);
    }

    /// Tells a clone's client how it has ended. Otherwise it returns what the server is to be told.
    pub(crate) fn seal_ending(&self, ending: Ending) -> Option<Ending> {
        let Some(service) = self.service_in(Phase::Clone) else {
            return Some(match ending {
                Ending::Exited(status) if self.service.is_some() => Ending::NeverRead(status),
                other => other,
            });
        };
        let (how, status) = match ending {
            Ending::Exited(status) => (ending::EXITED, status),
            Ending::Signaled(signal) => (ending::SIGNALED, signal),
            Ending::KilledByPolicy => (ending::KILLED_BY_POLICY, 0),
            Ending::OutOfMemory => (ending::OUT_OF_MEMORY, 0),
            _ => (ending::FAILED, 0),
        };
        service.mailboxes.borrow()[0].conclude(how, status);
        None
    }
}
