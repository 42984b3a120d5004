//! The devices that need no outside.

use linux_raw_sys::general::S_IFCHR;

use crate::prelude::*;

/// By Linux's number.
#[derive(Clone, Copy, PartialEq)]
pub enum Device {
    Null = 0x103,
    Zero = 0x105,
    Full = 0x107,
    Random = 0x108,
    Urandom = 0x109,
}

pub const MODE: u32 = S_IFCHR | 0o666;

pub const ALL: [(&str, Device); 5] = [
    ("/dev/null", Device::Null),
    ("/dev/zero", Device::Zero),
    ("/dev/full", Device::Full),
    ("/dev/random", Device::Random),
    ("/dev/urandom", Device::Urandom),
];

impl Object for Device {
    fn has_offsets(&self) -> bool {
        true
    }

    fn read(&self, task: &Task, _: &File, into: &mut Buffer, _: Option<u64>) -> Result {
        match self {
            Self::Null => {}
            Self::Random | Self::Urandom => task.kernel.fill_at_random(into)?,
            Self::Zero | Self::Full => while into.put_shared(&task.kernel.zeros)? > 0 {},
        }
        Ok(())
    }

    fn write(&self, _: &Task, _: &File, from: &mut Buffer, _: Option<u64>) -> Result {
        require(*self != Self::Full, ENOSPC).map(|()| from.skip(from.left()))
    }

    fn seek(&self, _: &Task, _: &File, _: i64, _: u32) -> Result<u64> {
        Ok(0)
    }
}

impl File {
    pub fn maps_as_zeros(&self) -> bool {
        self.object_as::<Device>() == Some(&Device::Zero)
    }
}

impl Kernel {
    fn fill_at_random(&self, into: &mut Buffer) -> Result {
        while into.left() > 0 {
            let words =
                Vec::from_iter((0..into.left().div_ceil(8).min(64)).map(|_| self.machine.random()));
            into.put(words.as_bytes())?;
        }
        Ok(())
    }
}

impl Task<'_> {
    pub fn sys_getrandom(&self, address: Address, len: usize, flags: u32) -> Result<usize> {
        only(flags, 7)?;
        let mut into = self.buffer(address, len)?;
        let result = self.kernel.fill_at_random(&mut into);
        crate::file::transferred(&into, result)
    }
}
