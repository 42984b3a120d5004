//! From seccomp's comparisons, of 64 bits without a sign, to those at an argument's own width.

use vmpl_policy::{Call, Check, Op, Param, unknown_argument};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Relation {
    Equal,
    NotEqual,
    Less,
    AtMost,
    Greater,
    AtLeast,
    /// Equal in the bits of this mask.
    Masked(u64),
    AnyBits,
    OnlyBits,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Comparison {
    pub index: usize,
    pub relation: Relation,
    pub value: u64,
}

/// Lists of checks, one of which holds whole if all of `comparisons` hold.
pub(crate) fn alternatives(
    call: Call,
    comparisons: &[Comparison],
) -> Result<Vec<Vec<Check>>, String> {
    // Each may double the lists.
    const MAX_COMPARISONS: usize = 12;
    if comparisons.len() > MAX_COMPARISONS {
        return Err(format!(
            "{call} has more than {MAX_COMPARISONS} conditions in one rule"
        ));
    }
    let mut lists = vec![Vec::new()];
    for &Comparison {
        index,
        relation,
        value,
    } in comparisons
    {
        let param = call.params().get(index);
        let param = param.ok_or_else(|| unknown_argument(call, &format!("arg{index}")))?;
        let choices = choices(param, relation, value)
            .map_err(|why| format!("`{}` of {call} {why}", param.name))?;
        let extended = |list: &Vec<Check>, ops: &Vec<Op>| {
            let checks = ops.iter().map(|op| (index, op.clone()));
            list.iter().cloned().chain(checks).collect()
        };
        let products = lists
            .iter()
            .flat_map(|l| choices.iter().map(move |ops| extended(l, ops)));
        lists = products.collect();
    }
    Ok(lists)
}

/// No choice never holds, and an empty one always does.
fn choices(param: &Param, relation: Relation, value: u64) -> Result<Vec<Vec<Op>>, String> {
    let all = param.width.mask();
    let one = |op| vec![vec![op]];
    if param.kind.is_pointer() {
        return match (relation, value) {
            (Relation::Equal | Relation::AtMost, 0) => Ok(one(Op::OneOf(vec![0]))),
            (Relation::NotEqual | Relation::Greater, 0) => Ok(one(Op::NoneOf(vec![0]))),
            _ => Err("is a pointer, which a policy compares only with 0".to_owned()),
        };
    }
    // A negative int may reach the register with or without its sign extended.
    let fitted = param.fit(value.cast_signed().into());
    let bits = param.width.bits();
    let too_wide = || format!("has {bits} bits, so a policy cannot compare it with {value:#x}");
    let (bound, top) = (i128::from(fitted.unwrap_or(value)), i128::from(all));
    Ok(match relation {
        Relation::Equal => one(Op::OneOf(vec![fitted.ok_or_else(too_wide)?])),
        Relation::NotEqual => one(Op::NoneOf(vec![fitted.ok_or_else(too_wide)?])),
        Relation::Less => range(param, 0, top.min(bound - 1)),
        Relation::AtMost => range(param, 0, top.min(bound)),
        Relation::Greater => range(param, bound + 1, top),
        Relation::AtLeast => range(param, bound, top),
        Relation::Masked(mask) => {
            let value = value & mask;
            if value & !all != 0 && fitted.is_none() {
                return Err(too_wide());
            }
            match mask & all {
                0 => vec![Vec::new()],
                mask => one(Op::Masked(mask, vec![value & all])),
            }
        }
        Relation::AnyBits if value & all == 0 => Vec::new(),
        Relation::AnyBits => one(Op::AnyBits(value & all)),
        // As in `~PROT_EXEC`, the few bits that must be clear say it best.
        Relation::OnlyBits if (1..8).contains(&(all & !value).count_ones()) => {
            one(Op::Masked(all & !value, vec![0]))
        }
        Relation::OnlyBits => one(Op::OnlyBits(value & all)),
    })
}

/// The values whose bits, read without a sign, are from `first` to `last`.
fn range(param: &Param, first: i128, last: i128) -> Vec<Vec<Op>> {
    let width = param.width;
    let (least, most) = width.range().into_inner();
    // Those above `most` are the negative ones.
    let parts = [(first, last.min(most)), (first.max(most + 1), last)];
    let parts = parts.into_iter().filter(|(first, last)| first <= last);
    let ops = |(first, last)| {
        let (first, last) = (width.cut(first), width.cut(last));
        let min = (first != width.cut(least)).then_some(Op::Min(first));
        let max = (last != width.cut(most)).then_some(Op::Max(last));
        min.into_iter().chain(max).collect()
    };
    parts.map(ops).collect()
}
