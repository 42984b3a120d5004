//! The constants of Linux's headers, against the crate that they come from.
//!
//! After a new `linux-raw-sys`, run this with `UPDATE_CONSTANTS=1`, and then the test of the schema
//! with `UPDATE_SCHEMA=1`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use regex_lite::Regex;
use serde_json::Value;
use vmpl_policy::{Call, Constants};

const HERE: &str = env!("CARGO_MANIFEST_DIR");

/// The crate's modules, and the names in each that a syscall may take.
const MODULES: [(&str, &str); 12] = [
    ("errno", "."),
    ("general", "."),
    ("if_ether", "ETH_P_"),
    ("if_packet", "PACKET_"),
    ("landlock", "LANDLOCK_"),
    ("loop_device", "LOOP_"),
    ("mempolicy", "MPOL_"),
    (
        "net",
        "(AF|IP|IPPROTO|IPV6|MCAST|MSG|SHUT|SO|SOCK|SOL|TCP)_|SIOC",
    ),
    ("netlink", "NETLINK_"),
    ("prctl", "."),
    ("ptrace", "PTRACE_|SECCOMP_"),
    ("vm_sockets", "SO_|SOL_"),
];

/// No call takes these. `SIGRTMIN` is another signal to libc than to Linux, and the futex mask
/// changes with the version of Linux.
const NO_ARGUMENT: &str =
    "_MAGIC|^(LINUX_|VFS_|TCP_NLA_|TCP_FLAG_|SIGRTM|FUTEX_CMD_MASK)|^(AF|IPPROTO|MPOL)_MAX$";

/// The version of `linux-raw-sys` that this package is built with, and its directory.
fn the_crate() -> (String, PathBuf) {
    let output = Command::new(env!("CARGO"))
        .args(["metadata", "--locked", "--format-version=1"])
        .arg("--filter-platform=x86_64-unknown-linux-gnu")
        .current_dir(HERE)
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
    let metadata: Value = serde_json::from_slice(&output.stdout).unwrap();
    let find = |list: &Value, key: &str, value: &Value| {
        let mut items = list.as_array().unwrap().iter();
        items.find(|item| item[key] == *value).unwrap().clone()
    };
    let this = find(&metadata["packages"], "name", &"vmpl-policy".into());
    let node = find(&metadata["resolve"]["nodes"], "id", &this["id"]);
    let dependency = find(&node["deps"], "name", &"linux_raw_sys".into());
    let found = find(&metadata["packages"], "id", &dependency["pkg"]);
    let manifest = Path::new(found["manifest_path"].as_str().unwrap());
    let version = found["version"].as_str().unwrap().to_owned();
    (version, manifest.with_file_name("src/x86_64"))
}

/// A module's integer constants, and the variants of its enums.
fn read(directory: &Path, module: &str, wanted: &str) -> BTreeMap<String, i128> {
    let text = fs::read_to_string(directory.join(module).with_extension("rs")).unwrap();
    let wanted = Regex::new(&format!("^({wanted})")).unwrap();
    let unwanted = Regex::new(NO_ARGUMENT).unwrap();
    let definition = |line: &str| {
        let (left, value) = line.trim_start_matches("pub const ").split_once(" = ")?;
        let name = left.split(':').next()?;
        let value = value.trim_end_matches([';', ',']).parse().ok()?;
        let capitals = name.starts_with(char::is_uppercase) && name == name.to_uppercase();
        let taken = capitals && wanted.is_match(name) && !unwanted.is_match(name);
        taken.then(|| (name.to_owned(), value))
    };
    text.lines().filter_map(definition).collect()
}

#[test]
fn the_tables_are_those_of_the_crate() {
    let (version, directory) = the_crate();
    let ioctls = read(&directory, "ioctl", ".");
    let mut defines = BTreeMap::new();
    for (module, wanted) in MODULES {
        defines.extend(read(&directory, module, wanted));
    }
    // libc has two names for each family.
    for (name, value) in read(&directory, "net", "AF_") {
        defines.insert(name.replacen('A', "P", 1), value);
    }
    defines.retain(|name, _| !ioctls.contains_key(name));

    for (file, constants) in [("ioctls.txt", ioctls), ("defines.txt", defines)] {
        let mut text = format!(
            "# From Linux's headers for x86-64, as linux-raw-sys {version} has them. \
             Written by tests/constants.rs.\n"
        );
        text.extend(constants.iter().map(|(name, n)| format!("{name} {n}\n")));
        let path = format!("{HERE}/src/signature/{file}");
        if env::var_os("UPDATE_CONSTANTS").is_some() {
            fs::write(&path, &text).unwrap();
        }
        let current = fs::read_to_string(&path).unwrap() == text;
        assert!(current, "{file} is stale: run this with UPDATE_CONSTANTS=1");
    }
}

/// libc and the headers are two witnesses. libc gives some flags a sign.
#[test]
fn a_name_has_one_value() {
    let mut values = BTreeMap::new();
    for (name, value) in Constants::all() {
        let first = *values.entry(name.to_uppercase()).or_insert(value);
        assert_eq!(first as i32, value as i32, "{name}");
        assert_eq!(Constants::any(name), Some((name, first)));
    }
    // It has one witness, which must not change what stored policies compare.
    assert_eq!(values["FUTEX_CMD_MASK"], !0x780);
}

#[test]
fn an_argument_takes_and_shows_the_names_of_its_kind() {
    let param = |call, index: usize| Call::from_name(call).unwrap().params()[index];
    for (call, index, name, value) in [
        ("madvise", 2, "MADV_GUARD_INSTALL", 102),
        ("prctl", 0, "PR_GET_AUXV", 0x4155_5856),
        ("ioctl", 1, "FS_IOC_GET_ENCRYPTION_POLICY_EX", 0xc009_6616),
        ("ioctl", 1, "UFFDIO_API", 0xc018_aa3f),
        ("ioctl", 1, "LOOP_CONFIGURE", 0x4c0a),
    ] {
        let param = param(call, index);
        assert_eq!(param.parse(name), Ok(value.into()));
        assert_eq!(param.parse(&name.to_lowercase()), Ok(value.into()));
        assert_eq!(param.show(value), name);
    }
    assert_eq!(param("socket", 0).parse("PF_VSOCK"), Ok(40));
    assert_eq!(param("fcntl", 2).parse("F_SEAL_EXEC"), Ok(32));
    // `PR_GET_TIMING` and `PR_SET_MM_EXE_FILE`, of which only one is a command.
    assert_eq!(param("prctl", 0).show(13), "13");
    for (name, expected) in [
        ("PR_GET_AUXV", "is not a value of"),
        ("MADV_GUARD_INSTAL", "did you mean \"MADV_GUARD_INSTALL\"?"),
    ] {
        let message = param("madvise", 2).parse(name).unwrap_err();
        assert!(message.contains(expected), "{message}");
    }
}
