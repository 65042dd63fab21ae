//! The checkers. They share message types with the code that they judge, and nothing else.
//!
//! [`consensus`] watches members as they run. The others judge what clients saw against the [`truth`], so they work on
//! real processes too.

pub mod consensus;
pub mod discovery;
mod keys;
mod leases;
pub mod linearizability;
pub mod members;
pub mod model;
pub mod numbers;
pub mod rights;
pub mod services;
pub mod truth;
pub mod verdicts;
mod watches;
pub mod znodes;

use std::fmt;
use std::time::Duration;

pub use self::leases::LeaseBounds;
use self::truth::Truth;
use crate::workload::History;

#[derive(Clone, Debug)]
pub struct Violation {
    pub checker: &'static str,
    pub message: String,
    pub at: Duration,
    /// The operations that show it, as positions in the history.
    pub operations: Vec<usize>,
}

impl fmt::Display for Violation {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} at {:.3} s: {}", self.checker, self.at.as_secs_f64(), self.message)
    }
}

/// The first violation that each checker finds.
pub fn judge(history: &History, truth: &Truth, lease_bounds: &LeaseBounds) -> Vec<Violation> {
    let mut verdicts = vec![
        keys::writes_are_durable(history, truth),
        keys::writes_apply_once(history, truth),
        keys::reads_match_a_revision(history, truth),
        keys::revisions_follow_real_time(history),
        keys::hashes_agree(history),
        watches::check(history, truth),
        leases::check(history, truth, lease_bounds),
    ];
    // The search for an order takes long when there is none, so it runs only if nothing simpler has failed.
    if verdicts.iter().all(Result::is_ok) {
        verdicts.push(linearizability::check(history, truth));
    }
    verdicts.into_iter().filter_map(Result::err).collect()
}

fn violation<T>(
    checker: &'static str,
    history: &History,
    operations: &[usize],
    message: String,
) -> Result<T, Violation> {
    let at = operations.iter().map(|&at| history.operations[at].ended).max().unwrap_or_default();
    Err(Violation { checker, message, at, operations: operations.to_vec() })
}
