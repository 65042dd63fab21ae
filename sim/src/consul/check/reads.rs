//! A read has to show a state that was in force during its call, or if it is stale, at any time before.

use std::sync::Arc;
use std::time::Duration;

use quorate_state::proto::consul::Txn;
use quorate_state::proto::consul::command::Kind;

use super::expected::{self, is_met};
use super::grants_of;
use crate::check::model::{Replay, State};
use crate::cluster;
use crate::consul::client::AGENT;
use crate::consul::model::keys::Draft;
use crate::consul::record::{Answer, Exchange};
use crate::consul::requests::{Mode, Read, Subject};

/// The states that were in force from `began` to `ended` and that a client can tell apart, the latest first.
pub fn states(replay: &Replay, began: Duration, ended: Duration) -> impl Iterator<Item = &State> {
    let are_alike =
        |one: &State, other: &State| Arc::ptr_eq(&one.consul, &other.consul) && Arc::ptr_eq(&one.rights, &other.rights);
    replay.states_during(began, ended).chunk_by(are_alike).rev().map(|alike| &alike[0])
}

/// The latest state that explains the answer.
pub fn state_shown<'a>(exchange: &Exchange, read: &Read, answer: &Answer, replay: &'a Replay) -> Option<&'a State> {
    if let Subject::Health { datacenter, .. } | Subject::NodeChecks((datacenter, _)) = &read.subject
        && answer.status == 500
        && answer.body == "No path to datacenter"
    {
        // A member that is behind may know of no datacenter but its own, as in the first state.
        return replay.states.first().filter(|_| exchange.member.map_or(AGENT.0, cluster::datacenter) != datacenter);
    }
    let began = if read.mode == Mode::Stale { Duration::ZERO } else { exchange.began };
    states(replay, began, exchange.ended).find(|state| match grants_of(exchange, state) {
        Some(grants) => is_met(&expected::read(&read.subject, &state.consul, &grants), answer),
        None => answer.status == 403,
    })
}

/// Whether a state explains the answer to a transaction that only reads.
pub fn explains_txn(exchange: &Exchange, txn: &Txn, answer: &Answer, replay: &Replay) -> bool {
    states(replay, exchange.began, exchange.ended).any(|state| {
        match grants_of(exchange, state).is_some_and(|grants| grants.allow(&Kind::Txn(txn.clone()), &state.consul)) {
            true => is_met(&expected::txn(&Draft::new(&state.consul).run(&txn.operations, |_| false)), answer),
            false => answer.status == 403,
        }
    })
}
