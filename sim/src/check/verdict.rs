//! Runs the checkers of keys, watches and leases.

use super::Violation;
use super::applied_changes::AppliedChanges;
use crate::keys::linearizability;
use crate::leases::check::LeaseBounds;
use crate::workload::History;
use crate::{keys, leases, watch};

/// Runs every checker of keys, watches and leases, and returns the first violation that each finds.
pub fn judge(history: &History, applied_changes: &AppliedChanges, lease_bounds: &LeaseBounds) -> Vec<Violation> {
    let verdicts = [
        keys::check::writes_are_durable(history, applied_changes),
        keys::check::writes_apply_once(history, applied_changes),
        keys::check::reads_match_a_revision(history, applied_changes),
        keys::check::revisions_follow_real_time(history),
        keys::check::hashes_agree(history),
        watch::check::check(history, applied_changes),
        leases::check::check(history, applied_changes, lease_bounds),
        linearizability::check(history, applied_changes),
    ];
    verdicts.into_iter().filter_map(Result::err).collect()
}
