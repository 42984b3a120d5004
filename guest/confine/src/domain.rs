//! The sandbox's Landlock domain.
//!
//! The guards and the policy share one layer, and the image's policy has a second. If either judges
//! files, both must allow moving them between directories, even one that has no rule about files.

use std::error;

use landlock::{
    AccessNet, BitFlags, CompatLevel, Compatible, NetPort, Ruleset, RulesetAttr, RulesetCreated,
    RulesetCreatedAttr, Scope,
};
use vmpl_error::Error;
use vmpl_files::mount_table;

use crate::Restrictions;
use crate::files::{self, Rules};
use crate::rules::{ModuleGrants, ModuleRules};

/// No domain may trace a process outside it or read its memory, and this one may not signal it
/// either. The other direction stays open, for the supervisor and for debuggers.
///
/// Any rule about files makes Landlock refuse to attach, move or remove a mount, and leaves out the
/// detached mounts that `fsmount` makes. So `root` gets one in any case.
pub(super) fn enter(
    restrictions: &Restrictions,
    root: bool,
    module: ModuleRules,
) -> Result<(), Error> {
    let mut files = Vec::new();
    for layer in restrictions.layers() {
        files.push(files::rules(layer, root)?);
    }
    if files.iter().any(Option::is_some) {
        for rules in &mut files {
            rules.get_or_insert_with(Rules::everything);
        }
    }
    let restrict = || {
        // All are made first: making one reads directories that another may hide.
        let layers = restrictions.layers().zip(files).zip([false, true]);
        let rulesets =
            layers.map(|((layer, files), is_image)| ruleset(layer, files, module, is_image));
        for ruleset in rulesets.collect::<Result<Vec<_>, _>>()? {
            ruleset.restrict_self()?;
        }
        Ok(())
    };
    restrict().map_err(|error: Box<dyn error::Error>| {
        let message = format!("cannot isolate the sandbox with Landlock (ABI 6): {error}");
        Error::new(libc::EOPNOTSUPP, message)
    })
}

fn ruleset(
    restrictions: &Restrictions,
    files: Option<Rules>,
    module: ModuleRules,
    is_image: bool,
) -> Result<RulesetCreated, Box<dyn error::Error>> {
    let ports = [
        (AccessNet::ConnectTcp, &restrictions.connect),
        (AccessNet::BindTcp, &restrictions.bind),
    ];
    let ports = ports.map(|(access, ports)| Some((BitFlags::from(access), ports.as_ref()?)));

    let mut ruleset = Ruleset::default()
        .set_compatibility(CompatLevel::HardRequirement)
        .scope(Scope::Signal)?;
    if restrictions.scope_unix_sockets {
        ruleset = ruleset.scope(Scope::AbstractUnixSocket)?;
    }
    if files.is_some() {
        ruleset = ruleset.handle_access(files::all_rights())?;
    }
    for (access, _) in ports.into_iter().flatten() {
        ruleset = ruleset.handle_access(access)?;
    }

    let mut ruleset = ruleset.create()?;
    if let Some(files) = files {
        let table = restrictions
            .files
            .as_ref()
            .map(|_| mount_table::read())
            .transpose()?;
        let mounts = table.as_deref().map(mount_table::parse);
        let mounts = mounts
            .map(|it| it.ok_or("cannot list the mounts"))
            .transpose()?;
        let grants = restrictions.files.as_ref().zip(mounts);
        let begin =
            |(grants, mounts): (&Vec<_>, _)| ModuleGrants::begin(module, grants, mounts, is_image);
        let grants = grants.map(begin).transpose()?;
        files.add_to(&mut ruleset, |object, grant| match &grants {
            Some(grants) => grants.add(object, grant),
            None => Ok(()),
        })?;
    }
    for (access, ranges) in ports.into_iter().flatten() {
        for port in ranges.iter().cloned().flatten() {
            ruleset = ruleset.add_rule(NetPort::new(port, access))?;
        }
    }
    Ok(ruleset)
}
