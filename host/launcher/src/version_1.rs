//! The plan as the init in an image of vmpl 0.1 reads it. Every other message is the same today.
//!
//! That init knows nothing of sandboxes. It runs a command line, and so gets one for its `vmpl run`.

use std::ffi::OsString;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use vmpl_wire::plan::{Confinement, Mode, Mount, Node, Plan, Stdio, User};
use vmpl_wire::{FIRST_OUTPUT, GUEST_VMPL, Message};

const POLICY: &str = "/run/vmpl/files/policy.toml";
const WANTS_CGROUP: &str = "/run/vmpl/files/wants-cgroup";
const OUTPUTS: &str = "/run/vmpl/outputs";

#[derive(Serialize, Deserialize)]
pub enum ToGuest {
    Launch(Box<Launch>),
}

impl Message for ToGuest {
    const MAX_SIZE: usize = vmpl_wire::ToGuest::MAX_SIZE;
}

#[derive(Serialize, Deserialize)]
pub struct Launch {
    argv: Vec<OsString>,
    inner_program: Option<OsString>,
    environment: Vec<(OsString, OsString)>,
    directory: OsString,
    user: User,
    home: OsString,
    umask: u32,
    mounts: Vec<Mount>,
    nodes: Vec<(OsString, Node)>,
    outputs: u8,
    stdio: Stdio,
    network: bool,
    kernel_log: bool,
    now: Duration,
}

pub fn migrate(mut plan: Plan) -> ToGuest {
    let confinement = plan.confinement.as_ref();
    if let Some(policy) = confinement.and_then(|it| it.policy.as_ref()) {
        plan.nodes
            .push((POLICY.into(), Node::File(policy.text.clone().into())));
    }
    if plan.needs_cgroup {
        plan.nodes
            .push((WANTS_CGROUP.into(), Node::File(Vec::new())));
    }
    ToGuest::Launch(Box::new(Launch {
        inner_program: confinement.and(plan.command.first().cloned()),
        argv: [confinement.map(vmpl_run).unwrap_or_default(), plan.command].concat(),
        environment: plan.environment,
        directory: plan.directory,
        user: plan.user,
        home: plan.home,
        umask: plan.umask,
        mounts: plan.mounts,
        nodes: plan.nodes,
        outputs: confinement.map_or(0, |it| it.outputs.iter().count() as u8),
        stdio: plan.stdio,
        network: plan.network,
        kernel_log: plan.kernel_log,
        now: plan.now,
    }))
}

fn vmpl_run(confinement: &Confinement) -> Vec<OsString> {
    let Confinement {
        sandbox, outputs, ..
    } = confinement;
    let flags = [
        ("--announce-emulator", confinement.notice.is_some()),
        ("--audit", sandbox.mode != Mode::Enforce),
        ("--trace", sandbox.trace && outputs.trace.is_none()),
    ];
    let output = |stream: Option<u8>| stream.map(|it| format!("{OUTPUTS}/{}", it - FIRST_OUTPUT));
    let policy = confinement.policy.as_ref();
    let values = [
        ("level", sandbox.level.map(|it| it.vmpl().to_string())),
        (
            "execute-only",
            sandbox.execute_only.map(|it| it.name().into()),
        ),
        (
            "timeout",
            sandbox
                .time_limit
                .map(|it| humantime::format_duration(it).to_string()),
        ),
        ("policy", policy.map(|_| POLICY.into())),
        ("policy-name", policy.map(|it| it.name.clone())),
        ("log", output(outputs.log)),
        ("report", output(outputs.report)),
        ("trace", output(outputs.trace)),
        ("lessons", output(outputs.learned)),
    ];
    let probes = sandbox
        .probes
        .iter()
        .map(|it| ("probe", Some(it.to_string())));

    let mut argv: Vec<OsString> = vec![GUEST_VMPL.into(), "run".into()];
    argv.extend(flags.iter().filter(|it| it.1).map(|it| it.0.into()));
    let values = values.into_iter().chain(probes);
    argv.extend(values.filter_map(|(name, value)| Some(format!("--{name}={}", value?).into())));
    argv.extend(
        policy.map(|it| OsString::from_iter(["--policy-directory=".as_ref(), &*it.directory])),
    );
    for (name, value) in &sandbox.variables {
        argv.extend(["--program-env".into(), name.clone(), value.clone()]);
    }
    argv.push("--".into());
    argv
}
