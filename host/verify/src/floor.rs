//! The oldest firmware that AMD's security bulletins leave fit for use.
//!
//! docs/attestation.md has the same table. Change the two together.
//!
//! | Bulletin | Gives |
//! |---|---|
//! | AMD-SB-3015 | the check for aliased memory, bit 5 of the platform info. It names Milan and Genoa; we ask it of Turin too |
//! | AMD-SB-3020 | the earlier `snp`; bit 1, or on Turin bit 0 |
//! | AMD-SB-3027 | the earlier `microcode` |
//! | AMD-SB-3016 | bit 2 on Milan and Genoa, which also needs a fix in the host's Linux |
//! | AMD-SB-3059 | `snp`; bit 6 on Genoa, and bit 12 on Turin |
//! | AMD-SB-3061 | microcode revisions for Genoa, Genoa-X, Siena and Turin. `microcode` is their last byte |
//!
//! We have not read the bulletins themselves. The numbers are those that other verifiers quote from
//! them, most fully <https://github.com/ariofrio/pi-tee> in its record of 22 November 2026. We found
//! no quotation of AMD-SB-3059's bit for Milan, so the floor lacks it.

use crate::Tcb;
use crate::report::Cpuid;

/// The day of the newest bulletin that the table follows.
pub const DATE: &str = "2026-11-10";

/// Each row has a value for the bulletins up to April 2026, and one for those up to [`DATE`].
struct Product {
    /// As certificates name it.
    names: &'static [&'static str],
    snp: [u8; 2],
    mitigations: [u64; 2],
    /// Each model and stepping numbers its microcode by itself.
    microcode: &'static [(Cpuid, [u8; 2])],
}

const PRODUCTS: [Product; 3] = [
    Product {
        names: &["Milan"],
        snp: [0x1b, 0x1f],
        mitigations: [1 << 1 | 1 << 2; 2],
        microcode: &[
            ([0x19, 0x01, 1], [0xde, 0xdf]),
            ([0x19, 0x01, 2], [0x47, 0x48]), // Milan-X
        ],
    },
    Product {
        names: &["Genoa", "Bergamo", "Siena"],
        snp: [0x1b, 0x1e],
        mitigations: [1 << 1 | 1 << 2, 1 << 1 | 1 << 2 | 1 << 6],
        microcode: &[
            ([0x19, 0x11, 1], [0x56, 0x5b]),
            ([0x19, 0x11, 2], [0x51, 0x5b]), // Genoa-X
            ([0x19, 0xa0, 2], [0x1b, 0x1f]), // Bergamo and Siena
        ],
    },
    Product {
        names: &["Turin"],
        snp: [0x04, 0x08],
        mitigations: [1 << 0, 1 << 0 | 1 << 12],
        microcode: &[
            ([0x1a, 0x02, 1], [0x51, 0x76]),
            ([0x1a, 0x11, 0], [0x4e, 0x4f]), // Turin Dense
        ],
    },
];

/// AMD-SB-3061 gives these processors new microcode, whose number we do not know. Their rows have the
/// least that it can be.
const MICROCODE_IS_A_BOUND: [Cpuid; 3] = [[0x19, 0x01, 1], [0x19, 0x01, 2], [0x1a, 0x11, 0]];

/// What a report must show.
#[derive(Default)]
pub struct Floor {
    pub tcb: Tcb,
    /// A part that needs a floor and has none, so that no report meets this one.
    pub unknown_part: Option<&'static str>,
    /// Whether the bulletins may ask for newer microcode than `tcb` does.
    pub microcode_is_a_bound: bool,
    pub alias_check: bool,
    pub mitigations: u64,
}

/// The floors of one processor.
pub struct Floors {
    product: Option<&'static Product>,
    cpuid: Option<Cpuid>,
}

impl Floors {
    /// `product` must be AMD's word, from a certificate. A report signed with a leaked key could name
    /// a product whose numbers are lower.
    pub fn of(product: Option<&str>, cpuid: Option<Cpuid>) -> Self {
        let is_named = |known: &&Product| product.is_some_and(|name| known.names.contains(&name));
        let product = PRODUCTS.iter().find(is_named);
        Self { product, cpuid }
    }

    pub fn newest(&self) -> Floor {
        self.choose(None, None)
    }

    /// The verifier's own numbers stand. The rest comes from the newest bulletins that its number for
    /// the SNP firmware meets, since older firmware cannot show the later fixes.
    pub fn choose(&self, tcb: Option<Tcb>, mitigations: Option<u64>) -> Floor {
        let own = tcb.unwrap_or_default();
        let mut floor = Floor {
            tcb: own,
            ..Floor::default()
        };
        let is_met = |&snp: &u8| own.snp().is_none_or(|own| own >= snp);
        match self.product {
            None => {
                floor.unknown_part = own.snp().is_none().then_some("snp");
                floor.alias_check = own.snp().is_none();
            }
            Some(product) => {
                if let Some(age) = product.snp.iter().rposition(is_met) {
                    let mut rows = product.microcode.iter();
                    let row = rows.find(|(cpuid, _)| Some(*cpuid) == self.cpuid);
                    let microcode = row.map(|(_, microcode)| microcode[age]);
                    floor.tcb = own.or(Tcb::new(product.snp[age], microcode));
                    floor.unknown_part = floor.tcb.microcode().is_none().then_some("microcode");
                    floor.microcode_is_a_bound = own.microcode().is_none()
                        && row.is_some_and(|(cpuid, _)| MICROCODE_IS_A_BOUND.contains(cpuid));
                    floor.alias_check = true;
                    floor.mitigations = product.mitigations[age];
                }
            }
        }
        floor.mitigations = mitigations.unwrap_or(floor.mitigations);
        floor
    }
}
