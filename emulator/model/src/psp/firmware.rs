//! The firmware that the emulated chip runs, as its reports describe it.

pub(super) struct Firmware {
    /// In Milan's order: boot loader, TEE, four unused bytes, SNP firmware and microcode.
    pub tcb: [u8; 8],
    /// Build, minor and major.
    pub release: [u8; 3],
    pub report_version: u32,
    /// Whether it has checked that no two addresses lead to the same memory.
    pub alias_check: bool,
    /// A bit for each mitigation that is in force. Reports have them from version 5 on.
    pub mitigations: u64,
    /// The name of the files with its key and certificate. Each TCB has its own VCEK.
    pub vcek: &'static str,
}

impl Firmware {
    /// What a patched Milan reported late in 2026.
    pub const NEW: Self = Self {
        tcb: [4, 0, 0, 0, 0, 0, 31, 225],
        release: [3, 58, 1],
        report_version: 5,
        alias_check: true,
        mitigations: 0xfef,
        vcek: "vcek",
    };

    /// Of early 2025.
    pub const OLD: Self = Self {
        tcb: [4, 1, 0, 0, 0, 0, 24, 219],
        release: [29, 55, 1],
        report_version: 3,
        alias_check: false,
        mitigations: 0,
        vcek: "old-vcek",
    };

    pub fn named(name: &str) -> Result<Self, &'static str> {
        match name.trim() {
            "new" => Ok(Self::NEW),
            "old" => Ok(Self::OLD),
            // Some mitigations take the host's help, which a host can withhold.
            "unmitigated" => Ok(Self {
                alias_check: false,
                mitigations: 0,
                ..Self::NEW
            }),
            _ => Err("expected new, unmitigated or old"),
        }
    }
}
