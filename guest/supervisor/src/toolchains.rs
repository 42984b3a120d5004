//! A policy cannot know where its user keeps a toolchain. So one that the host shows the guest by
//! itself gets the rights that `[files]` gives the system's.

use std::path::Path;

use vmpl_policy::{PathEntry, Policy};

/// Widens `policy` to the toolchains. The image's policy is never widened.
pub fn admit(policy: &mut Policy) {
    let list = crate::tree::toolchains();
    let Some(files) = &mut policy.files else {
        return;
    };
    for (entries, system) in [(&mut files.read, "/usr/lib"), (&mut files.exec, "/usr/bin")] {
        let model = entries
            .iter()
            .find(|it| Path::new(system).starts_with(&it.path));
        let Some(line) = model.map(|it| it.line) else {
            continue;
        };
        entries.extend(list.iter().map(|path| PathEntry {
            path: path.into(),
            optional: true,
            line,
        }));
    }
}
