//! Rules that stop a call and leave another that can do the same, as `mkdirat` can for `mkdir`.

use std::collections::{BTreeMap, BTreeSet};

use vmpl_filter::Action;

use crate::rules::{DEFAULT_DENY, Rule};
use crate::{Call, Policy};

/// Each call of a family can do some of what the others do.
const FAMILIES: &[&str] = &[
    "open openat openat2 creat",
    "mkdir mkdirat",
    "mknod mknodat",
    "unlink unlinkat",
    "rmdir unlinkat",
    "rename renameat renameat2",
    "link linkat",
    "symlink symlinkat",
    "readlink readlinkat",
    "truncate ftruncate",
    "chmod fchmod fchmodat fchmodat2",
    "chown fchown lchown fchownat",
    "utime utimes futimesat utimensat",
    "setxattr lsetxattr fsetxattr",
    "getxattr lgetxattr fgetxattr",
    "listxattr llistxattr flistxattr",
    "removexattr lremovexattr fremovexattr",
    "stat lstat newfstatat statx",
    "fstat newfstatat statx",
    "statfs fstatfs",
    "access faccessat faccessat2",
    "chdir fchdir",
    "getdents getdents64",
    "read readv pread64 preadv preadv2",
    "write writev pwrite64 pwritev pwritev2",
    "dup dup2 dup3",
    "pipe pipe2",
    "fork vfork clone clone3",
    "execve execveat",
    "wait4 waitid",
    "kill tkill tgkill rt_sigqueueinfo rt_tgsigqueueinfo pidfd_send_signal",
    "setuid setreuid setresuid",
    "setgid setregid setresgid",
    "setrlimit prlimit64",
    "sched_setscheduler sched_setattr",
    "accept accept4",
    "sendto sendmsg sendmmsg",
    "recvfrom recvmsg recvmmsg",
    "mprotect pkey_mprotect",
    "mlock mlock2 mlockall",
    "mount move_mount",
    "quotactl quotactl_fd",
    "settimeofday clock_settime",
    "adjtimex clock_adjtime",
    "nanosleep clock_nanosleep",
    "select pselect6",
    "poll ppoll",
    "epoll_create epoll_create1",
    "epoll_wait epoll_pwait epoll_pwait2",
    "eventfd eventfd2",
    "signalfd signalfd4",
    "inotify_init inotify_init1",
    "semop semtimedop",
];

fn relatives(call: Call) -> impl Iterator<Item = Call> {
    let families = FAMILIES.iter().map(|family| family.split(' '));
    let own = families.filter(move |names| names.clone().any(|name| name == call.name()));
    let calls = own.flatten().filter_map(Call::from_name);
    calls.filter(move |&other| other != call)
}

/// The calls that a rule stops, and those that it leaves in their place.
type Gap = (BTreeSet<Call>, BTreeSet<Call>);

impl Policy {
    /// A sentence for each rule that stops a call, but leaves another that can do the same.
    pub fn gaps(&self) -> Vec<String> {
        self.gaps_among(Call::all())
    }

    /// The same, for the rules that stop `call` or that it gets round.
    pub fn gaps_at(&self, call: Call) -> Vec<String> {
        match self.leaves(call) {
            true => self.gaps_among(relatives(call)),
            false => self.gaps_among([call].into_iter()),
        }
    }

    /// Whether a rule stops another call that can do the same as `call`.
    pub fn stops_relative_of(&self, call: Call) -> bool {
        relatives(call).any(|it| !self.rules_that_stop(it).is_empty())
    }

    fn gaps_among(&self, calls: impl Iterator<Item = Call>) -> Vec<String> {
        let Some(syscalls) = &self.own_syscalls else {
            return Vec::new();
        };
        let mut gaps = BTreeMap::<usize, Gap>::new();
        for call in calls {
            let stopping = self.rules_that_stop(call);
            let left = relatives(call).filter(|&it| !stopping.is_empty() && self.leaves(it));
            for other in left {
                for &index in &stopping {
                    if gets_round(&syscalls.rules[index], call, other) {
                        let gap = gaps.entry(index).or_default();
                        gap.0.insert(call);
                        gap.1.insert(other);
                    }
                }
            }
        }
        let names = |calls: BTreeSet<Call>| Vec::from_iter(calls.into_iter().map(Call::name));
        let describe = |(index, (stopped, left)): (usize, Gap)| {
            let (rule, name) = (&syscalls.rules[index], self.name());
            let verb = match rule.action {
                Action::Kill => "kills for",
                _ => "denies",
            };
            format!(
                "the rule at {name}:{} {verb} {} but leaves {}, which can do the same",
                rule.line,
                names(stopped).join(", "),
                names(left).join(", ")
            )
        };
        gaps.into_iter().map(describe).collect()
    }

    /// By their indices.
    fn rules_that_stop(&self, call: Call) -> Vec<usize> {
        let cases = self.syscalls().cases(call);
        let verdicts = cases.first.iter().map(|it| it.1).chain([cases.otherwise]);
        let stopping = verdicts.filter(|verdict| !verdict.action.passes());
        Vec::from_iter(stopping.filter_map(|verdict| self.syscalls().index(verdict.rule)))
    }

    /// A call with rules about its arguments has had the author's attention, and does not count.
    fn leaves(&self, call: Call) -> bool {
        self.syscalls().cases(call).otherwise.action.passes()
            && self.rules_that_stop(call).is_empty()
            && self.verdict(call, &[0; 6]).action.passes()
    }
}

/// Whether `other` can do what `rule` keeps `call` from doing.
fn gets_round(rule: &Rule, call: Call, other: Call) -> bool {
    // ENOSYS is how a policy asks libc for the older call.
    if rule.action == DEFAULT_DENY && other.number() < call.number() {
        return false;
    }
    // A rule about the flags of clone is no concern of fork. creat has flags, though it takes none.
    let params = call.params().iter().enumerate();
    let mut tested = params.filter(|&(index, _)| rule.condition(call).tests(index));
    other.name() == "creat"
        || tested.all(|(_, param)| param.names().any(|name| other.param_index(name).is_some()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn policy(default: &str, rules: &str) -> Policy {
        let text = format!("version = 1\nsyscalls = {{ default = '{default}', rule = [{rules}] }}");
        Policy::parse(&text, "p").unwrap()
    }

    #[test]
    fn every_name_is_a_call() {
        let mut names = FAMILIES.iter().flat_map(|family| family.split(' '));
        assert_eq!(names.find(|name| Call::from_name(name).is_none()), None);
    }

    #[test]
    fn a_rule_has_a_gap_only_where_another_call_does_its_work() {
        let flags = |bits| format!("args = {{ flags = {{ any_bits = '{bits}' }} }}");
        for (rule, gap) in [
            ("['mkdir']".to_owned(), "mkdir but leaves mkdirat"),
            ("['mkdirat']".into(), "mkdirat but leaves mkdir"),
            ("['mkdir', 'mkdirat']".into(), ""),
            ("['rmdir']".into(), "rmdir but leaves unlinkat"),
            ("['unlink', 'unlinkat']".into(), "unlinkat but leaves rmdir"),
            (
                "['fork', 'vfork']".into(),
                "fork, vfork but leaves clone, clone3",
            ),
            ("['clone3'], errno = 'ENOSYS'".into(), ""),
            (
                "['mkdir'], errno = 'ENOSYS'".into(),
                "mkdir but leaves mkdirat",
            ),
            (format!("['clone'], {}", flags("CLONE_NEWUSER")), ""),
            (
                format!("['openat'], {}", flags("O_CREAT")),
                "openat but leaves open, creat",
            ),
        ] {
            let gaps = policy("allow", &format!("{{ action = 'deny', names = {rule} }}")).gaps();
            let line = format!("the rule at p:2 denies {gap}, which can do the same");
            assert_eq!(gaps, Vec::from_iter((!gap.is_empty()).then_some(line)));
        }
    }

    #[test]
    fn both_ends_of_a_gap_show_it_unless_the_default_closes_it() {
        let rule = "{ names = ['mkdir'], action = 'kill' }";
        let at = |name| policy("allow", rule).gaps_at(Call::from_name(name).unwrap());
        assert!(at("mkdir")[0].contains("kills for mkdir but leaves mkdirat"));
        assert_eq!((at("mkdirat"), at("rmdir")), (at("mkdir"), Vec::new()));
        assert_eq!(policy("deny", rule).gaps(), [""; 0]);
    }

    #[test]
    fn the_examples_have_none() {
        let examples = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../../policies"));
        let paths = examples.unwrap().map(|entry| entry.unwrap().path());
        for path in paths.filter(|path| path.extension().is_some_and(|it| it == "toml")) {
            let policy = crate::Source::read(&path).unwrap().parse().unwrap();
            assert_eq!(policy.gaps(), [""; 0]);
        }
    }
}
