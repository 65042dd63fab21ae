//! Helpers for scenarios whose clients call members directly, under a seed's faults.

use futures_util::future::{join, join_all};
use quorate_rt::task::within;
use quorate_sim::env::runtime::{Sim, elapsed, pause_for};
use quorate_sim::run::plan::FAULT_PHASE_DURATION;
use quorate_sim::workload::Mix;
use quorate_sim::{Outcome, Plan, simulate};

/// Returns `usual` seeds, or as many as `QUORATE_SCENARIO_SEEDS` says. None needs an operator.
pub fn seeds(usual: u64) -> impl Iterator<Item = u64> {
    let count =
        std::env::var("QUORATE_SCENARIO_SEEDS").map_or(usual, |count| count.parse().expect("a count is a number"));
    (0..).filter(|&seed| Plan::from_seed(seed).setup.spares == 0).take(count as usize)
}

/// Runs `prepare` without faults, then `work` during the fault phase, then `conclude`. All checkers must pass.
pub fn run_under_faults(
    plan: Plan,
    prepare: impl AsyncFnOnce() + Send,
    work: impl AsyncFnOnce() + Send,
    conclude: impl FnOnce() + Send,
) -> Outcome {
    let mut plan = Plan { mix: Mix::NONE, ..plan };
    let quorate_node::Config { quota_bytes, request_bytes_max, .. } = quorate_node::Config::default();
    plan.setup.node = quorate_node::Config { quota_bytes, request_bytes_max, ..plan.setup.node };
    let outcome = simulate(plan, |plan, _| async move {
        prepare().await;
        let start = elapsed();
        let injections = plan.faults.iter().map(async |(_, fault)| {
            pause_for((start + fault.at).saturating_sub(elapsed())).await;
            fault.inject().await;
        });
        within::<Sim, _>(FAULT_PHASE_DURATION, join(join_all(injections), work())).await;
        conclude();
    });
    outcome.assert_clean();
    outcome
}
