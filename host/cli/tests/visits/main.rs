//! `keygen`, `provision`, `call` and `verify --bundle`, against a mock guest on the loopback.

mod call;
mod guest;
mod keygen;
mod provision;
mod refusals;
mod user;
mod verify;
