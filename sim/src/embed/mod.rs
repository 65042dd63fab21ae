//! Runs an embedder's state machine under the simulator's faults.

#![warn(missing_docs)]

mod scenario;
mod verdict;

use std::fmt::{self, Debug};
use std::ops::Range;

use quorate_engine::machine::embedded::StateMachine;

use self::scenario::{Record, launch};
use crate::dice::Dice;
use crate::run::plan::Plan;
use crate::run::{on_fresh_thread, run_script};

type Commands = dyn Fn(&mut Dice) -> Vec<u8> + Send + Sync;
type Invariant<M> = dyn Fn(&M) -> bool + Send + Sync;

/// Runs replicas of the state machine `M` under crashes, power cuts, partitions, slow disks, disk corruption and clock
/// drift, while clients propose commands and read.
///
/// Each seed checks that every replica gives the same outputs and states as a single `M` that applies the committed
/// commands in order, that each acknowledged command is applied exactly once, that no read is stale, and that the
/// replicas serve again once faults have ended. So it finds an `apply` that is not deterministic or that panics, and a
/// snapshot that loses state.
#[must_use]
pub struct Simulation<M> {
    commands: std::sync::Arc<Commands>,
    invariants: Vec<(String, Box<Invariant<M>>)>,
}

/// A check that failed in one seed. Running that seed alone reproduces it.
#[derive(Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Failure {
    /// The seed that failed. It determines the whole run.
    pub seed: u64,
    /// What was seen, and what was expected.
    pub message: String,
}

impl<M> Simulation<M>
where
    M: StateMachine + PartialEq + Debug,
    M::Output: PartialEq + Debug,
{
    /// Creates a simulation whose clients call `commands` for each command. It must depend only on the `Dice` given.
    pub fn new(commands: impl Fn(&mut Dice) -> Vec<u8> + Send + Sync + 'static) -> Self {
        Self { commands: std::sync::Arc::new(commands), invariants: Vec::new() }
    }

    /// Adds a named invariant, which must hold after every command.
    pub fn invariant(mut self, name: impl Into<String>, holds: impl Fn(&M) -> bool + Send + Sync + 'static) -> Self {
        self.invariants.push((name.into(), Box::new(holds)));
        self
    }

    /// Runs the seeds in order, and stops at the first that fails. Each simulates 30 s of faults, and the recovery.
    pub fn run(&self, seeds: Range<u64>) -> Result<(), Failure> {
        seeds.into_iter().try_for_each(|seed| self.run_one(seed).map_err(|message| Failure { seed, message }))
    }

    fn run_one(&self, seed: u64) -> Result<(), String> {
        on_fresh_thread(|| {
            let (plan, record) = (Plan::with_spares(seed, 0), Record::<M>::default());
            let journal = run_script(&plan, launch::<M>, scenario::run_scenario(&plan, &*self.commands, &record));
            match journal.violations.first() {
                Some(violation) => Err(violation.to_string()),
                None => verdict::judge(&journal.consensus.applied, record, &self.invariants),
            }
        })
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "seed {}: {}", self.seed, self.message)
    }
}

/// Formats like `Display`, since a failure is mostly read in the message of a test's `unwrap`.
impl Debug for Failure {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, formatter)
    }
}

impl std::error::Error for Failure {}

impl<M> Debug for Simulation<M> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Simulation").finish_non_exhaustive()
    }
}
