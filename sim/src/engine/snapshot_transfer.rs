//! Has the leader send a snapshot while one thing goes wrong. Little is sent twice, and nothing damaged is installed.

use std::cell::Cell;
use std::time::Duration;

use quorate_log::proto::peer::frame::Body;
use quorate_log::proto::peer::{Frame, Request, SnapshotChunk, reply, request};

use super::control::{self, covered, drop_frames, has_caught_up, limits, ms, roles, sent_since, timing, until, write};
use super::machine::{Command, block_filler};
use super::{Report, Verdict, ensure_in, run_on, segments};
use crate::check::expect::same;
use crate::cluster;
use crate::dice::Dice;
use crate::env::Host;
use crate::env::disk::FileKind;
use crate::env::network::{Sent, reply_in, request_in};
use crate::env::runtime::elapsed;
use crate::faults::kinds::CrashKind;
use crate::journal::{self, Path};
use crate::run::plan::Setup;

/// The time for a member to start, get a snapshot with no mishap, and announce itself.
const TRANSFER_TIME_MAX: Duration = ms(1500);
/// How often one piece is sent before the transfer starts over.
const ATTEMPTS: usize = 4;

pub fn run(dice: &mut Dice) -> Report {
    let mut setup = Setup::plain(3);
    (setup.limits.catch_up_entries, setup.limits.snapshot_piece_bytes) = (0, dice.pick(&[2000, 5000]));
    setup.timing.election = ms(500);
    run_on(setup, dice, "snapshot transfer", async |dice| {
        let (leader, followers) = roles()?;
        let (follower, command) = (followers[0], Command::new(dice.within(20_000..40_000), 0));
        control::take_down(follower, CrashKind::Killed);
        write(leader, &command).await?;
        control::take_snapshot(leader).await?;
        await_purge(leader, ms(2000)).await?;
        let bytes =
            control::engine(leader)?.stored().0.map_or(0, |file| file.bytes().len() - limits().snapshot_piece_bytes);
        let transfer = Transfer { leader, follower, bytes, since: elapsed() };
        cluster::heal(follower);
        match dice.below(9) {
            0 => transfer.expect(Duration::ZERO, 0).await,
            1..=3 => transfer.lose_a_piece(1 + dice.below(ATTEMPTS + 1), &command, dice).await,
            4 | 5 => transfer.lose_the_verdict(dice.pick(&[1, ATTEMPTS])).await,
            6 => transfer.damage_a_piece().await,
            7 => transfer.install_slowly().await,
            _ => transfer.damage_the_source().await,
        }
    })
}

async fn await_purge(host: Host, time_limit: Duration) -> Verdict {
    let is_purged = || segments::purged(host) == covered(host).map(|last| last.index());
    until("the log behind the snapshot is purged", time_limit, is_purged).await.map(drop)
}

fn chunk_in(frame: &Frame) -> Option<&SnapshotChunk> {
    if let Some(request::Kind::SnapshotChunk(chunk)) = request_in(frame) { Some(chunk) } else { None }
}

pub fn chunk_bytes_since(since: Duration) -> usize {
    chunks_since(since).iter().filter_map(|sent| chunk_in(&sent.frame)).map(|chunk| chunk.data.len()).sum()
}

fn chunks_since(since: Duration) -> Vec<Sent> {
    sent_since(since, |sent| chunk_in(&sent.frame).is_some())
}

/// Drops the first `count` frames that pass the test.
pub fn drop_first(count: usize, test: impl Fn(&Frame) -> bool + 'static) {
    let left = Cell::new(count);
    drop_frames(move |frame| test(frame) && left.replace(left.get().saturating_sub(1)) > 0);
}

struct Transfer {
    leader: Host,
    follower: Host,
    /// The size of the snapshot without its first piece.
    bytes: usize,
    since: Duration,
}

impl Transfer {
    /// Checks that the follower catches up with one install, at most `delay` later than with no mishap.
    async fn expect(&self, delay: Duration, repeated_bytes: usize) -> Verdict {
        let time_left = (self.since + TRANSFER_TIME_MAX + delay).saturating_sub(elapsed());
        until("the follower has caught up", time_left, || has_caught_up(self.follower)).await?;
        // The first piece is also sent while the follower is still down, and to learn where to resume.
        let chunks = chunks_since(self.since);
        let later = chunks.iter().filter_map(|sent| chunk_in(&sent.frame)).filter(|chunk| chunk.offset > 0);
        same(
            "the bytes sent after the first piece",
            later.map(|chunk| chunk.data.len()).sum(),
            self.bytes + repeated_bytes,
        )?;
        same("the snapshots installed", journal::reached(Path::SnapshotInstall), 1)
    }

    /// How long the leader waits for the reply to a piece: an election timeout, and a second for each 64 KiB.
    fn reply_time() -> Duration {
        timing().election + Duration::from_secs(limits().snapshot_piece_bytes as u64) / (64 << 10)
    }

    /// The piece is sent again, and a transfer that starts over resumes. Meanwhile the leader keeps the log after the
    /// snapshot, even if it takes another.
    async fn lose_a_piece(&self, losses: usize, command: &Command, dice: &mut Dice) -> Verdict {
        let piece_bytes = limits().snapshot_piece_bytes;
        let offset = ((1 + dice.below(3)) * piece_bytes) as u64;
        let is_lost = move |frame: &Frame| chunk_in(frame).is_some_and(|chunk| chunk.offset == offset);
        drop_first(losses, is_lost);
        let copies = || sent_since(self.since, |sent| is_lost(&sent.frame));
        until("the transfer is under way", TRANSFER_TIME_MAX, || !copies().is_empty()).await?;
        let starts_over = losses >= ATTEMPTS;
        if !starts_over {
            write(self.leader, command).await?;
            control::take_snapshot(self.leader).await?;
        }
        self.expect(Self::reply_time() * losses as u32, losses * piece_bytes).await?;
        let wait = copies()[1].at - copies()[0].at;
        ensure_in("the wait for a reply", wait, Self::reply_time()..Self::reply_time() + ms(5))?;
        let chunks = chunks_since(copies()[0].at);
        let is_first = |sent: &Sent| chunk_in(&sent.frame).is_some_and(|chunk| chunk.offset == 0);
        let restart = chunks.iter().position(is_first);
        same("the tries before the transfer starts over", restart, starts_over.then_some(ATTEMPTS))?;
        if !starts_over {
            await_purge(self.leader, 11 * timing().election + ms(500)).await?;
        }
        Ok(())
    }

    /// The follower remembers that it has installed the snapshot, so the leader need not send it again.
    async fn lose_the_verdict(&self, losses: usize) -> Verdict {
        drop_first(losses, |frame| matches!(reply_in(frame), Some(reply::Kind::Vote(_))));
        self.expect(Self::reply_time() * losses as u32, 0).await
    }

    /// Installing may take as long as the transfer did, so the leader asks that long before it starts over.
    async fn install_slowly(&self) -> Verdict {
        let (piece_bytes, copies) = (limits().snapshot_piece_bytes, Cell::new(0));
        let is_install = |frame: &Frame| matches!(request_in(frame), Some(request::Kind::SnapshotInstall(_)));
        let slow_offsets = 1..=3 * piece_bytes as u64;
        drop_frames(move |frame| {
            let is_slow = chunk_in(frame).is_some_and(|chunk| slow_offsets.contains(&chunk.offset));
            is_install(frame) || (is_slow && copies.replace(copies.get() + 1) % ATTEMPTS < ATTEMPTS - 1)
        });
        let (delay, installs) = (9 * Self::reply_time(), || sent_since(self.since, |sent| is_install(&sent.frame)));
        until("the leader asks for the install", TRANSFER_TIME_MAX + delay, || !installs().is_empty()).await?;
        let asked = installs()[0].at;
        until("the transfer starts over", 3 * delay, || !chunks_since(asked).is_empty()).await?;
        ensure_in("the wait for the install", chunks_since(asked)[0].at - asked, delay..2 * delay)?;
        let requests = installs().iter().filter(|sent| sent.at < chunks_since(asked)[0].at).count();
        ensure_in("the requests meanwhile", requests, 8..=9)?;
        control::await_all_caught_up().await
    }

    /// The follower refuses the snapshot. The leader finds its own file intact, and sends it again.
    async fn damage_a_piece(&self) -> Verdict {
        let is_later = |frame: &Frame| chunk_in(frame).is_some_and(|chunk| chunk.offset > 0);
        let first_later = || sent_since(self.since, |sent| is_later(&sent.frame)).into_iter().next();
        drop_first(1, is_later);
        until("the transfer is under way", TRANSFER_TIME_MAX, || first_later().is_some()).await?;
        let frame = first_later().map(|sent| sent.frame).unwrap_or_default();
        let mut chunk = chunk_in(&frame).cloned().unwrap_or_default();
        let mut data = chunk.data.to_vec();
        data[100] ^= 1;
        chunk.data = data.into();
        let body = Some(Body::Request(Request { kind: Some(request::Kind::SnapshotChunk(chunk)) }));
        let encoded = control::sign(&Frame { body, ..frame }, self.leader, self.follower);
        cluster::spawn_in(self.follower, |member| async move { _ = member.receive(encoded).await });
        self.expect(TRANSFER_TIME_MAX, self.bytes).await
    }

    /// The follower refuses the snapshot, and so the leader finds the damage long before its scrubber would.
    async fn damage_the_source(&self) -> Verdict {
        journal::with(|journal| journal.consensus.corrupted.insert(self.leader));
        cluster::disk(self.leader)
            .corrupt_at(FileKind::Snapshot, &[block_filler(5); 16], None)
            .ok_or("no such block")?;
        until("the leader finds the damage", TRANSFER_TIME_MAX, || journal::reached(Path::DamageWhileRunning) > 0)
            .await?;
        same("the snapshots installed", journal::reached(Path::SnapshotInstall), 0)?;
        control::await_all_caught_up().await
    }
}
