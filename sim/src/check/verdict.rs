//! Runs the checkers of keys, watches and leases.

use super::Violation;
use super::truth::AppliedChanges;
use crate::keys::linearizability;
use crate::leases::check::LeaseBounds;
use crate::workload::History;
use crate::{keys, leases, watch};

/// Runs every checker of keys, watches and leases, and returns the first violation that each finds.
pub fn judge(history: &History, truth: &AppliedChanges, lease_bounds: &LeaseBounds) -> Vec<Violation> {
    let mut verdicts = vec![
        keys::check::writes_are_durable(history, truth),
        keys::check::writes_apply_once(history, truth),
        keys::check::reads_match_a_revision(history, truth),
        keys::check::revisions_follow_real_time(history),
        keys::check::hashes_agree(history),
        watch::check::check(history, truth),
        leases::check::check(history, truth, lease_bounds),
    ];
    // The linearizability search is slow when no valid order exists, so it runs only if the other checks pass.
    if verdicts.iter().all(Result::is_ok) {
        verdicts.push(linearizability::check(history, truth));
    }
    verdicts.into_iter().filter_map(Result::err).collect()
}
