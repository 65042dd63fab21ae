//! Direct scenarios for the replicated log: its files, its queues, its timers, and its rules for members and frames.

pub mod budgets;
pub mod damaged_wal;
pub mod elections;
mod entries;
pub mod founders;
pub mod frames;
pub mod member_records;
pub mod membership;
pub mod older_copies;
pub mod peer_keys;
pub mod proposals;
pub mod reads;
pub mod repair;
pub mod snapshots;
pub mod space;
pub mod srv_records;
pub mod urls;

use crate::dice::Dice;

/// A copy of `bytes` in which one bit is flipped.
fn flipped(bytes: &[u8], dice: &mut Dice) -> Vec<u8> {
    let mut copy = bytes.to_vec();
    copy[dice.below(bytes.len())] ^= 1 << dice.below(8);
    copy
}
