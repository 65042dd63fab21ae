//! Scenarios that drive the sans-IO code of ZooKeeper's service directly.

mod bounds;
mod bursts;
mod connections;
mod copies;
mod expected;
mod frames;
mod masters;
mod names;
mod renewals;
mod snapshots;
mod words;

use quorate_state::Store;
use quorate_state::command::Response;
use quorate_state::error::StoreError;
use quorate_state::proto::store::Command;
use quorate_state::proto::store::command::Action;

pub use self::bounds::check as check_bounds;
pub use self::copies::check as check_copies;
use crate::check::expect::same;
use crate::dice::Dice;

type Verdict = Result<(), String>;

/// A quota that no scenario reaches.
const UNLIMITED: u64 = u64::MAX;

pub fn check_connections(seed: u64) -> Verdict {
    let dice = &mut Dice::new(seed);
    connections::check(dice)?;
    renewals::check(dice)
}

pub fn check_formats(seed: u64) -> Verdict {
    let dice = &mut Dice::new(seed);
    frames::check(dice)?;
    names::check(dice)?;
    masters::check(dice)
}

pub(crate) fn apply(store: &mut Store, action: impl Into<Action>, quota_bytes: u64) -> Result<Response, StoreError> {
    store.apply(&Command { action: Some(action.into()), quota_bytes, proposer: 1, ..Command::default() }, true)
}
