//! The life of an enclave.
//!
//! All of its state is in its own pages: the kernel's heap, its stacks and its page tables too. So it is
//! destroyed by giving those back, whatever it was doing, and no destructor has to run.

use core::arch::x86_64::_rdtsc;
use core::cell::UnsafeCell;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, AtomicU64, fence};

use enclave_kernel::{Kernel, physical};
use vmpl_abi::enclave::{EXIT_BUSY, EXIT_DONE, EXIT_RELEASED, MAX_ENCLAVES, Order, Outcome, SLOTS};
use vmpl_abi::monitor::MAX_VCPUS;
use vmpl_snp::{Gpa, PAGE_SIZE};

use crate::carrier::{Carrier, Current};
use crate::clones::Snapshot;
use crate::cpu::Cpu;
use crate::pool::{FIRST_PAGE, Pool};
use crate::{direct, heap, outcome};

/// Each enclave has its own heap and stacks here, in the one slot of the root that differs.
pub const OWN_AREA: u64 = 0xffff_8080_0000_0000;

/// The page-table entry of kernel data.
const DATA: u64 = 1 << 63 | 0x63;
const ADDRESS_BITS: u64 = (1 << 51) - PAGE_SIZE;

/// It lies in the first run.
pub struct Enclave {
    /// Its own page tables, which map no program.
    pub root: *mut u64,
    pub carrier_count: usize,
    /// With 32 bits after the point.
    nanoseconds_per_tick: u64,
    /// Zero while the lock is free, and otherwise one more than the carrier that has it.
    pub lock: AtomicU32,
    /// No carrier runs again.
    pub is_abandoned: AtomicBool,
    /// The ring to the server, and the one back.
    pub rings: [AtomicU64; 2],
    /// For the carrier that has the lock, or for whoever has the whole slot.
    pub pool: UnsafeCell<Pool>,
    pub carriers: [Carrier; MAX_VCPUS],
    /// Set up by the first carrier.
    pub kernel: AtomicPtr<Kernel>,
    pub heap_end: AtomicU64,
    /// For a sealed service, once it has one.
    pub snapshot: AtomicPtr<Snapshot>,
    /// For one of its clones. It is set before any carrier runs.
    pub clone_number: Option<usize>,
}

const PAGES: u64 = (size_of::<Enclave>() as u64).div_ceil(PAGE_SIZE);

impl Enclave {
    /// Makes one in `run`. Its first carrier has the lock, and gives the others their stacks.
    ///
    /// # Safety
    ///
    /// `run` must be zeroed, and for this alone. `idle_root` must be the monitor's.
    unsafe fn make<'a>(run: Gpa, idle_root: u64, clone_number: Option<usize>) -> &'a mut Self {
        // SAFETY: zeros are valid for each field but the one that is written first. The idle root never
        // changes.
        unsafe {
            let enclave: *mut Self = direct(run + FIRST_PAGE * PAGE_SIZE);
            (&raw mut (*enclave).clone_number).write(clone_number);
            let (enclave, pool) = (&mut *enclave, (*enclave).pool.get());
            (*pool).is_clones = clone_number.is_some();
            (*pool).add(run, PAGES);
            enclave.root = (*pool).take().expect("the first run has room").cast();
            (enclave.root).copy_from(direct(Gpa(idle_root & ADDRESS_BITS)), 512);
            (enclave.carrier_count, enclave.lock) = (1, AtomicU32::new(1));
            Carrier::prepare(enclave, 0, || (*pool).take()).expect("the first run has room");
            enclave
        }
    }

    /// All of a clone but the pages of its heap.
    ///
    /// # Safety
    ///
    /// `runs` must be zeroed, and set aside for this clone alone.
    pub unsafe fn make_clone(&self, number: usize, runs: &[Gpa], heap_pages: u64) -> *mut Self {
        let idle_root = Current::get().with_cpu(|cpu| cpu.idle_root);
        // SAFETY: the caller's promise.
        unsafe {
            let clone = Self::make(runs[0], idle_root, Some(number));
            runs[1..]
                .iter()
                .for_each(|&run| clone.pool.get_mut().add(run, 0));
            clone.nanoseconds_per_tick = self.nanoseconds_per_tick;
            clone.kernel = AtomicPtr::new(self.kernel.load(Relaxed));
            clone.heap_end = AtomicU64::new(heap::START + heap_pages * PAGE_SIZE);
            clone
        }
    }

    /// By the host.
    pub fn nanoseconds(&self) -> u64 {
        // SAFETY: it only reads. A host that intercepts it ends the guest, as it could in any case.
        let ticks = unsafe { _rdtsc() };
        ((u128::from(ticks) * u128::from(self.nanoseconds_per_tick)) >> 32) as u64
    }

    /// Maps a zeroed page at `address` in the enclave's own area, with pages from `take`, and returns it.
    ///
    /// # Safety
    ///
    /// Nothing may be mapped there, and the caller must have the lock or the whole slot.
    pub unsafe fn map_page(
        &self,
        address: u64,
        mut take: impl FnMut() -> Option<*mut u8>,
    ) -> Option<*mut u8> {
        let mut table = self.root;
        for shift in [39, 30, 21, 12] {
            // SAFETY: the tables of that area are this enclave's pages, as is each from `take`.
            unsafe {
                let entry = table.add((address >> shift) as usize % 512);
                if *entry == 0 {
                    let page = take()?;
                    page.write_bytes(0, PAGE_SIZE as usize);
                    entry.write_volatile(physical(page) | DATA);
                }
                table = direct(Gpa(*entry & ADDRESS_BITS));
            }
        }
        Some(table.cast())
    }
}

/// An entry of the one table that all vCPUs share.
#[repr(C)]
pub struct Slot {
    /// [`FREE`], [`TAKEN`], [`DYING`], or [`ALIVE`] plus the number of vCPUs that are in the enclave.
    state: AtomicU64,
    first_run: AtomicU64,
}

const FREE: u64 = 0;
/// One vCPU has all of it to itself.
const TAKEN: u64 = 1;
/// Some of its pages are gone, so it can only be destroyed further.
const DYING: u64 = 2;
const ALIVE: u64 = 3;

const _: () = assert!(size_of::<[Slot; MAX_ENCLAVES]>() as u64 <= PAGE_SIZE);

impl Slot {
    pub fn find(index: u32) -> Option<&'static Self> {
        // SAFETY: the monitor has mapped a zeroed page there, which holds nothing but atomics.
        let slots: &[Self; MAX_ENCLAVES] =
            unsafe { &*core::ptr::with_exposed_provenance(SLOTS as usize) };
        slots.get(index as usize)
    }

    /// Of two enclaves that are made at once and then count, at least one sees the other.
    pub fn in_use() -> usize {
        fence(SeqCst);
        let slots = (0..).map_while(Self::find);
        slots.filter(|it| it.state.load(Acquire) != FREE).count()
    }

    fn enclave(&self) -> *mut Enclave {
        direct(Gpa(self.first_run.load(Relaxed)) + FIRST_PAGE * PAGE_SIZE)
    }

    pub fn create(&self, cpu: &Cpu, order: &Order) -> Option<Outcome> {
        let is_sound = (1..=MAX_VCPUS).contains(&(order.carrier as usize)) && order.tsc_khz > 0;
        is_sound.then(|| {
            self.state
                .compare_exchange(FREE, TAKEN, Acquire, Relaxed)
                .ok()
        })??;
        let Some(run) = cpu.monitor.accept_run(order.value) else {
            self.state.store(FREE, Release);
            return None;
        };
        self.first_run.store(run.0, Relaxed);
        // SAFETY: the monitor has just given the run.
        let enclave = unsafe { Enclave::make(run, cpu.idle_root, None) };
        enclave.carrier_count = order.carrier as usize;
        enclave.nanoseconds_per_tick = (1_000_000 << 32) / u64::from(order.tsc_khz);
        self.state.store(ALIVE, Release);
        Some(outcome(EXIT_DONE, 0))
    }

    pub fn run(&self, cpu: &mut Cpu, order: &Order) -> Option<Outcome> {
        self.state
            .fetch_update(Acquire, Relaxed, |it| (it >= ALIVE).then_some(it + 1))
            .ok()?;
        // SAFETY: it cannot be destroyed while we are counted.
        let enclave = unsafe { &*self.enclave() };
        let carrier = enclave.carriers[..enclave.carrier_count].get(order.carrier as usize);
        let outcome = carrier.and_then(|it| it.run(enclave, cpu, order));
        self.state.fetch_sub(1, Release);
        outcome
    }

    /// Releases one run, so that Linux never waits long.
    pub fn destroy(&self, cpu: &Cpu) -> Option<Outcome> {
        match self.state.fetch_update(Acquire, Relaxed, |it| {
            matches!(it, ALIVE | DYING).then_some(TAKEN)
        }) {
            Ok(_) => {}
            Err(FREE) => return Some(outcome(EXIT_DONE, 0)),
            Err(_) => return Some(outcome(EXIT_BUSY, 0)),
        }
        let first = Gpa(self.first_run.load(Relaxed));
        // SAFETY: no vCPU is in the enclave or has its tables loaded, and none will again. The run that
        // holds the `Enclave` goes last.
        let run = unsafe {
            let enclave = &mut *self.enclave();
            if let Some(ring) = enclave
                .rings
                .iter()
                .map(|it| it.swap(0, Relaxed))
                .find(|&it| it != 0)
            {
                cpu.monitor.release_ring(Gpa(ring));
                Gpa(ring)
            } else {
                let run = enclave.pool.get_mut().remove_any(first).unwrap_or(first);
                cpu.monitor.release_run(run);
                run
            }
        };
        self.state
            .store(if run == first { FREE } else { DYING }, Release);
        Some(outcome(EXIT_RELEASED, run.0))
    }
}
