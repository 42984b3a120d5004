//! A user's directory, with vmpl installed in it beside two made-up images.

use std::fs;
use std::path::PathBuf;
use std::process::{Command, Output, Stdio};

use igvm_build::{Inputs, VmsaPlace};
use tempfile::TempDir;
use vmpl_abi::proxy::IMAGE_BASE;
use vmpl_bundle::{Head, Manifest, Sealed};
use zerocopy::IntoBytes;

use crate::guest::{ARK, certificate};

pub const SECRET: &[u8] = b"the owner's secret, with its newline\n";
/// More than a frame each.
pub const REQUEST: u32 = 100_000;
pub const REPLY: u32 = 70_000;

pub struct User {
    directory: TempDir,
    /// That of `app.bundle`, which has secrets and is sealed.
    pub manifest: Manifest,
}

pub struct Ran(pub Output);

impl Ran {
    pub fn out(&self) -> String {
        String::from_utf8_lossy(&self.0.stdout).into()
    }

    pub fn err(&self) -> String {
        String::from_utf8_lossy(&self.0.stderr).into()
    }

    #[track_caller]
    pub fn exits(self, status: i32) -> Self {
        assert_eq!(
            self.0.status.code(),
            Some(status),
            "{}{}",
            self.out(),
            self.err()
        );
        self
    }

    /// With one line, and no output.
    #[track_caller]
    pub fn fails(self, reason: &str) -> String {
        let ran = self.exits(125);
        let line = ran.err();
        assert!(line.contains(reason) && line.lines().count() == 1, "{line}");
        assert_eq!(ran.out(), "");
        line
    }
}

/// Text, read-only data and, if asked for, data: a page each.
fn elf(base: u64, segments: u64) -> Vec<u8> {
    let mut file = b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0\x02\0\x3e\0\x01\0\0\0".to_vec();
    file.extend([base, 64, 0, 56 << 48 | 64 << 32, segments].as_bytes());
    for (n, flags) in (0..segments).zip([5, 4, 6]) {
        let address = base + n * 0x1000;
        file.extend([flags << 32 | 1, 0, address, address, 8, 8, 0x1000].as_bytes());
    }
    file
}

fn image(is_for_enclaves: bool) -> Vec<u8> {
    let mut kernel = vec![0; 0x1000];
    kernel[0x202..0x208].copy_from_slice(b"HdrS\x0f\x02");
    kernel[0x230..0x23c].copy_from_slice([2u32 << 20, 0x1_0001, 2047].as_bytes());
    let proxy = elf(IMAGE_BASE, 2);
    let inputs = Inputs {
        monitor: &elf(svsm_monitor::layout::PROGRAM.start().0, 3),
        proxy: &proxy,
        enclave_kernel: if is_for_enclaves { &proxy } else { &[] },
        kernel: &kernel,
        initrd: &[],
        command_line: "",
        policy: "",
        vmsa: VmsaPlace::Top,
    };
    igvm_build::build(&inputs).unwrap()
}

pub fn digest(is_for_enclaves: bool) -> [u8; 48] {
    igvm_build::measure(&image(is_for_enclaves))
        .unwrap()
        .digest
        .0
}

pub fn identity(manifest: &Manifest) -> [u8; 32] {
    Head::parse(&manifest.encode().unwrap()).unwrap().identity.0
}

impl User {
    pub fn new() -> Self {
        let directory = TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let mut user = Self {
            directory,
            manifest: Manifest::default(),
        };
        fs::create_dir(user.path("bin")).unwrap();
        fs::hard_link(env!("CARGO_BIN_EXE_vmpl"), user.path("bin/vmpl")).unwrap();
        user.write("share/vmpl/vmpl.igvm", image(false));
        user.write("share/vmpl/enclave.igvm", image(true));
        user.write("ark.pem", pem::encode(&certificate(ARK)));
        user.write("secret", SECRET);
        user.write("stdin", SECRET);
        let owner = user.vmpl("enclave keygen -o owner.key").exits(0).out();
        user.manifest = Manifest {
            program: b"/bin/app".into(),
            owner: Some(hex::FromHex::from_hex(owner.trim()).unwrap()),
            secrets: vec!["token".into(), "db-key".into()],
            sealed: Some(Sealed {
                request: REQUEST,
                reply: REPLY,
                time: 1_000_000,
                quantum: None,
                clients: 1,
                memory: None,
            }),
            ..Manifest::default()
        };
        user.write("app.bundle", user.manifest.encode().unwrap());
        user
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    pub fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), bytes).unwrap();
    }

    /// Writes a variant of `app.bundle`.
    pub fn bundle(&self, name: &str, change: impl FnOnce(&mut Manifest)) -> Manifest {
        let mut manifest = self.manifest.clone();
        change(&mut manifest);
        self.write(name, manifest.encode().unwrap());
        manifest
    }

    pub fn by_identity(&self) -> String {
        format!("--identity {}", hex::encode(identity(&self.manifest)))
    }

    /// A shell splits the arguments, as it would those that a user pastes.
    pub fn vmpl(&self, arguments: &str) -> Ran {
        Ran(self.command(arguments).output().unwrap())
    }

    pub fn command(&self, arguments: &str) -> Command {
        // A test that runs in the background would pass on that SIGINT is ignored.
        let mut shell = Command::new("env");
        shell.args(["--default-signal=INT", "sh"]);
        shell.args(["-c", &format!("exec bin/vmpl {arguments}")]);
        shell
            .current_dir(&self.directory)
            .env("XDG_STATE_HOME", self.path("my state"));
        shell.stdin(Stdio::null());
        shell
    }
}
