use std::process::Command;

use super::*;

/// A home directory with a project, and a toolchain of each kind.
const HOME: &str = r#"
    file() { mkdir -p "$(dirname "$1")"; printf "${2-}" >"$1"; chmod +x "$1"; }
    python() { file "$1/bin/python3"; file "$1/lib/python3.11/os.py"; }
    venv() {
        file "$1/pyvenv.cfg" "home = $PWD/$2/bin\n"; file "$1/bin/activate"; file "$1/pip.conf"
        ln -s "$PWD/$2/bin/python3" "$1/bin/python3"; ln -s python3 "$1/bin/python"
    }
    for version in 3.9.1 3.11.2 3.11.10; do python .pyenv/versions/$version; done
    file .pyenv/shims/python3 'export PYENV_ROOT=somewhere'; file .pyenv/version '3.9.1\r\n'
    venv project/env .pyenv/versions/3.11.2; venv other/env .pyenv/versions/3.11.2
    python conda; file conda/.condarc; file conda/conda-meta/state
    python conda/envs/one; python conda/envs/two
    file .nvm/node/bin/node; file .nvm/node/lib/node_modules/npm; file .nvm/node/etc/npmrc
    file .cargo/bin/rustup; file .cargo/credentials.toml; file .rustup/toolchains/stable/bin/rustc
    file .local/bin/tool; file .local/lib/node_modules/x; file .ssh/key
    ln -s /bin/sh .local/bin/shell
"#;

struct Home(tempfile::TempDir, PathBuf);

impl Home {
    fn new(more: &str) -> Self {
        let guard = tempfile::tempdir().unwrap();
        let path = guard.path().canonicalize().unwrap();
        let mut shell = Command::new("sh");
        shell.args(["-ec", &format!("{HOME}{more}")]);
        assert!(shell.current_dir(&path).status().unwrap().success());
        Self(guard, path)
    }

    /// `~` stands for the directory, here and in the results.
    fn show(&self, variables: &[(&str, &str)], command: &str) -> (Shares, Toolchains) {
        let expand = |text: &str| OsString::from(text.replace('~', self.1.to_str().unwrap()));
        let variables = variables.iter().chain(&[("HOME", "~")]);
        let caller = variables.map(|&(name, value)| (name.into(), expand(value)));
        let project = self.1.join("project");
        let mut shares = Shares::plan_for(&project, &[], None, vec![self.1.clone()]).unwrap();
        let found = show(&mut shares, &caller.collect(), &project, &expand(command));
        (shares, found)
    }

    fn names<P: AsRef<Path>>(&self, paths: impl IntoIterator<Item = P>) -> String {
        let names = paths
            .into_iter()
            .map(|it| it.as_ref().display().to_string());
        let names = Vec::from_iter(names).join(" ");
        names.replace(self.0.path().to_str().unwrap(), "~")
    }

    /// What stands between our own directory and the system's.
    fn search_path(&self, found: &Toolchains) -> String {
        let text = self.names([&found.variables[OsStr::new("PATH")]]);
        let text = text.strip_prefix("/run/vmpl/bin:").unwrap();
        text.strip_suffix(SYSTEM_PATH).unwrap().to_owned()
    }
}

#[test]
fn an_environment_brings_its_python_and_no_credentials() {
    let home = Home::new("");
    let activated = [("PATH", "~/other/env/bin"), ("VIRTUAL_ENV", "~/other/env")];
    let (shares, found) = home.show(&activated, "sh");
    assert_eq!(home.search_path(&found), "~/other/env/bin:");
    let directories = home.names(&found.directories);
    assert_eq!(directories, "~/other/env ~/.pyenv/versions/3.11.2");
    let hidden = home.names(&shares.hidden);
    assert_eq!(hidden, "~/other/env/bin/activate ~/other/env/pip.conf");
    assert!(found.variables.contains_key(OsStr::new("VIRTUAL_ENV")));

    let (shares, found) = home.show(&[], "~/project/env/bin/python");
    assert_eq!(home.names(&found.directories), "~/.pyenv/versions/3.11.2");
    assert!(shares.hidden.is_empty() && found.missing.is_empty());
}

#[test]
fn pyenv_gives_the_version_that_it_would_run() {
    let selected = |more, version| {
        let home = Home::new(more);
        let variables = [("PATH", "~/.pyenv/shims"), ("PYENV_VERSION", version)];
        let (_, found) = home.show(&variables, "python3");
        (home.names(&found.directories), home.names(&found.missing))
    };
    let shown = |version| (format!("~/.pyenv/versions/{version}"), String::new());
    let local = "printf '# ours\n3.11\n' >.python-version";
    assert_eq!(selected("", ""), shown("3.9.1"));
    assert_eq!(selected(local, ""), shown("3.11.10"));
    assert_eq!(selected(local, "3.11.2:system"), shown("3.11.2"));
    assert_eq!(selected("", "system"), Default::default());
    let home = Home::new("");
    let variables = [("PATH", "~/.pyenv/shims"), ("PYENV_VERSION", "system:3.9")];
    let (_, found) = home.show(&variables, "sh");
    let search_path = home.names([&found.variables[OsStr::new("PATH")]]);
    assert!(search_path.ends_with(":/bin:~/.pyenv/versions/3.9.1/bin"));
    for absent in ["3.1", "../../conda"] {
        assert_eq!(selected("", absent), (String::new(), "~/.pyenv".into()));
    }
}

#[test]
fn conda_node_and_rust_come_without_their_settings() {
    let home = Home::new("");
    let entries = "~/conda/envs/one/bin:~/conda/bin:~/.nvm/node/bin:~/.cargo/bin:";
    let search_path = format!("~/.local/bin:{entries}~/gone");
    let (shares, found) = home.show(&[("PATH", &search_path)], "sh");
    assert_eq!(home.search_path(&found), entries);
    assert_eq!(
        home.names(&found.directories),
        "~/conda/envs/one ~/conda ~/.nvm/node ~/.cargo/bin ~/.rustup"
    );
    assert_eq!(
        home.names(&shares.hidden),
        "~/.nvm/node/etc ~/conda/.condarc ~/conda/conda-meta ~/conda/envs/two"
    );
}

#[test]
fn a_hidden_environment_is_shown_when_the_command_names_it() {
    let home = Home::new("");
    let (shares, found) = home.show(&[("PATH", "~/conda/bin")], "~/conda/envs/two/bin/python3");
    assert_eq!(home.names(&found.directories), "~/conda ~/conda/envs/two");
    assert!(home.names(&shares.hidden).ends_with(" ~/conda/envs/one"));
}

#[test]
fn a_command_that_cannot_be_shown_is_never_swapped_for_another() {
    let home = Home::new("file .local/bin/ls");
    let (_, found) = home.show(&[("PATH", "~/.local/bin:/usr/bin")], "ls");
    assert_eq!(home.names(&found.missing), "~/.local/bin ~/.local/lib");

    let (shares, found) = home.show(&[("PATH", "~/.local/bin")], "shell");
    assert_eq!(home.search_path(&found), "~/.local/bin:");
    assert!(found.missing.is_empty() && found.directories.is_empty());
    assert!(shares.links.contains_key(&home.1.join(".local/bin/shell")));
}

#[test]
fn a_personal_prefix_is_known_behind_a_link() {
    let home = Home::new("mv .local data; ln -s data .local");
    let (_, found) = home.show(&[("PATH", "~/.local/bin")], "sh");
    assert_eq!(home.names(&found.directories), "");
}

#[test]
fn files_of_the_project_open_nothing_else() {
    let home = Home::new(
        r##"file project/script "#!$PWD/other/env/bin/python\n"
        ln -s ../other/env project/linked; ln -s ../.nvm/node/bin/node project/node
        echo "home = $PWD/.ssh/bin" >project/env/pyvenv.cfg
        ln -sf "$PWD/.ssh/key" project/env/bin/python"##,
    );
    let search_path = [("PATH", "~/project/env/bin:~/project/linked/bin")];
    for command in ["~/project/script", "~/project/node"] {
        let (_, found) = home.show(&search_path, command);
        let directories = home.names(&found.directories);
        assert_eq!(directories.replace("~/.pyenv/versions/3.11.2", ""), "");
    }
}
