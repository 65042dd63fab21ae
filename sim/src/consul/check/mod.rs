//! Checks what the clients of Consul's API were told against the model of the committed log, and against true time.

mod blocking;
mod expected;
mod locks;
mod probes;
mod reads;
mod registry;
mod timers;
mod writes;

use std::time::Duration;

use quorate_state::proto::consul::command::Kind;
use quorate_state::proto::consul::key_operation::Verb;
use sha2::{Digest, Sha256};

use super::model::keys::is_read;
use super::model::rights::{Grants, certificate_of};
use super::model::timers::Purpose;
use super::record::{Answer, Exchange, Record, SERVICES};
use super::requests::{Meaning, Subject};
use crate::check::Violation;
use crate::check::model::{Replay, State};
use crate::journal::{Coverage, Path};
use crate::leases::check::LeaseBounds;

pub const KEYS: &str = "linearizable Consul keys";
pub const LOCKS: &str = "one Consul holder";
pub const SESSIONS: &str = "true Consul sessions";
pub const CHECKS: &str = "true checks";
pub const BLOCKING: &str = "blocking queries";
pub const REGISTRY: &str = "one registry";
pub const RIGHTS: &str = "token rights";
pub const PROBES: &str = "probed statuses";

type Verdict = Result<(), Violation>;

fn ensure(holds: bool, checker: &'static str, at: Duration, message: impl FnOnce() -> String) -> Verdict {
    if holds { Ok(()) } else { Err(Violation { checker, message: message(), at, operations: Vec::new() }) }
}

/// Runs the checkers of Consul's API, and returns the first violation that each finds.
pub fn judge(record: &Record, replay: &Replay, bounds: &LeaseBounds) -> Vec<Violation> {
    let mut verdicts = Vec::from_iter(record.exchanges.iter().map(|exchange| check_exchange(exchange, replay, bounds)));
    verdicts.extend(record.registry_reads.iter().map(|read| registry::check(read, replay)));
    verdicts.extend(replay.consul_timers.iter().map(|countdown| timers::check(countdown, bounds)));
    verdicts.extend([
        writes::check_at_most_once(record, replay),
        blocking::check_indexes_never_fall(record),
        locks::check(record, replay, bounds),
        probes::check(record, replay),
    ]);
    let mut violations = Vec::from_iter(verdicts.into_iter().filter_map(Result::err));
    violations.sort_by_key(|violation| (violation.checker, violation.at));
    violations.dedup_by_key(|violation| violation.checker);
    violations
}

fn check_exchange(exchange: &Exchange, replay: &Replay, bounds: &LeaseBounds) -> Verdict {
    let unexplained = || format!("nothing in the log explains {exchange}");
    match (&exchange.request.meaning, exchange.reply.answer()) {
        (Meaning::Read(read), answer) => {
            blocking::check_wake(exchange, read, replay)?;
            let Some(answer) = answer else { return Ok(()) };
            let state = reads::state_shown(exchange, read, answer, replay);
            ensure(state.is_some(), checker_of(exchange, answer, replay), exchange.ended, unexplained)?;
            state.into_iter().try_for_each(|state| blocking::check_index(exchange, read, answer, state, replay))?;
            blocking::check_patience(exchange, read, answer, bounds)
        }
        (Meaning::Command(command), Some(answer)) => {
            let is_explained = match &**command {
                Kind::Txn(txn) if txn.operations.iter().all(is_read) => {
                    reads::explains_txn(exchange, txn, answer, replay)
                }
                command => writes::explains(exchange, command, answer, replay),
            };
            ensure(is_explained, checker_of(exchange, answer, replay), exchange.ended, unexplained)
        }
        (Meaning::Command(_), None) => Ok(()),
    }
}

/// The checker that a wrong answer counts against.
fn checker_of(exchange: &Exchange, answer: &Answer, replay: &Replay) -> &'static str {
    let needs_token = || replay.states_during(exchange.began, exchange.ended).iter().any(|state| state.rights.enabled);
    match &exchange.request.meaning {
        _ if answer.status == 403 || (exchange.token.is_some() && needs_token()) => RIGHTS,
        Meaning::Read(read) => match &read.subject {
            Subject::Key(_) | Subject::Tree(_) | Subject::Names(_) => KEYS,
            Subject::Session(_) | Subject::Sessions => SESSIONS,
            Subject::Health { service, .. } if !SERVICES.iter().any(|own| own.eq_ignore_ascii_case(service)) => {
                REGISTRY
            }
            Subject::Health { .. } | Subject::NodeChecks(_) => CHECKS,
        },
        Meaning::Command(command) => match &**command {
            Kind::Txn(txn) if txn.operations.iter().any(|it| matches!(it.verb(), Verb::Lock | Verb::Unlock)) => LOCKS,
            Kind::Txn(_) => KEYS,
            Kind::CreateSession(_) | Kind::RenewSession(_) | Kind::DestroySession(_) => SESSIONS,
            _ => CHECKS,
        },
    }
}

/// The digest of a request's token, which is empty if it has the rights of its caller.
fn digest_of(exchange: &Exchange) -> Vec<u8> {
    exchange.token.as_ref().map_or(Vec::new(), |token| Sha256::digest(token).to_vec())
}

fn grants_of<'a>(exchange: &Exchange, state: &'a State) -> Option<Grants<'a>> {
    Grants::of(&state.rights, &state.consul, &digest_of(exchange), &certificate_of("root"))
}

pub(crate) fn count_paths(record: &Record, replay: &Replay, coverage: &mut Coverage) {
    let expiries = replay.consul_timers.iter().filter(|countdown| countdown.has_expired);
    let of_timers = expiries.filter_map(|countdown| match &countdown.purpose {
        Purpose::Session(_) => Some(Path::ConsulSessionExpired),
        Purpose::LockDelay(_) => Some(Path::LockDelayEnded),
        Purpose::CheckTtl(_, id) => Some(if id == "serfHealth" { Path::SilentNodeFailed } else { Path::CheckExpired }),
        _ => None,
    });
    let of_answers =
        record.exchanges.iter().filter_map(|exchange| match (&exchange.request.meaning, exchange.reply.answer()?) {
            (_, Answer { status: 403, .. }) => Some(Path::TokenRefused),
            (Meaning::Read(read), answer) => {
                let was_blocked = exchange.waited_past.is_some();
                read.blocking.filter(|&(index, _)| was_blocked && answer.index > index).map(|_| Path::BlockedQueryWoken)
            }
            _ => None,
        });
    of_timers.chain(of_answers).for_each(|path| *coverage.entry(path).or_default() += 1);
}
