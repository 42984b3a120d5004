//! Takes the owner's secrets, and starts the program. They come all together or not at all, and only once.

use vmpl_bundle::Encrypted;
use vmpl_channel::{Receipt, Refusal, secret_lengths};
use vmpl_outside::{Ending, Notice};

use super::{Bundle, Visitor};
use crate::prelude::*;

pub struct Delivery {
    pub visitor: Visitor,
    lengths: Option<Vec<usize>>,
    /// The secrets so far, end to end.
    bytes: Vec<u8>,
}

impl Delivery {
    pub fn new(visitor: Visitor) -> Self {
        Self {
            visitor,
            lengths: None,
            bytes: Vec::new(),
        }
    }

    /// EAGAIN until they have all come.
    fn secrets(&mut self, count: usize, now: u64) -> Result<Vec<&[u8]>> {
        self.visitor.check(now)?;
        if self.lengths.is_none() {
            let first = self.visitor.receive()?.ok_or(EAGAIN)?;
            let lengths = secret_lengths(&first, count).map_err(|_| EIO)?;
            self.visitor.allow(now, lengths.iter().sum());
            self.lengths = Some(lengths);
        }
        let lengths = self.lengths.get_or_insert_default();
        while self.bytes.len() < lengths.iter().sum() {
            self.bytes.extend(self.visitor.receive()?.ok_or(EAGAIN)?);
        }
        let mut rest = &self.bytes[..];
        let secrets = Vec::from_iter(lengths.iter().filter_map(|&len| rest.split_off(..len)));
        require(rest.is_empty(), EIO).map(|()| secrets)
    }
}

impl Kernel {
    /// EAGAIN while more is to come.
    pub(super) fn take_delivery(&self, bundle: &Bundle, delivery: &mut Delivery) -> Result {
        let secrets = delivery.secrets(bundle.secrets.len(), self.clock.now())?;
        let receipt = self.provision(bundle, &secrets).err();
        (delivery.visitor).send(&receipt.unwrap_or(Receipt::Accepted).encode())
    }

    fn provision(&self, bundle: &Bundle, secrets: &[&[u8]]) -> core::result::Result<(), Receipt> {
        if !bundle.awaits_secrets() {
            return Err(Receipt::Refused(Refusal::HasSecrets));
        }
        let named = BTreeMap::from_iter(bundle.secrets.iter().zip(secrets.iter().copied()));
        // All keys are tried first, so that a refusal leaves nothing behind.
        let unlock = |Encrypted { path, key, .. }: &Encrypted| match named[key] {
            secret if secret.len() < vmpl_store::MIN_SECRET => Err(Receipt::ShortKey(key.clone())),
            secret => (self.unlock(path, secret)).ok_or_else(|| Receipt::WrongKey(key.clone())),
        };
        let stores = bundle.encrypted.iter().map(unlock);
        let stores = stores.collect::<core::result::Result<Vec<_>, _>>()?;
        for (number, (it, store)) in (0..).zip(bundle.encrypted.iter().zip(stores)) {
            self.mount_encrypted(number, &it.path, named[&it.key], store);
        }
        for (name, secret) in named {
            self.mount_secret(name, secret);
        }
        self.notify(Notice::Provisioned);

        let command = bundle.waiting.take().expect("it was waiting");
        let first = self.processes.first().expect("nothing has run yet");
        if let Err(errno) = Task::new(self, &first.threads()[0]).start_program(command) {
            self.end(Ending::NotStarted(errno));
        }
        Ok(())
    }
}
