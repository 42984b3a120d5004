//! Shared directories behave like the host's own. The file server's own tests have its decisions.

pub mod files;
pub mod locks;
pub mod peer;

use vmpl_tests::Trial;

pub fn trials() -> Vec<Trial> {
    locks::trials().into_iter().chain(files::trials()).collect()
}
