//! Which options of `vmpl run` can apply to a program on a worker.

use anyhow::{Result, bail};
use vmpl_wire::plan::Sandbox;

use crate::options::{Access, Options};

const OF_THE_WORKER: &str = "it describes a guest, and the worker has its own";
const OF_A_ROOT: &str = "the program has this machine's system";
const OF_A_LAYER: &str = "a share is either read-only or written in place";
const OF_A_SANDBOX: &str = "the program runs in an enclave";

pub fn check_options(options: &Options, sandbox: &Sandbox) -> Result<()> {
    // With no `..`, a new option cannot be overlooked. The image is the one to expect.
    let Options {
        cpus,
        memory,
        share,
        changes,
        rootfs,
        entrypoint,
        workdir,
        kernel,
        initrd,
        kvm,
        qemu,
        counters,
        console,
        machine,
        image: _,
        network: _,
        publish: _,
        env: _,
        timeout: _,
        enclave: _,
        files: _,
    } = options;
    let has_scratch = share.iter().any(|it| it.access == Access::Scratch);
    let unfit = [
        ("--cpus", cpus.is_some(), OF_THE_WORKER),
        ("--memory", memory.is_some(), OF_THE_WORKER),
        ("--kernel", kernel.is_some(), OF_THE_WORKER),
        ("--initrd", initrd.is_some(), OF_THE_WORKER),
        ("--kvm", *kvm, OF_THE_WORKER),
        ("--qemu", qemu.is_some(), OF_THE_WORKER),
        ("--counters", counters.is_some(), OF_THE_WORKER),
        ("--console", console.is_some(), OF_THE_WORKER),
        ("--machine", !machine.is_empty(), OF_THE_WORKER),
        ("--rootfs", rootfs.is_some(), OF_A_ROOT),
        ("--entrypoint", entrypoint.is_some(), OF_A_ROOT),
        ("--workdir", workdir.is_some(), OF_A_ROOT),
        ("--share DIR:scratch", has_scratch, OF_A_LAYER),
        ("--changes", changes.is_some(), OF_A_LAYER),
        ("--level", sandbox.level.is_some(), OF_A_SANDBOX),
        ("--probe", !sandbox.probes.is_empty(), OF_A_SANDBOX),
    ];
    match unfit.into_iter().find(|it| it.1) {
        Some((option, _, why)) => bail!("{option} cannot be used with --on: {why}"),
        None => Ok(()),
    }
}
