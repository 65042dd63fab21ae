//! Measures disk space, decides from it what may be written and what has to be freed, and maintains the reserve.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use quorate_log::LogIndex;
use quorate_log::storage::space::{MIN_FREE_BYTES, Usage};
use quorate_log::storage::wal::SECTOR_BYTES;
use quorate_rt::signal::Signal;
use quorate_rt::task::within;
use quorate_rt::{Disk, Runtime, Volume};
use tracing::{debug, warn};

use super::free_space::{Allowance, SpacePlan};
use super::{INCOMING, OWN_SNAPSHOT_TMP, rebuilt};
use crate::Engine;
use crate::fault::Fault;
use crate::machine::StateMachine;

/// How long a removed file's space may take to show as free.
/// It must be unmapped first, and some file systems are slow after that.
const FREEING_TIME: Duration = Duration::from_secs(2);
/// After a snapshot has been abandoned, the next waits this long unless more disk space becomes available.
const RETRY_INTERVAL: Duration = Duration::from_secs(60);
const DAMAGED_COUNT_INTERVAL: Duration = Duration::from_secs(10);

/// The state that is carried from one measurement of disk space to the next.
#[derive(Default)]
struct MeasurementHistory {
    /// The current snapshot's index, and the most that it can shrink by.
    /// An estimate that is too low must not look like shrinkage, or snapshots would follow each other without end.
    snapshot: Option<(Option<LogIndex>, u64)>,
    /// The highest estimate of the next snapshot's size since the current one was taken.
    estimate_peak: u64,
    removed: VecDeque<(Duration, u64)>,
    /// When a snapshot was abandoned, with the available space and the estimated snapshot size at that time.
    abandoned: Option<(Duration, u64, u64)>,
    damaged: Vec<(String, u64)>,
    damaged_due: Option<Duration>,
    snapshot_bytes_max: Option<u64>,
    /// The total of the claims that had been released when the last measurement began.
    released: u64,
}

impl MeasurementHistory {
    fn shrinkage(&mut self, covered: Option<LogIndex>, snapshot_bytes: u64, estimate: u64) -> u64 {
        self.estimate_peak = self.estimate_peak.max(estimate);
        let (index, bytes) = self.snapshot.get_or_insert((covered, snapshot_bytes));
        if *index != covered {
            (*index, *bytes) = (covered, snapshot_bytes.min(std::mem::replace(&mut self.estimate_peak, estimate)));
        }
        bytes.saturating_sub(estimate)
    }

    /// The size of recently removed files, whose space may not show as free yet.
    fn being_freed(&mut self, now: Duration, removed_bytes: u64) -> u64 {
        self.removed.retain(|&(at, _)| now < at + FREEING_TIME);
        self.removed.extend((removed_bytes > 0).then_some((now, removed_bytes)));
        self.removed.iter().map(|&(_, bytes)| bytes).sum()
    }

    fn may_try_again(&mut self, now: Duration, usage: &Usage) -> bool {
        self.abandoned.take_if(|&mut (at, available, estimate)| {
            let gained = (usage.available + estimate).saturating_sub(available + usage.next_snapshot);
            now >= at + RETRY_INTERVAL || gained > (usage.next_snapshot / 8).max(MIN_FREE_BYTES)
        });
        self.abandoned.is_none()
    }
}

impl<R: Runtime, M: StateMachine> Engine<R, M> {
    /// The largest snapshot that this member's disks have the space to keep replacing.
    /// The layer above the engine must keep the state within that size.
    pub fn snapshot_bytes_max(&self) -> &Signal<u64> {
        &self.free_space.snapshot_bytes_max
    }

    /// Asks for a snapshot to be taken as soon as one fits on the disk.
    pub fn request_snapshot(&self) {
        self.free_space.snapshot_requested.store(true, Relaxed);
    }

    pub(crate) async fn run_space(self) -> Result<(), Fault> {
        let (mut memory, started) = (MeasurementHistory::default(), *self.shared.last_contact.lock());
        loop {
            // Count the damaged files again, since an operator may delete them.
            // A failure only makes the disk look smaller.
            if memory.damaged_due.is_none_or(|due| !memory.damaged.is_empty() && R::now() >= due) {
                memory.damaged = self.free_space.disk.damaged_files().await.unwrap_or_default();
                memory.damaged_due = Some(R::now() + DAMAGED_COUNT_INTERVAL);
            }
            let Ok(estimate) = self.read(M::snapshot_bytes).await else { return Ok(()) };
            memory.released = self.free_space.claims.released();
            let usage = self.measure(&mut memory, estimate).await?;
            let is_short = self.update_space_plan(&mut memory, &usage, estimate.is_some());
            // While there is a leader, the damaged files are not the last copy of anything. After a start, the status
            // names the leader of the stored vote although nothing has been heard from it.
            let has_leader = self.shared.status.get().leader.is_some() && *self.shared.last_contact.lock() > started;
            if is_short && has_leader && !self.shared.rebuild.holds_off_leader() {
                self.remove_damaged(std::mem::take(&mut memory.damaged)).await?;
            }
            self.keep_reserves(&usage).await;
            within::<R, _>(2 * self.shared.config.timing.heartbeat, self.free_space.disk.space_changed().notified())
                .await;
        }
    }

    async fn measure(&self, memory: &mut MeasurementHistory, estimate: Option<u64>) -> Result<Usage, Fault> {
        let (disk, storage) = (&self.free_space.disk, &self.shared.storage);
        // A snapshot that is renamed but not yet current would count as neither, and make the disk look too small.
        let _held = storage.snapshots.hold_current().await;
        // Count the files before the free space, so that a file removed meanwhile is not missing from both figures.
        let current = storage.snapshots.current();
        let covered = current.as_ref().and_then(|file| file.meta().last).map(|last| last.index());
        let snapshot = current.map_or(0, |file| file.bytes().len() as u64);
        let (log, next_snapshot) = (disk.closed_segment_bytes(), estimate.unwrap_or(snapshot));
        let first = covered.map_or(LogIndex(0), |index| index + 1);
        let end = self.shared.progress.lock().meta.last.map_or(LogIndex(0), |last| last.index() + 1).max(first);
        let uncovered_log = {
            let entries = storage.wal.log();
            let uncovered = entries.bytes_from(first) - entries.bytes_from(end);
            // A segment's end stays unused if the next write does not fit there, which wastes up to half of a small one.
            let percent = (100 * log / entries.bytes_from(LogIndex(0)).max(1)).min(200);
            (uncovered + (end - first) * SECTOR_BYTES as u64).max(uncovered * percent / 100)
        };
        let rebuilt_log = if disk.has_separate_wal_volume() { 0 } else { disk.length_of(rebuilt::SEGMENT) };
        let mut usage = Usage {
            snapshot,
            unfinished: disk.length_of(OWN_SNAPSHOT_TMP),
            incoming: disk.length_of(INCOMING) + disk.length_of(rebuilt::SNAPSHOT) + rebuilt_log,
            log,
            uncovered_log: uncovered_log.min(log),
            damaged: memory.damaged.iter().map(|(_, bytes)| bytes).sum(),
            next_snapshot,
            shrinkage: memory.shrinkage(covered, snapshot, next_snapshot),
            reserve: self.shared.config.limits.reserve_bytes,
            ..Usage::default()
        };
        usage.available = storage.snapshots.available_bytes(Volume::Data).await?;
        if disk.has_separate_wal_volume() {
            usage.log_available = Some(storage.snapshots.available_bytes(Volume::Log).await?);
        }
        Ok(usage)
    }

    /// Updates the space plan, the allowance and the snapshot limit from `usage`. Returns whether disk space is short.
    fn update_space_plan(&self, memory: &mut MeasurementHistory, usage: &Usage, is_estimated: bool) -> bool {
        let (free_space, storage, now) = (&self.free_space, &self.shared.storage, R::now());
        if storage.snapshots.take_abandoned() {
            memory.abandoned = Some((now, usage.available, usage.next_snapshot));
            self.request_snapshot();
        }
        let is_refusing = now < *free_space.refused_until.lock();
        let is_short = usage.is_short() || is_refusing;
        // A state of unknown size may have shrunk, and only trying a snapshot tells whether it fits.
        let snapshot_fits = (usage.snapshot_fits() || !is_estimated) && memory.may_try_again(now, usage);
        let has_excess = usage.log + usage.snapshot > usage.next_snapshot + MIN_FREE_BYTES
            && usage.uncovered_log + usage.shrinkage > MIN_FREE_BYTES;
        let snapshot_needed = snapshot_fits && (usage.snapshot_frees_enough() || (is_refusing && has_excess));
        let catch_up_bytes = is_short.then(|| usage.catch_up_bytes());
        let is_purging = is_short && self.purgeable(catch_up_bytes).is_some();
        let is_freeing = snapshot_needed || usage.unfinished > 0 || is_purging;
        *free_space.space_plan.lock() = SpacePlan { snapshot_fits, snapshot_needed, is_freeing, catch_up_bytes };

        let applied = self.shared.progress.lock().meta.last.map_or(LogIndex(0), |last| last.index() + 1);
        // Entries that are not applied yet are missing from the estimate of the snapshot's size.
        let unapplied = storage.wal.log().bytes_from(applied);
        *free_space.allowance.lock() = Allowance {
            large: usage.entry_bytes_beside_snapshot().saturating_sub(unapplied),
            small: usage.small_entry_bytes_beside_snapshot().saturating_sub(unapplied),
            backlog_limit: usage.backlog_bytes_max().saturating_add(memory.released),
            claims_limit: usage.entry_bytes_max().saturating_add(memory.released),
            may_exceed: !is_freeing,
        };
        free_space.measured.notify_waiters();

        let freed = memory.being_freed(now, free_space.disk.take_removed_bytes());
        let log_available = usage.log_available.map(|available| available + freed);
        let once_freed = Usage { available: usage.available + freed, log_available, ..*usage }.snapshot_bytes_max();
        // A file that is removed during a measurement counts twice, so a rise needs two measurements in a row.
        let measured = usage.snapshot_bytes_max();
        let confirmed = memory.snapshot_bytes_max.replace(measured).map_or(measured, |before| before.min(measured));
        free_space.snapshot_bytes_max.update(|max| *max = confirmed.max(once_freed.min(*max)));
        is_short
    }

    async fn remove_damaged(&self, files: Vec<(String, u64)>) -> Result<(), Fault> {
        if !files.is_empty() {
            self.stop_rebuilding().await?;
        }
        for (path, _) in files {
            match self.free_space.disk.remove(&path).await {
                Ok(()) => warn!("deleted {path}, which a repair had set aside, since the disk is short of room"),
                Err(error) => warn!("cannot delete {path}: {error}"),
            }
        }
        Ok(())
    }

    /// Resizes the reserve on each disk. It holds no data, so a failure does not stop the member.
    async fn keep_reserves(&self, usage: &Usage) {
        let for_log = usage.log_available.map(|_| (Volume::Log, usage.reserve));
        for (volume, bytes) in [(Volume::Data, usage.reserve_wanted())].into_iter().chain(for_log) {
            if let Err(error) = self.free_space.disk.keep_reserve(volume, bytes).await {
                debug!("cannot reserve {bytes} bytes: {error}");
            }
        }
    }
}
