//! The scenarios that drive the sans-IO code of services directly, with no cluster.

pub mod scheduling;
pub mod spec_files;
pub mod supervision;

use std::fmt::Debug;

use crate::check::expect::same;

type Verdict = Result<(), String>;

/// Checks that `outcome` is a refusal whose text has `cause`.
fn refused<T>(what: impl Debug, outcome: Result<T, impl Debug>, cause: &str) -> Verdict {
    match outcome.err().map(|error| format!("{error:?}")) {
        Some(error) if error.contains(cause) => Ok(()),
        error => Err(format!("{what:?} has the error {error:?}, and should be refused with {cause:?}")),
    }
}
