//! What a guest can ask for: a report, or a derived key.

use hmac::{Hmac, Mac};
use sha2::Sha256;
use zerocopy::{FromBytes, IntoBytes};

use super::chip::Chip;
use super::message::Request;
use super::{Context, Status};

const KEY_REQUEST: u8 = 3;
const REPORT_REQUEST: u8 = 5;
/// Both replies start with a status, and have their result here.
const RESULT: usize = 0x20;
const REPORT_SIZE: usize = 0x4a0;
const SIGNATURE: usize = 0x2a0;

#[derive(FromBytes)]
#[repr(C)]
struct ReportRequest {
    data: [u8; 64],
    vmpl: u32,
    key: u32,
    reserved: [u8; 24],
}

#[derive(FromBytes)]
#[repr(C)]
struct KeyRequest {
    /// Bit 0 chooses the VMRK. The bits above it choose among the chip's keys.
    root: u32,
    reserved: u32,
    fields: u64,
    vmpl: u32,
    svn: u32,
    tcb: [u8; 8],
}

/// A request that can be read gets a reply, even if that only holds a refusal.
pub(super) fn answer(chip: &Chip, guest: &Context, request: &Request) -> Result<Vec<u8>, Status> {
    let level = request.level.number() as u32;
    match request.kind() {
        REPORT_REQUEST => {
            let report = report(chip, guest, level, &parse(request)?);
            let size = report.as_ref().map_or(0, Vec::len);
            Ok(reply(size as u32, report, REPORT_SIZE))
        }
        KEY_REQUEST => Ok(reply(0, key(chip, guest, level, &parse(request)?), 32)),
        _ => Err(Status::InvalidParameter),
    }
}

fn parse<T: FromBytes>(request: &Request) -> Result<T, Status> {
    T::read_from_bytes(&request.payload).map_err(|_| Status::InvalidParameter)
}

fn reply(second_word: u32, result: Result<Vec<u8>, Status>, room: usize) -> Vec<u8> {
    let mut bytes = vec![0; RESULT + room];
    bytes[4..8].copy_from_slice(&second_word.to_le_bytes());
    match result {
        Ok(result) => bytes[RESULT..].copy_from_slice(&result),
        Err(status) => bytes[0] = status as u8,
    }
    bytes
}

fn require(condition: bool) -> Result<(), Status> {
    condition.then_some(()).ok_or(Status::InvalidParameter)
}

/// The choices are whichever there is, the VCEK, and the VLEK, of which none is installed.
fn check_key_choice(choice: u32) -> Result<(), Status> {
    match choice {
        0 | 1 => Ok(()),
        2 => Err(Status::InvalidKey),
        _ => Err(Status::InvalidParameter),
    }
}

fn report(
    chip: &Chip,
    guest: &Context,
    level: u32,
    request: &ReportRequest,
) -> Result<Vec<u8>, Status> {
    const ECDSA_P384_SHA384: u32 = 1;
    const SMT_ENABLED: u64 = 1;
    const ALIAS_CHECK_COMPLETE: u64 = 1 << 5;
    const NO_MIGRATION_AGENT: [u8; 32] = [0xff; 32];

    require((level..=3).contains(&request.vmpl) && request.reserved == [0; 24])?;
    check_key_choice(request.key)?;

    let nibble = |at: u32| (guest.processor >> at & 0xf) as u8;
    let family = nibble(8).wrapping_add((guest.processor >> 20) as u8);
    let processor = [family, nibble(16) << 4 | nibble(4), nibble(0)];
    let (identity, firmware) = (&guest.identity, &chip.firmware);
    let platform = SMT_ENABLED | (ALIAS_CHECK_COMPLETE * u64::from(firmware.alias_check));
    let fields: &[(usize, &[u8])] = &[
        (0x000, firmware.report_version.as_bytes()),
        (0x004, identity.svn.as_bytes()),
        (0x008, guest.policy.as_bytes()),
        (0x010, &identity.family),
        (0x020, &identity.image),
        (0x030, request.vmpl.as_bytes()),
        (0x034, ECDSA_P384_SHA384.as_bytes()),
        (0x038, &firmware.tcb),
        (0x040, platform.as_bytes()),
        (0x048, &[identity.author_key.is_some().into()]),
        (0x050, &request.data),
        (0x090, &guest.digest.0),
        (0x0e0, &identity.id_key.unwrap_or([0; 48])),
        (0x110, &identity.author_key.unwrap_or([0; 48])),
        (0x140, &guest.report_id),
        (0x160, &NO_MIGRATION_AGENT),
        (0x180, &firmware.tcb),
        (0x188, &processor),
        (0x1a0, &chip.id()),
        (0x1e0, &firmware.tcb),
        (0x1e8, &firmware.release),
        (0x1ec, &firmware.release),
        (0x1f0, &firmware.tcb),
        (0x1f8, firmware.mitigations.as_bytes()),
        (0x200, firmware.mitigations.as_bytes()),
    ];
    let mut report = vec![0; REPORT_SIZE];
    for &(offset, value) in fields {
        report[offset..][..value.len()].copy_from_slice(value);
    }

    let (r, s) = chip.sign(&report[..SIGNATURE]).split_bytes();
    for (room, mut number) in report[SIGNATURE..].chunks_mut(72).zip([r, s]) {
        number.reverse();
        room[..number.len()].copy_from_slice(&number);
    }
    Ok(report)
}

/// The key depends on what the real one does. AMD's function is not public, so the value differs.
fn key(chip: &Chip, guest: &Context, level: u32, request: &KeyRequest) -> Result<Vec<u8>, Status> {
    let identity = &guest.identity;
    let fields: [&[u8]; 6] = [
        guest.policy.as_bytes(),
        &identity.image,
        &identity.family,
        &guest.digest.0,
        request.svn.as_bytes(),
        &request.tcb,
    ];
    require((level..=3).contains(&request.vmpl) && request.reserved == 0)?;
    require(request.fields >> fields.len() == 0 && request.svn <= identity.svn)?;
    let mut parts = request.tcb.iter().zip(&chip.firmware.tcb);
    require(parts.all(|(asked, is)| asked <= is))?;
    check_key_choice(request.root >> 1)?;

    let root = match request.root & 1 {
        0 => chip.secret(),
        _ => guest.root_key.to_vec(),
    };
    let mut mac = Hmac::<Sha256>::new_from_slice(&root).expect("HMAC takes any key");
    let owner = identity.author_key.or(identity.id_key);
    mac.update(&owner.unwrap_or([0; 48]));
    mac.update(request.vmpl.as_bytes());
    mac.update(request.fields.as_bytes());
    for (bit, field) in fields.into_iter().enumerate() {
        if request.fields & 1 << bit != 0 {
            mac.update(field);
        }
    }
    Ok(mac.finalize().into_bytes().to_vec())
}
