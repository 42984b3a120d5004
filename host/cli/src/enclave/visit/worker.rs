//! A visit to a worker: attest it, wait for a turn, and attest the enclave that is to run the job.

use std::time::{Duration, SystemTime};

use anyhow::{Result, anyhow, bail};
use vmpl_channel::{Answer, Purpose};
use vmpl_evidence::ask_for_evidence;
use vmpl_launcher::remote::Turn;
use vmpl_process::message::say;
use vmpl_remote::gate::{self, GateError};
use vmpl_verify::Nonce;

use super::{Args, LONGEST_TRY, Visit, by_enclave, random};
use crate::enclave::keygen::OwnerKey;
use crate::trust::Trust;

impl Visit {
    pub fn to_worker(address: String, trust: Trust, wait: Duration) -> Result<Self> {
        Self::prepare(Args {
            address,
            trust,
            wait,
            timeout: LONGEST_TRY,
        })
    }

    pub fn take_turn(mut self, key: &OwnerKey) -> Result<Turn> {
        let (mut link, evidence) = self.get_evidence()?;
        self.examine(&evidence)?;
        let (address, mut last) = (self.address.clone(), None);
        let machine = gate::wait_for_turn(link.stream(), &key.0, |ahead| {
            if last.replace(ahead) != Some(ahead) {
                let jobs = if ahead == 1 { "job is" } else { "jobs are" };
                say(format_args!("queued at {address}: {ahead} {jobs} ahead"));
            }
            Ok(())
        });
        let machine = machine.map_err(|error| match error {
            GateError::NotListed => anyhow!(
                "{address} does not list this key; add its public half to the worker's --authorized file: {}",
                hex::encode(key.public())
            ),
            GateError::Busy => anyhow!("{address} is busy, and its queue is full; try again later"),
            error => anyhow!("{address} gave no turn: {error}"),
        })?;

        // The first evidence may have been for the enclave of an earlier job.
        let launch = &mut self.expected.launch;
        (launch.nonce, launch.now) = (Nonce(random()?), SystemTime::now());
        link.allow(self.timeout);
        let evidence = ask_for_evidence(&mut link, &self.expected.launch.nonce);
        let (service, is_emulated) = self.examine(&evidence.map_err(|it| self.explain(it))?)?;
        let (stream, session) = match self.shake_hands(link, &service, Purpose::Job, &key.0)? {
            (channel, Answer::Admitted) => channel.into_parts(),
            (_, Answer::Refused(why)) => {
                bail!("the enclave at {address} refuses: {}", by_enclave(why))
            }
            _ => bail!("the enclave at {address} gave an answer that no worker gives"),
        };
        Ok(Turn {
            address,
            stream,
            session,
            machine,
            is_emulated,
        })
    }
}
