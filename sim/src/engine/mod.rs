//! Scenarios for the engine alone, with a trivial state machine and one fault at a time.
//!
//! Under random faults, a retry or a timeout hides a broken fast path, and any delay has an excuse. Here each message,
//! write and delay can be compared with what the docs promise.

mod applying;
mod claims;
mod control;
mod disk_space;
mod embedded;
mod folder_states;
mod full_follower;
pub mod histogram;
mod introductions;
mod latencies;
mod leadership;
mod lone_follower;
mod lone_member;
mod lone_voter;
mod lost_frames;
mod machine;
mod member_changes;
mod meters;
mod pace;
mod reads;
mod repair;
mod segments;
mod short_space;
mod snapshot_chunks;
mod snapshot_schedule;
mod snapshot_transfer;
mod starts;
mod traffic;
mod uploads;

use std::fmt::Debug;
use std::ops::RangeBounds;
use std::time::Duration;

use crate::check::Violation;
use crate::check::expect::require;
use crate::dice::Dice;
use crate::env::runtime::elapsed;
use crate::run::plan::{Plan, Setup};
use crate::run::{Outcome, on_fresh_thread, run_script};
use crate::{cluster, journal};

type Verdict<T = ()> = Result<T, String>;
type Scenario = fn(&mut Dice) -> Report;

pub struct Report {
    violations: Vec<Violation>,
    simulated: Duration,
}

/// Each scenario, with the percentage of seeds that run it.
const SCENARIOS: [(Scenario, u64); 16] = [
    (traffic::run, 12),
    (leadership::run, 22),
    (member_changes::run, 12),
    (snapshot_schedule::run, 22),
    (snapshot_transfer::run, 20),
    (disk_space::run, 20),
    (full_follower::run, 8),
    (short_space::run, 25),
    (applying::run, 12),
    (folder_states::run, 12),
    (repair::run, 25),
    (starts::run, 20),
    (claims::run, 20),
    (embedded::run, 3),
    (pace::run, 5),
    (uploads::run, 8),
];

/// Runs the scenarios that the seed draws, and adds their results to `outcome`.
pub fn run_some(seed: u64, outcome: &mut Outcome) {
    // The main scenario draws from the seed itself.
    let dice = &mut Dice::new(seed.rotate_left(32) ^ 1);
    let chosen = Vec::from_iter(SCENARIOS.into_iter().filter(|&(_, share)| dice.percent(share)));
    for report in chosen.into_iter().map(|(scenario, _)| scenario(dice)) {
        outcome.violations.extend(report.violations);
        outcome.simulated += report.simulated;
    }
}

/// Runs `script` on a new cluster of engines, once all of them are ready.
fn run_on(
    setup: Setup,
    dice: &mut Dice,
    checker: &'static str,
    script: impl AsyncFnOnce(&mut Dice) -> Verdict + Send,
) -> Report {
    let plan = Plan::bare(dice.roll(), setup);
    let whole_run = async || {
        cluster::with(|cluster| cluster.network.sent = Some(Vec::new()));
        let verdict = async {
            control::await_all_caught_up().await?;
            script(dice).await
        };
        verdict.await.unwrap_or_else(|problem| journal::violate(checker, problem));
    };
    on_fresh_thread(|| Report {
        violations: run_script(&plan, machine::launch, whole_run()).violations,
        simulated: elapsed(),
    })
}

fn ensure_in<T: PartialOrd + Debug>(what: &str, value: T, bounds: impl RangeBounds<T> + Debug) -> Verdict {
    require!(bounds.contains(&value), "{what}: {value:?} is not in {bounds:?}");
    Ok(())
}
