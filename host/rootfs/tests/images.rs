//! Images as their tools write them, and as an attacker would.

use std::fs;
use std::io::Write;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tar::EntryType;
use tempfile::TempDir;
use vmpl_rootfs::{Config, Rootfs};

/// Each line is `NAME/`, `NAME=CONTENTS`, `NAME->TARGET`, or `NAME=>TARGET` for a hard link, and may
/// begin with a mode. The names go in unchecked.
fn layer(lines: &[&str]) -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    for line in lines {
        let (mode, line) = line.split_once(' ').unwrap_or(("755", line));
        let kinds = [
            ("->", EntryType::Symlink),
            ("=>", EntryType::Link),
            ("=", EntryType::Regular),
            ("%", EntryType::Char),
        ];
        let split = kinds
            .iter()
            .find_map(|(mark, kind)| Some((line.split_once(mark)?, *kind)));
        let ((name, rest), kind) = split.unwrap_or(((line, ""), EntryType::Directory));
        let (target, contents) = if kind.is_file() {
            ("", rest)
        } else {
            (rest, "")
        };
        let mut header = tar::Header::new_gnu();
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        header.set_link_name_literal(target).unwrap();
        header.set_entry_type(kind);
        header.set_mode(u32::from_str_radix(mode, 8).unwrap());
        header.set_size(contents.len() as u64);
        header.set_cksum();
        archive.append(&header, contents.as_bytes()).unwrap();
    }
    archive.into_inner().unwrap()
}

fn digest(bytes: &[u8]) -> String {
    format!("sha256:{}", hex::encode(Sha256::digest(bytes)))
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

/// In several frames, with one to skip between them.
fn zstd(bytes: &[u8]) -> Vec<u8> {
    let frame =
        |it| ruzstd::encoding::compress_to_vec(it, ruzstd::encoding::CompressionLevel::Fastest);
    Vec::from_iter(bytes.chunks(700).map(frame)).join(&[0x50, 0x2a, 0x4d, 0x18, 1, 0, 0, 0, 9][..])
}

fn configuration(layers: &[Vec<u8>]) -> Value {
    json!({
        "os": "linux", "architecture": "amd64",
        "config": {"Entrypoint": ["/bin/app"], "Cmd": null, "Env": ["A=b=c"], "WorkingDir": "/srv"},
        "rootfs": {"type": "layers", "diff_ids": Vec::from_iter(layers.iter().map(|it| digest(it)))},
    })
}

struct Place(TempDir);

impl Place {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn at(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn blob(&self, bytes: &[u8]) -> Value {
        fs::create_dir_all(self.at("layout/blobs/sha256")).unwrap();
        fs::write(
            self.at("layout/blobs")
                .join(digest(bytes).replace(':', "/")),
            bytes,
        )
        .unwrap();
        json!({"digest": digest(bytes), "size": bytes.len()})
    }

    /// With an index between, which also has an image for another processor.
    fn layout(&self, config: &Value, blobs: &[Vec<u8>]) -> PathBuf {
        let json = |value: &Value| self.blob(value.to_string().as_bytes());
        let layers = Vec::from_iter(blobs.iter().map(|it| self.blob(it)));
        let other =
            json!({"digest": digest(b""), "platform": {"os": "linux", "architecture": "arm64"}});
        let inner = json(
            &json!({"manifests": [other, json(&json!({"config": json(config), "layers": layers}))]}),
        );
        fs::write(
            self.at("layout/index.json"),
            json!({"manifests": [inner, inner]}).to_string(),
        )
        .unwrap();
        fs::write(
            self.at("layout/oci-layout"),
            r#"{"imageLayoutVersion":"1.0.0"}"#,
        )
        .unwrap();
        self.at("layout")
    }

    fn file(&self, bytes: &[u8]) -> PathBuf {
        fs::write(self.at("image.tar"), bytes).unwrap();
        self.at("image.tar")
    }

    fn open(&self, source: &Path) -> Result<Rootfs, String> {
        vmpl_rootfs::open(source, &self.at("cache")).map_err(|error| format!("{error:#}"))
    }

    fn unpack(&self, layers: &[Vec<u8>]) -> Result<Rootfs, String> {
        self.open(&self.layout(&configuration(layers), layers))
    }
}

/// As `docker save` wrote it before version 25.
fn saved(layers: &[Vec<u8>]) -> Vec<u8> {
    let names = Vec::from_iter((0..layers.len()).map(|n| format!("{n}/layer.tar")));
    let manifest = json!([{"Config": "c.json", "RepoTags": ["a:1"], "Layers": names}]);
    let texts = [
        ("c.json", configuration(layers)),
        ("manifest.json", manifest),
    ];
    let texts = texts.map(|(name, it)| (name.to_owned(), it.to_string().into_bytes()));
    let mut archive = tar::Builder::new(Vec::new());
    for (name, bytes) in names.iter().cloned().zip(layers.to_vec()).chain(texts) {
        let mut header = tar::Header::new_gnu();
        header.set_size(bytes.len() as u64);
        archive.append_data(&mut header, name, &bytes[..]).unwrap();
    }
    archive.into_inner().unwrap()
}

fn listing(top: &Path) -> String {
    let script = "find . -mindepth 1 -printf '%P:%y\\n' | LC_ALL=C sort | xargs";
    let output = std::process::Command::new("sh")
        .args(["-c", script])
        .current_dir(top)
        .output();
    String::from_utf8(output.unwrap().stdout)
        .unwrap()
        .trim()
        .into()
}

#[test]
fn every_form_of_an_image_gives_the_same_tree_and_settings() {
    let layers = [
        layer(&[
            "./",
            "a/",
            "a/old=1",
            "a/sub/old=1",
            "gone/",
            "gone/x=1",
            "file=1",
            "dir/",
            "dir/x=1",
            "l->/a",
        ]),
        layer(&[
            "a/sub/new=2",
            "a/.wh..wh..opq=",
            ".wh.gone=",
            "file/",
            "dir=2",
            "twin=>dir",
            "l2=>/l",
            "null%",
        ]),
    ];
    let config = configuration(&layers);
    let forms: [&dyn Fn(&Place) -> PathBuf; 6] = [
        &|it| it.layout(&config, &layers),
        &|it| it.layout(&config, &[gzip(&layers[0]), zstd(&layers[1])]),
        &|it| it.file(&saved(&layers)),
        &|it| it.file(&gzip(&saved(&layers))),
        &|it| it.file(&zstd(&saved(&layers))),
        &|it| {
            let mut archive = tar::Builder::new(Vec::new());
            archive
                .append_dir_all(".", it.layout(&config, &layers))
                .unwrap();
            it.file(&archive.into_inner().unwrap())
        },
    ];
    for form in forms {
        let place = Place::new();
        let source = form(&place);
        let found = place.open(&source).unwrap();
        assert_eq!(
            listing(&found.directory),
            "a/sub/new:f a/sub:d a:d dir:f file:d l2:l l:l twin:f"
        );
        let expected = Config {
            entry_point: vec!["/bin/app".into()],
            command: Vec::new(),
            environment: vec![("A".into(), "b=c".into())],
            directory: Some("/srv".into()),
        };
        assert_eq!(found.config, expected);
        // The second time nothing is unpacked.
        fs::write(found.directory.join("mark"), "").unwrap();
        let again = place.open(&source).unwrap();
        assert!(again.directory.join("mark").exists() && again.config == expected);
    }
}

#[test]
fn a_directory_is_used_as_it_is() {
    let place = Place::new();
    let found = place.open(place.0.path()).unwrap();
    assert_eq!(found.directory, place.0.path().canonicalize().unwrap());
    assert!(!place.at("cache").exists());
}

#[test]
fn the_owner_can_read_all_and_nothing_is_set_id() {
    let place = Place::new();
    let top = place
        .unpack(&[layer(&["000 d/", "000 d/shadow=1", "6755 su=1"])])
        .unwrap()
        .directory;
    let modes =
        ["d", "d/shadow", "su", ".."].map(|it| top.join(it).metadata().unwrap().mode() & 0o7777);
    assert_eq!(modes, [0o700, 0o400, 0o755, 0o700]);
}

#[test]
fn no_layer_reaches_outside_the_tree() {
    let place = Place::new();
    let (outside, secret) = (place.at("out"), place.at("out/secret"));
    fs::create_dir(&outside).unwrap();
    fs::write(&secret, "kept").unwrap();
    fs::set_permissions(&secret, fs::Permissions::from_mode(0o200)).unwrap();
    for link in [
        format!("l->{}", outside.display()),
        "l->../../../out".into(),
    ] {
        let (hard, over) = (format!("h=>{}", secret.display()), format!("{link}/secret"));
        for (lines, is_refused) in [
            (&[&link, "l/secret=x"][..], true),
            (&[&link, "l/new/file=x"], true),
            (&[&link, "l/.wh.secret="], true),
            (&[&link, "l/.wh..wh..opq="], false),
            (&[&link, "h=>l/secret", "h=x"], true),
            (&[&link, "777 l/"], false),
            (&[&over, "l=x"], false),
            (&[&hard], true),
            (&["../../../out/secret=x"], true),
            (&[".wh...="], true),
        ] {
            let result = place.unpack(&Vec::from_iter(lines.iter().map(|it| layer(&[it]))));
            assert_eq!(result.is_err(), is_refused, "{lines:?}: {result:?}");
            let now = secret.metadata().unwrap();
            assert_eq!(
                (now.len(), now.mode() & 0o777, now.nlink()),
                (4, 0o200, 1),
                "{lines:?}"
            );
            assert_eq!(listing(&outside), "secret:f", "{lines:?}");
        }
    }
    assert!(!listing(&place.at("cache")).contains("partial"));
}

#[test]
fn an_image_cannot_take_anothers_place_in_the_cache() {
    let (place, honest) = (Place::new(), [layer(&["sh=good"])]);
    let forged = place.layout(&configuration(&honest), &[layer(&["sh=evil"])]);
    assert!(
        place
            .open(&forged)
            .unwrap_err()
            .contains("layer 1: it does not have the digest")
    );
    let top = place.unpack(&honest).unwrap().directory;
    assert_eq!(fs::read(top.join("sh")).unwrap(), b"good");
}

#[test]
fn what_is_no_usable_image_is_refused_with_its_cause() {
    let (place, layers) = (Place::new(), [layer(&["a=1"])]);
    let refused = |source: PathBuf, cause: &str| {
        let message = place.open(&source).unwrap_err();
        assert!(message.contains(cause), "{cause}: {message}");
    };
    refused(place.at("missing"), "No such file");
    refused(place.file(b""), "no archive of `docker save`");
    refused(place.file(&[b'x'; 2000]), "no archive of `docker save`");
    refused(
        place.file(&gzip(&layers[0])),
        "unpack that and name the directory",
    );
    refused(place.file(&saved(&layers)[..4700]), "cut short");
    let mut arm = configuration(&layers);
    arm["architecture"] = json!("arm64");
    refused(place.layout(&arm, &layers), "linux/arm64");
    let two = r#"manifest.json=[{"Config":"a","Layers":[]},{"Config":"b","Layers":[]}]"#;
    refused(place.file(&layer(&[two])), "2 images");
}

#[test]
fn a_name_of_any_length_is_refused_before_it_is_taken_in() {
    for (length, cause) in [
        (5000, "a name of 5001 bytes"),
        (2 << 20, "1 MiB of headers"),
    ] {
        let (mut archive, mut header) = (tar::Builder::new(Vec::new()), tar::Header::new_gnu());
        header.set_size(0);
        archive
            .append_data(&mut header, "a/".repeat(length / 2) + "a", &[][..])
            .unwrap();
        let message = Place::new()
            .unpack(&[archive.into_inner().unwrap()])
            .unwrap_err();
        assert!(message.contains(cause), "{message}");
    }
}
