//! The init of a guest that stays. It remains in the initrd, and only joins channels to runs and ports.

use std::convert::Infallible;
use std::sync::Arc;

use anyhow::{Result, bail};
use vmpl_wire::channels::Target;
use vmpl_wire::{self as wire, Sender, ToGuest, ToHost};

use crate::spawner::Spawner;
use crate::{Port, ports, report, run};

pub fn serve(spawner: Spawner, mut port: Port, host: &Sender) -> Result<Infallible> {
    let (spawner, channels) = (Arc::new(spawner), run::channels(host));
    host.send(&ToHost::Started)?;
    loop {
        match wire::receive(&mut port)? {
            ToGuest::Channel(id, traffic) => channels.receive(id, traffic)?,
            ToGuest::Open(id, Target::Port(port)) => {
                channels.add(id, move || ports::connect(port), ())
            }
            ToGuest::Open(id, Target::Run) => {
                let (spawner, host) = (Arc::clone(&spawner), host.clone());
                let connect = move || {
                    spawner.take().map_err(|error| {
                        // Without the spawner the guest is of no use, so the host ends it.
                        report(&host, &error);
                        std::io::Error::other(error)
                    })
                };
                channels.add(id, connect, ());
            }
            _ => bail!("the host sent a message out of turn"),
        }
    }
}
