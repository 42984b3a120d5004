//! The plan as the init in an image of vmpl 0.1 reads it. Every other message is the same today.
//!
//! That init knows nothing of sandboxes. It runs a command line, and so gets one for its `vmpl run`.

use std::ffi::OsString;
use std::time::Duration;

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};
use vmpl_wire::plan::{Confinement, Mode, Node, Plan, Stdio, System, User, Writes};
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

#[derive(Serialize, Deserialize)]
struct Mount {
    path: OsString,
    writable: bool,
}

/// Fails if the run needs what that init cannot do.
pub fn migrate(mut system: System, plan: Plan, is_published: bool) -> Result<ToGuest> {
    let has_layers = system.mounts.iter().any(|it| it.writes == Writes::ToLayer);
    let bundle = (plan.confinement.as_ref()).and_then(|it| it.sandbox.bundle.as_ref());
    let later = [
        ("a bundle", bundle.is_some()),
        ("--publish", is_published),
        ("a scratch share", has_layers),
        ("--rootfs", system.root.is_some()),
    ];
    if let Some((feature, _)) = later.iter().find(|it| it.1) {
        bail!("the image is from vmpl 0.1, and {feature} needs a newer one; build it again");
    }
    let confinement = plan.confinement.as_ref();
    if let Some(policy) = confinement.and_then(|it| it.policy.as_ref()) {
        let text = Node::File(policy.text.clone().into());
        system.nodes.push((POLICY.into(), text));
    }
    if plan.needs_cgroup {
        system
            .nodes
            .push((WANTS_CGROUP.into(), Node::File(Vec::new())));
    }
    let mounts = system.mounts.into_iter().map(|it| Mount {
        path: it.path,
        writable: it.writes == Writes::ToHost,
    });
    Ok(ToGuest::Launch(Box::new(Launch {
        inner_program: confinement.and(plan.command.first().cloned()),
        argv: [confinement.map(vmpl_run).unwrap_or_default(), plan.command].concat(),
        environment: plan.environment,
        directory: plan.directory,
        user: system.user,
        home: system.home,
        umask: plan.umask,
        mounts: mounts.collect(),
        nodes: system.nodes,
        outputs: confinement.map_or(0, |it| it.outputs.iter().count() as u8),
        stdio: plan.stdio,
        network: system.network,
        kernel_log: system.kernel_log,
        now: plan.now,
    })))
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

#[cfg(test)]
mod tests {
    use vmpl_wire::plan::{Outputs, PolicyText, Sandbox};

    use super::*;

    fn plan(confinement: Option<Confinement>) -> Plan {
        Plan {
            command: vec!["ls".into(), "-l".into()],
            confinement,
            environment: Vec::new(),
            directory: "/work".into(),
            needs_cgroup: false,
            umask: 0o22,
            stdio: Stdio {
                on_terminal: [false; 3],
                merged: false,
                terminal: None,
            },
            unreadable_stdin: None,
            changes: None,
            now: Duration::ZERO,
        }
    }

    #[test]
    fn an_unconfined_command_stays_as_it_is() {
        let ToGuest::Launch(launch) = migrate(System::default(), plan(None), false).unwrap();
        assert_eq!(launch.argv, ["ls", "-l"]);
        assert_eq!((launch.inner_program, launch.outputs), (None, 0));
    }

    #[test]
    fn what_came_later_is_refused_by_name() {
        let refusal = |system, is_published| {
            migrate(system, plan(None), is_published)
                .err()
                .unwrap()
                .to_string()
        };
        assert!(refusal(System::default(), true).contains("--publish"));
        let (path, writes) = ("/work".into(), Writes::ToLayer);
        let mounts = vec![vmpl_wire::plan::Mount { path, writes }];
        assert!(
            refusal(
                System {
                    mounts,
                    ..System::default()
                },
                false
            )
            .contains("scratch")
        );
    }

    #[test]
    fn a_sandbox_becomes_the_command_line_that_the_release_parses() {
        let confinement = Confinement {
            sandbox: Sandbox {
                mode: Mode::Audit,
                time_limit: Some(Duration::from_secs(90)),
                trace: true,
                probes: vec!["app:main".parse().unwrap()],
                variables: vec![("A".into(), "-- b".into())],
                ..Sandbox::default()
            },
            policy: Some(PolicyText {
                name: "p.toml".into(),
                text: "version = 1".into(),
                directory: "/work".into(),
            }),
            outputs: Outputs {
                log: None,
                report: Some(FIRST_OUTPUT),
                trace: None,
                learned: None,
                missed: None,
            },
            protected: Vec::new(),
            own_files: Vec::new(),
            work_tree: None,
            notice: None,
        };
        let ToGuest::Launch(launch) =
            migrate(System::default(), plan(Some(confinement)), false).unwrap();
        let expected = "/run/vmpl/bin/vmpl|run|--audit|--trace|--timeout=1m 30s\
            |--policy=/run/vmpl/files/policy.toml|--policy-name=p.toml\
            |--report=/run/vmpl/outputs/0|--probe=app:main|--policy-directory=/work\
            |--program-env|A|-- b|--|ls|-l";
        assert_eq!(launch.argv, Vec::from_iter(expected.split('|')));
        assert_eq!(
            (launch.inner_program, launch.outputs),
            (Some("ls".into()), 1)
        );
        let policy = (POLICY.into(), Node::File(b"version = 1".into()));
        assert_eq!(launch.nodes, [policy]);
    }
}
