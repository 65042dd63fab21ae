//! The scenarios that need a cluster of their own. Each runs in some seeds, after the main one.

use super::plan::{Plan, Setup};
use super::{Outcome, direct, simulate};
use crate::journal::Path;
use crate::{availability, backup, bootstrap, comparison, datacenters, engine, small_disks, zookeeper};

/// A seed runs the scenario at its remainder by `INTERVAL`, if there is one.
const SCENARIOS: [fn(u64) -> Outcome; 11] = [
    backup::restore_twice,
    backup::force_a_survivor,
    backup::wipe_the_restored,
    bootstrap::founders_agree,
    comparison::alter_a_member,
    zookeeper::import::import_under_faults,
    small_disks::fill_and_empty,
    availability::serve_and_lose_the_leader,
    availability::serve_and_lose_the_leader,
    availability::serve_and_lose_the_leader,
    datacenters::link_under_faults,
];
const INTERVAL: usize = 16;
/// The paths that count from these scenarios. Any other has to be reached by the main one.
const OWN_PATHS: [Path; 8] = [
    Path::StaleCopyAnswered,
    Path::LinkedCopyExpired,
    Path::FoundersAgreed,
    Path::BackupRestored,
    Path::DifferingMemberRepaired,
    Path::ImportCompared,
    Path::SmallDiskRefilled,
    Path::LeaderReplacedInTime,
];

/// Runs the seed's other clusters without the main one, so that their log and timeline can be read.
pub fn run_alone(plan: Plan) -> Outcome {
    let mut outcome = SCENARIOS.get(plan.seed as usize % INTERVAL).copied().unwrap_or(run_nothing)(plan.seed);
    engine::run_some(plan.seed, &mut outcome);
    outcome
}

/// Runs only the seed's direct scenarios.
pub fn run_direct(plan: Plan) -> Outcome {
    Outcome { violations: direct::run_all(plan.seed), ..run_nothing(plan.seed) }
}

fn run_nothing(seed: u64) -> Outcome {
    simulate(Plan::bare(seed, Setup::plain(1)), async |_, _| {})
}

pub(super) fn add_to(outcome: &mut Outcome) {
    let seed = outcome.plan.seed;
    let extra = SCENARIOS.get(seed as usize % INTERVAL).map(|scenario| scenario(seed));
    let restored = outcome.backups.last().filter(|_| outcome.violations.is_empty()).map(|saved| {
        let kvs = outcome.applied_changes.range(&vec![0].into(), &[0], saved.revision);
        backup::restore_a_runs_backup(seed, saved, &kvs, outcome.applied_changes.revision())
    });
    for other in extra.into_iter().chain(restored) {
        outcome.coverage.extend(other.coverage.into_iter().filter(|(path, _)| OWN_PATHS.contains(path)));
        other.usage.into_iter().for_each(|(name, count)| *outcome.usage.entry(name).or_default() += count);
        outcome.violations.extend(other.violations);
        outcome.simulated += other.simulated;
    }
    engine::run_some(seed, outcome);
    outcome.violations.extend(direct::run_all(seed));
}
