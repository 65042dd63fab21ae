//! Decides whether any process of a run (one start of an instance) is still alive. An instance outlives its agent, and
//! can outlive its runner process and its files.
//!
//! Each run has a marker, which its processes carry in their environment. Searching the machine for a marker is slow,
//! so it is done only when the runner's files are inconclusive.

use std::collections::BTreeSet;

/// Whether any process of a run is still alive.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RunState {
    Alive {
        pid: Option<u32>,
    },
    /// Every process of the run has exited. Holds the reason.
    Ended(String),
}

/// What a run's files in the agent's data folder say about it.
#[derive(Clone, Debug)]
pub enum RunFiles {
    /// A runner is alive, and is reading the run's FIFO of orders.
    InUse {
        pid: Option<u32>,
    },
    /// The runner has ended every process, and has recorded why.
    Exited(String),
    /// The files exist, but no runner reads them.
    Abandoned,
    Missing,
}

/// Which kinds of process a search for a run's marker has found.
#[derive(Clone, Copy, Debug)]
pub struct Found {
    pub runner: bool,
    /// Whether any process of the instance itself was found, as opposed to its runner.
    pub instance: bool,
}

impl Found {
    /// Whether the agent must kill the instance, as its runner is gone. A runner that lost its files does so itself.
    pub fn needs_killing(&self) -> bool {
        self.instance && !self.runner
    }
}

/// The markers of the runs that may have processes.
#[derive(Default)]
pub struct Survivors(BTreeSet<String>);

impl Survivors {
    /// Notes that a run may have processes.
    /// Call it before a run starts, and for each marker found at the agent's start.
    pub fn expect(&mut self, marker: String) {
        self.0.insert(marker);
    }

    pub fn forget(&mut self, marker: &str) {
        self.0.remove(marker);
    }

    /// The run's state, or `None` if only a search can tell. Pass its result to [`handle_search`](Self::handle_search).
    pub fn judge(&self, marker: &str, files: &RunFiles) -> Option<RunState> {
        let cause = match files {
            &RunFiles::InUse { pid } => return Some(RunState::Alive { pid }),
            RunFiles::Exited(cause) => cause,
            _ if self.0.contains(marker) => return None,
            RunFiles::Abandoned => "its runner was killed",
            RunFiles::Missing => "its files under runs/ were deleted",
        };
        Some(RunState::Ended(cause.to_owned()))
    }

    /// Takes a search's result. A run has ended only once nothing is found, since a process being killed can still act.
    pub fn handle_search(&mut self, marker: &str, files: &RunFiles, found: Found) -> RunState {
        if !found.runner && !found.instance {
            self.forget(marker);
        }
        self.judge(marker, files).unwrap_or(RunState::Alive { pid: None })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_without_its_runner_ends_only_when_a_search_finds_nothing() {
        let (mut survivors, files) = (Survivors::default(), RunFiles::Abandoned);
        survivors.expect("run".to_owned());
        assert_eq!(survivors.judge("run", &files), None);
        for found in [Found { runner: true, instance: true }, Found { runner: false, instance: true }] {
            assert_eq!(survivors.handle_search("run", &files, found), RunState::Alive { pid: None });
            assert_eq!(found.needs_killing(), !found.runner);
        }
        let ended = RunState::Ended("its runner was killed".to_owned());
        assert_eq!(survivors.handle_search("run", &files, Found { runner: false, instance: false }), ended);
        assert_eq!(survivors.judge("run", &files), Some(ended));
    }
}
