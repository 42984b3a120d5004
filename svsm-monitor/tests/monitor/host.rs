//! A fake host: it launches the monitor, and answers its requests as truthfully as a test wants.

use std::collections::BTreeMap;

use svsm_monitor::launch::{Fingerprint, INITRD_FILE, KERNEL_FILE, Parameters};
use svsm_monitor::layout;
use vmpl_snp::vmsa::Vmsa;
use vmpl_snp::{Gpa, GpaRange, HostError, PAGE_SIZE, PageSize, PageState, Vmpl};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use crate::machine::{Entry, Machine, State, parts};
use crate::psp::Psp;

pub const RAM_END: u64 = 20 << 20;
pub const ENTRY: u64 = 0x88_0123;
pub const SETUP_SIZE: usize = 0x600;
pub const SECRET: u8 = 0x5e;
pub const COMMAND_LINE: &[u8] = b"quiet\0";
const REFUSED: HostError = HostError {
    request: 0x8000_0013,
    reply: 2,
};

#[derive(Default)]
pub struct Host {
    /// The count, and then the IDs.
    pub apic_ids: Vec<u32>,
    pub files: BTreeMap<&'static str, Vec<u8>>,
    pub large_pages: bool,
    pub has_fw_cfg: bool,
    pub refuses_vcpus: bool,
    pub refuses_page_states: bool,
    /// By APIC ID and level.
    pub vmsas: BTreeMap<(u32, Vmpl), Gpa>,
    pub creations: usize,
    pub runs: usize,
    pub last_run: Option<Vmpl>,
    pub has_enclave_kernel: bool,
    pub psp: Psp,
    /// What is left of the selected fw_cfg file.
    unread: Vec<u8>,
}

pub fn kernel() -> Vec<u8> {
    // Longer than the bounce buffer, and not a whole number of pages.
    (0..0x2_1234u32).map(|n| (n % 251) as u8).collect()
}

pub fn initrd() -> Vec<u8> {
    b"an initrd".to_vec()
}

pub fn policy() -> Vec<u8> {
    (0..5000u32).map(|n| (n % 241) as u8).collect()
}

fn padded(bytes: &[u8], len: usize) -> Vec<u8> {
    [bytes, &vec![0; len - bytes.len()]].concat()
}

/// A machine with two vCPUs, just launched.
pub fn launch() -> Machine {
    let mut parameters = Parameters::new_zeroed();
    parameters.entry = ENTRY;
    parameters.proxy_text_pages = 2;
    parameters.proxy_rodata_pages = 1;
    parameters.policy_size = policy().len() as u64;
    parameters.kernel = Fingerprint::of(&kernel());
    parameters.initrd = Fingerprint::of(&initrd());
    parameters.command_line[..COMMAND_LINE.len()].copy_from_slice(COMMAND_LINE);
    let header = &mut parameters.setup_header;
    header.setup_sects = (SETUP_SIZE / 512 - 1) as u8;
    header.initrd_addr_max.set(0x7fff_ffff);
    header.kernel_alignment.set(2 << 20);
    header.pref_address.set(12 << 20);
    header.init_size.set(1 << 20);

    let machine = Machine::default();
    let mut state = machine.state();
    let launched = [
        GpaRange::between(layout::PARAMETERS, layout::VMSA),
        layout::PAGE_TABLES,
        layout::STACK,
        GpaRange::between(layout::PROGRAM.start(), parameters.end()),
    ];
    for range in launched {
        state.launch_zeros(range);
    }
    state.poke(layout::PARAMETERS, parameters.as_bytes());
    state.poke(parameters.acpi().start(), b"RSD PTR ");
    state.poke(parameters.acpi().start() + PAGE_SIZE, b"APIC\x2c");
    state.poke(parameters.policy().start(), &policy());
    state.poke(layout::SECRETS + 0x20, &[SECRET; 0x80]);
    state.set_cpuid(1, 1 << 31 | 51);
    state.set_memory_map(&[(0, RAM_END / PAGE_SIZE, 0)]);

    state.host = Host {
        apic_ids: vec![2, 0, 4],
        files: BTreeMap::from([(KERNEL_FILE, kernel()), (INITRD_FILE, initrd())]),
        large_pages: true,
        has_fw_cfg: true,
        ..Host::default()
    };
    drop(state);
    machine
}

impl State {
    fn launch_zeros(&mut self, range: GpaRange) {
        for page in range.pages() {
            self.rmp.insert(
                page,
                Entry {
                    private: true,
                    validated: true,
                    ..Entry::default()
                },
            );
            self.poke(page, &[0; PAGE_SIZE as usize]);
        }
    }

    /// Makes the image that was launched an enclave image.
    pub fn add_enclave_kernel(&mut self) {
        let mut parameters: Parameters = self.get(layout::PARAMETERS);
        parameters.enclave_text_pages.set(3);
        parameters.enclave_rodata_pages.set(2);
        self.launch_zeros(parameters.enclave_text());
        self.launch_zeros(parameters.enclave_rodata());
        self.poke(layout::PARAMETERS, parameters.as_bytes());
        self.host.has_enclave_kernel = true;
    }

    /// Takes the first frame, the number of frames and the type of each entry.
    pub fn set_memory_map(&mut self, entries: &[(u64, u64, u64)]) {
        let words: Vec<_> = entries
            .iter()
            .map(|&entry| <[u64; 3]>::from(entry))
            .collect();
        self.poke(
            layout::MEMORY_MAP,
            &padded(words.as_bytes(), PAGE_SIZE as usize),
        );
    }

    /// The first entry is the memory encryption leaf.
    pub fn set_cpuid(&mut self, count: u32, ebx: u32) {
        self.poke(
            layout::CPUID,
            [count, 0, 0, 0, 0x8000_001f, 0, 0, 0, 0, 0, 0, ebx].as_bytes(),
        );
    }

    pub fn get<T: FromBytes>(&self, from: Gpa) -> T {
        T::read_from_bytes(&self.peek(from, size_of::<T>())).unwrap()
    }

    pub fn change_page_state(
        &mut self,
        page: Gpa,
        size: PageSize,
        to: PageState,
    ) -> Result<(), HostError> {
        if self.host.refuses_page_states {
            return Err(REFUSED);
        }
        let private = to == PageState::Private;
        for part in parts(page, size) {
            if self.entry(part).private != private {
                self.replace(part, private);
            }
        }
        if private && size == PageSize::Large && self.host.large_pages {
            self.large.insert(page);
        }
        Ok(())
    }

    pub fn list_apic_ids(&mut self, page: Gpa) {
        let ids = self.host.apic_ids.clone();
        self.poke(page, ids.as_bytes());
    }

    pub fn create_ap(
        &mut self,
        apic_id: u32,
        level: Vmpl,
        page: Gpa,
        features: u64,
    ) -> Result<(), HostError> {
        if self.host.refuses_vcpus {
            return Err(REFUSED);
        }
        let vmsa: Vmsa = self.get(page);
        assert!(self.entry(page).vmsa);
        assert_eq!((vmsa.vmpl, vmsa.sev_features), (level as u8, features));
        self.host.vmsas.insert((apic_id, level), page);
        self.host.creations += 1;
        Ok(())
    }

    /// Only fw_cfg's DMA is modelled.
    pub fn write_port(&mut self, port: u16, value: u32) {
        if port != 0x518 || !self.host.has_fw_cfg {
            return;
        }
        let descriptor = Gpa(value.swap_bytes().into());
        let [control, len, _, address] = self.get::<[u32; 4]>(descriptor).map(u32::swap_bytes);
        if control & 8 != 0 {
            self.host.unread = self.fw_cfg_item(control >> 16);
        }
        if control & 2 != 0 {
            let bytes: Vec<u8> = self.host.unread.drain(..len as usize).collect();
            self.poke(Gpa(address.into()), &bytes);
        }
        self.poke(descriptor, &[0; 4]);
    }

    fn fw_cfg_item(&self, key: u32) -> Vec<u8> {
        let files = &self.host.files;
        if key != 0x19 {
            return files.values().nth(key as usize - 0x20).unwrap().clone();
        }
        let mut directory = (files.len() as u32).to_be_bytes().to_vec();
        for (key, (name, data)) in (0x20u32..).zip(files) {
            directory.extend(
                [data.len() as u32, key << 16]
                    .map(u32::swap_bytes)
                    .as_bytes(),
            );
            directory.extend(padded(name.as_bytes(), 56));
        }
        directory
    }
}
