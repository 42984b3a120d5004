//! Whose code the enclave kernel has run in this boot.
//!
//! The kernel says so before that code runs, and cannot take it back. So a program that takes the kernel over
//! can neither have another bundle vouched for, nor lie in wait for one. It can for a worker's next job.

use vmpl_abi::enclave::Service;

#[derive(Clone, Copy, Default)]
pub enum Tenant {
    #[default]
    Nobody,
    /// Any number of enclaves, whose code Linux has supplied.
    Plain,
    Bundle(Service),
}

impl Tenant {
    /// Returns whether `next` may run.
    pub fn admit(&mut self, next: Self) -> bool {
        let may = match (*self, next) {
            (Self::Nobody, _) | (Self::Plain, Self::Plain) => true,
            // Each job has an enclave and keys of its own.
            (Self::Bundle(old), Self::Bundle(new)) => {
                [old.identity, new.identity] == [Service::WORKER; 2]
            }
            _ => false,
        };
        if may {
            *self = next;
        }
        may
    }

    pub fn service(&self) -> Option<Service> {
        match self {
            Self::Bundle(service) => Some(*service),
            _ => None,
        }
    }
}
