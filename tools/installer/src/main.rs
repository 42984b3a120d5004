//! `cargo install` keeps only executables. So this one holds the whole dist: it unpacks that, and
//! becomes the `vmpl` in it.

// Rust's runtime would ignore SIGPIPE and open closed standard streams, for the program too.
#![no_main]
#![expect(unsafe_code, reason = "the arguments go to execv as they came")]

use std::convert::Infallible;
use std::env;
use std::ffi::{CString, c_char, c_int};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{PathBuf, absolute};

use vmpl_installer::{File, unpack, user};

const FILES: &[File] = include!(concat!(env!("OUT_DIR"), "/files.rs"));
const OUR_FAILURE: c_int = 125;

unsafe extern "C" {
    fn execv(path: *const c_char, argv: *const *const c_char) -> c_int;
}

#[unsafe(no_mangle)]
extern "C" fn main(_argc: c_int, argv: *const *const c_char) -> c_int {
    let start = || -> io::Result<Infallible> {
        let program = dist()?.join("bin/vmpl");
        let path = CString::new(program.as_os_str().as_bytes())?;
        // SAFETY: `path` is a C string, and `argv` is the null-ended array that libc gave us.
        unsafe { execv(path.as_ptr(), argv) };
        let error = io::Error::last_os_error();
        let message = format!("cannot run {}: {error}", program.display());
        Err(io::Error::other(message))
    };
    let Err(error) = start();
    let advice = "name a directory of yours in VMPL_CACHE";
    let _ = writeln!(io::stderr(), "vmpl: {error}; {advice}");
    OUR_FAILURE
}

/// Unpacks into the user's cache or, for a user who has none, into the temporary directory.
fn dist() -> io::Result<PathBuf> {
    let unpack_in = |cache: PathBuf| unpack(FILES, &cache, env!("DIST_NAME"));
    let named = |variable| absolute(env::var_os(variable)?).ok();
    if let Some(cache) = named("VMPL_CACHE") {
        return unpack_in(cache);
    }
    let caches = named("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
    match caches.map(|caches| unpack_in(caches.join("vmpl"))) {
        Some(Ok(dist)) => Ok(dist),
        _ => unpack_in(env::temp_dir().join(format!("vmpl-{}", user()?))),
    }
}
