//! Reading bundles that anyone may have made.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use vmpl_bundle::{CHUNK, HASHES_PER_PAGE, Manifest};
use vmpl_pack::{Review, read_head};

use super::Project;

const VERSION_1: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/version-1");

fn described(path: &Path) -> Value {
    serde_json::from_str(&Review::of(path).unwrap().to_json()).unwrap()
}

#[test]
fn a_bundle_of_version_1_keeps_its_identity_and_its_meaning() {
    let old = Path::new(VERSION_1).join("tiny.bundle");
    let expected = fs::read(old.with_extension("json")).unwrap();
    assert_eq!(
        described(&old),
        serde_json::from_slice::<Value>(&expected).unwrap()
    );

    // The program is a bare ELF header, which needs nothing of this machine.
    let project = Project::new(&format!(
        "cp {VERSION_1}/app.toml {VERSION_1}/tiny .; chmod +x tiny"
    ));
    project.build_as_it_is().unwrap();
    assert!(fs::read(project.bundle()).unwrap() == fs::read(old).unwrap());
}

#[test]
fn any_damage_is_found() {
    let size = CHUNK * HASHES_PER_PAGE + 1;
    let project = Project::new(&format!(
        "seq {size} | head -c {size} >big; sha256sum big >sum"
    ));
    project
        .build("trusted = ['big']\ninline.empty = ''")
        .unwrap();
    let sum = fs::read_to_string(project.path.join("sum")).unwrap();
    let file = json!({
        "path": "/app/big", "kind": "file", "mode": "0644", "modified": 0, "size": size,
        "sha256": sum[..64],
    });
    assert_eq!(described(&project.bundle())["files"][1], file);

    let (good, head) = (
        fs::read(project.bundle()).unwrap(),
        read_head(&project.bundle()).unwrap(),
    );
    let flipped = |at: u64| {
        let mut bytes = good.clone();
        bytes[at as usize] ^= 2;
        bytes
    };
    for (bytes, reason) in [
        (Vec::new(), "not a bundle"),
        (flipped(8), "it has format 3"),
        (good[..100].into(), "cut short"),
        (good[..good.len() - 1].into(), "cut short"),
        ([&good[..], b"\n"].concat(), "should have"),
        (flipped(head.len - 1), "table of hashes"),
        (flipped(head.len), "table of hashes"),
        (
            flipped(head.contents_start() + size - 1),
            "/app/big is damaged",
        ),
        (flipped(head.total_len() - 1), "is damaged"),
    ] {
        project.write("app.bundle", bytes);
        let error = format!("{:#}", Review::of(&project.bundle()).err().unwrap());
        assert!(error.contains(reason), "{error}");
    }
}

#[test]
fn a_hostile_manifest_misleads_no_reviewer() {
    let project = Project::new("");
    let honest = Manifest {
        files: Vec::new(),
        table: Vec::new(),
        ..project.packed("[net]")
    };
    let review = |change: fn(&mut Manifest)| {
        let mut manifest = honest.clone();
        change(&mut manifest);
        project.write("app.bundle", manifest.encode().unwrap());
        Review::of(&project.bundle()).unwrap()
    };
    let commented = review(|it| it.policy += "# trust me");
    assert!(commented.has_true_policy() && commented.warnings().is_empty());
    assert!(!commented.to_string().contains("trust me"));

    let lying = review(|it| it.rules.connect = None);
    assert!(!lying.has_true_policy());
    let text = lying.to_string();
    assert!(
        text.contains("connect    any port") && !text.contains("[net]"),
        "{text}"
    );
    assert!(!review(|it| it.rules.filter.clear()).has_true_policy());

    let odd = review(|it| {
        it.arguments = vec!["\u{1b}[2J\n\u{9b}\u{202e}\u{200b}".into(), b"\xff".into()];
        it.pass_env = vec!["LD_PRELOAD".into()];
    });
    assert!(odd.warnings()[0].contains("LD_PRELOAD"));
    assert!(odd.to_string().is_ascii());
    for text in [odd.to_string(), odd.to_json()] {
        assert!(!text.contains(['\u{1b}', '\u{9b}', '\u{202e}']));
    }
    assert_eq!(described(&project.bundle())["command"][1], json!([255]));
}
