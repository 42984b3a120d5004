//! The input as an OCI profile, a systemd unit and a Minijail policy.

#![no_main]

use std::fs;

use vmpl_policy::Source;

libfuzzer_sys::fuzz_target!(init: vmpl_fuzz::sow("import", seeds()), |data: &[u8]| {
    let Ok(source) = Source::decode(data.to_vec(), "fuzz".to_owned()) else {
        return;
    };
    for import in [
        vmpl_import::oci(&source, &["SYS_ADMIN".to_owned()]),
        vmpl_import::systemd(&source),
        vmpl_import::minijail(&source, |_| Ok(Some(source.clone()))),
    ] {
        let messages = import.map_or_else(|error| vec![error.to_string()], |import| import.notes);
        for message in messages {
            assert!(!message.contains(char::is_control), "{message:?}");
            // An importer refuses what it cannot express before it writes a policy that is invalid.
            let invalid = message.starts_with("fuzz: cannot be expressed");
            assert!(!invalid || message.contains("the limit"), "{message}");
        }
    }
});

/// Docker's profile, and the examples in the manual.
fn seeds() -> Vec<Vec<u8>> {
    let root = vmpl_fuzz::repository();
    let docker = fs::read(root.join("host/import/tests/data/docker.json")).unwrap();
    let manual = fs::read_to_string(root.join("docs/import.md")).unwrap();
    let blocks = manual.split("```").skip(1).step_by(2);
    let examples = blocks.filter_map(|block| Some(block.split_once('\n')?.1.into()));
    examples.chain([docker]).collect()
}
