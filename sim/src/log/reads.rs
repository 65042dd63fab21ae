//! Compares the queue of linearizable reads with a plain list, under a small limit.

use std::time::Duration;

use quorate_log::LogIndex;
use quorate_log::reads::Reads;

use crate::check::expect::same;
use crate::dice::Dice;

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Arrived,
    InRound,
    Confirmed(u64),
}

pub fn check(seed: u64) -> Result<(), String> {
    let dice = &mut Dice::new(seed);
    let (count_max, patience) = (dice.pick(&[3, 6, 12]), dice.within(5..60));
    let (mut reads, mut committed) = (Reads::new(count_max), 0);
    // A read is known by the second at which it arrived.
    let mut waiting = Vec::<(u64, Stage)>::new();
    let advance = |waiting: &mut [(u64, Stage)], from, to| {
        waiting.iter_mut().filter(|(_, stage)| *stage == from).for_each(|(_, stage)| *stage = to)
    };
    for now in 0..500 {
        match dice.below(8) {
            0..4 => {
                let is_first = waiting.iter().all(|(_, stage)| *stage != Stage::Arrived);
                let expected = if waiting.len() < count_max { Ok(is_first) } else { Err(now) };
                same("a new read", reads.push(now, Duration::from_secs(now + patience)), expected)?;
                waiting.extend(expected.ok().map(|_| (now, Stage::Arrived)));
            }
            4 => {
                advance(&mut waiting, Stage::Arrived, Stage::InRound);
                same("a round is needed", reads.begin_round(), waiting.iter().any(|(_, it)| *it == Stage::InRound))?;
            }
            5 => {
                committed += dice.within(0..3);
                advance(&mut waiting, Stage::InRound, Stage::Confirmed(committed));
                reads.handle_read_index(LogIndex(committed));
            }
            6 => {
                let applied = committed.saturating_sub(dice.within(0..3));
                let ready =
                    waiting.extract_if(.., |(_, it)| matches!(*it, Stage::Confirmed(index) if index <= applied));
                same("the reads served", reads.handle_applied(LogIndex(applied)), ready.map(|(id, _)| id).collect())?;
            }
            _ => {
                let late = waiting.extract_if(.., |(arrived, _)| now - *arrived >= patience).map(|(id, _)| id);
                same("the reads timed out", reads.handle_timeout(Duration::from_secs(now)), late.collect())?;
            }
        }
    }
    Ok(())
}
