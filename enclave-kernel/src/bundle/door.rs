//! Takes visitors through the handshake, and refuses those that this enclave is not for.
//!
//! Only the kernel has the key of that handshake, so the program cannot pose as it. Nothing acts on a first
//! message, which could be a replay: what follows it needs the fresh key of our answer.

use vmpl_channel::{Answer, Greeting, Purpose, Refusal};

use super::provision::Delivery;
use super::{Bundle, Visitor};
use crate::outside::Handle;
use crate::prelude::*;

/// Of those that have not said what they want, and of clients that wait for their turn.
const MAX_WAITING: usize = 64;
/// Whoever has recorded the owner's first message can start one. The oldest makes way.
const MAX_DELIVERIES: usize = 4;
const MAX_GREETING: usize = 256;

#[derive(Default)]
pub struct Door {
    strangers: RefCell<VecDeque<Visitor>>,
    owners: RefCell<VecDeque<Delivery>>,
    clients: RefCell<VecDeque<(Visitor, Greeting)>>,
}

fn push_out_oldest<T>(queue: &RefCell<VecDeque<T>>, new: T, limit: usize) {
    let mut queue = queue.borrow_mut();
    queue.push_back(new);
    if queue.len() > limit {
        queue.pop_front();
    }
}

impl Door {
    pub fn deadline(&self) -> Option<u64> {
        let (strangers, owners) = (self.strangers.borrow(), self.owners.borrow());
        let all = strangers.iter().chain(owners.iter().map(|it| &it.visitor));
        all.filter_map(|it| it.deadline).min()
    }

    fn is_empty(&self) -> bool {
        self.strangers.borrow().is_empty()
            && self.owners.borrow().is_empty()
            && self.clients.borrow().is_empty()
    }
}

impl Kernel {
    pub(crate) fn receive_visitor(&self, handle: Rc<Handle>) -> Result {
        let bundle = self.bundle.as_ref();
        let bundle = bundle.ok_or_else(|| self.link.caught("a visitor came for no bundle"))?;
        let visitor = Visitor::new(handle, self.clock.now());
        push_out_oldest(&bundle.door.strangers, visitor, MAX_WAITING);
        Ok(())
    }

    /// The one that has waited longest.
    pub(crate) fn next_client(&self) -> Option<(Visitor, Greeting)> {
        self.bundle.as_ref()?.door.clients.borrow_mut().pop_front()
    }

    pub(super) fn tend_door(&self, bundle: &Bundle) {
        let door = &bundle.door;
        if door.is_empty() {
            return;
        }
        let now = self.clock.now();
        door.clients
            .borrow_mut()
            .retain(|it| it.0.check(now).is_ok());
        for visitor in door.strangers.take() {
            match visitor
                .check(now)
                .and_then(|()| visitor.take_frame(MAX_GREETING))
            {
                Ok(Some(first)) => drop(self.greet(bundle, visitor, &first)),
                Ok(None) => door.strangers.borrow_mut().push_back(visitor),
                Err(_) => {}
            }
            self.machine.relax();
        }
        (door.owners.borrow_mut()).retain_mut(|it| self.take_delivery(bundle, it) == Err(EAGAIN));
    }

    fn greet(&self, bundle: &Bundle, mut visitor: Visitor, first: &[u8]) -> Result {
        let door = &bundle.door;
        let greeting = bundle.keys.greet(first, self.random()).map_err(|_| EIO)?;
        let refusal = match greeting.purpose() {
            Purpose::Provision if bundle.secrets.is_empty() => Refusal::HasSecrets,
            Purpose::Provision if Some(greeting.key()) != bundle.owner => Refusal::NotOwner,
            Purpose::Provision if !bundle.awaits_secrets() => Refusal::HasSecrets,
            Purpose::Provision => {
                let secrets = bundle.secrets.clone();
                visitor.answer(greeting, Answer::Provision { secrets })?;
                visitor.allow(self.clock.now(), 0);
                push_out_oldest(&door.owners, Delivery::new(visitor), MAX_DELIVERIES);
                return Ok(());
            }
            Purpose::Sealed if self.service.is_none() => Refusal::NotSealed,
            Purpose::Sealed if bundle.awaits_secrets() => Refusal::AwaitsSecrets,
            Purpose::Sealed if door.clients.borrow().len() >= MAX_WAITING => Refusal::Busy,
            Purpose::Sealed => {
                visitor.deadline = None;
                door.clients.borrow_mut().push_back((visitor, greeting));
                return Ok(());
            }
            Purpose::Queue | Purpose::Job => return Err(EIO),
        };
        visitor.answer(greeting, Answer::Refused(refusal))
    }
}
