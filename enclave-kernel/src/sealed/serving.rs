//! The original instance, after the snapshot: it carries requests in and replies out, and lends its carriers.
//!
//! Linux and other clients see all that is decided here, so nothing here may depend on what a clone does. A
//! clone gets whole slices in turn from its request to its reply, whether it computes, sleeps or has ended.
//! With a quantum, the one exception is which multiple of that the reply leaves at.

use vmpl_channel::{Answer, MAX_PLAIN, ending};
use vmpl_outside::{Ending, Notice};

use super::mailbox::Mailbox;
use super::{Phase, Service};
use crate::Next;
use crate::bundle::Visitor;
use crate::prelude::*;

/// What a carrier is lent for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Turn {
    /// Zero all of the clone's memory, however little it has used, and then make a new one there.
    Renew,
    /// Run it until the slice is over, and come back no earlier.
    Run,
}

/// What has come of a [`Turn`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    Unfinished,
    /// The new one took so many nanoseconds.
    Renewed(u64),
    Ended,
    OutOfMemory,
    /// Its kernel has failed one of its own checks.
    Failed,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Used,
    Fresh,
    /// Its reply leaves when it is `due`.
    Running {
        started: u64,
        due: u64,
    },
}

/// The place of one clone.
struct Slot {
    state: State,
    /// A carrier is out with it, so its mailbox is not ours.
    is_lent: bool,
    client: Option<Client>,
}

struct Client {
    visitor: Visitor,
    stage: Stage,
}

/// With the number of bytes so far.
#[derive(Clone, Copy)]
enum Stage {
    Sending(usize),
    Waiting,
    Receiving(usize),
}

pub struct Slots {
    all: RefCell<Vec<Slot>>,
    /// The last that had a turn.
    last: Cell<usize>,
    /// For each carrier, whether it has had work lately.
    are_busy: Vec<Cell<bool>>,
    /// The sizes for [`Notice::Serving`], until that is sent.
    unannounced: Cell<Option<(u64, u64)>>,
}

impl Slots {
    pub fn new(carriers: usize) -> Self {
        Self {
            all: RefCell::default(),
            last: Cell::new(0),
            are_busy: vec![Cell::new(false); carriers],
            unannounced: Cell::new(None),
        }
    }

    pub fn open(&self, count: usize, shared: u64, each: u64) {
        self.all.borrow_mut().resize_with(count, || Slot {
            state: State::Used,
            is_lent: false,
            client: None,
        });
        self.unannounced.set(Some((shared, each)));
    }
}

impl Kernel {
    /// Stands in for [`Self::step`]. The program's threads, timers and pages stay as the snapshot has them.
    pub(crate) fn serve(&self, carrier: usize) -> Next {
        let service = self.service_in(Phase::Serving).expect("it is serving");
        self.take_events();
        self.tend_bundle();
        if let Some(lie) = self.link.lie() {
            return Next::Fooled(lie);
        }
        if let Some(ending) = self.ending.get() {
            if !self.scheduler.has_ended.replace(true) {
                self.link.end(ending);
            }
            return Next::Ended;
        }
        let (slots, mut all) = (&service.slots, service.slots.all.borrow_mut());
        for (slot, mailbox) in all.iter_mut().zip(&*service.mailboxes.borrow()) {
            self.tend_slot(service, slot, mailbox);
        }

        let mut order = (1..=all.len()).map(|it| (slots.last.get() + it) % all.len());
        let next = order.find(|&it| all[it].state != State::Fresh && !all[it].is_lent);
        slots.are_busy[carrier].set(next.is_some());
        let Some(number) = next else {
            self.link.flush();
            let clients = all
                .iter()
                .filter_map(|it| it.client.as_ref()?.visitor.deadline);
            let deadline = clients.chain(self.bundle_deadline()).min();
            return Next::Idle(deadline.map(|it| it.saturating_sub(self.clock.now())));
        };
        slots.last.set(number);
        all[number].is_lent = true;
        match all[number].state {
            State::Used => Next::Lend(number, Turn::Renew),
            _ => Next::Lend(number, Turn::Run),
        }
    }

    /// Follows each [`Next::Lend`], in place of [`Self::step`].
    pub fn end_turn(&self, number: usize, progress: Progress) -> Next {
        let service = self.service_in(Phase::Serving).expect("it is serving");
        let (slots, mut all) = (&service.slots, service.slots.all.borrow_mut());
        let mailbox = &service.mailboxes.borrow()[number];
        all[number].is_lent = false;
        // In any case: each reading moves a clock that the host has stalled, so Linux could count them.
        let now = self.clock.now();
        match (&mut all[number].state, progress) {
            (_, Progress::Unfinished) => {}
            (state, Progress::Renewed(_)) => *state = State::Fresh,
            (State::Running { started, due }, _) => {
                let how = match progress {
                    Progress::OutOfMemory => ending::OUT_OF_MEMORY,
                    _ => ending::FAILED,
                };
                // One that has ended in good order has said how.
                mailbox.conclude(how, 0);
                let taken = now - *started;
                let quantum = service.terms.quantum.unwrap_or(service.terms.time);
                *due = (*due).min(*started + taken.next_multiple_of(quantum));
            }
            // It has had no client yet, and the next would fail alike.
            _ => self.end(Ending::OutOfMemory),
        }

        let unfinished = all.iter().filter(|it| it.state != State::Fresh).count();
        if let (0, Progress::Renewed(cloning)) = (unfinished, progress)
            && let Some((shared, each)) = slots.unannounced.take()
        {
            self.notify(Notice::Serving {
                shared,
                each,
                cloning,
            });
        }
        let busy = slots.are_busy.iter().filter(|it| it.get()).count();
        Next::Yield {
            has_posted: self.link.flush(),
            wants_carrier: busy < unfinished.min(slots.are_busy.len()),
        }
    }

    fn tend_slot(&self, service: &Service, slot: &mut Slot, mailbox: &Mailbox) {
        if slot.is_lent {
            return;
        }
        let is_open = service.slots.unannounced.get().is_none();
        loop {
            if slot.client.is_none() && slot.state == State::Fresh && is_open {
                slot.client = self.welcome(service);
            }
            let Some(client) = &mut slot.client else {
                return;
            };
            if self.tend_client(service, client, &mut slot.state, mailbox) == Err(EAGAIN) {
                return;
            }
            // It is served, or has gone.
            if let State::Running { .. } = slot.state {
                slot.state = State::Used;
            }
            slot.client = None;
            mailbox.request.wipe(self);
            mailbox.reply.wipe(self);
        }
    }

    fn welcome(&self, service: &Service) -> Option<Client> {
        let (terms, now) = (service.terms, self.clock.now());
        core::iter::from_fn(|| self.next_client()).find_map(|(mut visitor, greeting)| {
            let answer = Answer::Sealed {
                request: terms.request,
                reply: terms.reply,
                time: terms.time,
            };
            visitor.answer(greeting, answer).ok()?;
            visitor.allow(now, terms.request as usize);
            let stage = Stage::Sending(0);
            Some(Client { visitor, stage })
        })
    }

    /// EAGAIN while there is more to do for it.
    fn tend_client(
        &self,
        service: &Service,
        Client { visitor, stage }: &mut Client,
        state: &mut State,
        mailbox: &Mailbox,
    ) -> Result {
        let Mailbox { request, reply } = mailbox;
        visitor.check(self.clock.now())?;
        loop {
            self.machine.relax();
            let now = self.clock.now();
            *stage = match (*stage, *state) {
                (Stage::Sending(done), _) if done < request.len => {
                    let bytes = visitor.receive()?.ok_or(EAGAIN)?;
                    require(done + bytes.len() <= request.len, EMSGSIZE)?;
                    request.write(done, &bytes);
                    Stage::Sending(done + bytes.len())
                }
                (Stage::Sending(_), _) if mailbox.request_len().is_none() => {
                    mailbox.conclude(ending::REQUEST_TOO_LARGE, 0);
                    Stage::Waiting
                }
                (Stage::Sending(_), _) => {
                    let (started, due) = (now, now + service.terms.time);
                    (*state, visitor.deadline) = (State::Running { started, due }, None);
                    Stage::Waiting
                }
                (Stage::Waiting, State::Running { due, .. }) if now < due => return Err(EAGAIN),
                (Stage::Waiting, _) => {
                    *state = State::Used;
                    visitor.allow(now, reply.len);
                    Stage::Receiving(0)
                }
                (Stage::Receiving(done), _) if done < reply.len => {
                    require(visitor.can_send(), EAGAIN)?;
                    let len = MAX_PLAIN.min(reply.len - done);
                    visitor.send(&reply.read(done, len))?;
                    Stage::Receiving(done + len)
                }
                (Stage::Receiving(_), _) => return Ok(()),
            };
        }
    }
}
