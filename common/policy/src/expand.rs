//! The effective policy, written out as a policy file.

use std::fmt::{self, Display, Formatter};

use vmpl_filter::Action;

use crate::guard::Guard;
use crate::{Call, Errno, Escaped, Limits, Policy, Size};

const WIDTH: usize = 100;

/// Writes a file with the same meaning, in which nothing is left out and no group appears. But
/// for the rules with `args`, each call stands only where it is decided.
impl Display for Policy {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let syscalls = self.syscalls();
        let (allowed, by_rule) = syscalls.decided();
        writeln!(f, "version = 1\n\n# Guards decide these first:")?;
        for call in Call::all() {
            if let Some(guard) = Guard::of(call) {
                writeln!(f, "#   {call} {}", guard.describe())?;
            } else if let (Some(_), Some(older)) = (syscalls.fixed(call), call.older_form()) {
                writeln!(
                    f,
                    "#   {call} fails with ENOSYS, because a rule tests {older}'s arguments"
                )?;
            }
        }
        writeln!(
            f,
            "[syscalls]\ndefault = \"{}\"",
            action_name(syscalls.default)
        )?;
        write!(f, "{}", List::calls("allow", allowed))?;
        for (rule, calls) in syscalls.rules.iter().zip(by_rule) {
            if calls.is_empty() {
                continue;
            }
            writeln!(f, "\n[[syscalls.rule]]")?;
            write!(f, "{}", List::calls("names", calls))?;
            if let Some(args) = &rule.args {
                writeln!(f, "args = {args}")?;
            }
            writeln!(f, "action = \"{}\"", action_name(rule.action))?;
            if let Action::Deny(errno) = rule.action {
                writeln!(f, "errno = \"{}\"", Errno(errno))?;
            }
        }
        self.write_resources(f)?;
        writeln!(f, "\n[code]")?;
        writeln!(f, "execute_only = \"{}\"", self.code.execute_only.name())?;
        writeln!(f, "require_rmp = {}", self.code.require_rmp)?;
        writeln!(f, "jit = {}", self.code.jit)?;
        write!(f, "{}", List::new("readable", &self.code.readable))?;
        writeln!(f, "\n[speed]\nhotcalls = {}", self.has_hotcalls())?;
        writeln!(f, "memory_pool = \"{}\"", Size(self.speed.memory_pool))?;
        self.enclave.iter().try_for_each(|it| write!(f, "\n{it}"))
    }
}

impl Policy {
    /// An empty `[files]` or `[net]` would allow nothing, so what is absent stays so.
    fn write_resources(&self, f: &mut Formatter<'_>) -> fmt::Result {
        if let Some(files) = &self.files {
            write!(f, "\n[files]\n{}", List::new("read", &files.read))?;
            write!(f, "{}", List::new("write", &files.write))?;
            write!(f, "{}", List::new("exec", &files.exec))?;
            for (key, list) in [("create", &files.create), ("deny", &files.deny)] {
                if !list.is_empty() {
                    write!(f, "{}", List::new(key, list))?;
                }
            }
        }
        if let Some(net) = &self.net {
            write!(
                f,
                "\n[net]\n{}",
                List::quoted("connect", net.connect.entries())
            )?;
            write!(f, "{}", List::quoted("listen", net.listen.entries()))?;
        }
        if self.limits != Limits::default() {
            writeln!(f, "\n[limits]")?;
        }
        if let Some(bytes) = self.limits.memory {
            writeln!(f, "memory = \"{}\"", Size(bytes))?;
        }
        if let Some(time) = self.limits.wall_time {
            writeln!(f, "wall_time = \"{}\"", humantime::format_duration(time))?;
        }
        if let Some(tasks) = self.limits.tasks {
            writeln!(f, "tasks = {tasks}")?;
        }
        if let Some(time) = self.limits.cpu_time {
            writeln!(f, "cpu_time = \"{}\"", humantime::format_duration(time))?;
        }
        if let Some(bytes) = self.limits.disk {
            writeln!(f, "disk = \"{}\"", Size(bytes))?;
        }
        Ok(())
    }
}

/// The action's name in a policy.
pub fn action_name(action: Action) -> &'static str {
    match action {
        Action::Allow => "allow",
        Action::Log => "log",
        Action::Deny(_) => "deny",
        Action::Kill => "kill",
    }
}

/// Displays as `key = […]` and a newline, wrapped if it is long.
pub struct List<'a> {
    key: &'a str,
    items: Vec<String>,
}

impl<'a> List<'a> {
    /// Of items that display as TOML.
    pub fn new(key: &'a str, items: impl IntoIterator<Item: Display>) -> Self {
        let items = items.into_iter().map(|item| item.to_string()).collect();
        Self { key, items }
    }

    pub fn quoted(key: &'a str, items: impl IntoIterator<Item: Display>) -> Self {
        let items = items.into_iter().map(|item| item.to_string());
        Self::new(key, items.map(|item| format!("\"{}\"", Escaped(&item))))
    }

    /// In the order of the alphabet.
    pub fn calls(key: &'a str, calls: impl IntoIterator<Item = Call>) -> Self {
        let mut list = Self::quoted(key, calls);
        list.items.sort();
        list
    }
}

impl Display for List<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let one_line = format!("{} = [{}]", self.key, self.items.join(", "));
        if one_line.len() <= WIDTH {
            return writeln!(f, "{one_line}");
        }
        write!(f, "{} = [", self.key)?;
        let mut column = WIDTH;
        for item in &self.items {
            let item = format!(" {item},");
            if column + item.len() > WIDTH {
                write!(f, "\n   ")?;
                column = 3;
            }
            f.write_str(&item)?;
            column += item.len();
        }
        writeln!(f, "\n]")
    }
}
