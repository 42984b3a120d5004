//! `--rootfs`: what an image says about its program, and how the options change that, as in Docker.

use std::ffi::OsString;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use vmpl_rootfs::Config;

use super::Options;

/// Lets `--entrypoint` and `--workdir` take the place of the image's.
pub fn adjust(image: Option<&mut Config>, options: &Options) -> Result<()> {
    let Some(image) = image else {
        ensure!(
            options.entrypoint.is_none() && options.workdir.is_none(),
            "--entrypoint and --workdir need a guest with --rootfs"
        );
        return Ok(());
    };
    if let Some(program) = &options.entrypoint {
        image.entry_point = Vec::from_iter((!program.is_empty()).then(|| program.clone()));
        // Those were arguments for another program.
        image.command.clear();
    }
    if let Some(directory) = &options.workdir {
        let path = std::path::absolute(directory).context("cannot use --workdir")?;
        let path = path.to_str().context("--workdir is not UTF-8")?;
        image.directory = Some(path.into());
    }
    Ok(())
}

pub fn command(image: &Config, asked: Vec<OsString>) -> Vec<OsString> {
    let usual = image.command.iter().filter(|_| asked.is_empty());
    let words = Vec::from_iter(image.entry_point.iter().chain(usual).map(Into::into));
    [words, asked].concat()
}

pub fn directory(image: &Config) -> Option<OsString> {
    let named = image.directory.as_ref().filter(|it| !it.is_empty());
    named.map(|it| Path::new("/").join(it).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_command_follows_the_entry_point() {
        let line = |entrypoint: Option<&str>, asked: &[&str]| {
            let mut image = Config {
                entry_point: vec!["entry".into()],
                command: vec!["usual".into()],
                ..Config::default()
            };
            let options = Options {
                entrypoint: entrypoint.map(Into::into),
                ..Options::default()
            };
            adjust(Some(&mut image), &options).unwrap();
            command(&image, asked.iter().map(Into::into).collect())
        };
        assert_eq!(line(None, &[]), ["entry", "usual"]);
        assert_eq!(line(None, &["mine"]), ["entry", "mine"]);
        assert_eq!(line(Some("other"), &[]), ["other"]);
        assert_eq!(line(Some(""), &["mine"]), ["mine"]);
    }
}
