//! Copies to and from a program's memory.
//!
//! The kernel never follows a program's pointer. It looks the page up, with the rights that the program
//! has there, and copies through its own mapping of the frame.

use super::{Piece, Rights, Space};
use crate::prelude::*;

pub struct Memory<'a> {
    pub kernel: &'a Kernel,
    pub space: Rc<Space>,
}

impl Memory<'_> {
    /// As much of the `len` bytes at `address` as lies in one page.
    pub fn pin(&self, address: Address, len: usize, access: Rights) -> Result<Piece> {
        let mapped = || {
            let tables = self.space.tables.borrow();
            let (frame, rights) = tables.get(address.page())?;
            rights.allow(access).then(|| frame.clone())
        };
        let frame = mapped().or_else(|| self.fault(address, access).ok().and_then(|()| mapped()));
        Ok(Piece::new(frame.ok_or(EFAULT)?, address.offset(), len))
    }

    pub fn read(&self, address: Address, into: &mut [u8]) -> Result {
        let mut done = 0;
        while done < into.len() {
            let piece = self.pin(address + done as u64, into.len() - done, Rights::READ)?;
            piece.read(&mut into[done..][..piece.len()]);
            done += piece.len();
        }
        Ok(())
    }

    pub fn write(&self, address: Address, from: &[u8]) -> Result {
        let mut done = 0;
        while done < from.len() {
            let piece = self.pin(address + done as u64, from.len() - done, Rights::WRITE)?;
            piece.write(&from[done..][..piece.len()]);
            done += piece.len();
        }
        Ok(())
    }
}

impl Task<'_> {
    pub fn memory(&self) -> Memory<'_> {
        let (kernel, space) = (self.kernel, self.process.space.borrow().clone());
        Memory { kernel, space }
    }

    pub fn get<T: FromBytes + IntoBytes>(&self, address: Address) -> Result<T> {
        let mut value = T::new_zeroed();
        self.memory().read(address, value.as_mut_bytes())?;
        Ok(value)
    }

    pub fn get_optional<T: FromBytes + IntoBytes>(&self, address: Address) -> Result<Option<T>> {
        address.non_null().map(|it| self.get(it)).transpose()
    }

    /// The caller has put a limit on `count`.
    pub fn get_array<T: FromBytes + IntoBytes + Clone>(
        &self,
        address: Address,
        count: usize,
    ) -> Result<Vec<T>> {
        let mut values = vec![T::new_zeroed(); count];
        self.memory().read(address, values.as_mut_bytes())?;
        Ok(values)
    }

    pub fn get_bytes(&self, address: Address, len: usize) -> Result<Vec<u8>> {
        self.get_array(address, len)
    }

    /// A C string that has at most `limit` bytes with its NUL, or else ENAMETOOLONG.
    pub fn get_string(&self, address: Address, limit: usize) -> Result<Vec<u8>> {
        const STEP: usize = 128;
        let (memory, mut text) = (self.memory(), Vec::new());
        while text.len() < limit {
            let start = text.len();
            memory
                .pin(
                    address + start as u64,
                    STEP.min(limit - start),
                    Rights::READ,
                )?
                .append_to(&mut text);
            if let Some(len) = text[start..].iter().position(|&byte| byte == 0) {
                text.truncate(start + len);
                return Ok(text);
            }
        }
        Err(ENAMETOOLONG)
    }

    pub fn put<T: IntoBytes + Immutable + ?Sized>(&self, address: Address, value: &T) -> Result {
        self.memory().write(address, value.as_bytes())
    }

    pub fn put_optional<T: IntoBytes + Immutable + ?Sized>(
        &self,
        address: Address,
        value: &T,
    ) -> Result {
        address.non_null().map_or(Ok(()), |it| self.put(it, value))
    }
}
