//! The bodies of the fuzz targets. Each takes any bytes, and panics if the kernel misbehaves.

pub mod calls;
mod choices;
pub mod loader;
pub mod replies;

use enclave_kernel::Next;
use vmpl_outside::{Event, Recipient};

use crate::queue::Packet;
use crate::{Enclave, frames};

/// Seeded random inputs, to start a corpus or to stand in for one.
pub fn random_inputs(count: u64, len: usize) -> impl Iterator<Item = Vec<u8>> {
    (0..count).map(move |seed| {
        let mut input = vec![0; len];
        fastrand::Rng::with_seed(seed).fill(&mut input);
        input
    })
}

/// Kills the enclave that `run` returns, and checks that every frame is back. The server has been honest.
fn without_leaks(run: impl FnOnce() -> Enclave) {
    let before = frames();
    let mut enclave = run();
    if !enclave.is_over() {
        let kill = Event::Signal {
            number: 9,
            to: Recipient::FirstProcess,
        };
        enclave.outside().to_kernel.push(Packet::event(kill));
        // Every other thread may have its turn first.
        (0..1000).find(|_| enclave.tick() != Next::Run);
    }
    assert_eq!(enclave.outside().breach, None);
    assert_eq!(enclave.next, Next::Ended);
    assert!(enclave.ending().is_some());
    drop(enclave);
    assert_eq!(frames(), before, "frames have leaked");
}
