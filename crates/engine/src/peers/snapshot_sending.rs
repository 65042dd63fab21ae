//! Streams a snapshot to a member that needs entries which the log has already purged.

use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use quorate_log::MemberId;
use quorate_log::peers::frame::transmission_time;
use quorate_log::proto::peer::{SnapshotChunk, SnapshotInstall, reply, request};
use quorate_log::proto::raft::Vote;
use quorate_log::storage::snapshot::SnapshotFile;
use quorate_rt::task::within;
use quorate_rt::{Lane, Runtime};
use tracing::info;

use super::NoReply;
use crate::machine::StateMachine;
use crate::shared::Shared;

/// The least number of times that one request is tried before the transfer starts over.
const ATTEMPTS: usize = 4;

/// Sends the snapshot to `peer` and has it installed. Returns the receiver's vote.
pub async fn send<R: Runtime, M: StateMachine>(
    shared: &Shared<R, M>,
    peer: MemberId,
    vote: Vote,
    file: SnapshotFile,
) -> Result<Vote, NoReply> {
    let (index, length) = (file.meta().last.unwrap_or_default().index(), file.bytes().len());
    // The id is the same for each attempt, so that one can resume where another broke off.
    // No other leader has this term.
    let transfer = vote.term.rotate_left(40) ^ index.0;
    let (vote, started) = (Some(vote), R::now());
    // Keep the log after the snapshot. Catching up on it should take no longer than the transfer did.
    let hold_log = || {
        let until = R::now() + (R::now() - started).max(5 * shared.config.timing.reply());
        shared.log_holds.lock().insert(peer, (index, until));
    };
    let piece_bytes = shared.config.limits.snapshot_piece_bytes;
    let mut offset = 0;
    while offset < length {
        let data = file.bytes().slice(offset..length.min(offset + piece_bytes));
        let chunk = request::Kind::SnapshotChunk(SnapshotChunk { transfer, offset: offset as u64, data, vote });
        match call_repeatedly(shared, peer, chunk, Duration::ZERO).await? {
            reply::Kind::SnapshotLength(received) if received as usize > offset => offset = received as usize,
            reply::Kind::Vote(vote) => return Ok(vote),
            _ => return Err(NoReply),
        }
        hold_log();
    }
    let install = request::Kind::SnapshotInstall(SnapshotInstall { transfer, length: length as u64, vote });
    match call_repeatedly(shared, peer, install, R::now() - started).await? {
        reply::Kind::Vote(vote) => {
            hold_log();
            info!(peer = format_args!("{peer:x}"), index = index.0, bytes = length, "sent a snapshot");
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

/// Repeats a request that times out, for at least `time_limit`, and accepts a late reply to any attempt.
/// A request that is refused is not repeated.
async fn call_repeatedly<R: Runtime, M: StateMachine>(
    shared: &Shared<R, M>,
    peer: MemberId,
    request: request::Kind,
    time_limit: Duration,
) -> Result<reply::Kind, NoReply> {
    let (give_up, mut calls) = (R::now() + time_limit, FuturesUnordered::new());
    let allowed = (shared.config.timing.election + transmission_time(request.encoded_len())).max(time_limit / 8);
    while calls.len() < ATTEMPTS || R::now() < give_up {
        calls.push(shared.peers.call(peer, Lane::Snapshot, request.clone()));
        if let Some(Some(reply)) = within::<R, _>(allowed, calls.next()).await {
            return reply;
        }
    }
    Err(NoReply)
}
