//! A service's instances, grouped by what they need.

use std::collections::BTreeSet;

use super::id_ranges::IdRanges;

/// As of when each instance was last looked at.
#[derive(Default)]
pub struct InstanceSets {
    /// ExpectedService, and either new or with a last host.
    pub vacant: IdRanges,
    pub displaced: BTreeSet<u32>,
    pub outdated: BTreeSet<u32>,
    /// Outdated and unhealthy.
    pub outdated_unhealthy: BTreeSet<u32>,
    /// On the target edition, and either proven or not.
    pub proven: BTreeSet<u32>,
    pub unproven: BTreeSet<u32>,
    pub crashing: BTreeSet<u32>,
    /// Its newest place does not come up, and the host may be the reason.
    pub failing: BTreeSet<u32>,
    pub misplaced: BTreeSet<u32>,
    /// On two hosts.
    pub moving: BTreeSet<u32>,
}
