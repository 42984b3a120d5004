//! Confines a program before its `main`, if `LD_PRELOAD` names this library.

use std::ffi::{CStr, CString, OsStr, c_char};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use crate::Failure;
use crate::location::{LOCATION, Location};

const VARIABLE: &[u8] = b"LD_PRELOAD=";
const FAILURE: i32 = 125;

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = construct;

unsafe extern "C" {
    static mut environ: *mut *mut c_char;
}

extern "C" fn construct() {
    // SAFETY: it writes only where we were preloaded. Then main has not begun, and the environment
    // is as much ours to change as it would be with setenv.
    if !unsafe { leave_environment(&LOCATION) } {
        return;
    }
    match crate::init(None).and_then(|()| Ok(crate::enter(0)?)) {
        Ok(()) => return,
        Err(Failure::Ours(error)) => {
            let _ = io::stderr().write_all(line(&error).as_bytes());
        }
        Err(Failure::Reported { .. }) => {}
    }
    // SAFETY: _exit has no preconditions. Unlike exit, it runs none of the program's code.
    unsafe { libc::_exit(FAILURE) }
}

/// A message may quote a path, which must forge no line and drive no terminal.
fn line(message: impl ToString) -> String {
    let show = |c: char| match c {
        '"' | '\'' | '\\' => c.to_string(),
        _ => c.escape_debug().to_string(),
    };
    format!(
        "vmpl: {}\n",
        String::from_iter(message.to_string().chars().map(show))
    )
}

/// Takes this library out of `LD_PRELOAD`, since children are confined already and could not enter
/// again. Returns whether it was there.
///
/// It edits the array itself: bash, for one, has a `setenv` of its own that is not ready yet.
///
/// # Safety
///
/// No other thread may use the environment meanwhile.
unsafe fn leave_environment(library: &Location) -> bool {
    let mut named = false;
    // SAFETY: `environ` is null, or a writable array of C strings that ends with a null pointer.
    // We stay within it, and the string that we put there is never freed.
    unsafe {
        let mut slot = environ;
        while !slot.is_null() && !slot.read().is_null() {
            let list = CStr::from_ptr(*slot).to_bytes().strip_prefix(VARIABLE);
            let Some(others) = list.and_then(|list| without(library, list)) else {
                slot = slot.add(1);
                continue;
            };
            named = true;
            if others.is_empty() {
                let mut later = slot;
                while !later.read().is_null() {
                    *later = *later.add(1);
                    later = later.add(1);
                }
            } else {
                *slot = CString::from_vec_unchecked([VARIABLE, &others].concat()).into_raw();
            }
        }
    }
    named
}

/// The other entries of `list`, if it names `library`.
fn without(library: &Location, list: &[u8]) -> Option<Vec<u8>> {
    let entries = list.split(|byte| b" :".contains(byte));
    let (ours, others): (Vec<_>, Vec<_>) = entries.filter(|e| !e.is_empty()).partition(|entry| {
        // The loader searches for a bare name and expands $LIB, but keeps the last component.
        let path = Path::new(OsStr::from_bytes(entry));
        path.file_name() == library.loaded.file_name()
            || entry.contains(&b'/')
                && library.real.is_some()
                && path.canonicalize().ok() == library.real
    });
    (!ours.is_empty()).then(|| others.join(&b':'))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_stays_one_line_of_text() {
        assert_eq!(line("\"é\u{1b}[2J\n"), "vmpl: \"é\\u{1b}[2J\\n\n");
    }

    #[test]
    fn only_this_library_leaves_the_list() {
        let library = Location {
            loaded: "/opt/lib/libvmpl.so".into(),
            real: None,
        };
        for (list, rest) in [
            ("libvmpl.so", Some("")),
            (" /opt/$LIB/libvmpl.so: ", Some("")),
            ("a.so libvmpl.so:/b/c.so ./libvmpl.so", Some("a.so:/b/c.so")),
            ("", None),
            ("xlibvmpl.so /libvmpl.so/a.so libvmpl.so.1", None),
        ] {
            let expected = rest.map(|rest| rest.as_bytes().to_vec());
            assert_eq!(without(&library, list.as_bytes()), expected, "{list}");
        }
    }
}
