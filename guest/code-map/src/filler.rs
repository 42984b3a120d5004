//! What toolchains put between functions and nobody reads: padding, and stubs with no unwind entry.
//!
//! Each is matched to its last byte, since the program's own data may follow at once.

/// Whether `gap` holds nothing else.
pub(crate) fn is_filler(gap: &[u8]) -> bool {
    let rest = skip(gap);
    skip(after_start_up_stubs(rest).unwrap_or(rest)).is_empty()
}

fn skip(mut bytes: &[u8]) -> &[u8] {
    while let Some(rest) = after_padding(bytes).or_else(|| after_stub(bytes)) {
        bytes = rest;
    }
    bytes
}

fn after_padding(bytes: &[u8]) -> Option<&[u8]> {
    // Long no-ops are stretched with prefixes, to the limit of an instruction at most.
    let prefixes = bytes.iter().take(14);
    let prefixes = prefixes.take_while(|b| matches!(b, 0x66 | 0x2e)).count();
    match &bytes[prefixes..] {
        [0x90, rest @ ..]
        | [0x0f, 0x1f, 0x00, rest @ ..]
        | [0x0f, 0x1f, 0x40, 0, rest @ ..]
        | [0x0f, 0x1f, 0x44, 0, 0, rest @ ..]
        | [0x0f, 0x1f, 0x80, 0, 0, 0, 0, rest @ ..]
        | [0x0f, 0x1f, 0x84, 0, 0, 0, 0, 0, rest @ ..] => Some(rest),
        [0x00 | 0xcc, rest @ ..] if prefixes == 0 => Some(rest),
        _ => None,
    }
}

/// `.init`, `.fini` and the PLT, for a file whose section headers do not name them.
#[rustfmt::skip]
fn after_stub(bytes: &[u8]) -> Option<&[u8]> {
    const ENDBR64: &[u8] = &[0xf3, 0x0f, 0x1e, 0xfa];
    match bytes.strip_prefix(ENDBR64).unwrap_or(bytes) {
        // _init, which calls __gmon_start__ if there is one.
        [0x48, 0x83, 0xec, 8, 0x48, 0x8b, 0x05, _, _, _, _, 0x48, 0x85, 0xc0, 0x74, 2, 0xff, 0xd0,
         0x48, 0x83, 0xc4, 8, 0xc3, rest @ ..]
        | [0x48, 0x83, 0xec, 8, 0x48, 0xc7, 0xc0, 0, 0, 0, 0, 0x48, 0x85, 0xc0, 0x74, 2, 0xff, 0xd0,
           0x48, 0x83, 0xc4, 8, 0xc3, rest @ ..]
        // _fini.
        | [0x48, 0x83, 0xec, 8, 0x48, 0x83, 0xc4, 8, 0xc3, rest @ ..]
        // The PLT's first entry, a lazy one and a bound one.
        | [0xff, 0x35, _, _, _, _, 0xff, 0x25, _, _, _, _, rest @ ..]
        | [0xff, 0x25, _, _, _, _, 0x68, _, _, _, _, 0xe9, _, _, _, _, rest @ ..]
        | [0xff, 0x25, _, _, _, _, 0x66, 0x90, rest @ ..] => Some(rest),
        _ => None,
    }
}

/// The four functions of GCC's `crtbegin.o`.
///
/// They vary with the release and the kind of link. But the second, `register_tm_clones`, always
/// divides by the same shifts, and the last ends with a jump to it.
fn after_start_up_stubs(bytes: &[u8]) -> Option<&[u8]> {
    const SHIFTS: &[u8] = &[0x48, 0xc1, 0xee, 0x3f, 0x48, 0xc1, 0xf8, 0x03];
    const SECOND: usize = 0x30;
    const THIRD: usize = 0x70;
    const MAX_SIZE: usize = 0x100;

    let mut second = bytes.get(SECOND..THIRD)?.windows(SHIFTS.len());
    second.find(|&window| window == SHIFTS)?;
    let jump_end = |at: usize| {
        let (end, distance) = match bytes[at..] {
            [0xeb, a, ..] => (at + 2, a.cast_signed().into()),
            [0xe9, a, b, c, d, ..] => (at + 5, i32::from_le_bytes([a, b, c, d])),
            _ => return None,
        };
        (end.checked_add_signed(distance as isize) == Some(SECOND)).then_some(end)
    };
    let end = (THIRD..bytes.len().min(MAX_SIZE))
        .rev()
        .find_map(jump_end)?;
    Some(&bytes[end..])
}
