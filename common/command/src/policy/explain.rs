//! `vmpl policy explain`.

use std::path::PathBuf;

use anyhow::{Result, anyhow, ensure};
use vmpl_filter::{Action, Verdict};
use vmpl_policy::{
    Abi, Call, Errno, Escaped, Kind, Net, Policy, Source, action_name, parse_number, quote,
    unknown_argument, unknown_name,
};

#[derive(clap::Args)]
pub struct Args {
    /// The policy
    file: PathBuf,

    /// A syscall's name or number
    call: String,

    /// Its arguments, in order or as NAME=VALUE: numbers, or constants like O_RDWR|O_CREAT
    #[arg(value_name = "ARG", allow_hyphen_values = true)]
    args: Vec<String>,
}

/// The arguments as registers, and how to show those that were given.
#[derive(Default)]
struct Given {
    registers: [u64; 6],
    /// For a pointer that was given as the text behind it.
    texts: [Option<String>; 6],
    present: [bool; 6],
}

pub fn run(args: &Args) -> Result<String> {
    let policy = Source::read(&args.file)?.parse()?;
    // Like Linux, the proxy ignores the upper half.
    let number = parse_number(&args.call).map(|number| number.cast_unsigned() as u32);
    let call = match number {
        Some(number) => Call::from_number(number as usize),
        None => {
            let call = Call::from_name(&args.call.to_ascii_lowercase());
            ensure!(
                !args.call.starts_with('@'),
                "name one call; `check --expand` shows a group's"
            );
            Some(call.ok_or_else(|| anyhow!(unknown_name(&args.call)))?)
        }
    };
    Ok(match call {
        Some(call) => explain(&policy, call, &Given::parse(call, &args.args)?),
        None => format!(
            "{}: {}\ndecided by a guard, because {}\n",
            Escaped(&args.call),
            describe(Verdict::UNKNOWN_CALL.action),
            match number.map(Abi::of) {
                Some(Abi::X32(_)) => "that is a call of the x32 ABI",
                _ => "Linux 6.12 on x86-64 has no such call",
            }
        ),
    })
}

impl Given {
    fn parse(call: Call, words: &[String]) -> Result<Self> {
        let mut given = Self::default();
        for (position, word) in words.iter().enumerate() {
            let by_position = format!("arg{position}");
            let named = word.split_once('=').filter(|(name, _)| !name.contains('/'));
            let (name, text) = named.unwrap_or((&by_position, word));
            let index = call.param_index(name);
            let index = index.ok_or_else(|| anyhow!(unknown_argument(call, name)))?;
            let param = call.params()[index];
            ensure!(!given.present[index], "`{}` is given twice", param.name);
            given.present[index] = true;
            given.registers[index] = match param.parse(text) {
                Ok(value) => value.cast_unsigned() as u64,
                Err(_) if param.kind.is_pointer() => {
                    given.texts[index] = Some(quote(text));
                    1
                }
                Err(message) => return Err(anyhow!(message)),
            };
        }
        Ok(given)
    }
}

fn explain(policy: &Policy, call: Call, given: &Given) -> String {
    let (params, registers) = (call.params(), &given.registers);
    let (present, absent): (Vec<_>, Vec<_>) = (0..params.len()).partition(|&i| given.present[i]);
    let show = |&index: &usize| {
        let value = given.texts[index].clone();
        let value = value.unwrap_or_else(|| call.show_arg(index, registers));
        format!("{}={value}", params[index].name)
    };
    let shown = match &present[..] {
        [] => String::new(),
        _ => format!("({})", Vec::from_iter(present.iter().map(show)).join(", ")),
    };
    let action = policy.verdict(call, registers).action;
    let mut lines = vec![
        format!("{call}{shown}: {}", describe(action)),
        format!("decided by {}", policy.explain(call, registers)),
    ];
    let assumed = absent
        .into_iter()
        .filter(|&index| policy.tests_arg(call, index));
    let assumed = Vec::from_iter(assumed.map(|index| params[index].name));
    if !assumed.is_empty() {
        lines.push(format!("taken as 0: {}", assumed.join(", ")));
    }
    lines.extend(
        policy
            .remedy(call, registers)
            .map(|remedy| format!("to allow it, {remedy}")),
    );
    if action.passes() {
        let has_denials = policy.files.as_ref().is_some_and(|it| !it.deny.is_empty());
        let has_path = params.iter().any(|param| param.kind == Kind::Path);
        if policy.enclave.is_some() && has_path {
            lines.push("the bundle then has only the files that [enclave] gives it".to_owned());
        } else if policy.files.is_some() && has_path {
            let first = if has_denials { ", by `deny` first" } else { "" };
            lines.push(format!("[files] then judges the file{first}"));
        } else if has_denials && call.name() == "connect" {
            lines.push("`deny` in [files] then judges a Unix socket's path".to_owned());
        }
        if policy.net.is_some() && ["bind", "connect"].contains(&call.name()) {
            lines.push(
                match policy.net.as_ref().is_some_and(Net::has_hosts) && call.name() == "connect" {
                    true => "[net] then judges the address and the port",
                    false => "[net] then judges the port",
                }
                .to_owned(),
            );
        }
    }
    lines.extend(policy.gaps_at(call));
    lines.join("\n") + "\n"
}

fn describe(action: Action) -> String {
    match action {
        Action::Deny(errno) => format!("deny with {}", Errno(errno)),
        _ => action_name(action).to_owned(),
    }
}
