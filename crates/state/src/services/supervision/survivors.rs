//! Whether anything of a run is still alive. An instance outlives its agent, and can outlive its runner and its files.
//!
//! Each run has a marker, which its processes carry in their environment. Searching a machine for one is slow, so it
//! is done only when the runner's files do not tell.

use std::collections::BTreeSet;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RunState {
    Alive {
        pid: Option<u32>,
    },
    /// Every process that it started has gone, for this reason.
    Ended(String),
}

/// What the files of a run say.
#[derive(Clone, Debug)]
pub enum RunFiles {
    /// A runner is reading its orders.
    InUse {
        pid: Option<u32>,
    },
    /// The runner has ended every process, and has recorded why.
    Exited(String),
    /// They are there, but no runner reads them.
    Abandoned,
    Missing,
}

/// The processes that a search has found with a run's marker.
#[derive(Clone, Copy, Debug)]
pub struct Found {
    pub runner: bool,
    /// Processes of the instance itself.
    pub instance: bool,
}

impl Found {
    /// A runner that has lost its files stops its instance by itself. Without a runner nobody would.
    pub fn needs_killing(&self) -> bool {
        self.instance && !self.runner
    }
}

/// The markers of the runs that may have processes.
#[derive(Default)]
pub struct Survivors(BTreeSet<String>);

impl Survivors {
    /// Call it before a run starts, and for each marker that is found at the agent's start.
    pub fn expect(&mut self, marker: String) {
        self.0.insert(marker);
    }

    pub fn forget(&mut self, marker: &str) {
        self.0.remove(marker);
    }

    /// Gives nothing if only a search can tell. [`handle_search`](Self::handle_search) then takes its result.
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

    /// A run has ended only once a search finds nothing, since a process that is being killed can still act.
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
