//! Opens channels to the guest, and bounds how many there are.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};

use vmpl_wire::channels::{Channels, Target, Traffic};
use vmpl_wire::{Sender, ToGuest};

#[derive(Clone)]
pub struct Opener {
    channels: Channels,
    sender: Sender,
    next: Arc<AtomicU32>,
}

impl Opener {
    pub fn new(sender: Sender) -> Self {
        let port = sender.clone();
        Self {
            // Sending fails only when the port has closed, and its reader reports that.
            channels: Channels::new(move |id, it| drop(port.send(&ToGuest::Channel(id, it)))),
            sender,
            next: Arc::default(),
        }
    }

    pub fn open(&self, target: Target, socket: impl Into<OwnedFd>, slot: Slot) {
        let id = self.next.fetch_add(1, Ordering::Relaxed);
        let (sender, socket) = (self.sender.clone(), socket.into());
        let announce = move || sender.send(&ToGuest::Open(id, target)).map(|()| socket);
        self.channels.add(id, announce, slot);
    }

    pub fn receive(&self, id: u32, traffic: Traffic) -> io::Result<()> {
        self.channels.receive(id, traffic)
    }

    pub fn is_drained(&self) -> bool {
        self.channels.are_drained()
    }
}

/// Room for a number of channels. Each costs both sides a descriptor, two threads and their buffers.
#[derive(Clone)]
pub struct Slots(Arc<(Mutex<usize>, Condvar)>);

pub struct Slot(Slots);

impl Slots {
    pub fn new(count: usize) -> Self {
        Self(Arc::new((Mutex::new(count), Condvar::new())))
    }

    fn free(&self) -> MutexGuard<'_, usize> {
        self.0.0.lock().expect("nothing panics under this lock")
    }

    pub fn try_take(&self) -> Option<Slot> {
        let mut free = self.free();
        *free = free.checked_sub(1)?;
        Some(Slot(self.clone()))
    }

    pub fn take(&self) -> Slot {
        let free = self.0.1.wait_while(self.free(), |free| *free == 0);
        *free.expect("nothing panics under this lock") -= 1;
        Slot(self.clone())
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        *self.0.free() += 1;
        self.0.0.1.notify_one();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slot_is_free_again_once_it_is_dropped() {
        let slots = Slots::new(2);
        let (first, _second) = (slots.take(), slots.try_take().unwrap());
        assert!(slots.try_take().is_none());
        let waiter = std::thread::spawn(move || slots.take());
        drop(first);
        waiter.join().unwrap();
    }
}
