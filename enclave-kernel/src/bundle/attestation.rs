//! `/dev/attestation`: the program writes up to 64 bytes, and reads evidence that it has.
//!
//! The statement names the program as its author, so it can pass for none of the kernel's own. Linux only
//! adds a report for the kernel's key, which whoever gets the evidence checks.

use vmpl_outside::{MAX_PAYLOAD, Request};

use crate::prelude::*;

#[derive(Default)]
pub struct Attestation {
    /// Without one, the last of any descriptor counts, so that a shell can open the device twice.
    statement: Cell<Option<[u8; 64]>>,
    /// What is left to read, once it has been fetched.
    evidence: RefCell<Option<Vec<u8>>>,
}

impl Object for Attestation {
    fn write(&self, task: &Task, _: &File, from: &mut Buffer, _: Option<u64>) -> Result {
        let (bundle, mut data) = (task.kernel.bundle.as_ref().ok_or(ENXIO)?, [0; 64]);
        require((1..=data.len()).contains(&from.left()), EINVAL)?;
        let written = from.take_whole(data.len())?;
        data[..written.len()].copy_from_slice(&written);
        let statement = Some(bundle.keys.sign_for_program(&data));
        self.statement.set(statement);
        bundle.statement.set(statement);
        self.evidence.take();
        // Whoever believes the evidence may send private data, by any way.
        task.kernel.note_private_input();
        from.sent(written.len());
        Ok(())
    }

    fn read(&self, task: &Task, _: &File, into: &mut Buffer, _: Option<u64>) -> Result {
        let (kernel, mut evidence) = (task.kernel, self.evidence.borrow_mut());
        if evidence.is_none() {
            let last = kernel.bundle.as_ref().and_then(|it| it.statement.get());
            let statement = self.statement.get().or(last).ok_or(EINVAL)?;
            let fetched = kernel.link.trade(Request::Attest, &statement, MAX_PAYLOAD);
            *evidence = Some(fetched.map_err(|_| EIO)?);
        }
        let left = evidence.get_or_insert_default();
        into.put(left).map(|len| drop(left.drain(..len)))
    }

    /// Libraries refuse to both read and write a file that cannot seek.
    fn seek(&self, _: &Task, _: &File, _: i64, _: u32) -> Result<u64> {
        Ok(0)
    }
}
