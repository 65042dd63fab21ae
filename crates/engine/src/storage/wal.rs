//! The log in memory and its group commit: all that gathers during one sync goes out in the next.

use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use quorate_log::LogIndex;
use quorate_log::proto::raft::wal_record::Record;
use quorate_log::proto::raft::{Entry, LogEnd, LogId};
use quorate_log::storage::damage::{Damage, Problem};
use quorate_log::storage::raft_log::Log;
use quorate_log::storage::wal;
use quorate_log::storage::wal::Write;
use quorate_rt::Runtime;
use tokio::sync::{Notify, oneshot};

use super::segments::Segments;
use crate::fault::Fault;
use crate::meters::Histogram;

/// Proof that a write is durable. Only the WAL's writer can create one, after a sync.
pub struct Durable(());

type OnDurable = Box<dyn FnOnce(Durable) + Send>;

#[derive(Default)]
struct Unwritten {
    records: Vec<Record>,
    /// The ids of the entries among `records`.
    ids: Vec<LogId>,
    bytes: usize,
    on_durable_callbacks: Vec<OnDurable>,
    /// Make a write even if there is no record, to prove that the previous write was synced.
    seal: bool,
}

#[derive(Default)]
struct State {
    log: Log,
    unwritten: Unwritten,
    /// Since when the last write, which holds records, has been waiting for an empty write to follow it.
    unsealed_since: Option<Duration>,
    unsealed: bool,
    writing_since: Option<Duration>,
    last_written: Duration,
    /// The segment and the offset at which the last synced write ends.
    durable_end: (u64, u64),
    committed_as_written: Option<LogId>,
    /// Where the log ends without the unwritten records.
    end_as_written: LogEnd,
}

#[derive(Clone, Default)]
pub struct Wal {
    state: Arc<Mutex<State>>,
    work: Arc<Notify>,
    pub write_times: Arc<Histogram>,
}

impl State {
    fn note_written(&mut self, now: Duration) {
        (self.writing_since, self.last_written) = (None, now);
    }
}

impl Wal {
    pub(super) fn new(log: Log) -> Self {
        Self {
            state: Arc::new(Mutex::new(State { end_as_written: log.end(), log, ..State::default() })),
            ..Self::default()
        }
    }

    pub fn log(&self) -> impl Deref<Target = Log> {
        MutexGuard::map(self.state.lock(), |state| &mut state.log)
    }

    /// Appends entries, which can be read at once, and calls `on_durable` after they are synced.
    /// Returns how many bytes now wait to be written.
    pub fn append(
        &self,
        entries: impl IntoIterator<Item = Entry>,
        on_durable: impl FnOnce(Durable) + Send + 'static,
    ) -> usize {
        self.change(|log, unwritten| {
            for entry in entries {
                let record = log.append(&entry);
                unwritten.bytes += record.encoded_len();
                unwritten.records.push(record);
                unwritten.ids.push(entry.id());
            }
            unwritten.on_durable_callbacks.push(Box::new(on_durable));
            unwritten.bytes
        })
    }

    /// Notes that `id` is committed, for the next write to record.
    /// After a restart, that tells entries which a leader may replace from a log that has diverged.
    pub fn note_committed(&self, id: LogId) {
        self.state.lock().log.note_committed(id);
    }

    pub fn truncate(&self, from: LogIndex) {
        self.change(|log, unwritten| unwritten.records.extend([log.truncate(from), Record::End(log.end())]));
    }

    pub fn purge(&self, through: LogId) {
        self.change(|log, unwritten| unwritten.records.extend([log.purge(through), Record::End(log.end())]));
    }

    pub(super) fn align_with(&self, snapshot: Option<LogId>) -> Result<(), Problem> {
        self.change(|log, unwritten| {
            let records = log.align_with(snapshot)?;
            let end = (!records.is_empty()).then(|| Record::End(log.end()));
            unwritten.records.extend(records.into_iter().chain(end));
            Ok(())
        })
    }

    /// Waits until every change so far is durable. It never returns if the disk fails, since the member then halts.
    pub async fn flush(&self) {
        let (done, flushed) = oneshot::channel();
        self.append([], |durable| drop(done.send(durable)));
        if flushed.await.is_err() {
            std::future::pending().await
        }
    }

    /// Appends an empty write once the WAL has been idle for `idle`. Corruption of the very last write cannot be told
    /// from a torn write, and a write after it proves that it was synced.
    pub fn seal_if_idle(&self, now: Duration, idle: Duration) {
        let mut state = self.state.lock();
        if state.unsealed && now >= *state.unsealed_since.get_or_insert(now) + idle {
            state.unwritten.seal = true;
            self.work.notify_one();
        }
    }

    /// The segment and offset at which the last synced write ends. Both are zero until the first write since the start.
    pub fn durable_end(&self) -> (u64, u64) {
        self.state.lock().durable_end
    }

    pub fn idle_for(&self, now: Duration) -> Duration {
        now.saturating_sub(self.state.lock().last_written)
    }

    /// How long the write under way has taken so far.
    pub fn stalled_for(&self, now: Duration) -> Duration {
        self.state.lock().writing_since.map_or(Duration::ZERO, |since| now.saturating_sub(since))
    }

    fn change<T>(&self, change: impl FnOnce(&mut Log, &mut Unwritten) -> T) -> T {
        let mut state = self.state.lock();
        let State { log, unwritten, .. } = &mut *state;
        let result = change(log, unwritten);
        drop(state);
        self.work.notify_one();
        result
    }

    pub(super) async fn run_writer<R: Runtime>(self, mut segments: Segments) -> Result<(), Fault> {
        loop {
            self.work.notified().await;
            let began = R::now();
            self.state.lock().writing_since = Some(began);
            if self.write_once(&mut segments).await? {
                self.write_times.record(R::now() - began);
            }
            self.state.lock().note_written(R::now());
        }
    }

    /// Writes and syncs all that is pending, and returns whether there was anything to write.
    pub(super) async fn write_once(&self, segments: &mut Segments) -> Result<bool, Fault> {
        let (Unwritten { mut records, ids, on_durable_callbacks, seal, .. }, purged, committed, ends) = {
            let mut state = self.state.lock();
            let committed = state.log.committed().filter(|&id| Some(id) != state.committed_as_written);
            let after = state.log.end();
            let before = std::mem::replace(&mut state.end_as_written, after);
            (std::mem::take(&mut state.unwritten), state.log.purged(), committed, (before, after))
        };
        let due = seal || !records.is_empty();
        if due {
            let (unsealed, purges) =
                (!records.is_empty(), records.iter().any(|record| matches!(record, Record::Purge(_))));
            records.extend(committed.map(Record::Committed));
            let write = Write::new([Record::End(ends.0)].into_iter().chain(records), ends.1);
            let (location, written) = segments.write(&write, ends.0, ids.iter().map(|id| id.index()).max()).await?;
            let records = wal::records_of(&written);
            let records = records.ok_or_else(|| {
                Damage::new(wal::segment_path(location.segment), location.offset, Problem::Undecodable)
            })?;
            let entries =
                records.filter_map(|record| if let Record::Entry(entry) = record { Some(entry) } else { None });

            let mut state = self.state.lock();
            ids.into_iter().zip(entries).for_each(|(id, mapped)| state.log.relocate(id, mapped, location));
            (state.unsealed, state.unsealed_since) = (unsealed, None);
            state.committed_as_written = committed.or(state.committed_as_written);
            state.durable_end = (location.segment, (location.offset + written.len()) as u64);
            if let Some(purged) = purged.filter(|_| purges) {
                segments.release(purged.index());
            }
        }
        on_durable_callbacks.into_iter().for_each(|reply_sender| reply_sender(Durable(())));
        Ok(due)
    }
}
