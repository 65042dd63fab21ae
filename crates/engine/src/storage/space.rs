//! Measures disk space, decides from it what may be written and what has to be freed, and maintains the reserve.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use quorate_log::LogIndex;
use quorate_log::storage::space::Usage;
use quorate_rt::signal::Signal;
use quorate_rt::task::within;
use quorate_rt::{Disk, Runtime, Volume};
use tracing::{debug, warn};

use super::OWN_SNAPSHOT_TMP;
use super::free_space::{Allowance, SpacePlan};
use super::space_estimates::{MeasurementHistory, bytes_in_segments, snapshot_frees_some};
use crate::Engine;
use crate::fault::Fault;
use crate::machine::StateMachine;

const DAMAGED_COUNT_INTERVAL: Duration = Duration::from_secs(10);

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
        let (mut history, started) = (MeasurementHistory::default(), *self.shared.last_contact.lock());
        let (mut damaged, mut damaged_due) = (Vec::new(), None);
        loop {
            // Count the damaged files again, since an operator may delete them.
            // A failure only makes the disk look smaller.
            if damaged_due.is_none_or(|due| !damaged.is_empty() && R::now() >= due) {
                damaged = self.free_space.disk.damaged_files().await.unwrap_or_default();
                damaged_due = Some(R::now() + DAMAGED_COUNT_INTERVAL);
            }
            let Ok(estimate) = self.read(M::snapshot_bytes).await else { return Ok(()) };
            let released = self.free_space.claims.released();
            let usage = self.measure(&mut history, estimate, damaged.iter().map(|(_, bytes)| bytes).sum()).await?;
            let is_short = self.update_space_plan(&mut history, &usage, estimate.is_some(), released);
            // While there is a leader, the damaged files are not the last copy of anything. After a start, the status
            // names the leader of the stored vote although nothing has been heard from it.
            let has_leader = self.shared.status.get().leader.is_some() && *self.shared.last_contact.lock() > started;
            if is_short && has_leader && !self.shared.rebuild.holds_off_leader() {
                self.remove_damaged(std::mem::take(&mut damaged)).await?;
            }
            self.keep_reserves(&usage).await;
            within::<R, _>(2 * self.shared.config.timing.heartbeat, self.free_space.disk.space_changed().notified())
                .await;
        }
    }

    async fn measure(
        &self,
        history: &mut MeasurementHistory,
        estimate: Option<u64>,
        damaged: u64,
    ) -> Result<Usage, Fault> {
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
            bytes_in_segments(uncovered, end - first, log, entries.bytes_from(LogIndex(0)))
        };
        let mut usage = Usage {
            snapshot,
            unfinished: disk.length_of(OWN_SNAPSHOT_TMP),
            incoming: disk.incoming_bytes(),
            log,
            uncovered_log,
            damaged,
            next_snapshot,
            shrinkage: history.shrinkage(covered, snapshot, next_snapshot),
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
    /// `released` is the total of the claims that had been released when the measurement began.
    fn update_space_plan(
        &self,
        history: &mut MeasurementHistory,
        usage: &Usage,
        is_estimated: bool,
        released: u64,
    ) -> bool {
        let (free_space, storage, now) = (&self.free_space, &self.shared.storage, R::now());
        if storage.snapshots.take_abandoned() {
            history.note_abandoned_snapshot(now, usage);
            self.request_snapshot();
        }
        let is_refusing = now < *free_space.refused_until.lock();
        let is_short = usage.is_short() || is_refusing;
        // A state of unknown size may have shrunk, and only trying a snapshot tells whether it fits.
        let snapshot_fits = (usage.snapshot_fits() || !is_estimated) && history.may_try_again(now, usage);
        let snapshot_needed =
            snapshot_fits && (usage.snapshot_frees_enough() || (is_refusing && snapshot_frees_some(usage)));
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
            backlog_limit: usage.backlog_bytes_max().saturating_add(released),
            claims_limit: usage.entry_bytes_max().saturating_add(released),
            may_exceed: !is_freeing,
        };
        free_space.measured.notify_waiters();

        let removed_bytes = free_space.disk.take_removed_bytes();
        free_space.snapshot_bytes_max.update(|max| *max = history.snapshot_bytes_max(now, usage, removed_bytes, *max));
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
