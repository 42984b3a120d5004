//! `cargo xtask test-debug-kernel`: the guest tests, on a kernel that checks the modules.
//!
//! A report from lockdep, KASAN or the atomic-sleep check fails the test during which it appears.

use std::process::Stdio;

use anyhow::Result;
use clap::ValueEnum;

use crate::command::Run;
use crate::dist;
use crate::parts::Part;
use crate::project::Project;
use crate::setup::packages;

pub fn run(project: Project, filter: Option<&str>) -> Result<()> {
    let wanted = [packages::BUILD, packages::TEST, packages::KERNEL].concat();
    packages::install(&project.cache, &wanted)?;
    let project = project.with_debug_kernel()?;
    dist::build(&project, Part::value_variants())?;

    let mut tests = project.cargo("test --workspace --test guest --");
    tests.args(filter).env("VMPL_TEST_DIST", project.dist());
    let status = tests.stdin(Stdio::null()).status();
    tests.succeeded(status)
}
