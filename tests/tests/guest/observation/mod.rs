//! What the supervisor shows of a program.

mod learning;
mod log;

mod refusals;
mod release;
mod report;
mod tracing;

pub use tracing::assert_shows;

pub fn trials() -> Vec<vmpl_tests::Trial> {
    let topics = [
        log::trials(),
        refusals::trials(),
        release::trials(),
        report::trials(),
        tracing::trials(),
        learning::trials(),
    ];
    topics.into_iter().flatten().collect()
}
