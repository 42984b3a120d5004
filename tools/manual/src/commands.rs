//! Section 1: a page for each command, from its definition.

use anyhow::{Context, Result};
use clap::Command;
use clap_mangen::Man;
use vmpl_command::{Program, examples};

use crate::{Page, RUNNING, roff};

pub fn pages() -> Result<Vec<Page>> {
    let mut vmpl = vmpl_cli::Command::definition().disable_help_subcommand(true);
    // This gives each subcommand its full name.
    vmpl.build();
    let (mut pages, mut commands) = (Vec::new(), vec![&vmpl]);
    while let Some(command) = commands.pop() {
        pages.push(page(command)?);
        commands.extend(command.get_subcommands().filter(|sub| !sub.is_hide_set()));
    }
    Ok(pages)
}

fn page(command: &Command) -> Result<Page> {
    let path = command.get_bin_name().unwrap_or(command.get_name());
    let usage = command.clone().render_usage().to_string();
    let usage = usage.trim_start_matches("Usage: ").to_owned();
    let man = Man::new(command.clone().override_usage(usage));
    let mut roff = Vec::new();
    man.render_name_section(&mut roff)?;
    man.render_synopsis_section(&mut roff)?;
    man.render_description_section(&mut roff)?;
    if command.has_subcommands() {
        man.render_subcommands_section(&mut roff)?;
    }
    man.render_options_section(&mut roff)?;

    let mut body = String::from_utf8(roff)?;
    if ["vmpl", "vmpl run"].contains(&path) {
        let mut blocks = RUNNING.split("\n\n");
        let table = blocks.find(|block| block.starts_with("| Exit status "));
        body += ".SH EXIT STATUS\n";
        body += &roff::from_markdown(table.context("running.md lists no exit status")?);
    }
    body += ".SH EXAMPLES\n";
    for (purpose, line) in examples::of(command, path) {
        body += &format!(".PP\n{}:\n{}", roff::escape(purpose), roff::example(line));
    }
    Ok(Page::new(&path.replace(' ', "-"), 1, &body))
}
