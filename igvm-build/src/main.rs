//! The `igvm-build` command, which makes the first image. `vmpl image build` makes the others.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Parser;
use igvm_build::{Inputs, VmsaPlace};

/// Builds the IGVM file that launches the monitor, the proxy and one particular Linux.
#[derive(Parser)]
#[command(version)]
struct Arguments {
    /// The monitor's ELF file
    #[arg(long, value_name = "FILE")]
    monitor: PathBuf,
    /// The proxy's ELF file
    #[arg(long, value_name = "FILE")]
    proxy: PathBuf,
    /// The enclave kernel's ELF file, for an enclave image
    #[arg(long, value_name = "FILE")]
    enclave_kernel: Option<PathBuf>,
    /// A bzImage, which the host must supply again at launch
    #[arg(long, value_name = "FILE")]
    kernel: PathBuf,
    /// An initrd, which the host must supply again at launch
    #[arg(long, value_name = "FILE")]
    initrd: Option<PathBuf>,
    /// Linux's command line
    #[arg(
        long,
        value_name = "TEXT",
        default_value = "",
        allow_hyphen_values = true
    )]
    cmdline: String,
    /// Where the first VMSA goes
    #[arg(long, value_name = "PLACE", value_enum, default_value_t)]
    vmsa: VmsaPlace,
    /// The IGVM file to write
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
}

fn main() -> ExitCode {
    match run(&Arguments::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("igvm-build: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(arguments: &Arguments) -> Result<()> {
    let initrd = arguments.initrd.as_deref().map(read).transpose()?;
    let enclave_kernel = arguments.enclave_kernel.as_deref().map(read).transpose()?;
    let image = igvm_build::build(&Inputs {
        monitor: &read(&arguments.monitor)?,
        proxy: &read(&arguments.proxy)?,
        enclave_kernel: &enclave_kernel.unwrap_or_default(),
        kernel: &read(&arguments.kernel)?,
        initrd: &initrd.unwrap_or_default(),
        command_line: &arguments.cmdline,
        policy: "",
        vmsa: arguments.vmsa,
    })?;
    let output = &arguments.output;
    fs::write(output, image).with_context(|| format!("cannot write {}", output.display()))
}

fn read(path: &Path) -> Result<Vec<u8>> {
    fs::read(path).with_context(|| format!("cannot read {}", path.display()))
}
