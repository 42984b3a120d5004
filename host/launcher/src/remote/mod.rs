//! The serving side of `vmpl run --on`.

pub mod network;
