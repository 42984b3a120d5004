//! The enclave kernel as the image holds it. On each vCPU it takes Linux's requests from a mailbox.
//!
//! Linux decides when an enclave is made, run and destroyed, and nothing else. It may ask for any of
//! that at any moment, on several vCPUs at once, and with any numbers.

#![no_std]
#![no_main]
#![expect(
    unsafe_code,
    reason = "a kernel: it has the processor's registers, stacks and pages"
)]

extern crate alloc;

mod carrier;
mod clones;
mod cpu;
mod enclave;
mod heap;
mod machine;
mod monitor;
mod pool;

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::{Acquire, Release};

use vmpl_abi::enclave::{
    DIRECT_MAP, EXIT_REFUSED, FACTS, Facts, Mailbox, Order, Outcome, WORK_CREATE, WORK_DESTROY,
    WORK_RUN_CARRIER,
};
use vmpl_bare_metal::kernel::Vcpu;
use vmpl_snp::Gpa;

use cpu::Cpu;
use enclave::Slot;

vmpl_bare_metal::kernel_entry!(main, carrier::on_panic);

/// Where the kernel finds any page. Whether it may use that page is for the monitor to say.
fn direct<T>(page: Gpa) -> *mut T {
    core::ptr::with_exposed_provenance_mut((DIRECT_MAP + page.0) as usize)
}

fn facts() -> &'static Facts {
    // SAFETY: the monitor has filled and mapped them before any vCPU starts, and nobody writes them.
    unsafe { &*core::ptr::with_exposed_provenance(FACTS as usize) }
}

fn outcome(exit: u32, value: u64) -> Outcome {
    Outcome {
        exit,
        flags: 0,
        value,
    }
}

fn main(vcpu: Vcpu) -> ! {
    let mailbox = direct::<Mailbox>(Gpa(facts().mailboxes)).wrapping_add(vcpu.boot.slot as usize);
    let mut cpu = Cpu::new(vcpu);
    // SAFETY: the page is a ring's for good, and has a mailbox for each slot. Linux writes it too, so
    // the counters are atomic, and the rest is copied once.
    let (request, done) = unsafe {
        (
            AtomicU64::from_ptr(&raw mut (*mailbox).request),
            AtomicU64::from_ptr(&raw mut (*mailbox).done),
        )
    };
    let mut served = 0;
    loop {
        // The host may run us when Linux has not asked.
        let number = request.load(Acquire);
        if number != served {
            // SAFETY: as above.
            unsafe {
                let outcome = obey(&mut cpu, (&raw const (*mailbox).order).read_volatile());
                (&raw mut (*mailbox).outcome).write_volatile(outcome);
            }
            served = number;
            done.store(number, Release);
        }
        cpu.host.yield_to_linux();
    }
}

fn obey(cpu: &mut Cpu, order: Order) -> Outcome {
    let done = Slot::find(order.enclave).and_then(|slot| match order.work {
        WORK_CREATE => slot.create(cpu, &order),
        WORK_RUN_CARRIER => slot.run(cpu, &order),
        WORK_DESTROY => slot.destroy(cpu),
        _ => None,
    });
    done.unwrap_or(outcome(EXIT_REFUSED, 0))
}
