//! The checkers. They share message types with the code under test, and nothing else.
//!
//! [`consensus`] observes members as they run. The others compare what clients saw with the true history of the keys
//! ([`applied_changes`]), so they work on real processes too.

pub mod applied_changes;
pub mod consensus;
pub(crate) mod expect;
pub mod members;
pub mod model;
pub mod responses;
pub mod state_hash;
pub mod verdict;

use std::fmt;
use std::time::Duration;

use crate::workload::History;

/// A broken guarantee, as one checker reports it.
#[derive(Clone, Debug)]
pub struct Violation {
    pub checker: &'static str,
    pub message: String,
    pub at: Duration,
    /// The operations that show the violation, as indexes into the history.
    pub operations: Vec<usize>,
}

impl fmt::Display for Violation {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} at {:.3} s: {}", self.checker, self.at.as_secs_f64(), self.message)
    }
}

pub(crate) fn violation<T>(
    checker: &'static str,
    history: &History,
    operations: &[usize],
    message: String,
) -> Result<T, Violation> {
    let at = operations.iter().map(|&at| history.operations[at].ended).max().unwrap_or_default();
    Err(Violation { checker, message, at, operations: operations.to_vec() })
}
