//! A machine with one carrier. Its TLB keeps each entry until it is flushed, so a missing flush shows.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;

use enclave_kernel::{Extended, Machine};
use vmpl_abi::enclave::Service;
use vmpl_shared::{Bytes, PAGE_SIZE, Page};

use crate::{Outside, heap};

const PRESENT_TO_USER: u64 = 1 << 0 | 1 << 2;
const WRITABLE: u64 = 1 << 1;
/// A step that turns to the machine more often than this is taken to be endless.
const MAX_EFFORT: u64 = 50_000_000;

pub struct Host {
    pub clock: Cell<u64>,
    /// Since the current step began.
    pub effort: Cell<u64>,
    /// What the monitor would vouch for.
    pub service: Cell<Option<Service>>,
    outside: Rc<RefCell<Outside>>,
    random: RefCell<fastrand::Rng>,
    extended: RefCell<Extended>,
    kernel_root: Box<Page>,
    root: Cell<u64>,
    tlb: RefCell<BTreeMap<u64, u64>>,
    bytes_before: isize,
    memory: u64,
}

impl Host {
    pub fn new(outside: Rc<RefCell<Outside>>, memory: u64) -> Self {
        Self {
            clock: Cell::new(1 << 40),
            effort: Cell::new(0),
            service: Cell::new(None),
            outside,
            random: RefCell::new(fastrand::Rng::with_seed(1)),
            extended: RefCell::default(),
            kernel_root: Page::zeroed(),
            root: Cell::new(0),
            tlb: RefCell::default(),
            bytes_before: heap::bytes(),
            memory,
        }
    }

    /// The entry by which the processor would allow the access, if it would.
    pub fn translate(&self, address: u64, writes: bool) -> Option<u64> {
        let needed = PRESENT_TO_USER | if writes { WRITABLE } else { 0 };
        let allows = |entry: &u64| entry & needed == needed;
        let (mut tlb, page) = (self.tlb.borrow_mut(), address / PAGE_SIZE as u64);
        let walk = || {
            let mut levels = [39, 30, 21, 12].into_iter();
            levels.try_fold(self.root.get(), |table, shift| {
                let at = (address >> shift) as usize % 512 * 8;
                Some(heap::with_page(table, |it| it.u64_at(at).load(Relaxed))).filter(allows)
            })
        };
        (address < 1 << 47).then_some(())?;
        let entry = tlb.remove(&page).filter(allows).or_else(walk)?;
        tlb.insert(page, entry);
        Some(entry)
    }

    /// Panics if the TLB still leads to a frame that has been freed.
    pub fn check_tlb(&self) {
        for &entry in self.tlb.borrow().values() {
            heap::with_page(entry, |_| ());
        }
    }

    fn spend(&self) {
        self.effort.update(|it| it + 1);
        assert!(self.effort.get() < MAX_EFFORT, "a step has no end");
    }
}

impl Machine for Host {
    fn nanoseconds(&self) -> u64 {
        self.spend();
        self.clock.get()
    }

    fn random(&self) -> u64 {
        self.random.borrow_mut().u64(..)
    }

    fn cpuid(&self, _: u32, _: u32) -> [u32; 4] {
        [0; 4]
    }

    fn xsave_features(&self) -> u64 {
        7
    }

    fn save(&self, state: &mut Extended) {
        state.clone_from(&self.extended.borrow());
    }

    fn load(&self, state: &Extended) {
        self.extended.borrow_mut().clone_from(state);
    }

    fn kernel_half(&self) -> &Bytes {
        self.kernel_root.part(PAGE_SIZE / 2..)
    }

    fn switch_tables(&self, root: u64) {
        self.root.set(root);
        self.tlb.take();
    }

    fn flush(&self, carriers: u64, page: Option<u64>) {
        let is_kept = |it| carriers & 1 == 0 || page.is_some_and(|at| at / PAGE_SIZE as u64 != it);
        self.tlb.borrow_mut().retain(|&it, _| is_kept(it));
    }

    fn has_memory(&self) -> bool {
        self.spend();
        self.memory_used() < self.memory
    }

    fn memory_used(&self) -> u64 {
        u64::try_from(heap::bytes() - self.bytes_before).unwrap_or(0)
    }

    fn relax(&self) {
        self.spend();
    }

    fn wait_for_server(&self) {
        self.spend();
        self.outside.borrow_mut().be_awaited();
    }

    fn claim(&self, bundle: Option<&Service>) -> bool {
        self.service.set(bundle.copied());
        if let Some(relay) = &mut self.outside.borrow_mut().relay {
            relay.service = bundle.copied();
        }
        true
    }

    /// No clone is ever made of it: a test plays their part.
    fn take_snapshot(&self, _: usize, _: u64) -> bool {
        true
    }

    fn is_frozen(&self, _: &Bytes) -> bool {
        false
    }
}
