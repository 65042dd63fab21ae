//! Checks the indexes of reads, and when blocking queries are answered.

use std::collections::BTreeMap;

use super::expected::{self, is_met};
use super::{BLOCKING, Verdict, ensure, grants_of};
use crate::check::model::{Replay, State};
use crate::consul::model::section::Section;
use crate::consul::record::{Answer, Exchange, Record};
use crate::consul::requests::{Meaning, Mode, Read};
use crate::leases::check::LeaseBounds;

fn has_index(answer: &Answer) -> bool {
    matches!(answer.status, 200 | 404)
}

fn section_at(index: u64, replay: &Replay) -> Option<&Section> {
    let first = replay.states.partition_point(|state| state.consul.index() < index);
    replay.states.get(first).map(|state| &*state.consul)
}

/// Checks that what a read shows is no newer than its index, and that the index is not ahead of `state`, which the read
/// shows. Every later change then has a higher index, so a query that blocks on this one cannot miss it.
pub fn check_index(exchange: &Exchange, read: &Read, answer: &Answer, state: &State, replay: &Replay) -> Verdict {
    let Some(grants) = grants_of(exchange, state).filter(|_| has_index(answer)) else { return Ok(()) };
    let section = section_at(answer.index, replay).filter(|_| (1..=state.consul.index()).contains(&answer.index));
    let is_true = section.is_some_and(|section| is_met(&expected::read(&read.subject, section, &grants), answer));
    ensure(is_true, BLOCKING, exchange.ended, || format!("{exchange} does not show what there was at its index"))
}

/// Checks that a query did not go on waiting once its member had a change to its subject.
pub fn check_wake(exchange: &Exchange, read: &Read, replay: &Replay) -> Verdict {
    let (Some((index, _)), Some(past)) = (read.blocking, exchange.waited_past) else { return Ok(()) };
    let state = &replay.states[replay.states.partition_point(|state| state.at < past).saturating_sub(1)];
    let known = section_at(index, replay).filter(|_| index < state.consul.index());
    let (Some(known), Some(grants)) = (known, grants_of(exchange, state)) else { return Ok(()) };
    let [before, after] = [known, &state.consul].map(|section| expected::read(&read.subject, section, &grants));
    ensure(before == after, BLOCKING, past, || format!("{exchange} went on waiting, though its member had {after:?}"))
}

/// Checks that a member ends a query with no new index only once its wait is over.
pub fn check_patience(exchange: &Exchange, read: &Read, answer: &Answer, bounds: &LeaseBounds) -> Verdict {
    let Some((index, wait)) = read.blocking.filter(|_| has_index(answer)) else { return Ok(()) };
    let has_jumped = bounds.clock_jumps.iter().any(|jump| (exchange.began..=exchange.ended).contains(jump));
    let has_waited = has_jumped || exchange.began + wait.div_f64(1.0 + bounds.drift) <= exchange.ended;
    ensure(answer.index > index || has_waited, BLOCKING, exchange.ended, || format!("{exchange} ended early"))
}

/// Checks that a read has no lower index than one of its subject that ended before it began. A stale read is compared
/// only with those of its own member.
pub fn check_indexes_never_fall(record: &Record) -> Verdict {
    let mut by_subject = BTreeMap::<_, Vec<(&Exchange, u64)>>::new();
    for exchange in &record.exchanges {
        let (Meaning::Read(read), Some(answer)) = (&exchange.request.meaning, exchange.reply.answer()) else {
            continue;
        };
        if !has_index(answer) {
            continue;
        }
        let earlier = by_subject.entry(&read.subject).or_default();
        let binds =
            |other: &Exchange| read.mode != Mode::Stale || (other.member.is_some() && other.member == exchange.member);
        earlier.iter().filter(|(other, _)| other.ended < exchange.began && binds(other)).try_for_each(
            |(other, index)| {
                ensure(*index <= answer.index, BLOCKING, exchange.ended, || {
                    format!("{exchange} began after {other} had ended")
                })
            },
        )?;
        earlier.push((exchange, answer.index));
    }
    Ok(())
}
