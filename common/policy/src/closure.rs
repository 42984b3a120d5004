//! The ways round `[net]`, `[limits]` and `jit = false` that the proxy closes.
//!
//! They are judged after `[syscalls]`, and only for a call that it lets pass.

use libc::c_int;
use syscalls::x86_64::Sysno as S;
use vmpl_filter::{Action, Verdict};

use crate::rules::{JIT, LIMITS, NET};
use crate::{Call, Check, Condition, Net, Op, Policy};

const SOCK_TYPE_MASK: c_int = 0xf;
/// Asks `personality` for the present one.
const QUERY: c_int = -1;

const OPEN_ALL: &str = "add \"any\" to `connect` and `listen` in [net]";
const CONNECT_ANY: &str = "add \"any\" to `connect` in [net]";

pub(crate) struct Closure {
    pub condition: Condition,
    pub verdict: Verdict,
    pub remedy: &'static str,
}

/// Gathers the closures of one call.
struct Closures {
    call: Call,
    rule: u32,
    list: Vec<Closure>,
}

impl Closures {
    fn refuse(&mut self, checks: &[(&str, &Op)], errno: c_int, remedy: &'static str) {
        let index = |name| {
            self.call
                .param_index(name)
                .expect("the call has the argument")
        };
        let checks: Vec<Check> = checks
            .iter()
            .map(|&(n, op)| (index(n), op.clone()))
            .collect();
        self.list.push(Closure {
            condition: Condition::new(self.call, &checks),
            verdict: Verdict {
                action: Action::Deny(errno.cast_unsigned() as u16),
                rule: self.rule,
            },
            remedy,
        });
    }

    /// Landlock judges `bind` and `connect` of plain TCP, and nothing else.
    fn net(&mut self, net: &Net) {
        use libc::{AF_UNIX, EACCES, ENOENT, EOPNOTSUPP};
        let (connect, any_socket) = (&net.connect, net.allows_any_socket());
        let option = |name| [one_of(&[libc::SOL_TCP]), one_of(&[name])];
        match self.call.0 {
            S::socket if !any_socket => self.socket(net.allows_udp(), net.allows_unix()),
            S::socketpair if !any_socket => {
                self.refuse(&[("family", &none_of(&[AF_UNIX]))], EACCES, OPEN_ALL);
            }
            S::listen if !net.accepts() => {
                self.refuse(
                    &[],
                    EACCES,
                    "add the port, or \"unix\", to `listen` in [net]",
                );
            }
            // Fast Open connects without `connect`. This is the errno of a Linux that has it off.
            S::sendto | S::sendmsg | S::sendmmsg if !connect.any => {
                self.refuse(
                    &[("flags", &any_bits(libc::MSG_FASTOPEN))],
                    EOPNOTSUPP,
                    CONNECT_ANY,
                );
            }
            S::setsockopt if !any_socket => {
                // An upper-layer protocol can turn a TCP socket into an SMC one.
                let [level, name] = &option(libc::TCP_ULP);
                self.refuse(&[("level", level), ("optname", name)], ENOENT, OPEN_ALL);
                if !connect.any {
                    let [level, name] = &option(libc::TCP_FASTOPEN_CONNECT);
                    self.refuse(
                        &[("level", level), ("optname", name)],
                        EOPNOTSUPP,
                        CONNECT_ANY,
                    );
                }
            }
            _ => {}
        }
    }

    fn socket(&mut self, udp: bool, unix: bool) {
        use libc::{AF_INET, AF_INET6, AF_NETLINK, AF_UNIX, EACCES, SOCK_DGRAM, SOCK_STREAM};
        let of_type = |types: &[c_int]| Op::Masked(bits(SOCK_TYPE_MASK), values(types));
        let inet = ("family", &one_of(&[AF_INET, AF_INET6]));
        let stream = ("type", &of_type(&[SOCK_STREAM]));
        let datagram = ("type", &of_type(&[SOCK_DGRAM]));
        let others = (0..=SOCK_TYPE_MASK).filter(|t| ![SOCK_STREAM, SOCK_DGRAM].contains(t));

        // With this errno, programs that try MPTCP go on with TCP.
        let mptcp = ("protocol", &one_of(&[libc::IPPROTO_MPTCP]));
        self.refuse(&[inet, mptcp], libc::EPROTONOSUPPORT, OPEN_ALL);
        for checks in [
            &[(
                "family",
                &none_of(&[AF_INET, AF_INET6, AF_UNIX, AF_NETLINK]),
            )][..],
            // A routing socket lists the interfaces. The module lets it do no more.
            &[
                ("family", &one_of(&[AF_NETLINK])),
                ("protocol", &none_of(&[libc::NETLINK_ROUTE])),
            ],
            &[
                inet,
                stream,
                ("protocol", &none_of(&[0, libc::IPPROTO_TCP])),
            ],
            &[
                inet,
                datagram,
                ("protocol", &none_of(&[0, libc::IPPROTO_UDP])),
            ],
            &[inet, ("type", &of_type(&Vec::from_iter(others)))],
        ] {
            self.refuse(checks, EACCES, OPEN_ALL);
        }
        // Java and `if_nametoindex` ask about interfaces through a plain one, which the module mutes.
        if !udp {
            let plain = [SOCK_DGRAM, SOCK_DGRAM | libc::SOCK_CLOEXEC];
            for unusual in [("type", &none_of(&plain)), ("protocol", &none_of(&[0]))] {
                self.refuse(
                    &[inet, datagram, unusual],
                    EACCES,
                    "add \"udp\" to `connect` in [net]",
                );
            }
        }
        if !unix {
            let unix = ("family", &one_of(&[AF_UNIX]));
            self.refuse(&[unix], EACCES, "add \"unix\" to `connect` in [net]");
        }
    }

    fn no_jit(&mut self) {
        let call = self.call.0;
        let mut refuse = |checks: &[(&str, &Op)]| {
            self.refuse(checks, libc::EACCES, "set `jit = true` in [code]");
        };
        let executable = ("prot", &any_bits(libc::PROT_EXEC));
        match call {
            S::mmap => {
                refuse(&[executable, ("prot", &any_bits(libc::PROT_WRITE))]);
                // Shared memory may be writable at another address.
                refuse(&[
                    executable,
                    ("flags", &any_bits(libc::MAP_SHARED | libc::MAP_ANONYMOUS)),
                ]);
            }
            // The proxy does not know what the memory was before.
            S::mprotect | S::pkey_mprotect => refuse(&[executable]),
            S::shmat => refuse(&[("flags", &any_bits(libc::SHM_EXEC))]),
            S::personality => refuse(&[
                ("personality", &any_bits(libc::READ_IMPLIES_EXEC)),
                ("personality", &none_of(&[QUERY])),
            ]),
            // These fill memory that is executable and was never mapped writable.
            S::memfd_create | S::userfaultfd => refuse(&[]),
            S::ptrace => {
                let pokes = [libc::PTRACE_POKETEXT, libc::PTRACE_POKEDATA].map(u64::from);
                refuse(&[("request", &Op::OneOf(pokes.into()))]);
            }
            _ => {}
        }
    }
}

fn bits(value: c_int) -> u64 {
    value.cast_unsigned().into()
}

fn values(values: &[c_int]) -> Vec<u64> {
    values.iter().copied().map(bits).collect()
}

fn one_of(list: &[c_int]) -> Op {
    Op::OneOf(values(list))
}

fn none_of(list: &[c_int]) -> Op {
    Op::NoneOf(values(list))
}

fn any_bits(flags: c_int) -> Op {
    Op::AnyBits(bits(flags))
}

impl Policy {
    /// The first that holds refuses the call.
    pub(crate) fn closures(&self, call: Call) -> Vec<Closure> {
        let mut closures = Closures {
            call,
            rule: NET,
            list: Vec::new(),
        };
        if let Some(net) = &self.net {
            closures.net(net);
        }
        if !self.code.jit {
            closures.rule = JIT;
            closures.no_jit();
        }
        // CLONE_INTO_CGROUP starts a child in any cgroup of the same user.
        if call.0 == S::clone3 && self.limits.need_cgroup() {
            closures.rule = LIMITS;
            closures.refuse(
                &[],
                libc::ENOSYS,
                "take `memory` and `tasks` out of [limits]",
            );
        }
        // A file system may copy by itself, where the module cannot count it. Programs fall back.
        if call.0 == S::copy_file_range && self.limits.disk.is_some() {
            closures.rule = LIMITS;
            closures.refuse(&[], libc::ENOSYS, "take `disk` out of [limits]");
        }
        closures.list
    }

    pub(crate) fn closure(&self, call: Call, args: &[u64; 6]) -> Option<Closure> {
        let mut closures = self.closures(call).into_iter();
        closures.find(|closure| closure.condition.holds(args))
    }
}
