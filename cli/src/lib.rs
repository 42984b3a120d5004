//! The parts of the `vmpl` command.

pub mod attest;
pub mod blocking;
pub mod boot;
pub mod command;
pub mod destinations;
pub mod doctor;
pub mod emulate;
pub mod exec;
pub mod exit;
pub mod image;
pub mod learn;
pub mod message;
pub mod policy;
pub mod records;
pub mod repository;
pub mod route;
pub mod run;
pub mod supervisor;
pub mod verify;
