//! The constants of Linux's headers. `tests/constants.rs` writes the two files from `linux-raw-sys`.
//!
//! They are text because a static table of them is four times the size, and this binary is in every
//! guest's image. They are parsed only when a set's usual names do not have the answer.

use std::sync::LazyLock;

use super::constants::Named;

#[derive(Clone, Copy)]
pub(super) struct Define {
    pub named: Named,
    pub is_ioctl: bool,
}

/// In the order of their names.
pub(super) static DEFINES: LazyLock<Vec<Define>> = LazyLock::new(|| {
    let read = |text: &'static str, is_ioctl| {
        let rows = text.lines().filter(|line| !line.starts_with('#'));
        rows.map(move |row| {
            let (name, value) = row.split_once(' ').expect("a row has a name and a value");
            let named = (name, value.parse().expect("a value is decimal"));
            Define { named, is_ioctl }
        })
    };
    let ioctls = read(include_str!("ioctls.txt"), true);
    let mut defines = Vec::from_iter(ioctls.chain(read(include_str!("defines.txt"), false)));
    defines.sort_by_key(|define| define.named.0);
    defines
});

/// By its name in either case. The files have only capitals.
pub(super) fn find(name: &str) -> Option<&'static Define> {
    let capitals = || name.bytes().map(|byte| byte.to_ascii_uppercase());
    let index = DEFINES.binary_search_by(|define| define.named.0.bytes().cmp(capitals()));
    index.ok().map(|index| &DEFINES[index])
}
