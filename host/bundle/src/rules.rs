//! The part of a policy that the enclave's kernel enforces.

use vmpl_bundle::Rules;
use vmpl_policy::{Endpoints, Policy, Protocol};

/// Of the text that a bundle holds, so that Linux's side finds the same rule under each number.
pub fn compile(text: &str) -> Result<Rules, vmpl_policy::Error> {
    let policy = Policy::parse(text, "the bundle's policy")?;
    let net = policy.net.as_ref();
    let ports = |it: &Endpoints| (!it.any).then(|| it.ports(Protocol::Tcp).collect());
    Ok(Rules {
        filter: policy.compile(),
        connect: net.and_then(|net| ports(&net.connect)),
        bind: net.and_then(|net| ports(&net.listen)),
        refuse_udp: net.is_some_and(|net| !net.allows_udp()),
        refuse_jit: !policy.code.jit,
        tasks: policy.limits.tasks,
        memory: policy.limits.memory,
    })
}
