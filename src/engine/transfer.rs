//! Streams a snapshot to a member that the log can no longer reach.

use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tracing::{info, warn};

use super::Engine;
use super::env::{Durability, Lane, Runtime};
use super::fault::Fault;
use super::machine::StateMachine;
use super::peers::NoReply;
use super::raft::SnapshotData;
use super::shared::Shared;
use super::storage::{INCOMING, OpenFile, Staged};
use super::task::within;
use crate::core::MemberId;
use crate::core::frame::{could_have, transmission_time};
use crate::core::proto::peer::{Append, SnapshotChunk, SnapshotDamaged, SnapshotInstall, reply, request};
use crate::core::proto::raft::Vote;
use crate::core::snapshot::SnapshotFile;

/// Tries at one request before the transfer starts over.
const ATTEMPTS: usize = 4;
/// What has come of a snapshot is deleted once no more has for this long.
const SILENCE_MAX: Duration = Duration::from_secs(120);

/// Returns the receiver's vote.
pub async fn send<R: Runtime, M: StateMachine>(
    shared: &Shared<R, M>,
    peer: MemberId,
    vote: Vote,
    file: SnapshotFile,
) -> Result<Vote, NoReply> {
    let (index, length) = (file.meta().last.unwrap_or_default().index, file.bytes().len());
    // The same for each try, so that one can go on where another broke off. No other leader has this term.
    let transfer = vote.term.rotate_left(40) ^ index;
    let (vote, started) = (Some(vote), R::now());
    // Catching up on what was written meanwhile should take no longer than the transfer did.
    let hold_log = || {
        let until = R::now() + (R::now() - started).max(5 * shared.config.timing.reply());
        shared.log_holds.lock().insert(peer, (index, until));
    };
    let piece_bytes = shared.config.limits.snapshot_piece_bytes;
    let mut offset = 0;
    while offset < length {
        let data = file.bytes().slice(offset..length.min(offset + piece_bytes));
        let chunk = request::Kind::SnapshotChunk(SnapshotChunk { transfer, offset: offset as u64, data, vote });
        match insist(shared, peer, chunk, Duration::ZERO).await? {
            reply::Kind::SnapshotLength(received) if received as usize > offset => offset = received as usize,
            reply::Kind::Vote(vote) => return Ok(vote),
            _ => return Err(NoReply),
        }
        hold_log();
    }
    let install = request::Kind::SnapshotInstall(SnapshotInstall { transfer, length: length as u64, vote });
    match insist(shared, peer, install, R::now() - started).await? {
        reply::Kind::Vote(vote) => {
            hold_log();
            info!(peer = format_args!("{peer:x}"), index, bytes = length, "sent a snapshot");
            Ok(vote)
        }
        reply::Kind::SnapshotDamaged(_) => {
            if let Err(damage) = R::blocking(move || file.scrub(0, usize::MAX)).await {
                shared.fail(damage);
            }
            Err(NoReply)
        }
        _ => Err(NoReply),
    }
}

/// Repeats a request that times out, for at least `patience`, and takes a late reply to any try.
/// One that is refused is not repeated.
async fn insist<R: Runtime, M: StateMachine>(
    shared: &Shared<R, M>,
    peer: MemberId,
    request: request::Kind,
    patience: Duration,
) -> Result<reply::Kind, NoReply> {
    let (give_up, mut calls) = (R::now() + patience, FuturesUnordered::new());
    let allowed = (shared.config.timing.election + transmission_time(request.encoded_len())).max(patience / 8);
    while calls.len() < ATTEMPTS || R::now() < give_up {
        calls.push(shared.peers.call(peer, Lane::Snapshot, request.clone()));
        if let Some(Some(reply)) = within::<R, _>(allowed, calls.next()).await {
            return reply;
        }
    }
    Err(NoReply)
}

/// The one snapshot that a member is receiving.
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
    /// The disk had no room for this much of it.
    TooLarge {
        transfer: u64,
        length: usize,
    },
    /// Kept for a sender that missed the answer.
    Finished {
        transfer: u64,
        reply: Option<reply::Kind>,
    },
}

impl<R: Runtime, M: StateMachine> Engine<R, M> {
    pub(super) async fn receive_chunk(&self, chunk: SnapshotChunk) -> Option<reply::Kind> {
        let own_vote = self.shared.storage.identity.record().vote.unwrap_or_default();
        if own_vote.term > chunk.vote?.term {
            return Some(reply::Kind::Vote(own_vote));
        }
        self.heard_from_leader();
        self.store_chunk(chunk).await.map_err(|fault| self.shared.fail(fault)).ok()?
    }

    async fn store_chunk(&self, chunk: SnapshotChunk) -> Result<Option<reply::Kind>, Fault> {
        let (mut incoming, snapshots) = (self.incoming.lock().await, &self.shared.storage.snapshots);
        match &*incoming {
            // The install outlasted its sender's patience.
            Incoming::Finished { transfer, reply: reply @ Some(reply::Kind::Vote(_)) }
                if *transfer == chunk.transfer =>
            {
                return Ok(reply.clone());
            }
            Incoming::Arriving { transfer, .. } if *transfer == chunk.transfer => {}
            &Incoming::TooLarge { transfer, length }
                if transfer == chunk.transfer && !snapshots.has_room_for(length).await? =>
            {
                self.room.note_refusal(R::now());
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
            if !snapshots.has_room_for(size).await? {
                warn!("refused the leader's snapshot, since the disk has no room for it");
                *incoming = Incoming::TooLarge { transfer: chunk.transfer, length: *length + size };
                self.room.note_refusal(R::now());
                return snapshots.discard_incoming().await.map(|()| None);
            }
            file.write(*length, chunk.data, Durability::Synced).await?;
            *length += size;
        }
        Ok(Some(reply::Kind::SnapshotLength(*length as u64)))
    }

    pub(super) async fn discard_forsaken_snapshot(&self) -> Result<(), Fault> {
        let Ok(mut incoming) = self.incoming.try_lock() else { return Ok(()) };
        if matches!(*incoming, Incoming::Arriving { heard_at, .. } if R::now() > heard_at + SILENCE_MAX) {
            *incoming = Incoming::None;
            self.shared.storage.snapshots.discard_incoming().await?;
        }
        Ok(())
    }

    pub(super) async fn install_received(&self, install: SnapshotInstall) -> Option<reply::Kind> {
        // Held to the end, so that no other transfer replaces the file before it has its name.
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
        if meta.last.is_none() || meta.membership.is_none() || !could_have(&vote, meta.last) {
            return None;
        }
        if !self.may_follow(vote, meta.last.map(|last| (last, None))) {
            return None;
        }
        // Installing what the log already holds would take raft's account of its writes backwards, which it asserts
        // against. Such a snapshot says only that the entry is committed.
        if meta.last.is_some_and(|last| self.shared.storage.wal.log().holds(last)) {
            let commit = Append { vote: Some(vote), previous: meta.last, committed: meta.last, ..Append::default() };
            return match self.answer_append(commit).await? {
                reply::Kind::Done(_) => Some(reply::Kind::Vote(vote)),
                higher @ reply::Kind::Vote(_) => Some(higher),
                _ => None,
            };
        }
        let response = self.raft.install_full_snapshot(vote.into(), data.with_meta()).await.ok()?;
        Some(reply::Kind::Vote(response.vote.into()))
    }
}
