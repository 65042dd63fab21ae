//! Checks what a member that has lost entries makes of its peers' answers: which log is enough, which entries belong to
//! it, and whom it may vote for meanwhile.

use std::collections::BTreeMap;
use std::time::Duration;

use prost::Message;
use quorate_log::leadership::Timing;
use quorate_log::proto::peer::{Entries, Holdings};
use quorate_log::proto::raft::{Entry, LogEnd, LogId, MemberInfo, MemberRecord, Membership};
use quorate_log::repair::{RestartCaution, Salvage, least_safe_end, run_ending_with};
use quorate_log::{LogIndex, MemberId};

use crate::check::expect::same;
use crate::dice::Dice;

pub fn check(seed: u64) -> Result<(), String> {
    let dice = &mut Dice::new(seed);
    (0..80).try_for_each(|_| check_safe_end(dice).and(check_salvage(dice)).and(check_restart_caution(dice)))
}

fn draw_end(dice: &mut Dice) -> LogEnd {
    LogEnd { last: dice.percent(90).then(|| LogId { term: dice.within(1..3), index: dice.within(5..8) }) }
}

/// The end is the lowest that a majority is known not to be ahead of, unless a member that could lead is ahead of it.
fn check_safe_end(dice: &mut Dice) -> Result<(), String> {
    let size = dice.within(1..6);
    let draw = |id| MemberInfo { id, learner: id > 1 && dice.percent(25), ..MemberInfo::default() };
    let members = Vec::from_iter((1..=size).map(draw));
    let mut record = MemberRecord { member_id: dice.pick(&members).id, membership_index: 4, ..MemberRecord::default() };
    let (own, mut answers) = (dice.percent(60).then(|| draw_end(dice)), BTreeMap::new());
    let (mut voters_ends, mut is_open) = (Vec::new(), false);
    for member in &members {
        let mut end = own;
        if member.id != record.member_id {
            let (has_met, is_silent) = (dice.percent(50), dice.percent(if member.learner { 50 } else { 8 }));
            let membership_index = if dice.percent(5) { 5 } else { dice.within(3..5) };
            end = dice.percent(85).then(|| draw_end(dice));
            let answer = Holdings { end, repairing: dice.percent(65), membership_index, snapshots: Vec::new() };
            record.peer_folders.extend(has_met.then_some((member.id, 1)));
            answers.extend((!is_silent).then_some((member.id(), answer)));
            is_open |= if is_silent { has_met || !member.learner } else { membership_index > record.membership_index };
        }
        voters_ends.extend((!member.learner).then_some(end));
    }
    let known = || voters_ends.iter().flatten().map(|end| end.last);
    let covers_majority = |last: &Option<LogId>| 2 * known().filter(|other| other <= last).count() > voters_ends.len();
    let sound = answers.values().filter(|answer| !answer.repairing).filter_map(|answer| answer.end?.last).max();
    let expected =
        known().filter(covers_majority).min().filter(|_| !is_open).map(|last| LogEnd { last: last.max(sound) });
    record.membership = Some(Membership { members });
    same(("the safe end", own, &answers), least_safe_end(&record, own, &answers), expected)
}

/// Salvages parts of two logs that have a common beginning, and follows the first of them back.
fn check_salvage(dice: &mut Dice) -> Result<(), String> {
    let (length, fork) = (1 + dice.below(8), dice.below(8));
    let [log, other] = [3, 2].map(|later_term| {
        let term = |index| if index < fork { 1 } else { later_term };
        Vec::from_iter((0..length).map(|index| Entry { term: term(index), index: index as u64, payload: None }))
    });
    let before = |log: &[Entry], index: usize| log[..index].last().map(Entry::id);
    let (mut salvage, mut held) = (Salvage::default(), Vec::new());
    for _ in 0..4 {
        let (source, start) = (dice.pick(&[&log, &log, &other]), dice.below(length));
        let entries = Vec::from_iter(source[start..].iter().take(1 + dice.below(5)).cloned());
        held.extend(entries.iter().map(Entry::id));
        salvage.insert_run(Entries { previous: before(source, start), entries });
    }
    let last = dice.below(length);
    let (first, last_id) = (dice.below(last + 1), log[last].id());
    let missing = (first..=last).rfind(|&index| !held.contains(&log[index].id()));
    let (mut ids, mut start) = (Vec::new(), missing.map_or(first, |index| index + 1));
    let arrival = missing.map_or(Ok(before(&log, first)), |index| Err(log[index].id()));
    same("where a trace ends", salvage.trace(Some(last_id), LogIndex(first as u64), &mut ids), arrival)?;
    same("the traced entries", ids, log[start..=last].iter().rev().map(Entry::id).collect())?;
    let gap_start = held.iter().map(|id| id.index + 1).filter(|&next| next <= last as u64).max().unwrap_or(0);
    same("the start of a gap", salvage.gap_start(last_id), LogIndex(gap_start))?;

    let bytes_max = 1 + dice.below(20);
    while start < last && log[start + 1..=last].iter().map(Entry::encoded_len).sum::<usize>() >= bytes_max {
        start += 1;
    }
    let expected =
        (start <= last).then(|| Entries { previous: before(&log, start), entries: log[start..=last].to_vec() });
    let sent = run_ending_with(last_id, LogIndex(first as u64), bytes_max, |id| salvage.entry_and_previous(id));
    same("the entries sent to a peer", sent, expected)
}

/// For three election timeouts after a restart, a member supports only a log as up to date as every voter's.
fn check_restart_caution(dice: &mut Dice) -> Result<(), String> {
    let (timing, started, last) = (Timing::default(), dice.millis(0..9000), draw_end(dice).last);
    let (mut caution, mut is_best) = (RestartCaution::new(started, &timing), true);
    let voters = (1..dice.within(1..4)).map(MemberId);
    for voter in voters.clone() {
        let end = dice.percent(80).then(|| draw_end(dice));
        end.into_iter().for_each(|end| caution.note_end(voter, end));
        is_best &= end.is_some_and(|end| last >= end.last);
    }
    let lasts = 3 * timing.election;
    let waited = dice.pick(&[Duration::ZERO, lasts - Duration::from_nanos(1), lasts]);
    same("support after a restart", caution.may_support(last, voters, started + waited), is_best || waited == lasts)
}
