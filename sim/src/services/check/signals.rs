//! Checks when an instance is told to stop or pause, and when it is killed.

use std::time::Duration;

use super::history::Run;
use super::{Problem, Process};
use crate::check::applied_changes::AppliedChanges;

/// The factor by which the slowest clock makes a watchdog late, rounded up.
const SLOWEST_WATCHDOG: f64 = 1.101;
const ROUNDING: Duration = Duration::from_millis(1);
const SHUTDOWN_DELAY_DEFAULT: Duration = Duration::from_secs(5);

/// Finds a process that is not killed `stop_timeout` after SIGTERM. The TTL of `at_most_one` may cut that time short.
pub fn ignores_stop_timeout(Run { life, processes }: &Run) -> Problem {
    let timeout = life.spec.stop_timeout;
    processes.iter().find_map(|process| {
        let signalled = process.terminated_at?;
        let is_early = !life.spec.at_most_one && process.ends + ROUNDING < process.finishes.min(signalled + timeout);
        let is_late = process.ends > signalled + timeout.mul_f64(SLOWEST_WATCHDOG);
        (is_early || is_late).then(|| (signalled, format!("{process:?} has a stop_timeout of {timeout:?}")))
    })
}

/// Finds an `at_most_one` process that lives for more than a TTL after the last moment at which a read could confirm
/// it. The scheduler relies on this limit, so breaking it is unsafe even if no replacement happened to start.
pub fn outlives_its_ttl(Run { life, processes }: &Run) -> Problem {
    let (revoked, ttl) = (life.revoked_at?, Duration::from_secs(life.placement.ttl_seconds?.into()));
    let limit = revoked + ttl.mul_f64(SLOWEST_WATCHDOG);
    let process = processes.iter().find(|process| process.ends > limit)?;
    Some((limit, format!("{process:?} could not be confirmed after {revoked:?}")))
}

/// Finds a process that was stopped or paused less than `shutdown_delay` after it left the registry. An agent that is
/// cut off or displaced does not wait, and neither does a TTL, so this applies only from `steady_from` on, and not to
/// `at_most_one`.
pub fn skips_shutdown_delay(run: &Run, steady_from: Duration, applied_changes: &AppliedChanges) -> Problem {
    let delay = run.life.spec.shutdown_delay.unwrap_or(SHUTDOWN_DELAY_DEFAULT);
    run.processes.iter().filter(|_| !run.life.spec.at_most_one).find_map(|process| {
        let mut signals = [process.frozen_at, process.terminated_at].into_iter().flatten();
        let signalled =
            signals.find(|&at| at >= steady_from && is_listed_during(process, at - delay, at, applied_changes))?;
        Some((signalled, format!("{process:?} was in the registry less than {delay:?} before")))
    })
}

/// Whether an entry that was written while the process ran existed at some time after `from`, and up to `to`.
fn is_listed_during(process: &Process, from: Duration, to: Duration, applied_changes: &AppliedChanges) -> bool {
    let Process { service, datacenter, id, host, began, .. } = process;
    let key = format!("/quorate/registry/{service}/{datacenter}/{id}@h{host}");
    let versions = applied_changes.versions(key.as_bytes());
    let written_at = |at: usize| {
        let change = versions.get(at).and_then(|kv| applied_changes.change(kv.mod_revision));
        change.map_or(Duration::MAX, |change| change.known_at)
    };
    (0..versions.len())
        .any(|at| versions[at].version > 0 && (*began..=to).contains(&written_at(at)) && written_at(at + 1) > from)
}
