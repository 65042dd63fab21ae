//! Runs a range of seeds on many threads, and shrinks a failing seed to fewer faults.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;

use super::usage;
use crate::journal::{Coverage, Path, Usage};
use crate::{Outcome, Plan};

/// The totals and the failures from running a range of seeds.
#[derive(Default)]
pub struct Sweep {
    pub seeds_run: u64,
    pub simulated: Duration,
    pub operations: u64,
    pub coverage: Coverage,
    pub usage: Usage,
    /// The runs that failed, in order of seed.
    pub failures: Vec<Outcome>,
}

impl Sweep {
    /// Runs the seeds, and starts no more once `failures_max` have failed. `on_seed` is called as each seed ends.
    pub fn run(
        seeds: Range<u64>,
        scenario: fn(Plan) -> Outcome,
        threads: usize,
        failures_max: usize,
        on_seed: impl Fn(&mut Outcome) + Sync,
    ) -> Self {
        let (next, sweep) = (AtomicU64::new(seeds.start), Mutex::new(Self::default()));
        let work = || {
            while sweep.lock().failures.len() < failures_max
                && let seed = next.fetch_add(1, Ordering::Relaxed)
                && seed < seeds.end
            {
                let mut outcome = scenario(Plan::from_seed(seed));
                on_seed(&mut outcome);
                sweep.lock().add(outcome);
            }
        };
        std::thread::scope(|scope| (0..threads).for_each(|_| drop(scope.spawn(work))));
        let mut sweep = sweep.into_inner();
        sweep.failures.sort_by_key(|outcome| outcome.plan.seed);
        sweep
    }

    /// The rare paths that no seed has reached, and the fields and errors that none has used.
    pub fn missed(&self) -> Vec<&'static str> {
        let paths = Path::ALL.iter().filter(|path| self.coverage.get(path).is_none_or(|&count| count == 0));
        paths.map(|path| path.name()).chain(usage::never_used(&self.usage)).collect()
    }

    fn add(&mut self, outcome: Outcome) {
        self.seeds_run += 1;
        self.simulated += outcome.simulated;
        self.operations += outcome.history.operations.len() as u64;
        outcome.coverage.iter().for_each(|(&path, count)| *self.coverage.entry(path).or_default() += count);
        outcome.usage.iter().for_each(|(&name, count)| *self.usage.entry(name).or_default() += count);
        if !outcome.violations.is_empty() {
            self.failures.push(outcome);
        }
    }
}

/// Removes faults from a failing run, many at a time and then one by one, as long as the same checker still fails.
pub fn shrink(mut failure: Outcome, run: impl Fn(Plan) -> Outcome) -> Outcome {
    let Some(checker) = failure.violations.first().map(|violation| violation.checker) else { return failure };
    let mut stride = failure.plan.faults.len().max(1);
    loop {
        let (before, mut end) = (failure.plan.faults.len(), failure.plan.faults.len());
        // Start with the last faults, since removing a late fault changes nothing before it.
        while end > 0 {
            let (mut plan, start) = (failure.plan.clone(), end.saturating_sub(stride));
            plan.faults.drain(start..end);
            let outcome = run(plan);
            if outcome.violations.iter().any(|violation| violation.checker == checker) {
                failure = outcome;
            }
            end = start;
        }
        if stride == 1 && failure.plan.faults.len() == before {
            return failure;
        }
        stride = stride.div_ceil(2);
    }
}
