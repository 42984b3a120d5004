//! `vmpl emulate`: the emulator alone, on an image that need not be ours.

mod gdb;
mod monitors;

use std::ffi::{OsStr, OsString};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};
use clap::builder::{OsStringValueParser, TypedValueParser};
use rustix::fs::Mode;
use rustix::process::umask;
use vmpl_files::destinations::Destinations;
use vmpl_launcher::machine::{output_files, with_properties};
use vmpl_launcher::options::{parse_mib, parse_property};

use self::gdb::Stub;

#[derive(clap::Args)]
pub struct Args {
    /// An IGVM file for SEV-SNP
    #[arg(value_name = "FILE")]
    image: PathBuf,

    /// Number of virtual CPUs
    #[arg(long, value_name = "N", default_value = "2", value_parser = clap::value_parser!(u8).range(1..))]
    cpus: u8,

    /// Memory of the guest, such as 64M or 2G
    #[arg(long, value_name = "SIZE", default_value = "1G", value_parser = parse_mib)]
    memory: u64,

    /// Wait for gdb before the first instruction, on a Unix socket or a port of 127.0.0.1
    ///
    /// Only your own user can connect.
    #[arg(long, value_name = "SOCKET|PORT", value_parser = OsStringValueParser::new().try_map(Stub::parse))]
    gdb: Option<Stub>,

    /// Write a line for each level switch, request to the host, RMP instruction and fault
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,

    /// Write what the emulator counted, as JSON
    #[arg(long, value_name = "FILE")]
    counters: Option<PathBuf>,

    /// Set a property of the emulated machine
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_property)]
    machine: Vec<(String, String)>,

    /// More arguments for QEMU, such as -drive or -fw_cfg
    #[arg(value_name = "QEMU-ARG", last = true)]
    qemu: Vec<OsString>,
}

/// Becomes the emulator, so that signals and the exit status are its own.
pub fn main(args: Args) -> Result<u8> {
    let emulator = vmpl_launcher::assets::emulator()?;
    monitors::check(&args.qemu)?;
    let image = args.image.metadata();
    image.with_context(|| format!("cannot read {}", args.image.display()))?;
    let mut destinations = Destinations::default();
    destinations.spare("the image", &args.image)?;
    let outputs = args.trace.iter().chain(&args.counters).map(AsRef::as_ref);
    for path in outputs.chain(output_files(&args.machine)) {
        destinations.claim_for_child(path)?;
    }
    // Whoever may write to a socket that QEMU makes can connect to it.
    umask(umask(Mode::empty()) | Mode::WGRP | Mode::WOTH);
    let stub = args.gdb.as_ref().map(Stub::listen).transpose()?;
    let arguments = arguments(args, stub.as_ref().map(AsRawFd::as_raw_fd));
    let error = Command::new(&emulator).args(arguments).exec();
    Err(error).with_context(|| format!("cannot start {}", emulator.display()))
}

fn arguments(args: Args, stub: Option<RawFd>) -> Vec<OsString> {
    let Args { cpus, memory, .. } = args;
    let board = format!(
        "-nodefaults -no-user-config -display none -serial stdio -accel tcg -smp {cpus} \
         -machine q35,memory-backend=ram -m {memory}M \
         -object memory-backend-memfd,id=ram,size={memory}M,share=on"
    );
    let mut arguments = Vec::from_iter(board.split(' ').map(OsString::from));

    let files = [
        ("igvm", Some(&args.image)),
        ("trace", args.trace.as_ref()),
        ("counters", args.counters.as_ref()),
    ];
    let files = (files.into_iter()).filter_map(|(key, path)| Some((key, path?.as_os_str())));
    let asked = args.machine.iter();
    let asked = asked.map(|(key, value)| (key.as_str(), OsStr::new(value)));
    let machine = with_properties("snp-machine,id=snp", files.chain(asked));
    arguments.extend(["-object".into(), machine]);

    if let Some(fd) = stub {
        let listener = format!("socket,id=gdb,server=on,wait=off,fd={fd}");
        arguments.extend(["-S", "-gdb", "chardev:gdb", "-chardev", &listener].map(OsString::from));
    }
    arguments.extend(args.qemu);
    arguments
}
