//! Our side of the run page.

use core::arch::x86_64::_rdtsc;
use core::sync::atomic::{AtomicU64, Ordering};

use vmpl_abi::cpuid::CpuidPage;
use vmpl_abi::device::Event;
use vmpl_abi::run::{
    EVENT_CAPACITY, Exit, Regs, Run, Setting, WINDOW_BASE, WORK_RESUME, XSAVE_OFFSET,
};
use vmpl_snp::PAGE_SIZE;

/// From the module's raising `request` to our raising `done`, the rest of the page is ours.
pub struct RunPage(*mut Run);

pub struct Request {
    number: u64,
    pub work: u64,
    pub argument: u64,
    pub setting: Setting,
    pub regs: Regs,
}

impl Request {
    /// # Safety
    ///
    /// The bytes are mapped only until the request is finished.
    pub unsafe fn filter<'a>(&self) -> &'a [u8] {
        let Setting {
            filter,
            filter_size,
            ..
        } = self.setting;
        // SAFETY: the module maps them read-only in the window, and never changes them.
        unsafe { core::slice::from_raw_parts(filter as *const u8, filter_size as usize) }
    }

    /// # Safety
    ///
    /// The page stays as it is only until the request is finished.
    pub unsafe fn cpuid<'a>(&self) -> Option<&'a CpuidPage> {
        // SAFETY: the module maps it in the window, and writes it only between this CPU's requests.
        unsafe { (self.setting.cpuid as *const CpuidPage).as_ref() }
    }
}

impl RunPage {
    /// # Safety
    ///
    /// Page `number` of the window must be a run page that no other vCPU serves.
    pub unsafe fn at(number: u64) -> Self {
        Self((WINDOW_BASE + number * PAGE_SIZE) as *mut Run)
    }

    fn numbers(&self) -> (&AtomicU64, &AtomicU64) {
        // SAFETY: the page stays mapped, and the module too accesses these two atomically.
        unsafe {
            let request = AtomicU64::from_ptr(&raw mut (*self.0).request);
            (request, AtomicU64::from_ptr(&raw mut (*self.0).done))
        }
    }

    pub fn is_open(&self) -> bool {
        let (request, done) = self.numbers();
        request.load(Ordering::Acquire) != done.load(Ordering::Relaxed)
    }

    pub fn request(&self) -> Option<Request> {
        // SAFETY: a request is open, so the page is ours.
        self.is_open().then(|| unsafe {
            Request {
                number: (*self.0).request,
                work: (*self.0).work,
                argument: (*self.0).argument,
                setting: (*self.0).setting,
                regs: (*self.0).regs,
            }
        })
    }

    /// Turns the last request into the next. Most have the same setting.
    ///
    /// # Safety
    ///
    /// A request must be open.
    pub unsafe fn renew(&self, last: &mut Request) {
        // SAFETY: a request is open, so the page is ours.
        unsafe {
            (last.number, last.work) = ((*self.0).request, (*self.0).work);
            last.regs = (*self.0).regs;
            if last.work != WORK_RESUME {
                last.setting = (*self.0).setting;
            }
        }
    }

    pub fn is_recalled(&self) -> bool {
        // SAFETY: the page stays mapped, and the module too accesses this atomically.
        unsafe { AtomicU64::from_ptr(&raw mut (*self.0).recall) }.load(Ordering::Relaxed) != 0
    }

    pub fn note_pick_up(&self) {
        // SAFETY: as above. Reading the TSC changes nothing.
        unsafe {
            AtomicU64::from_ptr(&raw mut (*self.0).picked_up_at).store(_rdtsc(), Ordering::Relaxed)
        };
    }

    pub fn xsave_area(&self) -> *mut u8 {
        self.0.cast::<u8>().wrapping_add(XSAVE_OFFSET)
    }

    pub fn finish(&self, request: &Request, exit: Exit, events: &[Event]) {
        // SAFETY: `request` is open, so the page is ours.
        unsafe {
            (*self.0).regs = request.regs;
            (*self.0).exit = exit;
            for (index, &event) in (0..EVENT_CAPACITY).zip(events) {
                (*self.0).events[index] = event;
            }
        }
        self.numbers().1.store(request.number, Ordering::Release);
    }
}
