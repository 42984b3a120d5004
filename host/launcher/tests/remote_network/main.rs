//! A lying worker against the sockets of `vmpl run --on`.
//!
//! Each case runs in a process of its own, in new user, network and mount namespaces. So the host, its
//! loopback, its `/etc` and its neighbours are all the case's own.

mod bounds;
mod inside;
mod outside;
mod policy;
mod worker;
mod world;

use std::env;
use std::process::Command;

use libtest_mimic::{Arguments, Trial};

const CASE: &str = "VMPL_NETWORK_CASE";

/// Each may name a line that its process must write to stderr, exactly once.
macro_rules! cases {
    ($($case:path $(=> $line:literal)?,)*) => {
        [$((stringify!($case), $case as fn(), &[$($line)?] as &[&str])),*]
    };
}

fn main() {
    let cases = cases![
        inside::servers_and_clients_meet_on_a_loopback_of_their_own,
        inside::nothing_crosses_by_default,
        inside::a_published_port_tells_local_peers_from_others,
        inside::without_a_namespace_there_is_no_loopback => "the program has no loopback",
        outside::only_open_addresses_are_reached,
        outside::a_socket_that_has_been_outside_finds_no_way_to_the_hosts_loopback,
        outside::datagrams_come_only_from_those_that_were_sent_to,
        outside::the_resolver_answers_under_its_usual_address,
        outside::only_options_that_tune_a_connection_go_outside,
        policy::ports_and_addresses_are_enforced_here,
        policy::a_datagram_server_may_only_answer,
        policy::an_audit_refuses_nothing,
        policy::listed_names_resolve_and_no_query_leaves => "cannot resolve slow.test",
        bounds::sockets_are_counted_however_they_come,
        bounds::a_close_never_waits,
        bounds::no_sequence_of_requests_stops_the_server_or_reaches_the_host,
    ];
    if let Ok(name) = env::var(CASE) {
        world::set_up();
        return cases.iter().find(|it| it.0 == name).unwrap().1();
    }
    let trials = cases.map(|(name, _, lines)| {
        Trial::test(name, move || {
            let output = Command::new("unshare")
                .args(["--map-root-user", "--net", "--mount", "timeout", "60"])
                .arg(env::current_exe()?)
                .env(CASE, name)
                .output()?;
            let said = String::from_utf8_lossy(&output.stderr);
            match output.status.success() && lines.iter().all(|it| said.matches(it).count() == 1) {
                true => Ok(()),
                false => Err(format!("{}\n{said}", output.status).into()),
            }
        })
    });
    libtest_mimic::run(&Arguments::from_args(), trials.into()).exit();
}
