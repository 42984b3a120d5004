//! Adds strings to a TOML list, and keeps each comment with its entry.

use toml_edit::{Array, RawString, Value};
use vmpl_policy::Escaped;

const INDENT: &str = "    ";

/// An entry as it is written, or with no `value` the opening bracket.
#[derive(Default)]
struct Row {
    above: Vec<String>,
    value: Option<Value>,
    beside: Option<String>,
}

impl Row {
    fn text(&self) -> Option<&str> {
        self.value.as_ref()?.as_str()
    }
}

/// What entries are sorted by.
fn key(text: &str) -> &str {
    text.trim_start_matches('?')
}

/// Leaves one entry on each line, and a sorted list sorted. `new` has each text with its comment.
pub fn extend(list: &mut Array, new: &[(String, Option<&str>)]) {
    if new.is_empty() {
        return;
    }
    let (mut rows, last_comments) = rows(list);
    for (text, comment) in new {
        let value = format!("\"{}\"", Escaped(text)).parse();
        let row = Row {
            above: Vec::new(),
            value: Some(value.expect("it is escaped")),
            beside: comment.map(|comment| format!("# {comment}")),
        };
        let is_later = |row: &Row| row.text().is_some_and(|old| key(old) > key(text));
        let place = rows.iter().position(is_later);
        rows.insert(place.unwrap_or(rows.len()), row);
    }
    list.clear();
    // What follows an entry's comma belongs to the next entry.
    let mut after_comma = None;
    let gap = |beside: Option<String>, above: Vec<String>| {
        let above = above.iter().map(|line| format!("{INDENT}{line}\n"));
        let beside = beside.map(|comment| format!(" {comment}"));
        format!(
            "{}\n{}",
            beside.unwrap_or_default(),
            String::from_iter(above)
        )
    };
    for row in rows {
        let before = std::mem::replace(&mut after_comma, row.beside);
        if let Some(value) = row.value {
            list.push_formatted(value.decorated(gap(before, row.above) + INDENT, ""));
        }
    }
    list.set_trailing_comma(true);
    list.set_trailing(gap(after_comma, last_comments));
}

/// And the comments below the last entry.
fn rows(list: &Array) -> (Vec<Row>, Vec<String>) {
    let mut rows = vec![Row::default()];
    let mut above = Vec::new();
    let take = |rows: &mut Vec<Row>, above: &mut Vec<String>, gap: Option<&RawString>| {
        let lines = gap.and_then(RawString::as_str).unwrap_or_default().lines();
        for (index, line) in lines.map(str::trim).enumerate() {
            match rows.last_mut() {
                _ if line.is_empty() => {}
                Some(row) if index == 0 && row.beside.is_none() => row.beside = Some(line.into()),
                _ => above.push(line.into()),
            }
        }
    };
    for value in list {
        take(&mut rows, &mut above, value.decor().prefix());
        rows.push(Row {
            above: std::mem::take(&mut above),
            value: Some(value.clone()),
            beside: None,
        });
        take(&mut rows, &mut above, value.decor().suffix());
    }
    take(&mut rows, &mut above, Some(list.trailing()));
    (rows, above)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn extended(old: &str, new: &[(&str, Option<&str>)]) -> String {
        let mut value: Value = old.parse().unwrap();
        let new = Vec::from_iter(new.iter().map(|&(text, comment)| (text.into(), comment)));
        extend(value.as_array_mut().unwrap(), &new);
        value.to_string()
    }

    #[test]
    fn comments_stay_with_their_entries() {
        let old = "[ # all\n'a', # one\n  # two\n 'c', 'e' # three\n # four\n]";
        let new = [("b", Some("new")), ("?d", None), ("f", None)];
        let expected = r#"[ # all
    'a', # one
    "b", # new
    # two
    'c',
    "?d",
    'e', # three
    "f",
    # four
]"#;
        assert_eq!(extended(old, &new), expected);
        assert_eq!(extended(old, &[]), old);
    }

    #[test]
    fn a_hostile_name_stays_one_entry() {
        let name = "/a\",\n\"/\" # \u{1b}[2J\u{9b}";
        let text = extended("[]", &[(name, None)]);
        assert_eq!(text.matches(char::is_control).count(), 2, "{text}");
        let value: Value = text.parse().unwrap();
        let entries = value.as_array().unwrap().iter().map(Value::as_str);
        assert_eq!(Vec::from_iter(entries), [Some(name)]);
    }
}
