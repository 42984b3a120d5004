//! Declares constants and structures for Rust and for C at once.

use core::fmt::{self, Write};

/// A type that can be a field of a shared structure.
pub trait CType {
    /// The C name of the type or, for an array, of its elements.
    const NAME: &'static str;
    const ARRAY_LEN: Option<usize> = None;
}

macro_rules! scalars {
    ($($ty:ty)*) => { $(impl CType for $ty { const NAME: &'static str = stringify!($ty); })* };
}
scalars!(u8 u16 u32 u64);

impl<T: CType, const N: usize> CType for [T; N] {
    const NAME: &'static str = T::NAME;
    const ARRAY_LEN: Option<usize> = Some(N);
}

pub fn write_field<T: CType>(out: &mut dyn Write, name: &str) -> fmt::Result {
    match T::ARRAY_LEN {
        Some(len) => writeln!(out, "\t{} {name}[{len}];", T::NAME),
        None => writeln!(out, "\t{} {name};", T::NAME),
    }
}

/// Defines the items, and a function `write_c` that renders them.
///
/// `IntoBytes` refuses a structure with padding, so equal sizes in C mean equal layouts.
macro_rules! shared {
    (
        $($(#[$const_doc:meta])* pub const $const:ident: $const_ty:ty = $value:expr;)*
        ---
        $(
            $(#[$struct_doc:meta])*
            pub struct $name:ident as $c_name:literal {
                $($(#[$field_doc:meta])* pub $field:ident: $field_ty:ty,)*
            }
        )*
    ) => {
        $($(#[$const_doc])* pub const $const: $const_ty = $value;)*

        $(
            $(#[$struct_doc])*
            #[derive(Clone, Copy, Debug, PartialEq, Eq)]
            #[derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable, zerocopy::KnownLayout)]
            #[repr(C)]
            pub struct $name {
                $($(#[$field_doc])* pub $field: $field_ty,)*
            }

            impl $crate::c_export::CType for $name {
                const NAME: &'static str = concat!("struct ", $c_name);
            }
        )*

        pub(crate) fn write_c(out: &mut dyn core::fmt::Write) -> core::fmt::Result {
            $(
                let suffix = if size_of::<$const_ty>() == 8 { "UL" } else { "U" };
                writeln!(out, "#define VMPL_{} {:#x}{suffix}", stringify!($const), $const)?;
            )*
            $(
                writeln!(out, "\nstruct {} {{", $c_name)?;
                $($crate::c_export::write_field::<$field_ty>(out, stringify!($field))?;)*
                writeln!(out, "}};")?;
                writeln!(out, "static_assert(sizeof(struct {}) == {});", $c_name, size_of::<$name>())?;
            )*
            Ok(())
        }
    };
}

/// Renders `guest-module/abi.h`.
pub fn c_header(out: &mut dyn Write) -> fmt::Result {
    out.write_str(concat!(
        "/* SPDX-License-Identifier: GPL-2.0 OR MIT OR Apache-2.0 */\n",
        "/* Generated from common/abi, where each item is explained. Do not edit. */\n",
        "#ifndef VMPL_ABI_H\n",
        "#define VMPL_ABI_H\n\n",
        "#include <linux/build_bug.h>\n",
        "#include <linux/types.h>\n",
    ))?;
    for section in [
        crate::monitor::write_c,
        crate::device::write_c,
        crate::rules::write_c,
        crate::cpuid::write_c,
        crate::pool::write_c,
        crate::run::write_c,
        crate::enclave::write_c,
    ] {
        writeln!(out)?;
        section(out)?;
    }
    out.write_str("\n#endif\n")
}
