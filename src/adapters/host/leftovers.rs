//! Finds an instance's processes by their environment, when its runner has been killed or its files are gone.

use std::collections::BTreeSet;

use parking_lot::Mutex;

use crate::adapters::processes::{kill_trees, reap_child, stat_fields, table, with_variable};
use crate::core::process_tree::Pid;

pub(super) const MARKER_VARIABLE: &str = "QUORATE_RUN";
/// The runner's processes have the marker under this name.
pub(super) const RUNNER_VARIABLE: &str = "QUORATE_RUNNER";

/// Returns whether there was any.
pub(super) fn kill_marked(marker: &str) -> bool {
    let marked = with_variable(MARKER_VARIABLE).into_iter().filter(|(_, value)| value == marker);
    let pids = Vec::from_iter(marked.map(|(pid, _)| pid));
    kill_trees(&pids);
    !pids.is_empty()
}

/// The agent is a subreaper, so it inherits an instance whose runner has been killed whole, whatever is left of its
/// environment. Its own children are the `runners`, and those in its session. Returns whether there was any.
pub(super) fn kill_orphans(runners: &[Pid]) -> bool {
    let (own, session) = (std::process::id(), |pid| stat_fields(pid).into_iter().nth(3));
    let children = table().into_iter().filter(|process| process.parent == own).map(|process| process.pid);
    let mut orphans = Vec::from_iter(children.filter(|pid| !runners.contains(pid) && session(*pid) != session(own)));
    orphans.retain(|&pid| !reap_child(pid));
    if !orphans.is_empty() {
        // A watchdog whose outer process has been killed goes on.
        let watchdogs = with_variable(RUNNER_VARIABLE);
        orphans.retain(|pid| watchdogs.iter().all(|(watchdog, _)| watchdog != pid));
        kill_trees(&orphans);
    }
    !orphans.is_empty()
}

fn markers(variable: &str) -> BTreeSet<String> {
    with_variable(variable).into_iter().map(|(_, marker)| marker).collect()
}

/// The markers of the runs that may have processes. Only for these is `/proc` searched.
pub(super) struct Leftovers(Mutex<BTreeSet<String>>);

impl Leftovers {
    /// Of the markers with that prefix. What no runner looks after is killed.
    pub fn find(prefix: &str) -> Self {
        let (mut all, runners) = (markers(MARKER_VARIABLE), markers(RUNNER_VARIABLE));
        all.extend(runners.iter().cloned());
        all.retain(|marker| marker.starts_with(prefix) && (runners.contains(marker) || kill_marked(marker)));
        Self(Mutex::new(all))
    }

    pub fn expect(&self, marker: String) {
        self.0.lock().insert(marker);
    }

    pub fn forget(&self, marker: &str) {
        self.0.lock().remove(marker);
    }

    /// A runner that has lost its files stops its instance by itself. Anything else is killed.
    pub fn have_gone(&self, marker: &str, runners: impl FnOnce() -> Vec<Pid>) -> bool {
        let is_expected = self.0.lock().contains(marker);
        let have_gone = !is_expected
            || !(markers(RUNNER_VARIABLE).contains(marker) || kill_marked(marker) || kill_orphans(&runners()));
        if have_gone {
            self.forget(marker);
        }
        have_gone
    }
}
