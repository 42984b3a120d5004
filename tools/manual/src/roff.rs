//! Turns the Markdown of `docs/` into roff.

use pulldown_cmark::{Event, HeadingLevel, Options, Parser, Tag, TagEnd};

/// Text that roff prints as it stands, and that can be pasted into a shell.
pub fn escape(text: &str) -> String {
    let mut escaped = String::new();
    for c in text.chars() {
        match c {
            '\\' => escaped += r"\e",
            '-' => escaped += r"\-",
            '\'' => escaped += r"\(aq",
            '"' => escaped += r"\(dq",
            '`' => escaped += r"\(ga",
            '^' => escaped += r"\(ha",
            '~' => escaped += r"\(ti",
            '.' if escaped.is_empty() || escaped.ends_with('\n') => escaped += r"\&.",
            _ => escaped.push(c),
        }
    }
    escaped
}

pub fn example(text: &str) -> String {
    format!(".PP\n.RS 4\n.EX\n{}\n.EE\n.RE\n", escape(text.trim_end()))
}

/// Links keep only their text.
pub fn from_markdown(markdown: &str) -> String {
    let mut page = Page::default();
    for event in Parser::new_ext(markdown, Options::ENABLE_TABLES) {
        match event {
            Event::Start(tag) => page.start(&tag),
            Event::End(tag) => page.end(tag),
            Event::Text(text) if page.in_example => page.text += &text,
            Event::Text(text) | Event::InlineHtml(text) => page.text += &escape(&text),
            Event::Code(code) => page.text += &format!(r"\fB\%{}\fP", escape(&code)),
            Event::SoftBreak | Event::HardBreak => page.text.push('\n'),
            _ => {}
        }
    }
    page.roff
}

#[derive(Default)]
struct Page {
    roff: String,
    /// Of the block or the cell that is open.
    text: String,
    in_example: bool,
    /// For each open list, the number of its next item if it has numbers.
    lists: Vec<Option<u64>>,
    columns: Vec<String>,
    cells: Vec<String>,
}

impl Page {
    /// Ends the text, and adds `lines` after it.
    fn add(&mut self, lines: &str) {
        if !self.text.is_empty() {
            self.roff += &std::mem::take(&mut self.text);
            self.roff.push('\n');
        }
        self.roff += lines;
    }

    fn start(&mut self, tag: &Tag) {
        match tag {
            Tag::Heading { level, .. } if *level <= HeadingLevel::H2 => self.add(".SH\n"),
            Tag::Heading { .. } => self.add(".SS\n"),
            Tag::Paragraph if self.lists.is_empty() => self.add(".PP\n"),
            Tag::CodeBlock(_) => {
                self.add("");
                self.in_example = true;
            }
            Tag::List(first) => self.lists.push(*first),
            Tag::Item => {
                let mut mark = r"\(bu".to_owned();
                if let Some(Some(number)) = self.lists.last_mut() {
                    mark = format!("{number}.");
                    *number += 1;
                }
                self.add(&format!(".IP {mark} 3\n"));
            }
            Tag::Strong | Tag::Emphasis => self.text += r"\fI",
            _ => {}
        }
    }

    fn end(&mut self, tag: TagEnd) {
        match tag {
            TagEnd::Heading(_) | TagEnd::Paragraph | TagEnd::Item => self.add(""),
            TagEnd::CodeBlock => {
                self.roff += &example(&std::mem::take(&mut self.text));
                self.in_example = false;
            }
            TagEnd::List(_) => drop(self.lists.pop()),
            TagEnd::Strong | TagEnd::Emphasis => self.text += r"\fR",
            TagEnd::TableCell => self.cells.push(std::mem::take(&mut self.text)),
            TagEnd::TableHead => {
                self.columns = std::mem::take(&mut self.cells);
                self.roff += &format!(".PP\n\\fI{}\\fR\n", self.columns.join(" / "));
            }
            TagEnd::TableRow => self.row(),
            _ => {}
        }
    }

    /// The tables are too wide for a terminal, so a row becomes a paragraph under its first cell.
    fn row(&mut self) {
        let cells = std::mem::take(&mut self.cells);
        self.roff += &match cells[0].as_str() {
            "" => ".IP\n".into(),
            first => format!(".TP\n{first}\n"),
        };
        let rest = self.columns.iter().zip(&cells).skip(1);
        for (column, cell) in rest.filter(|(_, cell)| !cell.is_empty()) {
            if cells.len() > 2 {
                self.roff += &format!("\\fI{column}:\\fR ");
            }
            self.roff += &format!("{cell}\n.br\n");
        }
    }
}
