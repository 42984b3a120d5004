//! The monitor's manifest of services, laid out as the SVSM standard says. Each report for VMPL0 has the
//! hash of a nonce and then of this.

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::enclave::Service;

/// 63849ebb-3d92-4670-a1ff-58f9c94b87bb, with its first three fields reversed.
pub const MANIFEST_GUID: [u8; 16] =
    *b"\xbb\x9e\x84\x63\x92\x3d\x70\x46\xa1\xff\x58\xf9\xc9\x4b\x87\xbb";
/// Ours: 7c1e5a94-d3b6-4f28-9a07-e65c41b8f2d3.
const BUNDLE_GUID: [u8; 16] = *b"\x94\x5a\x1e\x7c\xb6\xd3\x28\x4f\x9a\x07\xe6\x5c\x41\xb8\xf2\xd3";

#[derive(Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Header {
    guid: [u8; 16],
    /// That of the whole manifest.
    len: u32,
    entries: u32,
}

/// The whole manifest of a guest that runs no bundle.
pub const EMPTY: Header = Header {
    guid: MANIFEST_GUID,
    len: size_of::<Header>() as u32,
    entries: 0,
};

/// The whole manifest of a guest that runs one.
#[derive(Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct WithBundle {
    header: Header,
    guid: [u8; 16],
    offset: u32,
    len: u32,
    pub service: Service,
}

impl WithBundle {
    pub const fn new(service: Service) -> Self {
        Self {
            header: Header {
                len: size_of::<Self>() as u32,
                entries: 1,
                ..EMPTY
            },
            guid: BUNDLE_GUID,
            offset: core::mem::offset_of!(Self, service) as u32,
            len: size_of::<Service>() as u32,
            service,
        }
    }
}
