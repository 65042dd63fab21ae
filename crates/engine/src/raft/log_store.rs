//! openraft's log storage, over the WAL and the member's record.

use std::fmt::Debug;
use std::io;
use std::ops::{Bound, Range, RangeBounds};
use std::sync::Arc;

use openraft::storage::{IOFlushed, LogState, RaftLogReader, RaftLogStorage};
use quorate_log::LogIndex;
use quorate_rt::{Event, Runtime};

use super::types::{Convert, RaftEntry, RaftLogId, RaftVote, Types};
use crate::machine::StateMachine;
use crate::shared::Shared;

pub struct LogStore<R: Runtime, M: StateMachine>(pub Arc<Shared<R, M>>);

impl<R: Runtime, M: StateMachine> LogStore<R, M> {
    fn read(&self, indexes: Range<LogIndex>, bytes_max: u64) -> io::Result<Vec<RaftEntry>> {
        let stored_entries = self.0.storage.wal.log().entries_in(indexes, bytes_max);
        stored_entries
            .iter()
            .map(|stored| stored.entry().map(Convert::to_raft).map_err(|damage| self.0.fail(damage)))
            .collect()
    }
}

impl<R: Runtime, M: StateMachine> RaftLogReader<Types<R>> for LogStore<R, M> {
    async fn try_get_log_entries<B>(&mut self, indexes: B) -> io::Result<Vec<RaftEntry>>
    where
        B: RangeBounds<u64> + Clone + Debug + Send,
    {
        let start = match indexes.start_bound() {
            Bound::Included(&first) => first,
            Bound::Excluded(&before) => before.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match indexes.end_bound() {
            Bound::Included(&last) => last.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => u64::MAX,
        };
        self.read(LogIndex(start)..LogIndex(end), u64::MAX)
    }

    async fn limited_get_log_entries(&mut self, start: u64, end: u64) -> io::Result<Vec<RaftEntry>> {
        let entries = self.read(LogIndex(start)..LogIndex(end), self.0.config.limits.append_bytes)?;
        // If the start was purged meanwhile, openraft would mistake the remaining entries for those
        // that the follower needs next.
        Ok(if entries.first().is_some_and(|first| first.log_id.index == start) { entries } else { Vec::new() })
    }

    async fn read_vote(&mut self) -> io::Result<Option<RaftVote>> {
        Ok(self.0.storage.identity.record().vote.map(Convert::to_raft))
    }
}

impl<R: Runtime, M: StateMachine> RaftLogStorage<Types<R>> for LogStore<R, M> {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types<R>>> {
        let log = self.0.storage.wal.log();
        Ok(LogState {
            last_purged_log_id: log.purged().map(Convert::to_raft),
            last_log_id: log.last().map(Convert::to_raft),
        })
    }

    async fn get_log_reader(&mut self) -> Self {
        Self(self.0.clone())
    }

    async fn save_vote(&mut self, vote: &RaftVote) -> io::Result<()> {
        // openraft assumes that once a vote is durable, all earlier writes are too, so the WAL is flushed first.
        *self.0.last_vote.lock() = R::now();
        self.0.flush().await?;
        let saved = self.0.storage.identity.update(|record| record.vote = Some(Convert::from_raft(*vote))).await;
        *self.0.last_vote.lock() = R::now();
        saved.map_err(|fault| self.0.fail(fault))
    }

    async fn append<I>(&mut self, entries: I, flushed: IOFlushed<Types<R>>) -> io::Result<()>
    where
        I: IntoIterator<Item = RaftEntry, IntoIter: Send> + Send,
    {
        let entries = entries.into_iter().map(Convert::from_raft);
        let unwritten_bytes = self.0.storage.wal.append(entries, |_durable| flushed.io_completed(Ok(())));
        if unwritten_bytes >= self.0.config.limits.unwritten_bytes {
            self.0.flush().await?;
        }
        Ok(())
    }

    async fn truncate_after(&mut self, last: Option<RaftLogId>) -> io::Result<()> {
        R::observe(Event::LogTruncated);
        self.0.storage.wal.truncate(last.map_or(LogIndex(0), |last| LogIndex(last.index + 1)));
        Ok(())
    }

    async fn purge(&mut self, through: RaftLogId) -> io::Result<()> {
        self.0.storage.wal.purge(Convert::from_raft(through));
        Ok(())
    }
}
