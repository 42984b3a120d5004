//! The runs of the guest tests that take too long for CI.

use std::process::{Command, Stdio};

use anyhow::Result;
use clap::ValueEnum;

use crate::command::Run;
use crate::dist;
use crate::parts::Part;
use crate::project::Project;
use crate::setup::packages;

/// `cargo xtask test-long`: with every variant of each test.
pub fn long(project: &Project, filter: Option<&str>) -> Result<()> {
    packages::install(&project.cache, &[packages::BUILD, packages::TEST].concat())?;
    run(project, filter, |tests| tests.env("VMPL_TEST_LONG", "1"))
}

/// `cargo xtask test-debug-kernel`: on a kernel that checks the modules. A report from lockdep,
/// KASAN or the atomic-sleep check fails the test during which it appears.
pub fn on_debug_kernel(project: Project, filter: Option<&str>) -> Result<()> {
    let wanted = [packages::BUILD, packages::TEST, packages::KERNEL].concat();
    packages::install(&project.cache, &wanted)?;
    let project = project.with_debug_kernel()?;
    run(&project, filter, |tests| {
        tests.env("VMPL_TEST_DIST", project.dist());
        tests.env("VMPL_TEST_SLOWDOWN", "5")
    })
}

fn run(
    project: &Project,
    filter: Option<&str>,
    set_up: impl FnOnce(&mut Command) -> &mut Command,
) -> Result<()> {
    dist::build(project, Part::value_variants())?;
    let mut tests = project.cargo("test --workspace --test guest --");
    let status = set_up(&mut tests)
        .args(filter)
        .stdin(Stdio::null())
        .status();
    tests.succeeded(status)
}
