//! Runs the checkers of keys, watches and leases.

use super::Violation;
use super::truth::AppliedChanges;
use crate::keys::linearizability;
use crate::leases::check::LeaseBounds;
use crate::workload::History;
use crate::{keys, leases, watch};

/// The first violation that each checker finds.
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
    // The search for an order takes long when there is none, so it runs only if nothing simpler has failed.
    if verdicts.iter().all(Result::is_ok) {
        verdicts.push(linearizability::check(history, truth));
    }
    verdicts.into_iter().filter_map(Result::err).collect()
}
