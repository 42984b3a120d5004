//! Reads what the monitor has left for user space. [`vmpl_abi::boot`] lists it.

use std::fs;
use std::io;

use vmpl_abi::boot::{RECORD_MASKS, RECORD_POLICY, RECORDS};
use vmpl_error::Error;
use vmpl_policy::Policy;

/// `None` only if the list is the monitor's, and has no such record.
pub fn find(kind: u32) -> io::Result<Option<Vec<u8>>> {
    let mut is_the_monitors = false;
    for record in fs::read_dir(RECORDS)? {
        let record = record?.path();
        let found = fs::read_to_string(record.join("type"))?;
        let is = |kind: u32| found.trim() == format!("{kind:#x}");
        if is(kind) {
            return fs::read(record.join("data")).map(Some);
        }
        is_the_monitors |= is(RECORD_MASKS);
    }
    match is_the_monitors {
        true => Ok(None),
        false => Err(io::Error::other("the monitor's records are missing")),
    }
}

/// The policy that binds every sandbox in this guest. Not to know is an error.
pub fn image_policy() -> Result<Option<Policy>, Error> {
    let text = find(RECORD_POLICY).map_err(|error| {
        let message =
            format!("cannot tell whether the image has a policy without {RECORDS}: {error}");
        Error::new(libc::EOPNOTSUPP, message)
    })?;
    let policy = text.map(Policy::of_image).transpose();
    policy.map_err(|error| Error::new(libc::EINVAL, error.to_string()))
}
