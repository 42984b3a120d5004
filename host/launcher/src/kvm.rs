//! What `--kvm` needs of the host.

use std::fs::{self, File};
use std::io;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Result, ensure};

/// The QEMU that `--kvm` looks for on the `PATH`.
pub const QEMU: &str = "qemu-system-x86_64";

/// Fails with all that is missing.
pub fn check(qemu: &Path) -> Result<()> {
    let missing = missing(qemu);
    ensure!(
        missing.is_empty(),
        "this host cannot launch an SEV-SNP guest with VMPLs: {}",
        missing.join("; ")
    );
    Ok(())
}

/// Whether KVM has planes is left for QEMU to find: that capability has no settled number.
pub fn missing(qemu: &Path) -> Vec<String> {
    let mut missing = missing_in_linux(Path::new("/"));
    missing.extend(missing_in_qemu(qemu));
    missing
}

fn unusable(error: &io::Error) -> String {
    match error.kind() {
        io::ErrorKind::NotFound => "is missing".into(),
        other => format!("cannot be used: {other}"),
    }
}

fn missing_in_linux(root: &Path) -> Vec<String> {
    let device = |name| {
        let opened = File::options().read(true).write(true).open(root.join(name));
        Some(format!("/{name} {}", unusable(&opened.err()?)))
    };
    let switch = fs::read_to_string(root.join("sys/module/kvm_amd/parameters/sev_snp"));
    let snp = match switch.as_deref().map(str::trim) {
        Ok("Y" | "1") => None,
        Ok(_) => Some("SEV-SNP is off in kvm_amd (see the firmware's settings and dmesg)".into()),
        Err(_) => Some("no kvm_amd with SEV-SNP is loaded".into()),
    };
    Vec::from_iter(
        [device("dev/kvm"), snp, device("dev/sev")]
            .into_iter()
            .flatten(),
    )
}

fn missing_in_qemu(qemu: &Path) -> Option<String> {
    // The QEMU with planes lists `device-plane` under `-h` only. A later one may list it like the rest.
    let questions = [&["-object", "help"][..], &["-machine", "q35,help"], &["-h"]];
    let mut answers = Vec::new();
    for question in questions {
        match Command::new(qemu)
            .args(question)
            .stdin(Stdio::null())
            .output()
        {
            Ok(output) => answers.push(String::from_utf8_lossy(&output.stdout).into_owned()),
            Err(error) => {
                let (qemu, why) = (qemu.display(), unusable(&error));
                return Some(format!("{qemu} {why} (--qemu names another)"));
            }
        }
    }
    let (objects, options) = answers.split_at(1);
    let wanted = [
        ("sev-snp-guest", objects),
        ("igvm-cfg", objects),
        ("device-plane", options),
    ];
    let lacking = wanted.into_iter().filter_map(|(name, answers)| {
        let ends_word = |c: char| !c.is_alphanumeric() && c != '-';
        let mut words = answers.iter().flat_map(|answer| answer.split(ends_word));
        words.all(|word| word != name).then_some(name)
    });
    let lacking = Vec::from_iter(lacking).join(", ");
    (!lacking.is_empty()).then(|| format!("{} lacks {lacking}", qemu.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_part_of_linux_is_named_until_it_is_there() {
        let root = tempfile::tempdir().unwrap();
        let switch = "sys/module/kvm_amd/parameters/sev_snp";
        for (complaint, path, contents) in [
            ("/dev/kvm is missing", "dev/kvm", ""),
            ("no kvm_amd", switch, "N\n"),
            ("SEV-SNP is off", switch, "Y\n"),
            ("/dev/sev is missing", "dev/sev", ""),
        ] {
            assert!(missing_in_linux(root.path())[0].starts_with(complaint));
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, contents).unwrap();
        }
        assert!(missing_in_linux(root.path()).is_empty());
    }
}
