//! Linux's side: it finds its way from its boot parameters, and makes SVSM calls.

use std::collections::BTreeMap;
use std::sync::MutexGuard;

use svsm_monitor::{Monitor, Stop, Vcpu};
use vmpl_snp::vmsa::{EFER_SVME, EXIT_VMGEXIT, Vmsa};
use vmpl_snp::{Gpa, GpaRange, PAGE_SIZE, Rights, Vmpl};
use zerocopy::IntoBytes;

use crate::enclave_kernel::Kernel;
use crate::host::{self, RAM_END};
use crate::machine::{Entry, Machine, State};

pub const OK: u64 = 0;
pub const UNSUPPORTED_PROTOCOL: u64 = 0x8000_0001;
pub const UNSUPPORTED_CALL: u64 = 0x8000_0002;
pub const INVALID_ADDRESS: u64 = 0x8000_0003;
pub const INVALID_PARAMETER: u64 = 0x8000_0005;
pub const INVALID_REQUEST: u64 = 0x8000_0006;
pub const IN_USE: u64 = 0x8000_1003;
pub const SIZE_MISMATCH: u64 = 0x8000_1006;
pub const UNCHANGED: u64 = 0x8000_1010;

pub const REMAP_CA: u64 = 0;
pub const PVALIDATE: u64 = 1;
pub const CREATE_VCPU: u64 = 2;
pub const DELETE_VCPU: u64 = 3;
pub const ATTEST: u64 = 1 << 32;
pub const QUERY: u64 = (vmpl_abi::monitor::PROTOCOL as u64) << 32;
pub const CREATE_LEVEL: u64 = QUERY + 1;
pub const START_VCPU: u64 = QUERY + 2;
pub const SET_RIGHTS: u64 = QUERY + 3;
pub const DONATE: u64 = QUERY + 4;
pub const LEND: u64 = QUERY + 5;
pub const RECLAIM: u64 = QUERY + 6;

// The low bits of a PVALIDATE entry.
pub const LARGE: u64 = 1;
pub const VALIDATE: u64 = 4;
pub const IGNORE_UNCHANGED: u64 = 8;

pub const SECOND_APIC_ID: u64 = 4;
/// A 2 MiB page that the boot leaves alone.
pub const FREE_BLOCK: Gpa = Gpa(16 << 20);
/// An ordinary page of Linux's.
pub const LINUX: Entry = Entry {
    private: true,
    validated: true,
    vmsa: false,
    rights: [Rights::all(), Rights::NONE, Rights::NONE],
};

/// Free pages, none at the start of a large one.
pub fn page(n: u64) -> Gpa {
    Gpa((2 << 20) + (n + 1) * PAGE_SIZE)
}

#[derive(Clone, Copy)]
pub struct Guest {
    pub machine: &'static Machine,
    monitor: &'static Monitor,
}

impl Guest {
    pub fn try_boot(tamper: impl FnOnce(&mut State)) -> Result<Self, Stop> {
        let machine = Box::leak(Box::new(host::launch()));
        tamper(&mut machine.state());
        let monitor = svsm_monitor::boot(machine, Box::leak(Box::default()))?;
        Ok(Self { machine, monitor })
    }

    pub fn boot() -> Self {
        Self::try_boot(|_| ()).unwrap()
    }

    pub fn state(self) -> MutexGuard<'static, State> {
        self.machine.state()
    }

    pub fn entry(self, page: Gpa) -> Entry {
        self.state().entry(page)
    }

    pub fn rmp(self) -> BTreeMap<Gpa, Entry> {
        self.state().rmp.clone()
    }

    pub fn vmsa_page(self, apic_id: u32, level: Vmpl) -> Gpa {
        self.state().host.vmsas[&(apic_id, level)]
    }

    pub fn vmsa(self, apic_id: u32, level: Vmpl) -> Vmsa {
        let page = self.vmsa_page(apic_id, level);
        self.state().get(page)
    }

    pub fn boot_params(self) -> Gpa {
        Gpa(self.vmsa(0, Vmpl::One).rsi)
    }

    /// Follows `setup_data` to the blob that names the secrets page and the CPUID page.
    pub fn secrets_and_cpuid(self) -> (Gpa, Gpa) {
        let boot_params = self.boot_params();
        let state = self.state();
        let [_, _, kind, len, blob]: [u32; 5] = state.get(state.get(boot_params + 0x250));
        assert_eq!((kind, len), (7, 4));
        let blob: [u64; 5] = state.get(Gpa(blob.into()));
        assert_eq!(
            [blob[0], blob[2], blob[4]],
            [0x1_4544_4d41, PAGE_SIZE, PAGE_SIZE]
        );
        (Gpa(blob[1]), Gpa(blob[3]))
    }

    /// As the secrets page announces it.
    pub fn monitor_memory(self) -> GpaRange {
        let (secrets, _) = self.secrets_and_cpuid();
        let [base, size]: [u64; 2] = self.state().get(secrets + 0x140);
        GpaRange::checked(Gpa(base), size).unwrap()
    }

    /// Pages that no call may name, wherever it takes an address.
    pub fn forbidden_pages(self) -> Vec<Gpa> {
        let outside = [
            0xa_0000,
            RAM_END,
            1 << 51 | page(9).0,
            0xffff_ffff_f000,
            !0xfff,
        ]
        .map(Gpa);
        let special = [self.secrets_and_cpuid().0, self.vmsa_page(0, Vmpl::One)];
        self.monitor_memory()
            .pages()
            .chain(outside)
            .chain(special)
            .collect()
    }

    pub fn vcpu(self, slot: usize) -> Vcpu<'static, Machine> {
        Vcpu::join(self.monitor, self.machine, slot).unwrap()
    }

    pub fn first_cpu(self) -> Cpu {
        let (secrets, _) = self.secrets_and_cpuid();
        let calling_area = self.state().get(secrets + 0x150);
        let vmsa = self.vmsa_page(0, Vmpl::One);
        Cpu {
            guest: self,
            vcpu: self.vcpu(0),
            vmsa,
            calling_area,
            list: page(100),
        }
    }

    /// Brings it up as Linux does.
    pub fn second_cpu(self, first: &mut Cpu) -> Cpu {
        let (vmsa, calling_area) = (page(101), page(102));
        self.write_vmsa(vmsa, |_| ());
        assert_eq!(
            first.call(CREATE_VCPU, [vmsa.0, calling_area.0, SECOND_APIC_ID]),
            OK
        );
        Cpu {
            guest: self,
            vcpu: self.vcpu(1),
            vmsa,
            calling_area,
            list: page(103),
        }
    }

    pub fn write_vmsa(self, page: Gpa, change: impl FnOnce(&mut Vmsa)) {
        let mut vmsa = Vmsa::long_mode(Vmpl::One, 0x21, 0, 0);
        change(&mut vmsa);
        self.state().poke(page, vmsa.as_bytes());
    }
}

pub struct Cpu {
    guest: Guest,
    pub vcpu: Vcpu<'static, Machine>,
    pub vmsa: Gpa,
    pub calling_area: Gpa,
    pub list: Gpa,
}

impl Cpu {
    pub fn registers(&self) -> Vmsa {
        self.guest.state().get(self.vmsa)
    }

    pub fn pending(&self) -> u8 {
        self.guest.state().get(self.calling_area)
    }

    /// Leaves the VMSA and the calling area as they are when Linux exits.
    pub fn exit(&self, exit_code: u64, pending: u8, rax: u64, [rcx, rdx, r8]: [u64; 3]) {
        let mut vmsa = self.registers();
        (vmsa.exit_code, vmsa.rax, vmsa.rcx, vmsa.rdx, vmsa.r8) = (exit_code, rax, rcx, rdx, r8);
        let mut state = self.guest.state();
        state.poke(self.vmsa, vmsa.as_bytes());
        state.poke(self.calling_area, &[pending]);
    }

    pub fn try_call(&mut self, rax: u64, arguments: [u64; 3]) -> Result<u64, Stop> {
        self.exit(EXIT_VMGEXIT, 1, rax, arguments);
        self.vcpu.step()?;
        assert_ne!(self.registers().efer & EFER_SVME, 0);
        Ok(self.registers().rax)
    }

    pub fn call(&mut self, rax: u64, arguments: [u64; 3]) -> u64 {
        let result = self.try_call(rax, arguments).unwrap();
        assert_eq!(self.pending(), 0);
        result
    }

    /// Takes the enclave kernel of this vCPU.
    pub fn kernel_call(&mut self, kernel: Kernel, call: u64, start: u64, pages: u64) -> u64 {
        kernel.ask(&mut self.guest.state(), call, start, pages);
        self.vcpu.step().unwrap();
        kernel.status(&self.guest.state())
    }

    pub fn write_list(&self, count: usize, next: u16, rest: [u8; 4], entries: &[u64]) {
        let list = [[count as u16, next].as_bytes(), &rest, entries.as_bytes()].concat();
        self.guest.state().poke(self.list, &list);
    }

    pub fn next(&self) -> u16 {
        self.guest.state().get(self.list + 2)
    }

    pub fn call_list(&mut self, rax: u64) -> u64 {
        self.call(rax, [self.list.0, 0, 0])
    }

    pub fn pvalidate(&mut self, entries: &[u64]) -> u64 {
        self.write_list(entries.len(), 0, [0; 4], entries);
        self.call_list(PVALIDATE)
    }

    pub fn set_rights(&mut self, level: u8, entries: &[u64]) -> u64 {
        self.write_list(entries.len(), 0, [level, 0, 0, 0], entries);
        self.call_list(SET_RIGHTS)
    }

    pub fn window(level: u64) -> Gpa {
        page(110 + level)
    }

    pub fn create_levels(&mut self) {
        for level in [2, 3] {
            assert_eq!(
                self.call(CREATE_LEVEL, [level, Self::window(level).0, 0]),
                OK
            );
        }
    }
}

/// A booted guest with both lower levels.
pub fn with_levels() -> (Guest, Cpu) {
    let guest = Guest::boot();
    let mut cpu = guest.first_cpu();
    cpu.create_levels();
    (guest, cpu)
}

/// A booted enclave image, with both lower levels started on the first vCPU.
pub fn with_enclave_kernel() -> (Guest, Cpu, Kernel) {
    let guest = Guest::try_boot(State::add_enclave_kernel).unwrap();
    let mut cpu = guest.first_cpu();
    cpu.create_levels();
    for level in [2, 3] {
        assert_eq!(cpu.call(START_VCPU, [level, 0, 0]), OK);
    }
    let kernel = Kernel::find(&guest.state(), 0).unwrap();
    (guest, cpu, kernel)
}
