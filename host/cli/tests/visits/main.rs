//! `keygen`, `provision`, `call`, `verify --bundle` and `run --on`, against a mock guest on the loopback.

mod call;
mod guest;
mod jobs;
mod keygen;
mod lies;
mod provision;
mod queue;
mod refusals;
mod user;
mod verify;
mod worker;
