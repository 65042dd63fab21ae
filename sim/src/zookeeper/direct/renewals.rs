//! Checks when a connection renews its session, serves, and gives up, at times that fall exactly on the limits.

use quorate_state::zookeeper::session_renewal::SessionRenewal;

use super::{Verdict, same};
use crate::dice::Dice;

/// A third and an eighth of the timeout are both whole numbers of ticks.
const TICKS_PER_TIMEOUT: u32 = 24;

pub fn check(dice: &mut Dice) -> Verdict {
    let (tick, mut now) = (dice.millis(50..2000), dice.below(100) as u32);
    let mut renewal = SessionRenewal::new(tick * TICKS_PER_TIMEOUT, tick * now);
    // The times at which renewals were proposed, and how many of them are committed. The connect is the first.
    let (mut proposed, mut committed, mut has_heard) = (vec![now], 1, false);
    for _ in 0..300 {
        let (last, is_in_flight) = (proposed[proposed.len() - 1], committed < proposed.len());
        let (limit, due) = (last + TICKS_PER_TIMEOUT / 3, last + TICKS_PER_TIMEOUT / 8);
        let wake_up = if is_in_flight { Some(limit) } else { has_heard.then_some(due) };
        same("the next wake-up", renewal.next_timeout(), wake_up.map(|ticks| tick * ticks))?;
        same("the renewal is lost", renewal.is_lost(tick * now), is_in_flight && now >= limit)?;
        same("it may serve", renewal.may_serve(tick * now), now < proposed[committed - 1] + TICKS_PER_TIMEOUT / 3)?;
        match dice.below(10) {
            0 => {
                renewal.handle_request();
                has_heard = true;
            }
            1 if is_in_flight => {
                renewal.handle_renewed();
                committed += 1;
            }
            2..5 => {
                let is_due = has_heard && !is_in_flight && now >= due;
                same("it renews", renewal.poll_renew(tick * now), is_due)?;
                proposed.extend(is_due.then_some(now));
                has_heard &= !is_due;
            }
            _ => now += 1,
        }
    }
    Ok(())
}
