//! `vmpl worker`: in a new guest that sees nothing of this host, or on the spot if this is a guest already.

use std::net::SocketAddr;

use anyhow::{Result, bail, ensure};
use vmpl_files::destinations::Destinations;
use vmpl_launcher::Options;
use vmpl_process::exit::Exit;
use vmpl_worker::Authorized;

/// Where a new guest has its copy of `--authorized`.
const AUTHORIZED: &str = "/etc/vmpl-authorized";

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    worker: vmpl_worker::Args,

    #[command(flatten)]
    guest: Options,
}

pub fn main(Args { worker, mut guest }: Args) -> Result<u8> {
    if vmpl_device::in_snp_guest() {
        ensure!(
            guest == Options::default(),
            "this is already an SEV-SNP guest, so none of the guest options apply"
        );
        return vmpl_worker::main(worker.into());
    }
    check(&guest)?;
    let authorized = Authorized::read(&worker.authorized)?;
    let mut destinations = Destinations::default();
    destinations.spare("the authorized keys", &worker.authorized)?;
    guest.enclave = true;
    guest.files = [(AUTHORIZED.into(), authorized.into_file())].into();
    let arguments = |host: SocketAddr, guest: SocketAddr| {
        vec![
            "worker".into(),
            format!("--listen={guest}"),
            format!("--published={host}"),
            format!("--authorized={AUTHORIZED}"),
            format!("--queue={}", worker.queue),
        ]
    };
    vmpl_launcher::run_server(&guest, worker.listen, arguments, destinations).map(Exit::conclude)
}

fn check(guest: &Options) -> Result<()> {
    let for_a_job = [
        ("--share", !guest.share.is_empty()),
        ("--changes", guest.changes.is_some()),
        ("--rootfs", guest.rootfs.is_some()),
        ("--entrypoint", guest.entrypoint.is_some()),
        ("--workdir", guest.workdir.is_some()),
        ("--net", guest.network.net),
        ("--net-open", guest.network.is_on()),
        ("--publish", !guest.publish.is_empty()),
        ("--env", !guest.env.is_empty()),
    ];
    if let Some((option, _)) = for_a_job.iter().find(|it| it.1) {
        bail!(
            "{option} does not apply to a worker: each job gets its files, network and \
             environment from its client"
        );
    }
    Ok(())
}
