//! Background work on the disk: when to take a snapshot, how much log to keep, and scrubbing for corruption.

use std::time::Duration;

use prost::Message;
use quorate_log::LogIndex;
use quorate_log::proto::raft::Batch;
use quorate_log::storage::raft_log::Log;
use quorate_log::storage::wal::SECTOR_BYTES;
use quorate_log::versions::REBUILDS_SINCE;
use quorate_rt::Runtime;

use super::folder::Folder;
use super::pages::PageReleaser;
use crate::Engine;
use crate::config::Limits;
use crate::fault::Fault;
use crate::machine::StateMachine;

/// The scrubber pauses this long after each piece, which limits it to about 20 MiB a second.
const SCRUB_PAUSE: Duration = Duration::from_millis(50);
const RELEASED_BYTES_MIN: u64 = 4 << 20;
/// A busy member writes, and so maps, several times that much of the log in one round of maintenance.
const RELEASE_CHECKS_PER_ROUND: u32 = 4;

/// How many bytes of the log are read between two releases of its mapped pages.
/// Values that clients read are paged in again after each release, so a long log is released less often.
fn release_interval_bytes(log_bytes: u64) -> u64 {
    (log_bytes / 16).max(RELEASED_BYTES_MIN)
}

/// How many entries to keep behind the snapshot that ends at `covered`. Each takes at least a sector of the disk.
fn entries_to_keep(log: &Log, covered: LogIndex, limits: &Limits, disk_bytes_max: u64) -> u64 {
    let mut kept = limits.catch_up_entries.min(covered.0 + 1).min(disk_bytes_max / SECTOR_BYTES as u64);
    let bytes_max = disk_bytes_max.min(limits.catch_up_bytes);
    while kept > 0 && log.bytes_from(covered + 1 - kept) - log.bytes_from(covered + 1) > bytes_max {
        kept -= kept.div_ceil(8);
    }
    kept
}

/// About how much of the WAL the entries from `first` to `last` take. On average, half a sector lies between two.
fn padded_bytes(log: &Log, first: LogIndex, last: LogIndex) -> u64 {
    log.bytes_from(first) - log.bytes_from(last + 1) + (last - first) * SECTOR_BYTES as u64 / 2
}

impl<R: Runtime, M: StateMachine> Engine<R, M> {
    pub(crate) async fn run_maintenance(self) -> Result<(), Fault> {
        let (mut released, mut due_since) = ((None, LogIndex(0)), None);
        loop {
            for _ in 0..RELEASE_CHECKS_PER_ROUND {
                R::sleep(2 * self.shared.config.timing.heartbeat / RELEASE_CHECKS_PER_ROUND).await;
                self.release_pages_if_due(&mut released).await;
            }
            let current = self.shared.storage.snapshots.current();
            let covered = current.as_ref().and_then(|file| file.meta().last).map(|last| last.index());
            let snapshot_bytes = current.map_or(0, |file| file.bytes().len() as u64);
            self.take_snapshot_if_due(covered, snapshot_bytes, &mut due_since).await;
            if let Some(index) = self.purgeable(self.free_space.space_plan().catch_up_bytes) {
                self.raft.purge_log(index).await;
            }
            self.switch_full_follower_to_snapshot(covered).await;
            self.discard_abandoned_snapshot().await?;
        }
    }

    /// Raft sends a follower the log for as long as the leader has it. So if a follower has no space for the log, the
    /// leader takes a later snapshot if need be, and purges all that it covers. That waits while log is held for a member
    /// that has been sent a snapshot, or one full follower could keep the others from catching up.
    async fn switch_full_follower_to_snapshot(&self, covered: Option<LogIndex>) {
        let Some(end) = self.shared.full_follower_end.lock().take() else { return };
        let is_log_held = self.shared.log_holds.lock().values().any(|&(_, until)| until > R::now());
        match covered.filter(|&covered| covered > end) {
            _ if is_log_held => {}
            Some(covered) => self.raft.purge_log(covered).await,
            None if self.shared.snapshot_point.is_writing() => {}
            None => self.request_snapshot(),
        }
    }

    /// Members take their snapshots at an entry that the leader appends, so that their files are equal and can repair
    /// each other. A member takes one alone only if its disk is short, or if no such entry comes.
    async fn take_snapshot_if_due(
        &self,
        covered: Option<LogIndex>,
        snapshot_bytes: u64,
        due_since: &mut Option<Duration>,
    ) {
        let (point, space_plan) = (&self.shared.snapshot_point, self.free_space.space_plan());
        let waiting_since = due_since.take();
        if point.is_writing() {
            return;
        }
        if !space_plan.snapshot_fits {
            // The state machine counts a state as saved once it is frozen, and would not ask again.
            if point.replace(None).is_some() {
                self.request_snapshot();
            }
            return;
        }
        let is_urgent = self.free_space.take_snapshot_request() || space_plan.snapshot_needed;
        let wanted = is_urgent || self.read(M::wants_snapshot).await == Ok(true);
        if !point.is_waiting() && !self.snapshot_due(covered, snapshot_bytes, wanted) {
            return;
        }
        let is_alone = self.cluster_version() < REBUILDS_SINCE || self.shared.peers.all().is_empty();
        let is_overdue = waiting_since.is_some_and(|since| R::now() >= since + self.shared.config.timing.leaderless());
        if point.is_waiting() || is_urgent || is_alone || is_overdue {
            return self.raft.take_snapshot().await;
        }
        *due_since = waiting_since.or(Some(R::now()));
        if let Some(term) = self.leading_term().filter(|_| waiting_since.is_none()) {
            let batch = Batch { takes_snapshot: true, ..Batch::default() };
            self.raft.append(term, batch.encode_to_vec().into(), drop).await;
        }
    }

    /// `released` is the last index of the snapshot and the applied index, as of the last release.
    async fn release_pages_if_due(&self, released: &mut (Option<LogIndex>, LogIndex)) {
        let covered =
            self.shared.storage.snapshots.current().and_then(|file| file.meta().last).map(|last| last.index());
        if self.should_release_log_pages(*released, covered) {
            let (disk, last) = (self.shared.storage.disk.clone(), self.shared.progress.lock().meta.last);
            let is_new_snapshot = covered != released.0;
            *released = (covered, last.map_or(LogIndex(0), |last| last.index()));
            R::blocking(move || {
                disk.release_log_pages();
                if is_new_snapshot {
                    disk.release_snapshot_pages();
                }
            })
            .await;
        }
    }

    /// Whether applying or a snapshot has read much of the log since its mapped pages were last released.
    fn should_release_log_pages(
        &self,
        (covered_then, applied_then): (Option<LogIndex>, LogIndex),
        covered: Option<LogIndex>,
    ) -> bool {
        let log = self.shared.storage.wal.log();
        covered != covered_then
            || log.bytes_from(applied_then + 1) >= release_interval_bytes(log.bytes_from(LogIndex(0)))
    }

    /// Whether to take a snapshot now. Going by the number of commands alone would rewrite gigabytes every few seconds,
    /// so the log must also have grown in proportion to the snapshot.
    fn snapshot_due(&self, covered: Option<LogIndex>, snapshot_bytes: u64, wanted: bool) -> bool {
        let limits = &self.shared.config.limits;
        let progress = self.shared.progress.lock();
        let first = covered.map_or(LogIndex(0), |index| index + 1);
        let Some(applied) = progress.meta.last.map(|last| last.index()).filter(|&applied| applied >= first) else {
            return false;
        };
        let log_bytes = padded_bytes(&self.shared.storage.wal.log(), first, applied);
        (progress.commands_since_snapshot >= limits.snapshot_commands && log_bytes >= snapshot_bytes / 2)
            || log_bytes > limits.snapshot_log_bytes.max(snapshot_bytes)
            || wanted
    }

    /// The last index that neither a lagging follower nor one receiving a snapshot is likely to need, or `None` if it
    /// is purged already. When disk space is short, only `affordable` bytes are kept for those followers.
    pub(crate) fn purgeable(&self, affordable: Option<u64>) -> Option<LogIndex> {
        let limits = &self.shared.config.limits;
        let covered = self.shared.storage.snapshots.current()?.meta().last?.index();
        let log = self.shared.storage.wal.log();
        let kept = entries_to_keep(&log, covered, limits, affordable.unwrap_or(u64::MAX));
        let mut holds = self.shared.log_holds.lock();
        holds.retain(|_, &mut (_, until)| until > R::now());
        let held = holds.values().map(|&(index, _)| index).filter(|_| affordable.is_none());
        let last = held.chain([covered.checked_sub(kept)?]).min();
        last.filter(|_| last > log.purged().map(|purged| purged.index()))
    }

    /// Verifies all stored data periodically, to find corruption while the other members still have intact copies.
    pub(crate) async fn run_scrubber(self) -> Result<(), Fault> {
        let (storage, piece_bytes) = (&self.shared.storage, self.shared.config.limits.snapshot_piece_bytes);
        let interval = self.shared.config.timing.scrub;
        R::sleep(interval.min(Duration::from_secs(60))).await;
        loop {
            let mut next = storage.snapshots.current().map(|file| (file, 0));
            let mut releaser = PageReleaser::new(Folder(storage.disk.clone()));
            while let Some((file, offset)) = next {
                (next, releaser) = R::blocking(move || {
                    let more = file.scrub(offset, piece_bytes);
                    releaser.note_read(piece_bytes);
                    more.map(|more| (more.map(|at| (file, at)), releaser))
                })
                .await?;
                // Stop scrubbing a snapshot that has been replaced, since holding it keeps its disk space in use.
                next.take_if(|(file, _)| {
                    storage.snapshots.current().is_none_or(|current| current.name() != file.name())
                });
                R::sleep(SCRUB_PAUSE).await;
            }
            self.scrub_log(piece_bytes as u64).await?;
            storage.identity.rewrite().await?;
            R::sleep(interval).await;
        }
    }

    /// Verifies every log entry. It releases mapped pages as it goes, or the whole log would count as
    /// the member's memory.
    async fn scrub_log(&self, piece_bytes: u64) -> Result<(), Fault> {
        let storage = &self.shared.storage;
        let (mut indexes, mut held_bytes) =
            (LogIndex(0)..storage.wal.log().last().map_or(LogIndex(0), |last| last.index() + 1), 0);
        loop {
            let stored_entries = storage.wal.log().entries_in(indexes.clone(), piece_bytes);
            let checked =
                R::blocking(move || stored_entries.iter().try_fold(None, |_, stored| stored.entry().map(Some)));
            let Some(last) = checked.await? else { return Ok(()) };
            (indexes.start, held_bytes) = (last.index() + 1, held_bytes + piece_bytes);
            if held_bytes >= release_interval_bytes(storage.wal.log().bytes_from(LogIndex(0))) {
                let disk = storage.disk.clone();
                R::blocking(move || disk.release_log_pages()).await;
                held_bytes = 0;
            }
            R::sleep(SCRUB_PAUSE).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use quorate_log::proto::raft::Entry;
    use quorate_log::proto::raft::entry::Payload;

    use super::*;

    const SECTOR: u64 = SECTOR_BYTES as u64;

    /// A log of 20 entries, and the size of each but the first.
    fn log_of(payload_bytes: usize) -> (Log, u64) {
        let (mut log, payload) = (Log::default(), Some(Payload::Batch(vec![0; payload_bytes].into())));
        (0..20).for_each(|index| drop(log.append(&Entry { term: 1, index, payload: payload.clone() })));
        let entry_bytes = log.bytes_from(LogIndex(19));
        (log, entry_bytes)
    }

    #[test]
    fn pages_are_released_after_a_sixteenth_of_the_log_or_4_mib() {
        assert_eq!([1 << 20, 160 << 20].map(release_interval_bytes), [4 << 20, 10 << 20]);
    }

    #[test]
    fn the_log_behind_a_snapshot_stays_within_each_limit() {
        let kept = |log: &Log, catch_up_entries, catch_up_bytes, disk_bytes_max| {
            let limits = Limits { catch_up_entries, catch_up_bytes, ..Limits::default() };
            entries_to_keep(log, LogIndex(9), &limits, disk_bytes_max)
        };
        let ((large, each), (small, _)) = (log_of(2000), log_of(10));
        assert_eq!([3, 50].map(|entries| kept(&large, entries, u64::MAX, u64::MAX)), [3, 10]);
        assert_eq!([5 * each, 5 * each - 1, 0].map(|bytes| kept(&large, 50, bytes, u64::MAX)), [5, 4, 0]);
        assert_eq!([&large, &small].map(|log| kept(log, 50, u64::MAX, 7 * SECTOR)), [1, 7]);
    }

    #[test]
    fn entries_count_with_their_padding() {
        let (log, each) = log_of(100);
        assert_eq!(padded_bytes(&log, LogIndex(3), LogIndex(9)), 7 * each + 3 * SECTOR);
    }
}
