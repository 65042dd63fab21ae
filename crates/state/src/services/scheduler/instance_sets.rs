//! A service's instances, grouped by what they need.

use std::collections::BTreeSet;

use super::id_ranges::IdRanges;

/// The ids of a service's instances, by the state in which each was when it was last reconciled.
#[derive(Default)]
pub struct InstanceSets {
    /// Instances that should run, and have neither a placement nor a last host. Those with a last host are `displaced`.
    pub vacant: IdRanges,
    pub displaced: BTreeSet<u32>,
    pub outdated: BTreeSet<u32>,
    /// Instances that are both outdated and unhealthy.
    pub outdated_unhealthy: BTreeSet<u32>,
    /// Instances on the target version that have been healthy for `min_healthy`. The others on it are `unproven`.
    pub proven: BTreeSet<u32>,
    pub unproven: BTreeSet<u32>,
    pub crashing: BTreeSet<u32>,
    /// Instances whose newest placement fails to become healthy, possibly because of its host.
    pub failing: BTreeSet<u32>,
    pub misplaced: BTreeSet<u32>,
    /// Instances that have more than one placement, because they are moving between hosts.
    pub moving: BTreeSet<u32>,
}
