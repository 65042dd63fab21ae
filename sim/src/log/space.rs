//! Draws the files on a member's disks, and checks what the member may write and should free against the storage format.

use quorate_log::storage::space::{MIN_FREE_BYTES, Usage};

use crate::check::expect::same;
use crate::dice::Dice;

const MARGIN_MAX: i64 = 256 << 20;
const MIN_FREE: i64 = MIN_FREE_BYTES as i64;

/// The sizes of a member's disks and files. They are signed, so that a lack of space shows as a negative room.
#[derive(Clone, Copy, Debug)]
struct Disks {
    capacity: i64,
    log_capacity: Option<i64>,
    snapshot: i64,
    unfinished: i64,
    incoming: i64,
    damaged: i64,
    covered_log: i64,
    uncovered_log: i64,
    next_snapshot: i64,
    reserve: i64,
}

pub fn check(seed: u64) -> Result<(), String> {
    let dice = &mut Dice::new(seed);
    (0..2000).map(|_| Disks::draw(dice)).try_for_each(|disks| {
        let usage = disks.usage();
        let verdict = disks
            .check_limit(&usage)
            .and_then(|()| disks.check_freeing(&usage))
            .and_then(|()| disks.check_writes(&usage));
        verdict.map_err(|problem| format!("{problem}, on {disks:?}"))
    })
}

impl Disks {
    /// Sizes are small multiples of one unit, so that they often meet a threshold exactly.
    fn draw(dice: &mut Dice) -> Self {
        let (unit, has_log_disk) = (dice.pick(&[8 << 10, 32 << 10, 64 << 20]), dice.percent(40));
        let sizes = [12, 12, 3, 3, 8, 12, 12, 4, 24, 16].map(|units_max| unit * dice.within(0..units_max + 1) as i64);
        let [snapshot, written, incoming, damaged, covered_log, uncovered_log, next_snapshot, reserve, free, log_free] =
            sizes;
        let log_capacity = has_log_disk.then_some(covered_log + uncovered_log + log_free);
        let unfinished = if dice.percent(30) { written.min(next_snapshot) } else { 0 };
        let full = Self {
            capacity: 0,
            log_capacity,
            snapshot,
            unfinished,
            incoming,
            damaged,
            covered_log,
            uncovered_log,
            next_snapshot,
            reserve,
        };
        Self { capacity: free - full.free(), ..full }
    }

    fn log(&self) -> i64 {
        self.covered_log + self.uncovered_log
    }

    fn free(&self) -> i64 {
        let log = if self.log_capacity.is_some() { 0 } else { self.log() };
        self.capacity - self.snapshot - self.unfinished - self.incoming - self.damaged - log
    }

    fn log_free(&self) -> Option<i64> {
        self.log_capacity.map(|capacity| capacity - self.log())
    }

    /// The space that is left once the next snapshot is complete, and before the previous one is deleted.
    fn room(&self) -> i64 {
        Self { unfinished: self.next_snapshot, ..*self }.free()
    }

    /// The room and the margin of the data folder's disk, and of the disk that the log is on.
    fn rooms_and_margins(&self) -> [(i64, i64); 2] {
        let data = (self.room(), (self.capacity / 8).clamp(self.reserve, MARGIN_MAX.max(self.reserve)));
        let log_margin = self.log_capacity.map(|capacity| MARGIN_MAX.min(capacity / 2));
        [data, self.log_free().zip(log_margin).unwrap_or(data)].map(|(room, margin)| (room.max(0), margin))
    }

    fn usage(&self) -> Usage {
        Usage {
            available: self.free() as u64,
            log_available: self.log_free().map(|bytes| bytes as u64),
            snapshot: self.snapshot as u64,
            unfinished: self.unfinished as u64,
            incoming: self.incoming as u64,
            log: self.log() as u64,
            uncovered_log: self.uncovered_log as u64,
            damaged: self.damaged as u64,
            next_snapshot: self.next_snapshot as u64,
            shrinkage: (self.snapshot - self.next_snapshot).max(0) as u64,
            reserve: self.reserve as u64,
        }
    }

    /// Two snapshots of the largest state fit beside the margin, whatever files hold the space now. If no snapshot fits
    /// even once all else is freed, and none is being written, two have to fit in the space that this gives.
    fn check_limit(&self, usage: &Usage) -> Result<(), String> {
        let [(_, margin), _] = self.rooms_and_margins();
        let freed = Self { damaged: 0, covered_log: 0, ..*self };
        let bounds = [
            Some(self.capacity - margin),
            (self.unfinished == 0 && freed.room() < 2 * MIN_FREE).then(|| freed.free()),
            self.log_capacity.filter(|&capacity| 2 * capacity < 3 * self.reserve).map(|_| 0),
        ];
        let for_two = bounds.into_iter().flatten().min().unwrap_or(0).max(0);
        same("two snapshots of the largest state", 2 * usage.snapshot_bytes_max() as i64, for_two)?;
        let held = usage.reserve_wanted() as i64 + self.unfinished - self.reserve;
        same("the space that is held for the next snapshot", held, self.next_snapshot * 17 / 16)
    }

    fn check_freeing(&self, usage: &Usage) -> Result<(), String> {
        same("whether a snapshot fits", usage.snapshot_fits(), self.room() >= 2 * MIN_FREE)?;
        let (disks, is_short) = (self.rooms_and_margins(), |(room, margin): (i64, i64)| 4 * room < 3 * margin);
        same("whether space is short", usage.is_short(), disks.into_iter().any(is_short))?;
        let after = Self { snapshot: self.next_snapshot, unfinished: 0, uncovered_log: 0, ..*self };
        let gain = after.room() - self.room();
        let gains = [gain, after.log_free().zip(self.log_free()).map_or(gain, |(after, before)| after - before)];
        let is_worth = |((room, margin), gain): ((i64, i64), i64)| {
            gain >= MIN_FREE && (gain >= room || (is_short((room, margin)) && 8 * gain >= margin))
        };
        same(
            "whether a snapshot frees enough",
            usage.snapshot_frees_enough(),
            disks.into_iter().zip(gains).any(is_worth),
        )?;
        let (room, margin) = disks[1];
        same("the log that is kept for followers", 16 * usage.catch_up_bytes() as i64, margin.min(4 * room))
    }

    /// Each allowance leaves just the space that it has to. An entry takes its size twice if it adds to the state.
    fn check_writes(&self, usage: &Usage) -> Result<(), String> {
        let [(_, data_margin), (room, margin)] = self.rooms_and_margins();
        let leaves = |what, bytes: u64, space: i64, least: i64| same(what, space - bytes as i64, least.min(space));
        leaves("the room after large entries", 2 * usage.entry_bytes_beside_snapshot(), room, margin / 2)?;
        leaves("the room after small entries", 2 * usage.small_entry_bytes_beside_snapshot(), room, 2 * MIN_FREE)?;
        let free = self.log_free().unwrap_or(self.free());
        leaves("the space after any entries", usage.entry_bytes_max(), free, free / 8 + MIN_FREE)?;
        match self.log_capacity {
            Some(_) => same("the backlog on a disk that has no snapshots", usage.backlog_bytes_max(), u64::MAX),
            None => leaves("the space after a backlog", usage.backlog_bytes_max(), free, data_margin / 2),
        }
    }
}
