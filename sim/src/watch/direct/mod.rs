//! Drives a member's watches directly, under tiny limits, with slow clients, compactions and snapshots.

mod backlog;
pub(crate) mod client;
pub(crate) mod history;
mod member;
mod pace;
pub(crate) mod requests;

use quorate_state::watch::Limits;

use self::history::History;
use self::member::Member;
use crate::dice::Dice;

pub(crate) fn check(seed: u64) -> Result<(), String> {
    let mut dice = Dice::new(seed);
    for has_large_values in [false, false, false, true] {
        // Sizes and limits are multiples of 64 bytes, so that a limit is often met exactly.
        let mut limits = Limits {
            outbox_bytes: dice.pick(&[128, 512, 1024, 4096]),
            all_outboxes_bytes: dice.pick(&[1024, 1 << 30]),
            response_bytes: dice.pick(&[128, 256, 512, 1024]),
            catch_up_changes: dice.pick(&[1, 3, 8, 1000]),
            watches_per_stream: dice.pick(&[3, 6, 12]),
            all_watches_bytes: dice.pick(&[36 << 10, 64 << 10, 1 << 30]),
        };
        let (mut value_sizes, mut steps) = (&[64, 64, 128, 192][..], 250);
        if has_large_values {
            limits.outbox_bytes = dice.pick(&[16, 32, 128]) << 10;
            limits.all_outboxes_bytes = dice.pick(&[16, 36, 48, 1024]) << 10;
            limits.response_bytes = dice.pick(&[4, 24, 64]) << 10;
            (value_sizes, steps) = (&[64, 960, 1984, 1984, 4032, 4032, 17_344], 150);
        }
        let mut member = Member::new(Dice::new(dice.roll()), limits, History::new(value_sizes));
        let outcome = member.run(steps).and_then(|()| pace::check(&member.history, limits));
        let outcome = outcome.and_then(|()| if has_large_values { member.stall() } else { Ok(()) });
        outcome.map_err(|problem| format!("{problem}, with {limits:?}"))?;
    }
    Ok(())
}
