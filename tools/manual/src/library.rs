//! Section 3: the C interface, from its header and its part of the manual.

use anyhow::{Context, Result};

use crate::{Page, RUNNING, roff};

const HEADER: &str = include_str!("../../../libvmpl/include/vmpl.h");

/// A declaration, and the paragraphs of the comment above it.
struct Item {
    declaration: &'static str,
    paragraphs: Vec<String>,
}

impl Item {
    fn all() -> impl Iterator<Item = Self> {
        HEADER.split("/*\n").filter_map(|rest| {
            let (comment, code) = rest.split_once(" */\n")?;
            let line = code.lines().next().filter(|line| line.contains(' '))?;
            let lines = comment.lines().map(|line| line.get(3..).unwrap_or(""));
            let comment = Vec::from_iter(lines).join("\n");
            (!line.starts_with("#if")).then(|| Self {
                declaration: line.trim_end_matches(" VMPL_MUST_CHECK;"),
                paragraphs: comment.split("\n\n").map(String::from).collect(),
            })
        })
    }

    fn function(&self) -> Option<&'static str> {
        self.declaration.split_once('(')?.0.rsplit(' ').next()
    }

    fn roff(&self) -> String {
        let mut text = format!(".SS\n{}\n", roff::escape(self.declaration));
        for paragraph in &self.paragraphs {
            if !paragraph.starts_with("-E") {
                text += &format!(".PP\n{}\n", roff::escape(paragraph));
                continue;
            }
            // Each error is followed by two spaces or more, and then by its cause.
            for (error, cause) in paragraph.lines().filter_map(|line| line.split_once("  ")) {
                if !error.is_empty() {
                    text += &format!(".TP\n\\fB{}\\fR\n", roff::escape(error));
                }
                text += &format!("{}\n", roff::escape(cause.trim()));
            }
        }
        text
    }
}

/// `libvmpl`, and a page that leads to it for each function.
pub fn pages() -> Result<Vec<Page>> {
    let functions = Vec::from_iter(Item::all().filter_map(|item| item.function()));
    let mut body = format!(
        ".SH NAME\nlibvmpl, {} \\- let a program confine itself\n\
         .SH SYNOPSIS\n.nf\n.B #include <vmpl.h>\n.PP\n",
        functions.join(", ")
    );
    for item in Item::all().filter(|item| item.function().is_some()) {
        body += &format!("\\fB{};\\fR\n", roff::escape(item.declaration));
    }
    let section = RUNNING.split("\n## ");
    let mut section = section.filter_map(|text| text.strip_prefix("The C interface\n"));
    body += ".fi\n.SH DESCRIPTION\n";
    body += &roff::from_markdown(section.next().context("running.md has no C interface")?);
    body += ".SH REFERENCE\n";
    body.extend(Item::all().map(|item| item.roff()));

    let aliases = functions.iter().map(|name| Page {
        path: format!("man3/{name}.3"),
        roff: ".so man3/libvmpl.3\n".into(),
    });
    Ok(aliases.chain([Page::new("libvmpl", 3, &body)]).collect())
}
