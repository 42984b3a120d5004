//! Policies that were written for the first release keep their meaning.
//!
//! Each `NAME.expanded` is what that release printed for `NAME.toml`, without its comments, from
//! `cd / && vmpl policy check --expand /dev/stdin` on a pipe. Neither file is ever to be updated.
//! One default has changed since, which no verdict depends on: hotcalls are on.

use std::fs;

use vmpl_policy::{Policy, Source};

#[test]
fn the_first_releases_policies_expand_as_they_did() {
    let directory = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/version-1");
    for name in [
        "compute",
        "default",
        "every-key",
        "no-network",
        "python",
        "watch",
        "web-server",
    ] {
        let mut source = Source::read(format!("{directory}/{name}.toml").as_ref()).unwrap();
        source.directory = "/".into();
        let now = source.parse().unwrap().to_string();
        let printed = fs::read_to_string(format!("{directory}/{name}.expanded")).unwrap();
        let then = printed.replace("hotcalls = false", "hotcalls = true");
        // What that release printed names every key, and so keeps them off.
        let stored = Policy::parse(&printed, name).unwrap();
        assert_eq!(stored.has_hotcalls(), then == printed, "{name}");
        let now = now.lines().filter(|line| !line.starts_with('#'));
        assert_eq!(Vec::from_iter(now), Vec::from_iter(then.lines()), "{name}");
    }
}
