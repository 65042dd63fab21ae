//! Checks, from what clients were told, that a lock has one holder. Of the model it takes only when sessions ended.

use std::time::Duration;

use quorate_state::proto::consul::KeyOperation;
use quorate_state::proto::consul::command::Kind;
use quorate_state::proto::consul::key_operation::Verb;

use super::timers::may_have_passed;
use super::{LOCKS, Verdict, ensure};
use crate::check::model::Replay;
use crate::consul::record::{Exchange, Record, Reply};
use crate::consul::requests::Meaning;
use crate::leases::check::LeaseBounds;

fn calls_of(verb: Verb, record: &Record) -> impl Iterator<Item = (&Exchange, &KeyOperation)> {
    record.exchanges.iter().filter_map(move |exchange| {
        let Meaning::Command(command) = &exchange.request.meaning else { return None };
        let Kind::Txn(txn) = &**command else { return None };
        txn.operations.iter().find(|operation| operation.verb() == verb).map(|operation| (exchange, operation))
    })
}

fn has_succeeded(exchange: &Exchange) -> bool {
    exchange.reply.success().is_some_and(|body| body == true)
}

/// When a session ended, with its lock delay.
fn end_of(id: &str, replay: &Replay) -> Option<(Duration, Duration)> {
    let last = replay.states.iter().rposition(|state| state.consul.sessions.contains_key(id))?;
    Some((replay.states.get(last + 1)?.at, Duration::from_nanos(replay.states[last].consul.sessions[id].lock_delay_ns)))
}

/// A session gets a lock that another has had only if that one may have released it, or else its lock delay is over.
pub fn check(record: &Record, replay: &Replay, bounds: &LeaseBounds) -> Verdict {
    let grants = Vec::from_iter(calls_of(Verb::Lock, record).filter(|(exchange, _)| has_succeeded(exchange)));
    for &(first, held) in &grants {
        let may_release = |(release, operation): &(&Exchange, &KeyOperation)| {
            (&operation.key, &operation.session) == (&held.key, &held.session)
                && (matches!(release.reply, Reply::Unknown(_))
                    || (has_succeeded(release) && release.ended >= first.began))
        };
        let released =
            calls_of(Verb::Unlock, record).find(may_release).map_or(Duration::MAX, |(release, _)| release.began);
        let rivals = grants.iter().filter(|(second, taken)| {
            taken.key == held.key
                && taken.session != held.session
                && second.began > first.ended
                && second.ended < released
        });
        if let Some((second, _)) = rivals.min_by_key(|(second, _)| second.ended) {
            let end = end_of(&held.session, replay);
            let is_free =
                end.is_some_and(|(at, delay)| at <= second.ended && may_have_passed(delay, at, second.ended, bounds));
            ensure(is_free, LOCKS, second.ended, || {
                format!("{second} followed {first}, whose session has the end and the lock delay {end:.3?}")
            })?;
        }
    }
    Ok(())
}
