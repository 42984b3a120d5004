//! `vmpl enclave keygen`.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};

use crate::user::User;

/// RFC 7748's example.
const PUBLIC: &str = "8520f0098930a754748b7ddcb43ef75a0dbf3a0d26381af4eba4a98eaa9b4e6a";
const SECRET: &str = "77076d0a7318a57d3c16c17251b26645df4c2f87ebc0992ab177fba51db92c2a";

#[test]
fn a_key_is_new_and_private_and_replaces_nothing() {
    let user = User::new();
    let public = hex::encode(user.manifest.owner.unwrap()) + "\n";
    assert_eq!(
        user.vmpl("enclave keygen --public owner.key")
            .exits(0)
            .out(),
        public
    );
    assert_ne!(
        user.vmpl("enclave keygen -o other.key").exits(0).out(),
        public
    );
    assert_eq!(
        user.path("owner.key").metadata().unwrap().mode() & 0o777,
        0o600
    );

    let before = fs::read(user.path("owner.key")).unwrap();
    symlink("elsewhere", user.path("link")).unwrap();
    for name in ["owner.key", "link"] {
        user.vmpl(&format!("enclave keygen -o {name}"))
            .fails("it exists");
    }
    assert_eq!(fs::read(user.path("owner.key")).unwrap(), before);
    assert!(!user.path("elsewhere").exists());
}

#[test]
fn a_key_file_survives_an_editor_but_not_damage() {
    let user = User::new();
    let text = format!("vmpl owner key 1\npublic {PUBLIC}\nsecret {SECRET}\n");
    let read = |bytes: &[u8]| {
        user.write("key", bytes);
        user.vmpl("enclave keygen --public key")
    };
    let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let wide = Vec::from_iter(windows.encode_utf16().flat_map(u16::to_le_bytes));
    for bytes in [
        text.as_bytes(),
        text.trim().as_bytes(),
        windows.as_bytes(),
        &wide,
    ] {
        assert_eq!(read(bytes).exits(0).out().trim(), PUBLIC);
    }
    for (text, reason) in [
        (text.replace("key 1", "key 2"), "only format 1"),
        (text.replace("7318", "7319"), "damaged"),
        (text.repeat(2), "damaged"),
        (PUBLIC.into(), "not the file that"),
    ] {
        assert!(!read(text.as_bytes()).fails(reason).contains(&SECRET[20..]));
    }
    user.vmpl("enclave keygen --public /dev/zero")
        .fails("too large");
}
