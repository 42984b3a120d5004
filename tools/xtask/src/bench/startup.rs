//! How long a user waits, and how much memory a sandbox or an enclave costs.

use std::path::Path;
use std::process::Command;
use std::time::Instant;

use anyhow::{Result, ensure};

use super::catalog::{Config, MANY_RULES, policy_with_rules};
use super::counts::Counters;
use super::results::{Cold, Footprint, IdleEnclave};
use super::shell::Shell;
use crate::command::{self, Run};
use crate::files;
use crate::project::Project;

const DIGEST_PROGRAM: &str = r#"import hashlib; print(hashlib.sha256(b"abc").hexdigest())"#;
/// FIPS 180's example.
const DIGEST: &str = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";

/// The seconds that each `vmpl run -- true` takes on the host.
pub fn warm(project: &Project, runs: usize) -> Result<Vec<f64>> {
    let mut vmpl = vmpl_with_time_limit(project);
    vmpl.args(["run", "--", "true"]).current_dir(project.root);
    // The first run fills the page cache.
    vmpl.run()?;
    (0..runs).map(|_| seconds(|| vmpl.run())).collect()
}

/// The seconds that each `vmpl policy check` takes, which parses and compiles the policy.
pub fn policy_checks(project: &Project, runs: usize) -> Result<Vec<f64>> {
    let scratch = project.work.lock("many-rules")?;
    let policy = scratch.path("policy.toml");
    files::write(&policy, policy_with_rules(MANY_RULES))?;
    let mut vmpl = vmpl_with_time_limit(project);
    vmpl.args(["policy", "check"]).arg(policy);
    (0..runs)
        .map(|_| seconds(|| vmpl.read().map(drop)))
        .collect()
}

/// What a cgroup is charged for a program confined, supervisor included, less the same unconfined.
pub fn memory(project: &Project) -> Result<Vec<Footprint>> {
    const SCRIPT: &str = "echo +memory >/sys/fs/cgroup/cgroup.subtree_control
        for launcher in '' 'vmpl run --' 'vmpl run --execute-only strict --'; do
            for size; do
                group=$(mktemp -d /sys/fs/cgroup/XXXXXX)
                sh -c \"echo \\$\\$ >$group/cgroup.procs; exec $launcher ./footprint $size\" || exit
            done
        done";
    const SIZES_IN_MIB: [i64; 2] = [100, 1024];

    let scratch = project.work.lock("footprint")?;
    command::new("gcc")
        .args(["-O2", "-Wall", "-Wextra", "-Werror", "-o"])
        .arg(scratch.path("footprint"))
        .arg(project.root.join("tests/programs/footprint.c"))
        .run()?;
    let printed = vmpl_with_time_limit(project)
        .args(["boot", "--memory", "2G", "--", "sh", "-c", SCRIPT, "sh"])
        .args(SIZES_IN_MIB.map(|size| size.to_string()))
        .current_dir(scratch.path(""))
        .read()?;
    let charged = printed
        .lines()
        .map(str::parse)
        .collect::<Result<Vec<i64>, _>>()?;
    ensure!(
        charged.len() == 3 * SIZES_IN_MIB.len(),
        "the guest printed {printed:?}"
    );

    let footprint = |(index, mapped_mib)| {
        let cost = |run: usize| (charged[run * SIZES_IN_MIB.len() + index] - charged[index]) / 1024;
        Footprint {
            mapped_mib,
            default_kib: cost(1),
            strict_kib: cost(2),
        }
    };
    Ok(SIZES_IN_MIB
        .into_iter()
        .enumerate()
        .map(footprint)
        .collect())
}

/// Starts one more enclave in `guest`, with a shell that waits for its input.
///
/// Another has run before it, so the files that it needs are cached and not charged to it.
pub fn idle_enclave(guest: &mut Shell, counters: &Path) -> Result<IdleEnclave> {
    const CGROUP: &str = "/sys/fs/cgroup/idle";
    /// So that no other enclave is still giving pages back, and this one has stopped taking them.
    const SETTLE: &str = "sleep 1";

    guest.run(&format!(
        "echo +memory >/sys/fs/cgroup/cgroup.subtree_control && mkdir {CGROUP} && {SETTLE}"
    ))?;
    let before = Counters::now(counters)?;
    let launcher = Config::Enclave.launcher();
    let enclave = guest.open(&format!("echo 0 >{CGROUP}/cgroup.procs && {launcher}"))?;
    let charged: u64 = guest
        .read(&format!("{SETTLE} && cat {CGROUP}/memory.current"))?
        .parse()?;
    let pages = Counters::now(counters)?.since(&before).granted_pages[2];
    guest.close(enclave)?;
    ensure!(pages > 0, "VMPL2 got no page for it");
    Ok(IdleEnclave {
        charged_kib: charged / 1024,
        granted_kib: pages * 4,
    })
}

pub fn vmpl_with_time_limit(project: &Project) -> Command {
    let mut vmpl = command::new("timeout");
    vmpl.args(["--foreground", "--kill-after=10", "300"])
        .arg(project.vmpl().get_program())
        .env("PATH", super::SYSTEM_PATH);
    vmpl
}

pub fn cold(project: &Project) -> Result<Cold> {
    let scratch = project.work.lock("cold")?;
    scratch.clear()?;
    let xtask = |arguments: &[&str]| {
        let mut xtask = command::new("timeout");
        xtask
            .args(["--foreground", "--kill-after=10", "3600"])
            .arg(command::cargo().get_program())
            .arg("xtask")
            .args(arguments)
            .current_dir(project.root)
            .env("VMPL_CACHE", scratch.path("cache"))
            .env("CARGO_TARGET_DIR", scratch.path("target"))
            .env_remove("VMPL_QEMU");
        xtask
    };
    let set_up = seconds(|| xtask(&["build"]).run())?;
    let digest = seconds(|| {
        let printed = xtask(&["run", "--", "python3", "-c", DIGEST_PROGRAM]).read()?;
        ensure!(
            printed == format!("{DIGEST}\n"),
            "python3 printed {printed:?}, not {DIGEST}"
        );
        Ok(())
    })?;
    scratch.clear()?;
    Ok(Cold { set_up, digest })
}

fn seconds(work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let start = Instant::now();
    work()?;
    Ok(start.elapsed().as_secs_f64())
}
