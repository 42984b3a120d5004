//! The page from which the proxy answers CPUID. Each of Linux's CPUs has one, read-only in the window.
//!
//! The proxy cannot read the program's code, and so cannot tell how long the instruction is: it may
//! have prefixes. It answers only where the module has seen that there are none.

shared! {
    pub const CPUID_ANSWERS: usize = 64;
    pub const CPUID_SITES: usize = 128;
    /// The length of the instruction without a prefix.
    pub const CPUID_LENGTH: u64 = 2;

    ---

    pub struct CpuidAnswer as "vmpl_cpuid_answer" {
        pub leaf: u32,
        pub subleaf: u32,
        /// The bits of ECX that this leaf looks at.
        pub subleaf_mask: u32,
        pub reserved: u32,
        pub eax: u32,
        pub ebx: u32,
        pub ecx: u32,
        pub edx: u32,
    }

    pub struct CpuidPage as "vmpl_cpuid_page" {
        pub answer_count: u32,
        pub site_count: u32,
        /// What the instruction has given on this CPU.
        pub answers: [CpuidAnswer; CPUID_ANSWERS],
        /// Addresses at which the task's code has the bytes 0F A2.
        pub sites: [u64; CPUID_SITES],
    }
}

const _: () = assert!(size_of::<CpuidPage>() <= 4096);
