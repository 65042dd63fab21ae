//! Helpers for scenarios whose clients call members directly, under a seed's faults.

use std::time::Duration;

use futures_util::future::{join, join_all};
use quorate_node::Node;
use quorate_rt::task::{unless, within};
use quorate_sim::env::runtime::{Sim, dice, elapsed, pause_for};
use quorate_sim::run::plan::FAULT_PHASE_DURATION;
use quorate_sim::workload::Mix;
use quorate_sim::{Outcome, Plan, cluster, simulate};
use quorate_state::error::ApiError;
use tokio::sync::oneshot;

/// Returns `usual` seeds, or as many as `QUORATE_SCENARIO_SEEDS` says. All are even, since odd seeds need an operator.
pub fn seeds(usual: u64) -> impl Iterator<Item = u64> {
    let count =
        std::env::var("QUORATE_SCENARIO_SEEDS").map_or(usual, |count| count.parse().expect("a count is a number"));
    (0..count).map(|number| number * 2)
}

/// Runs `prepare` without faults, then `work` during the fault phase, then `conclude`. All checkers must pass.
pub fn run_under_faults(
    plan: Plan,
    prepare: impl AsyncFnOnce() + Send,
    work: impl AsyncFnOnce() + Send,
    conclude: impl FnOnce() + Send,
) -> Outcome {
    let mut plan = Plan { mix: Mix::NONE, ..plan };
    plan.setup.node.auth.bcrypt_cost = 4;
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

pub async fn rest(millis_max: u64) {
    pause_for(dice(|dice| dice.millis(1..millis_max))).await;
}

/// Calls a random member. If the caller times out, it disconnects, which cancels the call.
pub async fn ask<T, F>(call: impl FnOnce(Node<Sim>) -> F) -> Result<T, ApiError>
where
    T: Send + 'static,
    F: Future<Output = Result<T, ApiError>> + Send + 'static,
{
    rest(30).await;
    let (host, time_limit) = dice(|dice| (dice.below(cluster::hosts().len()), dice.pick(&[20, 300, 1000, 3000])));
    let (mut reply, replied) = oneshot::channel();
    cluster::spawn_on(host, |node| {
        let call = call(node);
        async move {
            if let Some(result) = unless(reply.closed(), call).await {
                reply.send(result).ok();
            }
        }
    });
    within::<Sim, _>(Duration::from_millis(time_limit), replied)
        .await
        .and_then(Result::ok)
        .unwrap_or(Err(ApiError::Timeout))
}

pub fn is_transient(error: &ApiError) -> bool {
    matches!(error, ApiError::Timeout | ApiError::Stopped | ApiError::NoLeader | ApiError::TooManyRequests)
}

/// Calls a unary method of some member once.
macro_rules! call {
    ($caller:expr, $service:ident.$method:ident($request:expr)) => {{
        let (caller, request) = (quorate_node::Caller::clone(&$caller), $request);
        $crate::support::direct_calls::ask(move |node| async move { node.$service.$method(&caller, request).await })
    }};
}
pub(crate) use call;

/// Calls a unary method, and retries until it succeeds or gives an error that is not transient.
macro_rules! call_until_answered {
    ($caller:expr, $service:ident.$method:ident($request:expr)) => {
        loop {
            match $crate::support::direct_calls::call!($caller, $service.$method($request)).await {
                Err(error) if $crate::support::direct_calls::is_transient(&error) => {}
                verdict => break verdict,
            }
        }
    };
}
pub(crate) use call_until_answered;
