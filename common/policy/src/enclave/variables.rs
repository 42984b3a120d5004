//! A bundle's environment: the part that is fixed, and the part that the operator sets.

use std::collections::{BTreeMap, BTreeSet};

use super::text;
use crate::error::quote;
use crate::value::{Result, Value};

/// By these, common runtimes find code, settings or whom to trust, or choose where private data
/// goes. A final `*` is any ending.
#[rustfmt::skip]
const UNSAFE_TO_PASS: &[&str] = &[
    // The loader and libc.
    "LD_*", "GLIBC_TUNABLES", "GCONV_PATH", "GETCONF_DIR", "LOCPATH", "MALLOC_*", "NLSPATH",
    // Any program.
    "PATH", "HOME", "XDG_*", "TMPDIR", "TMP", "TEMP", "SQLITE_TMPDIR", "SHELL", "EDITOR", "VISUAL",
    "PAGER", "BROWSER", "GIT_*",
    // Shells.
    "BASH*", "CDPATH", "ENV", "IFS", "PROMPT_COMMAND", "PS4", "SHELLOPTS", "ZDOTDIR",
    // Languages.
    "PYTHON*", "_PYTHON*", "__PYVENV_LAUNCHER__", "NODE_OPTIONS", "NODE_PATH", "NODE_COMPILE_CACHE",
    "PERL*", "RUBY*", "GEM_*", "BUNDLE_*", "LUA_*", "PHPRC", "PHP_INI_SCAN_DIR", "TCLLIBPATH",
    "TCL_LIBRARY", "AWKPATH", "AWKLIBPATH", "CLASSPATH", "JAVA_*", "_JAVA_OPTIONS", "JDK_*",
    "DOTNET_*", "COMPlus_*", "CORECLR_*", "R_HOME", "R_LIBS*", "R_PROFILE*", "R_ENVIRON*",
    "JULIA_*", "ERL_*",
    // TLS.
    "OPENSSL_*", "SSL_CERT_*", "SSLKEYLOGFILE", "CURL_CA_BUNDLE", "CURL_HOME", "REQUESTS_CA_BUNDLE",
    "NODE_EXTRA_CA_CERTS", "NODE_TLS_REJECT_UNAUTHORIZED",
];

/// Whether whoever sets the variable is known to gain control of the program, or of its data.
pub fn is_unsafe_to_pass(name: &str) -> bool {
    UNSAFE_TO_PASS.iter().any(|it| match it.strip_suffix('*') {
        Some(start) => name.starts_with(start),
        None => name == *it,
    })
}

fn name(name: &str, value: Value) -> Result<String> {
    match name.is_empty() || name.contains(['=', '*']) || name.contains(char::is_control) {
        true => Err(value.mistake(format!("{} is no name for a variable", quote(name)))),
        false => Ok(name.to_owned()),
    }
}

pub(super) fn fixed(table: Value) -> Result<BTreeMap<String, String>> {
    let variable = |it: Value| Ok((name(it.key(), it)?, text(it, "a string")?.to_owned()));
    table.table()?.values().into_iter().map(variable).collect()
}

pub(super) fn passed(list: Value, fixed: &BTreeMap<String, String>) -> Result<BTreeSet<String>> {
    const WANTED: &str = "a list of names, like [\"HTTPS_PROXY\"]";
    let mut names = BTreeSet::new();
    for item in list.list(WANTED)? {
        let name = name(text(item, WANTED)?, item)?;
        let refuse = |why: &str| Err(item.mistake(format!("{} {why}", quote(&name))));
        if is_unsafe_to_pass(&name) {
            return refuse(
                "would let the operator load code into the program, or divert its data; give it a \
                 value in `env`",
            );
        }
        if fixed.contains_key(&name) || names.contains(&name) {
            return refuse("is named twice in `env` and `pass_env`");
        }
        names.insert(name);
    }
    Ok(names)
}
