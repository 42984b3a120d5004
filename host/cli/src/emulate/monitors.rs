//! Finds arguments for QEMU that would offer a gdb stub or a monitor to other users.

use std::ffi::OsString;

use anyhow::{Result, bail, ensure};

/// Options whose device is given control of QEMU.
const CONTROLS: [&str; 5] = ["gdb", "monitor", "qmp", "qmp-pretty", "qtest"];
const NETWORKS: [&str; 5] = ["tcp", "telnet", "tn3270", "udp", "websocket"];

pub fn check(arguments: &[OsString]) -> Result<()> {
    let words = Vec::from_iter(arguments.iter().map(|word| word.to_string_lossy()));
    let options = words.iter().enumerate().filter_map(|(index, word)| {
        let name = word.strip_prefix("--").or(word.strip_prefix('-'))?;
        Some((name, words.get(index + 1).map_or("", |value| value)))
    });
    let devices = options.clone().filter(|(name, _)| *name == "chardev");
    let public = devices.filter(|(_, it)| property(it, "port").is_some() || is_abstract(it));
    let public = Vec::from_iter(public.filter_map(|(_, it)| property(it, "id")));
    let is_public = |device: &str| match device.split_once(':') {
        Some(("chardev", id)) => public.contains(&id),
        Some((kind, _)) => NETWORKS.contains(&kind) || is_abstract(device),
        None => false,
    };

    for (name, value) in options {
        let offered = match (name, value.strip_prefix("mon:")) {
            ("s", _) => bail!("QEMU's -s would let anyone act as you; use --gdb 1234"),
            ("mon", _) => {
                let id = property(value, "chardev").or(value.split(',').next());
                id.is_some_and(|id| public.contains(&id))
            }
            // Any device can be shared with a monitor in this way.
            (_, Some(device)) => is_public(device),
            _ => CONTROLS.contains(&name) && is_public(value),
        };
        let instead = match name {
            "gdb" => "--gdb PORT",
            _ => "a Unix socket with a path",
        };
        ensure!(
            !offered,
            "QEMU's -{name} {value} would let other users act as you; use {instead}"
        );
    }
    Ok(())
}

/// The last one counts.
fn property<'a>(list: &'a str, key: &str) -> Option<&'a str> {
    let mut pairs = list.rsplit(',').filter_map(|pair| pair.split_once('='));
    Some(pairs.find(|(name, _)| *name == key)?.1)
}

/// Such a Unix socket has no file, and so no mode.
fn is_abstract(list: &str) -> bool {
    let mut properties = list.split(',');
    properties.any(|it| it.starts_with("abstract") && it != "abstract=off")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn passes(line: &str) -> bool {
        check(&Vec::from_iter(line.split(' ').map(OsString::from))).is_ok()
    }

    #[test]
    fn control_is_offered_on_no_port() {
        for line in [
            "-S -s",
            "--gdb tcp::1234",
            "-monitor telnet:127.0.0.1:4444,server=on",
            "-qmp unix:q,server=on,abstract=on",
            "-serial mon:tcp::4444,server=on",
            "-mon m,mode=control -chardev socket,id=m,host=localhost,port=4444",
            "-chardev socket,port=4444,id=m -mon mode=control,chardev=m",
            "-chardev socket,id=g,port=1234 -gdb chardev:g",
        ] {
            assert!(!passes(line), "{line}");
        }
    }

    #[test]
    fn files_and_the_guests_own_ports_are_left_alone() {
        for line in [
            "-S -drive file=s,format=raw",
            "-qmp unix:q,server=on",
            "-serial tcp::4444,server=on",
            "-chardev socket,id=s,port=4444 -serial chardev:s -chardev socket,id=m,path=m -mon m",
        ] {
            assert!(passes(line), "{line}");
        }
    }
}
