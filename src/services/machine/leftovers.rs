//! Finds an instance's processes by their environment, when its runner has been killed or its files are gone.

use std::collections::BTreeSet;

use quorate_state::services::supervision::process_tree::Pid;
use quorate_state::services::supervision::survivors::{Found, Survivors};

use crate::services::processes::{kill_trees, reap_child, stat_fields, table, with_variable};

pub(super) const MARKER_VARIABLE: &str = "QUORATE_RUN";
/// The environment variable that holds a run's marker in the runner's own processes.
pub(super) const RUNNER_VARIABLE: &str = "QUORATE_RUNNER";

/// Kills the processes that have this marker, with their descendants. Returns whether there were any.
pub(super) fn kill_marked(marker: &str) -> bool {
    let marked = with_variable(MARKER_VARIABLE).into_iter().filter(|(_, value)| value == marker);
    let pids = Vec::from_iter(marked.map(|(pid, _)| pid));
    kill_trees(&pids);
    !pids.is_empty()
}

/// Kills the processes that the agent, as a subreaper, has inherited from killed runners, whatever their environment.
/// It spares the agent's own children: the `runners`, and those in its session. Returns whether there were any.
pub(super) fn kill_orphans(runners: &[Pid]) -> bool {
    let (own, session) = (std::process::id(), |pid| stat_fields(pid).into_iter().nth(3));
    let children = table().into_iter().filter(|process| process.parent == own).map(|process| process.pid);
    let mut orphans = Vec::from_iter(children.filter(|pid| !runners.contains(pid) && session(*pid) != session(own)));
    orphans.retain(|&pid| !reap_child(pid));
    if !orphans.is_empty() {
        // Spare a watchdog whose outer process has been killed, since it keeps working.
        let watchdogs = with_variable(RUNNER_VARIABLE);
        orphans.retain(|pid| watchdogs.iter().all(|(watchdog, _)| watchdog != pid));
        kill_trees(&orphans);
    }
    !orphans.is_empty()
}

fn markers(variable: &str) -> BTreeSet<String> {
    with_variable(variable).into_iter().map(|(_, marker)| marker).collect()
}

/// Finds the runs whose marker has `prefix` and that have processes as the agent starts. Kills those without a runner.
pub(super) fn find_survivors(prefix: &str) -> Survivors {
    let (instances, runners, mut survivors) =
        (markers(MARKER_VARIABLE), markers(RUNNER_VARIABLE), Survivors::default());
    for marker in instances.union(&runners).filter(|marker| marker.starts_with(prefix)) {
        if (Found { runner: runners.contains(marker), instance: instances.contains(marker) }).needs_killing() {
            kill_marked(marker);
        }
        survivors.expect(marker.clone());
    }
    survivors
}

/// Searches `/proc` for one run, and kills what [needs it](Found::needs_killing).
/// `runners` are the agent's own children.
pub(super) fn search(marker: &str, runners: &[Pid]) -> Found {
    let found = Found { runner: markers(RUNNER_VARIABLE).contains(marker), instance: true };
    Found { instance: !found.needs_killing() || kill_marked(marker) || kill_orphans(runners), ..found }
}
