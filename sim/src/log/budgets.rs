//! Checks the bounds that follow from a process's memory, and what is admitted under them, against docs/limits.md.

use quorate_log::memory::admission::HeldBytes;
use quorate_log::memory::budgets::Budgets;
use quorate_state::watch;
use quorate_state::zookeeper::clients;

use crate::check::expect::same;
use crate::dice::Dice;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
const GIB: usize = 1 << 30;

pub fn check(seed: u64) -> Result<(), String> {
    let dice = &mut Dice::new(seed);
    for magnitude in 24..40 {
        let memory_bytes = dice.within(1 << magnitude..2 << magnitude);
        let budgets = Budgets { memory_bytes, address_space_bytes: memory_bytes * dice.within(2..32) };
        check_bounds(budgets, dice).map_err(|problem| format!("with {budgets:?}, {problem}"))?;
        check_state(budgets, dice)?;
        (0..10).try_for_each(|_| check_admission(budgets.unsent_bytes(), dice))?;
    }
    Ok(())
}

fn check_bounds(budgets: Budgets, dice: &mut Dice) -> Result<(), String> {
    let (memory, request_bytes, streams) = (budgets.memory_bytes as usize, dice.below(4 * MIB), 1 << dice.below(14));
    let (member, proxy) = (watch::Limits::for_member(budgets), watch::Limits::for_proxy(budgets));
    let zookeeper = clients::Limits::for_member(budgets);
    for (what, found, parts, most) in [
        ("a transaction's reads", budgets.txn_read_bytes(), 16, 256 * MIB),
        ("waiting writes", budgets.backlog_bytes(), 32, 128 * MIB),
        ("waiting reads", budgets.waiting_reads(), 32 * KIB, 262_144),
        ("conversions to JSON", budgets.conversion_bytes(), 8, usize::MAX),
        ("unread responses", budgets.unsent_bytes(), 8, 512 * MIB),
        ("connections", budgets.connections(), 128 * KIB, usize::MAX),
        ("unwritten entries", budgets.replication_bytes(), 32, 64 * MIB),
        ("a member's watches", member.all_watches_bytes, 16, 2 * GIB),
        ("one watch stream", member.outbox_bytes, 128, 32 * MIB),
        ("all watch streams", member.all_outboxes_bytes, 32, 128 * MIB),
        ("a proxy's watches", proxy.all_watches_bytes, 8, usize::MAX),
        ("what a proxy is reading", budgets.proxy_reading_bytes(), 8, usize::MAX),
        ("ZooKeeper's watches", zookeeper.watches_bytes, 16, GIB),
        ("ZooKeeper's events", zookeeper.event_bytes, 32, 256 * MIB),
    ] {
        same(what, found, most.min(memory / parts))?;
    }
    same("the watches on a stream", member.watches_per_stream, 1_048_576)?;
    // A proxy divides its limit as if it had four times as many streams.
    let share = (memory / 16 / streams).max(8 * KIB);
    same("a proxy's watch stream", proxy.outbox_bytes_among(4 * streams), share.min(memory / 128).min(8 * MIB))?;
    same("arriving requests", budgets.arriving_bytes(request_bytes), (memory / 16).clamp(4 * request_bytes, 256 * MIB))
}

/// A number at `limit`, just beside it, or far below it.
fn near(limit: usize, dice: &mut Dice) -> usize {
    dice.pick(&[limit / 3, limit.saturating_sub(1), limit, limit + 1])
}

fn check_state(budgets: Budgets, dice: &mut Dice) -> Result<(), String> {
    let (memory_max, mapped_max) = (budgets.memory_bytes as usize / 2, budgets.address_space_bytes as usize / 8);
    let memory = near(memory_max, dice);
    let size = near(mapped_max.saturating_sub(2 * memory), dice);
    let fits = memory <= memory_max && 2 * memory + size <= mapped_max;
    same(("a state fits", size, memory, budgets), !budgets.state().are_exceeded(size as u64, memory as u64), fits)
}

fn check_admission(budget: usize, dice: &mut Dice) -> Result<(), String> {
    let earlier_messages = if dice.percent(50) { 0 } else { near(budget / 4, dice) };
    let by_message = near(dice.pick(&[256 * KIB, budget]), dice);
    let by_connection = earlier_messages + by_message;
    let held = HeldBytes { by_message, by_connection, by_process: near(budget, dice).max(by_connection) };
    let is_refused = by_connection > 256 * KIB && (held.by_process > budget || earlier_messages >= budget / 4);
    same(("a message is refused", held, budget), held.admit(budget).is_err(), is_refused)
}
