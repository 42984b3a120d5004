//! Minijail's policy files.
//!
//! Minijail has two parsers. libminijail's, which minijail0(5) describes, takes a line for each call.
//! Its policy compiler, which crosvm uses, takes more, and tries a call's lines in their order.

mod include;
mod syntax;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use vmpl_filter::Action;
use vmpl_policy::{Call, Source, quote};

use crate::draft::Draft;
use crate::{Error, Import};
use include::{Line, Lines};
use syntax::Filter;

/// `read` reads a file for `@include`, and gives `None` if there is none at the path.
pub fn minijail(
    source: &Source,
    read: impl Fn(&Path) -> Result<Option<Source>, String>,
) -> Result<Import, Error> {
    let Lines { lines, moved, .. } = Lines::of(source, &read)?;
    let denylist = lines.iter().any(|line| line.text == "@denylist");
    let default = match denylist {
        true => Action::Allow,
        false => Action::Kill,
    };
    let mut reader = Reader {
        draft: Draft::new(default),
        denylist,
        for_compiler: lines.iter().find(|line| is_for_compiler(line)),
        calls: BTreeMap::new(),
    };
    for line in &lines {
        let read = reader.line(line);
        read.map_err(|why| Error::at(&line.place, why))?;
    }
    if reader.calls.is_empty() {
        return Err(Error::at(
            &source.name,
            "it has no line like `read: 1` for a call of x86-64",
        ));
    }
    let mut draft = reader.into_draft();
    draft.note_list("missing at their paths, and read from elsewhere", moved);
    draft.finish(source)
}

/// Whether it has syntax that libminijail lacks.
fn is_for_compiler(line: &Line) -> bool {
    line.text.contains(['{', '[']) || line.text.starts_with("@default")
}

struct Reader<'a> {
    draft: Draft,
    denylist: bool,
    for_compiler: Option<&'a Line>,
    calls: BTreeMap<Call, Earlier<'a>>,
}

/// What a call's lines have said so far.
#[derive(Default)]
struct Earlier<'a> {
    /// What it gets when no test holds, once a filter has said so.
    otherwise: Option<Action>,
    /// The line that was read as libminijail does, where the compiler would do the opposite.
    /// It comes with its text without blanks, since a policy may repeat it.
    as_libminijail: Option<(&'a Line, String)>,
    tests: usize,
    /// The first line that would have changed a verdict, had `otherwise` not come before it.
    unreached: Option<&'a Line>,
}

impl<'a> Reader<'a> {
    fn line(&mut self, line: &'a Line) -> Result<(), String> {
        let text = &*line.text;
        let (word, rest) = text.split_once(char::is_whitespace).unwrap_or((text, ""));
        match word {
            // It only orders the compiled filter.
            "@frequency" => {}
            "@denylist" if rest.is_empty() => {}
            "@include" => return Err("`@include` needs a path".to_owned()),
            "@default" if self.denylist || syntax::action(rest)? != Action::Kill => {
                return Err("`@default` takes only a kill, and not beside `@denylist`".to_owned());
            }
            "@default" => {}
            _ if word.starts_with('@') => {
                return Err(format!("{} cannot be imported", quote(text)));
            }
            _ => self.statement(line)?,
        }
        Ok(())
    }

    fn statement(&mut self, line: &'a Line) -> Result<(), String> {
        let parts = line.text.split_once(':');
        let (names, filters) = parts.ok_or("expected a line like `read: 1`")?;
        let mut calls = BTreeSet::new();
        for name in syntax::names(names)? {
            calls.extend(self.draft.call(name)?);
        }
        // Another machine's call may have that machine's constants.
        if calls.is_empty() {
            return Ok(());
        }
        for filter in syntax::filters(filters)? {
            for &call in &calls {
                self.filter(call, &filter, line)?;
            }
        }
        Ok(())
    }

    fn filter(&mut self, call: Call, filter: &Filter, line: &'a Line) -> Result<(), String> {
        let earlier = self.calls.entry(call).or_default();
        let bare = || line.text.replace(char::is_whitespace, "");
        if let Some((first, text)) = &earlier.as_libminijail {
            return match *text == bare() {
                true => Ok(()),
                false => Err(ambiguous(first, line)),
            };
        }
        let as_libminijail = filter.two_readings && !self.denylist;
        if let Some(otherwise) = earlier.otherwise {
            if otherwise != filter.action || as_libminijail {
                earlier.unreached.get_or_insert(line);
            }
            return Ok(());
        }
        if as_libminijail && let Some(other) = self.for_compiler {
            return Err(ambiguous(line, other));
        }
        let if_it_holds = match as_libminijail {
            true => Action::Allow,
            false => filter.action,
        };
        for all in &filter.test {
            let cases = self.draft.translate(call, all, if_it_holds)?;
            self.draft.cases.entry(call).or_default().extend(cases);
        }
        earlier.tests += 1;
        if filter.test.is_empty() || as_libminijail {
            self.draft.add(call, Vec::new(), filter.action);
            earlier.otherwise = Some(filter.action);
            earlier.as_libminijail = as_libminijail.then(|| (line, bare()));
        }
        Ok(())
    }

    fn into_draft(self) -> Draft {
        let (mut draft, calls) = (self.draft, self.calls);
        let those = |is: fn(&Earlier) -> bool| calls.iter().filter(move |c| is(c.1)).map(|c| c.0);
        draft.note_list(
            "several filters are tried in order, as by Minijail's compiler",
            those(|earlier| earlier.tests > 1),
        );
        draft.note_list(
            "`TEST; return` allows what passes the test, as in minijail0(5), where Minijail's \
             compiler refuses it",
            those(|earlier| earlier.as_libminijail.is_some()),
        );
        let unreached = calls
            .iter()
            .filter_map(|(call, earlier)| Some(format!("{call} at {}", earlier.unreached?.place)));
        draft.note_list(
            "left out, as an earlier filter decides the call whatever its arguments",
            unreached,
        );
        draft
    }
}

/// `line` is `TEST; return…`, and `other` makes sense only to the compiler.
fn ambiguous(line: &Line, other: &Line) -> String {
    format!(
        "`TEST; return ERRNO` at {} allows what passes the test in minijail0(5), and refuses it in \
         Minijail's compiler, which {} needs; write `{{ TEST, return ERRNO }}` to allow it, or \
         `{{ TEST; return ERRNO }}` to refuse it",
        line.place, other.place
    )
}
