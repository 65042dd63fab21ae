//! Receives a snapshot from the leader, checks it, and installs it.

use std::time::Duration;

use quorate_log::peers::frame::could_hold_entry;
use quorate_log::proto::peer::{Append, SnapshotChunk, SnapshotDamaged, SnapshotInstall, reply};
use quorate_log::proto::raft::Vote;
use quorate_rt::{Durability, Runtime, Volume};
use tracing::warn;

use crate::Engine;
use crate::fault::Fault;
use crate::machine::StateMachine;
use crate::raft::SnapshotData;
use crate::storage::{INCOMING, OpenFile, Staged};

/// A partly received snapshot is deleted once no chunk has arrived for this long.
const SILENCE_MAX: Duration = Duration::from_secs(120);

/// The state of the snapshot transfer that a member is receiving. There is at most one.
#[derive(Default)]
pub enum Incoming {
    #[default]
    None,
    Arriving {
        transfer: u64,
        file: OpenFile,
        length: usize,
        heard_at: Duration,
    },
    /// The disk had no space for `length` bytes of the snapshot.
    TooLarge {
        transfer: u64,
        length: usize,
    },
    /// The transfer has ended. Its reply is kept in case the sender missed it.
    Finished {
        transfer: u64,
        reply: Option<reply::Kind>,
    },
}

impl<R: Runtime, M: StateMachine> Engine<R, M> {
    pub(crate) async fn receive_chunk(&self, chunk: SnapshotChunk) -> Option<reply::Kind> {
        let own_vote = self.shared.storage.identity.record().vote.unwrap_or_default();
        if own_vote.term() > chunk.vote?.term() {
            return Some(reply::Kind::Vote(own_vote));
        }
        self.heard_from_leader();
        self.store_chunk(chunk).await.map_err(|fault| self.shared.fail(fault)).ok()?
    }

    async fn store_chunk(&self, chunk: SnapshotChunk) -> Result<Option<reply::Kind>, Fault> {
        let (mut incoming, snapshots) = (self.incoming.lock().await, &self.shared.storage.snapshots);
        match &*incoming {
            // The install took so long that the sender timed out and began the transfer again.
            Incoming::Finished { transfer, reply: reply @ Some(reply::Kind::Vote(_)) }
                if *transfer == chunk.transfer =>
            {
                return Ok(reply.clone());
            }
            Incoming::Arriving { transfer, .. } if *transfer == chunk.transfer => {}
            &Incoming::TooLarge { transfer, length }
                if transfer == chunk.transfer && !snapshots.has_space_for(Volume::Data, length).await? =>
            {
                self.free_space.note_refusal(R::now());
                return Ok(None);
            }
            _ if chunk.offset == 0 => {
                let file = snapshots.create(INCOMING).await?;
                *incoming = Incoming::Arriving { transfer: chunk.transfer, file, length: 0, heard_at: R::now() };
            }
            _ => return Ok(None),
        }
        let Incoming::Arriving { file, length, heard_at, .. } = &mut *incoming else { return Ok(None) };
        *heard_at = R::now();
        if chunk.offset == *length as u64 {
            let size = chunk.data.len();
            let Some(_claim) = snapshots.claim_space(Volume::Data, size).await? else {
                warn!("refused the leader's snapshot, since the disk has no room for it");
                *incoming = Incoming::TooLarge { transfer: chunk.transfer, length: *length + size };
                self.free_space.note_refusal(R::now());
                return snapshots.discard_incoming().await.map(|()| None);
            };
            file.write(*length, chunk.data, Durability::Synced).await?;
            *length += size;
        }
        Ok(Some(reply::Kind::SnapshotLength(*length as u64)))
    }

    pub(crate) async fn discard_abandoned_snapshot(&self) -> Result<(), Fault> {
        let Ok(mut incoming) = self.incoming.try_lock() else { return Ok(()) };
        if matches!(*incoming, Incoming::Arriving { heard_at, .. } if R::now() > heard_at + SILENCE_MAX) {
            *incoming = Incoming::None;
            self.shared.storage.snapshots.discard_incoming().await?;
        }
        Ok(())
    }

    pub(crate) async fn install_received(&self, install: SnapshotInstall) -> Option<reply::Kind> {
        // Hold the lock to the end, so that no other transfer replaces the file before it gets its final name.
        let mut incoming = self.incoming.lock().await;
        let reply = match &*incoming {
            Incoming::Finished { transfer, reply } if *transfer == install.transfer => return reply.clone(),
            Incoming::Arriving { transfer, file, length, .. }
                if (*transfer, *length as u64) == (install.transfer, install.length) =>
            {
                self.install(Staged::new(file, *length), install.vote?).await
            }
            _ => return None,
        };
        *incoming = Incoming::Finished { transfer: install.transfer, reply: reply.clone() };
        let tidied = self.shared.storage.snapshots.discard_incoming().await;
        tidied.map_err(|fault| self.shared.fail(fault)).ok().and(reply)
    }

    async fn install(&self, staged: Result<Staged, Fault>, vote: Vote) -> Option<reply::Kind> {
        let checked = R::blocking(move || {
            let staged = staged?;
            staged.file.scrub(0, usize::MAX)?;
            let loaded = M::load(&staged.file)?;
            Ok::<_, Fault>(SnapshotData::<M>::Received(staged, loaded))
        });
        let data = match checked.await {
            Ok(data) => data,
            Err(Fault::Damaged(damage)) => {
                warn!("refused the leader's snapshot: {damage}");
                return Some(reply::Kind::SnapshotDamaged(SnapshotDamaged {}));
            }
            Err(fault) => return Err(self.shared.fail(fault)).ok(),
        };
        let meta = data.file().meta();
        if meta.last.is_none() || meta.membership.is_none() || !could_hold_entry(&vote, meta.last) {
            return None;
        }
        if !self.may_accept_from_leader(vote, meta.last.map(|last| (last, None))) {
            return None;
        }
        // Installing a snapshot that the log already holds would move openraft's write progress backwards, and fail an
        // assertion. Such a snapshot says only that its last entry is committed.
        if meta.last.is_some_and(|last| self.shared.storage.wal.log().holds(last)) {
            let commit = Append { vote: Some(vote), previous: meta.last, committed: meta.last, ..Append::default() };
            return match self.answer_append(commit).await? {
                reply::Kind::Done(_) => Some(reply::Kind::Vote(vote)),
                higher @ reply::Kind::Vote(_) => Some(higher),
                _ => None,
            };
        }
        self.raft.truncate_later_terms(vote, meta.last?, &self.shared.storage.wal).await;
        self.raft.install_snapshot(vote, data).await.map(reply::Kind::Vote)
    }
}
