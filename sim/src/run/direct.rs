//! The scenarios that drive sans-IO code directly, with no cluster. A step costs so little that every seed runs them all.

use std::time::Duration;

use super::{catch_panic, on_fresh_thread};
use crate::check::Violation;

/// Draws its input from the seed, and says what went wrong.
type Scenario = fn(u64) -> Result<(), String>;

/// Each scenario, with the name of its checker.
const SCENARIOS: &[(&str, Scenario)] = &[
    // services
    // .
    // zk
    // ..
    // discovery
    // ...
    // keys
    // ....
    ("true histogram", crate::engine::histogram::check),
];

pub(super) fn run_all(seed: u64) -> Vec<Violation> {
    let run = |&(checker, scenario): &(&'static str, Scenario)| {
        let (checker, message) = match catch_panic(|| scenario(seed)) {
            Ok(verdict) => (checker, verdict.err()?),
            Err(panic) => ("no panic", panic),
        };
        Some(Violation { checker, message, at: Duration::ZERO, operations: Vec::new() })
    };
    on_fresh_thread(|| SCENARIOS.iter().filter_map(run).collect())
}
