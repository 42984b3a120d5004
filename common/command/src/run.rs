//! `vmpl run`: confines a command, here if this is the guest, and otherwise in a fresh one.

use std::ffi::OsString;
use std::fs::File;
use std::os::fd::RawFd;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::ensure;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use vmpl_abi::LowerLevel;
use vmpl_policy::{ExecuteOnly, Policy, Source};

use crate::boot;
use crate::boot::options::{Access, Share};
use crate::boot::path_list::HOST_PROTECTS;
use crate::destinations::{Destinations, Sink};
use crate::exit::Exit;
use crate::message::EMULATED;
use crate::repository::Repository;
use crate::supervisor::{
    self, OutputPaths, Outputs, Program, Supervisor, Watch, WatchOptions, resources,
};

const AUDITING: &str = "audit: the policy is not enforced, but for its guards and limits";
const LEARNING: &str = "learning: nothing is enforced but the guards and the policy's limits";
const ALREADY_A_GUEST: &str = "this is already an SEV-SNP guest, so of the guest options only --timeout \
    and --share .git apply";
const BOUND: &str = "the image's policy is enforced all the same";
/// How long after its time limit the guest's supervisor may take to sum up.
const GRACE: Duration = Duration::from_secs(10);
const POLICY_FILE: &str = "policy.toml";
/// Among a job's files, it asks the guest's init to delegate a cgroup.
pub const WANTS_CGROUP: &str = "wants-cgroup";
const SHARE_ADVICE: &str = ". If it is the host's, show it to the guest with --share";

#[derive(clap::Args)]
pub struct Args {
    /// The policy [default: $VMPL_POLICY, or else the built-in one]
    #[arg(short, long, value_name = "FILE")]
    policy: Option<PathBuf>,

    /// From the `vmpl run` that booted this guest: what its user calls the policy.
    #[arg(long, hide = true, value_name = "NAME")]
    policy_name: Option<String>,

    /// From the `vmpl run` that booted this guest: where the policy's relative paths start.
    #[arg(long, hide = true, value_name = "DIR")]
    policy_directory: Option<PathBuf>,

    #[command(flatten)]
    watch: WatchOptions,

    #[command(flatten)]
    launch: Launch,
}

/// What `vmpl policy learn` takes too.
#[derive(clap::Args)]
pub struct Launch {
    /// The VMPL to run at [default: the one with fewer sandboxes]
    #[arg(long, value_name = "2|3", value_parser = parse_level)]
    level: Option<LowerLevel>,

    /// Override the policy's execute_only; a debugger needs "off" to read code
    #[arg(long, value_name = "MODE", value_parser = execute_only_parser())]
    execute_only: Option<ExecuteOnly>,

    #[command(flatten)]
    outputs: OutputPaths,

    /// Let the program inherit this descriptor, besides 0 to 2
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(RawFd).range(0..))]
    keep_fd: Vec<RawFd>,

    /// From the `vmpl run` that booted this guest. The notice is printed here, once all is set up,
    /// so that a failure on the way is the only message.
    #[arg(long, hide = true)]
    announce_emulator: bool,

    /// From the `vmpl run` that booted this guest: a variable for the program alone.
    #[arg(long, hide = true, num_args = 2, allow_hyphen_values = true, value_names = ["NAME", "VALUE"])]
    program_env: Vec<OsString>,

    /// The program and its arguments
    #[arg(value_name = "CMD", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,

    #[command(flatten)]
    guest: boot::Options,
}

fn parse_level(text: &str) -> Result<LowerLevel, &'static str> {
    let level = text.parse().ok().and_then(LowerLevel::new);
    level.ok_or("expected 2 or 3")
}

fn execute_only_parser() -> impl TypedValueParser<Value = ExecuteOnly> {
    PossibleValuesParser::new(ExecuteOnly::ALL.map(ExecuteOnly::name)).try_map(|name| {
        let mode = ExecuteOnly::ALL.into_iter().find(|m| m.name() == name);
        mode.ok_or("unknown mode")
    })
}

pub fn main(args: Args) -> anyhow::Result<u8> {
    let path = (args.policy).or_else(|| std::env::var_os("VMPL_POLICY").map(PathBuf::from));
    let mut source = path.as_deref().map(Source::read).transpose()?;
    if let (Some(source), Some(name)) = (&mut source, &args.policy_name) {
        source.name.clone_from(name);
    }
    if let (Some(source), Some(directory)) = (&mut source, &args.policy_directory) {
        source.directory.clone_from(directory);
    }
    start(args.launch, source, path, |it| args.watch.claim(it)).map(Exit::conclude)
}

/// Audits a run, and writes to `lessons` each entry that the policy at `path` lacks.
pub fn learn(args: Launch, source: Source, path: &Path, lessons: File) -> anyhow::Result<Exit> {
    let watch = Watch {
        audit: true,
        lessons: Some(lessons.into()),
        ..Watch::default()
    };
    start(args, Some(source), Some(path.into()), |_| Ok(watch))
}

/// The run's own files, which neither an output nor the program may harm.
struct Files {
    policy: Option<PathBuf>,
    destinations: Destinations,
    outputs: Outputs,
}

/// `watch` opens files, so it is called once the rest has been checked.
fn start(
    args: Launch,
    source: Option<Source>,
    policy_path: Option<PathBuf>,
    watch: impl FnOnce(&mut Destinations) -> anyhow::Result<Watch>,
) -> anyhow::Result<Exit> {
    let policy = source.as_ref().map(Source::parse).transpose()?;
    let policy = policy.unwrap_or_else(Policy::built_in);
    let program = vmpl_device::in_snp_guest().then(|| args.program());
    let program = program.transpose()?;
    let mut destinations = Destinations::default();
    if let Some(path) = &policy_path {
        destinations.spare("the policy", path)?;
    }
    let watch = watch(&mut destinations)?;
    let files = Files {
        policy: policy_path,
        outputs: args.outputs.claim(&mut destinations)?,
        destinations,
    };
    match program {
        Some(program) => run_here(args, &program, policy, watch, files),
        None => run_in_emulator(args, source, &policy, watch, files),
    }
}

impl Launch {
    fn program(&self) -> anyhow::Result<Program> {
        let mut program = Program::new(self.command.clone(), self.keep_fd.clone())?;
        let pairs = self.program_env.as_chunks().0.iter().cloned();
        program.variables = pairs.map(|[name, value]| (name, value)).collect();
        Ok(program)
    }
}

/// What a program must not change of the repository that it starts in, but for what is `named`.
fn repository(named: &[Share], is_ours_to_protect: bool) -> anyhow::Result<Repository> {
    let directory = std::env::current_dir().ok().filter(|_| is_ours_to_protect);
    let repository = directory.map(|it| Repository::around(&it)).transpose()?;
    let mut repository = repository.unwrap_or_default();
    for share in named {
        let path = share.path.canonicalize().ok();
        let path = path.filter(|_| share.access == Access::ReadWrite);
        ensure!(
            path.is_some_and(|it| repository.release(&it)),
            ALREADY_A_GUEST
        );
    }
    Ok(repository)
}

fn run_here(
    args: Launch,
    program: &Program,
    mut policy: Policy,
    mut watch: Watch,
    mut files: Files,
) -> anyhow::Result<Exit> {
    let mut guest = args.guest;
    let time_limit = guest.timeout.take();
    let by_host = HOST_PROTECTS.read();
    let repository = repository(&std::mem::take(&mut guest.share), by_host.is_none())?;
    let mut protected = Vec::from_iter(repository.protected);
    ensure!(guest == boot::Options::default(), ALREADY_A_GUEST);
    let notice = watch.audit.then_some(match watch.lessons {
        Some(_) => LEARNING,
        None => AUDITING,
    });
    // A read of protected code cannot be let through. Learning must meet it, as the next run will.
    let audit_mode = (watch.audit && watch.lessons.is_none()).then_some(ExecuteOnly::Off);
    if let Some(mode) = args.execute_only.or(audit_mode) {
        policy.code.execute_only = mode;
    }
    watch.program = program.path();
    if args.announce_emulator {
        resources::check_paths(&policy, SHARE_ADVICE)?;
    }
    (files.destinations).spare_command(watch.program.as_slice(), &args.command)?;
    let held = Vec::from_iter(files.outputs.iter().chain(&watch.trace_file).cloned());
    held.iter().try_for_each(Sink::hold)?;
    protected.extend(
        files
            .policy
            .into_iter()
            .chain(files.destinations.paths().to_vec()),
    );
    boot::toolchain::admit(&mut policy);
    let mut supervisor = Supervisor::new(policy, args.level, files.outputs, watch)?;
    supervisor.protect(&protected)?;
    if let Some(top) = &repository.work_tree {
        supervisor.protect_work_tree(top)?;
    }
    if let Some(paths) = &by_host {
        supervisor.explain_the_hosts_refusals(paths)?;
    }
    let notices = args.announce_emulator.then_some(EMULATED).into_iter();
    let bound = notice.and(supervisor.policy().image()).map(|_| BOUND);
    notices.chain(notice).chain(bound).for_each(supervisor::say);
    supervisor.run(program, time_limit, &held)
}

/// The guest gets the text that was checked here, since it may not see the file.
fn run_in_emulator(
    mut args: Launch,
    source: Option<Source>,
    policy: &Policy,
    watch: Watch,
    own: Files,
) -> anyhow::Result<Exit> {
    ensure!(
        args.keep_fd.iter().all(|&fd| fd <= 2),
        "--keep-fd cannot pass a descriptor into an emulated machine; use it under `vmpl boot`"
    );
    let mut options = Vec::from_iter((!args.guest.kvm).then(|| "--announce-emulator".to_owned()));
    options.extend(args.level.map(|level| format!("--level={}", level.vmpl())));
    options.extend(
        args.execute_only
            .map(|mode| format!("--execute-only={}", mode.name())),
    );
    options.extend(watch.options());
    // The machine's own limit would take the summary and the end of the log with it.
    if let Some(limit) = &mut args.guest.timeout {
        options.push(format!("--timeout={}", humantime::format_duration(*limit)));
        *limit = limit.saturating_add(GRACE);
    }
    let mut files = Vec::new();
    let mut policy_directory = None;
    if let Some(Source {
        name,
        text,
        directory,
    }) = source
    {
        let mut option = OsString::from("--policy-directory=");
        option.push(directory);
        policy_directory = Some(option);
        options.push(format!("--policy={}/{POLICY_FILE}", boot::FILES_DIR));
        options.push(format!("--policy-name={name}"));
        files.push((POLICY_FILE.to_owned(), text.into_bytes()));
    }
    if resources::needs_cgroup(&policy.limits) {
        files.push((WANTS_CGROUP.to_owned(), Vec::new()));
    }
    let mut outputs = Vec::new();
    for (option, file) in [
        ("log", own.outputs.log),
        ("report", own.outputs.report),
        ("trace", watch.trace_file),
        ("lessons", watch.lessons),
    ] {
        if let Some(file) = file {
            options.push(format!("--{option}={}", boot::output_path(outputs.len())));
            outputs.push(file);
        }
    }
    let mut wrapper: Vec<OsString> = vec![boot::GUEST_VMPL.into(), "run".into()];
    wrapper.extend(options.into_iter().map(OsString::from));
    wrapper.extend(policy_directory);
    wrapper.extend(take_variables(&mut args.guest));
    wrapper.push("--".into());
    let job = boot::Job {
        wrapper,
        command: args.command,
        protected: own.policy.into_iter().collect(),
        user: boot::User::caller()?,
        files,
        outputs,
    };
    boot::run(&args.guest, job, own.destinations)
}

/// Turns `--env` into arguments for the guest's `vmpl run`. In its environment, `LD_PRELOAD` and the
/// like would run the program's libraries in the supervisor, unconfined.
fn take_variables(guest: &mut boot::Options) -> Vec<OsString> {
    let set = guest.env.iter().filter_map(|variable| {
        let value = variable.value.clone();
        let value = value.or_else(|| std::env::var_os(&variable.name))?;
        Some(["--program-env".into(), variable.name.clone(), value])
    });
    let arguments = set.flatten().collect();
    // Init looks for the program there. The supervisor runs nothing else by name.
    guest.env.retain(|variable| variable.name == "PATH");
    arguments
}
