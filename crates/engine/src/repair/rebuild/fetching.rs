//! One attempt to rebuild: traces the log back to a snapshot, fetches the gaps in both, and writes the new files.

use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use prost::Message;
use quorate_log::peers::frame::transmission_time;
use quorate_log::proto::peer::{FetchBlocks, FetchEntries, reply, request};
use quorate_log::proto::raft::{Entry, LogEnd, LogId};
use quorate_log::storage::snapshot::Assembly;
use quorate_log::{LogIndex, MemberId};
use quorate_rt::task::within;
use quorate_rt::{Durability, Event, Lane, Runtime, Volume};

use super::{Answers, Base, Obstacle};
use crate::Engine;
use crate::fault::Fault;
use crate::machine::StateMachine;
use crate::storage::rebuilt::{self, RebuiltLog};
use crate::storage::{Claim, Staged};

/// How much is asked for at a gap in the member's own snapshot. Damage is seldom larger than a page.
const GAP_BYTES: usize = 4096;

impl<R: Runtime, M: StateMachine> Engine<R, M> {
    /// Writes a snapshot and a log that together are as good as the log that ends at `end`. Returns the last entry in
    /// the snapshot, and the last in either.
    pub(super) async fn rebuild(
        &self,
        end: LogEnd,
        base: Option<Base>,
        answers: &Answers,
    ) -> Result<(Option<LogId>, Option<LogId>), Obstacle> {
        let first_index = base.as_ref().map_or(LogIndex(0), |base| base.snapshot.index() + 1);
        let (mut ids, before) = self.trace_log(end, first_index, answers).await?;
        let covered = match base {
            Some(base) => Some(self.assemble_snapshot(base).await?),
            None => None,
        };
        // A snapshot is committed, so entries that do not follow from it can never be.
        if before != covered {
            ids.clear();
        }
        ids.reverse();
        self.write_log(covered, &ids).await?;
        Ok((covered, ids.last().copied().or(covered)))
    }

    /// The ids from `end` back to `first_index`, and the one before them. Entries that the member lacks are fetched.
    async fn trace_log(
        &self,
        end: LogEnd,
        first_index: LogIndex,
        answers: &Answers,
    ) -> Result<(Vec<LogId>, Option<LogId>), Obstacle> {
        let (rebuild, mut ids, mut next) = (&self.shared.rebuild, Vec::new(), end.last);
        loop {
            let traced = self.with_damaged(|damaged| {
                let traced = damaged.salvage.trace(next, first_index, &mut ids);
                traced.map_err(|missing| (missing, damaged.salvage.gap_start(missing)))
            });
            let (missing, gap_start) = match traced.ok_or(Obstacle::NoSpace)? {
                Ok(before) => return Ok((ids, before)),
                Err(gap) => gap,
            };
            // Fetched entries are held in memory, so beyond the budget a leader gets the chance to send them.
            let is_over_budget = rebuild.fetched_bytes.load(Relaxed) > self.shared.config.limits.unwritten_bytes;
            if is_over_budget && rebuild.holds_off_leader() {
                return Err(Obstacle::TooMuch);
            }
            let fetch = FetchEntries { last: Some(missing), first_index: gap_start.max(first_index).0 };
            // The member's current log comes first, in case a leader has sent some of the entries.
            let mut found = self.entries_for(fetch);
            for &peer in answers.keys() {
                if found.is_none()
                    && let Some(reply::Kind::Entries(run)) = self.fetch(peer, request::Kind::FetchEntries(fetch)).await
                    && run.entries.last().map(Entry::id) == Some(missing)
                {
                    R::observe(Event::EntriesFetched);
                    found = Some(run);
                }
            }
            let run = found.ok_or(Obstacle::Entry(missing))?;
            next = Some(missing);
            rebuild.fetched_bytes.fetch_add(run.encoded_len(), Relaxed);
            self.with_damaged(|damaged| damaged.salvage.insert_run(run));
        }
    }

    /// Writes the snapshot, each block from the first source that has it intact. Returns its last entry.
    async fn assemble_snapshot(&self, Base { snapshot, sources }: Base) -> Result<LogId, Obstacle> {
        let (index, length) = (snapshot.index(), snapshot.length as usize);
        self.check_space(Volume::Data, length).await?;
        let (file, mut assembly) = (self.folder().create(rebuilt::SNAPSHOT).await?, Assembly::new(length));
        let (piece_bytes, mut used) = (self.shared.config.limits.snapshot_piece_bytes, Vec::new());
        let fetched_bytes = if sources.contains(&self.id()) { GAP_BYTES.min(piece_bytes) } else { piece_bytes };
        while let Some(offset) = assembly.wanted() {
            let fetch =
                |bytes| FetchBlocks { snapshot: Some(snapshot), offset: offset as u64, bytes_max: bytes as u64 };
            let mut blocks = Bytes::new();
            for &source in &sources {
                if source == self.id() {
                    blocks = assembly.accept(&self.blocks_for(fetch(piece_bytes), true).await);
                } else if let Some(reply::Kind::Blocks(fetched)) =
                    self.fetch(source, request::Kind::FetchBlocks(fetch(fetched_bytes))).await
                {
                    blocks = assembly.accept(&fetched);
                }
                if !blocks.is_empty() {
                    used.extend((!used.contains(&source)).then_some(source));
                    break;
                }
            }
            if blocks.is_empty() {
                return Err(Obstacle::Block { index, offset });
            }
            let _claim = self.claim_space(Volume::Data, blocks.len()).await?;
            file.write(offset, blocks, Durability::Synced).await?;
        }
        for (offset, bytes) in assembly.finish(used.len() == 1).ok_or(Obstacle::MixedSnapshots(index))? {
            file.write(offset, bytes, Durability::Synced).await?;
        }
        if used.len() > 1 {
            R::observe(Event::SnapshotsCombined);
        }
        let staged = Staged::new(&file, length);
        let load = move || {
            let file = staged?.file;
            M::load(&file)?;
            Ok(file.meta().last.filter(|last| last.index() == index))
        };
        match R::blocking(load).await {
            Ok(Some(last)) => Ok(last),
            Ok(None) | Err(Fault::Damaged(_)) => Err(Obstacle::Block { index, offset: length }),
            Err(fault) => Err(fault.into()),
        }
    }

    async fn write_log(&self, covered: Option<LogId>, ids: &[LogId]) -> Result<(), Obstacle> {
        let folder_id = self.shared.storage.identity.record().folder_id;
        self.check_space(Volume::Log, 0).await?;
        let mut log = RebuiltLog::create(&self.folder(), folder_id, covered).await?;
        let (mut entries, mut bytes) = (Vec::new(), 0);
        for id in ids {
            let found = self.with_damaged(|damaged| damaged.salvage.entry_and_previous(*id)).flatten();
            let (entry, _) = found.ok_or(Obstacle::Entry(*id))?;
            bytes += entry.encoded_len();
            entries.push(entry);
            if bytes as u64 >= self.shared.config.limits.append_bytes || Some(id) == ids.last() {
                let _claim = self.claim_space(Volume::Log, std::mem::take(&mut bytes)).await?;
                log.append(&std::mem::take(&mut entries)).await?;
            }
        }
        Ok(log.finish().await?)
    }

    async fn claim_space(&self, volume: Volume, bytes: usize) -> Result<Claim, Obstacle> {
        self.shared.rebuild.attempt.lock().written_bytes += bytes as u64;
        self.shared.storage.snapshots.claim_space(volume, bytes).await?.ok_or(Obstacle::NoSpace)
    }

    async fn check_space(&self, volume: Volume, bytes: usize) -> Result<(), Obstacle> {
        let fits = self.shared.storage.snapshots.has_space_for(volume, bytes).await?;
        if fits { Ok(()) } else { Err(Obstacle::NoSpace) }
    }

    /// Asks a peer, and asks again after ever longer waits, since one lost frame would waste the whole attempt. Earlier
    /// requests stay open for the sake of slow links. A peer that never answers is not asked again in this attempt.
    async fn fetch(&self, peer: MemberId, request: request::Kind) -> Option<reply::Kind> {
        let (timing, limits, attempt) =
            (self.shared.config.timing, self.shared.config.limits, &self.shared.rebuild.attempt);
        if attempt.lock().silent_peers.contains(&peer) {
            return None;
        }
        let reply_bytes = limits.snapshot_piece_bytes.max(limits.append_bytes as usize);
        let mut time_left = 2 * timing.election + transmission_time(reply_bytes);
        let (mut calls, mut wait) = (FuturesUnordered::new(), timing.election / 2);
        while !time_left.is_zero() {
            calls.push(self.shared.peers.call(peer, Lane::Snapshot, request.clone()));
            if let Some(reply) = within::<R, _>(wait, calls.next()).await {
                return reply?.ok();
            }
            time_left -= wait;
            wait = time_left.min(2 * wait);
        }
        attempt.lock().silent_peers.insert(peer);
        None
    }
}
