use std::fs;

use super::*;

fn share(path: impl Into<PathBuf>, access: Access) -> Share {
    let path = path.into();
    Share { path, access }
}

fn plan(directory: impl AsRef<Path>, asked: &[Share]) -> Result<Shares> {
    Shares::plan_for(directory.as_ref(), asked, None, Vec::new())
}

fn scratch() -> (tempfile::TempDir, PathBuf, PathBuf) {
    let guard = tempfile::tempdir().unwrap();
    let outer = guard.path().canonicalize().unwrap();
    let inner = outer.join("inner");
    fs::create_dir(&inner).unwrap();
    (guard, outer, inner)
}

#[test]
fn only_the_working_directory_is_writable_by_default() {
    let shares = plan("/home/me/project", &[]).unwrap();
    for (path, access) in &shares.directories {
        match SYSTEM.contains(&path.to_str().unwrap()) {
            true => assert_eq!(*access, Access::Static),
            false => assert_eq!(path, Path::new("/home/me/project")),
        }
    }
    assert!(shares.contains(Path::new("/usr/bin/env")));
    assert!(shares.contains(Path::new("/home/me/project/a")));
    assert!(!shares.contains(Path::new("/home/me/project2")));
    assert!(!shares.contains(Path::new("/etc/shadow")));
}

#[test]
fn a_system_directory_is_no_working_directory() {
    for path in [
        "/", "/usr", "/usr/bin", "/etc/ssh", "/proc/1", "/run", "/var",
    ] {
        assert!(plan(path, &[]).is_err(), "{path}");
    }
    for path in ["/usr/src/app", "/var/tmp", "/dev/shm/x", "/run/user/7"] {
        let shares = plan(path, &[]).unwrap();
        assert_eq!(shares.directories[Path::new(path)], Access::ReadWrite);
    }
}

#[test]
fn the_home_directory_is_shared_only_by_name() {
    let (_guard, outer, home) = scratch();
    let plan = |directory: &Path, asked: &[Share]| {
        let shares = Shares::plan_for(directory, asked, None, vec![home.clone()]);
        shares.map(|it| it.is_writable(directory)).ok()
    };
    assert_eq!([plan(&home, &[]), plan(&outer, &[])], [None; 2]);
    assert_eq!(plan(&home.join("project"), &[]), Some(true));
    assert_eq!(plan(&home, &[share(&home, Access::ReadWrite)]), Some(true));
    assert_eq!(plan(&home, &[share(&outer, Access::ReadOnly)]), Some(false));
}

#[test]
fn git_is_writable_only_by_name() {
    let (_guard, outer, _) = scratch();
    let (git, hooks) = (outer.join(".git"), outer.join(".git/hooks"));
    fs::create_dir_all(&hooks).unwrap();
    let may_write_hooks = |directory: &Path, asked: &[Share]| {
        let mut shares = plan(directory, asked).unwrap();
        shares.protect_repositories(directory).unwrap();
        shares.is_writable(&hooks) && !shares.protected.contains(&hooks)
    };
    for directory in [&outer, &hooks] {
        assert!(!may_write_hooks(directory, &[]));
        assert!(!may_write_hooks(
            directory,
            &[share(&outer, Access::ReadWrite)]
        ));
        assert!(may_write_hooks(
            directory,
            &[share(&git, Access::ReadWrite)]
        ));
    }
}

#[test]
fn a_system_directory_that_was_asked_for_stays_read_only() {
    let shares = plan("/usr/share", &[share("/usr", Access::ReadOnly)]).unwrap();
    assert!(!shares.directories.values().any(|a| *a == Access::ReadWrite));
}

#[test]
fn the_working_directory_is_read_only_only_by_name() {
    let (_guard, outer, inner) = scratch();
    let access = |asked| plan(&inner, &[asked]).unwrap().directories[&inner];
    assert_eq!(access(share(&inner, Access::ReadOnly)), Access::ReadOnly);
    assert_eq!(access(share(&outer, Access::ReadOnly)), Access::ReadWrite);
    let shares = plan(&inner, &[share(&outer, Access::Scratch)]).unwrap();
    assert_eq!(shares.nearest(&inner), Some((&*outer, Access::Scratch)));
}

#[test]
fn vmpls_own_directory_is_not_writable_even_by_name() {
    let (_guard, outer, inner) = scratch();
    let mut shares = plan(&outer, &[]).unwrap();
    shares.keep_out_of(&inner).unwrap();
    assert!(shares.protected.contains(&inner));
    assert!(plan(&inner, &[]).unwrap().keep_out_of(&inner).is_err());
}

#[test]
fn a_writable_parent_exposes_a_read_only_share() {
    let (_guard, outer, inner) = scratch();
    let shares = plan(&outer, &[share(&inner, Access::ReadOnly)]).unwrap();
    assert_eq!(shares.exposed_by(&outer), [&inner]);
    assert!(shares.exposed_by(&inner).is_empty());
}

#[test]
fn a_share_keeps_the_name_it_was_given() {
    let (_guard, outer, inner) = scratch();
    let link = outer.join("link");
    std::os::unix::fs::symlink("inner", &link).unwrap();
    let shares = plan("/home/me", &[share(&link, Access::ReadWrite)]).unwrap();
    assert_eq!(shares.links[&link], inner);
    assert_eq!(shares.directories[&inner], Access::ReadWrite);

    fs::create_dir(inner.join("below")).unwrap();
    let shares = plan("/home/me", &[share(link.join("below/"), Access::Static)]).unwrap();
    assert_eq!(shares.links[&link], inner);
    assert!(!shares.links.contains_key(&link.join("below")));
}

#[test]
fn a_link_in_the_project_shares_nothing_outside_it() {
    let (_guard, outer, inner) = scratch();
    std::os::unix::fs::symlink("..", inner.join("data")).unwrap();
    assert!(plan(&inner, &[share(inner.join("data"), Access::ReadOnly)]).is_err());
    assert!(plan(&inner, &[share(outer, Access::ReadOnly)]).is_ok());
}

#[test]
fn the_projects_commands_are_writable_only_by_name() {
    let (_guard, outer, inner) = scratch();
    let protected = |asked: &[Share]| {
        let mut shares = plan(&outer, asked).unwrap();
        shares.protect_commands(&outer, &[outer.clone(), inner.clone(), "/usr/bin".into()]);
        Vec::from_iter(shares.protected)
    };
    assert_eq!(
        protected(&[share(&outer, Access::ReadWrite)]),
        [inner.as_path()]
    );
    assert!(protected(&[share(&inner, Access::ReadWrite)]).is_empty());

    let (missing, link) = (outer.join("missing/bin"), outer.join("tools"));
    std::os::unix::fs::symlink("/usr", &link).unwrap();
    let mut shares = plan(&outer, &[]).unwrap();
    shares.protect_commands(&outer, &[missing.clone(), link.join("bin")]);
    assert_eq!(Vec::from_iter(shares.protected), [missing, link]);

    let venv = outer.join(".venv");
    std::os::unix::fs::symlink(&inner, &venv).unwrap();
    let mut shares = plan(&outer, &[share(&venv, Access::ReadWrite)]).unwrap();
    shares.protect_commands(&outer, &[venv.join("bin")]);
    assert_eq!(Vec::from_iter(shares.protected), [venv]);
}

#[test]
fn what_cannot_be_shared_is_named() {
    for path in ["/", "/proc", "/dev", "/etc/passwd", "/no/such/directory"] {
        let error = plan("/home/me", &[share(path, Access::ReadOnly)]).unwrap_err();
        assert_eq!(error.to_string(), format!("cannot share {path}"));
    }
}
