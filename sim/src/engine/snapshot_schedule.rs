//! Checks when snapshots are taken, and what is kept after one, against the rules of the storage format.

use std::ops::Range;

use prost::Message;
use quorate_log::proto::raft::entry::Payload;
use quorate_log::proto::raft::{Batch, Entry};
use quorate_log::storage::snapshot;
use quorate_log::storage::wal::SECTOR_BYTES;

use super::control::{self, covered, engine, last_applied, limits, ms, roles, timing, until, write};
use super::machine::{BLOCK_BYTES, Command};
use super::{Report, Verdict, ensure_in, meters, run_on, segments};
use crate::check::expect::same;
use crate::dice::Dice;
use crate::env::Host;
use crate::env::runtime::pause_for;
use crate::faults::kinds::CrashKind;
use crate::run::plan::Setup;
use crate::{cluster, journal};

pub fn run(dice: &mut Dice) -> Report {
    let mut setup = Setup::plain(dice.pick(&[1, 1, 2, 2, 3]));
    setup.old_releases = u8::from(dice.percent(20));
    let limits = &mut setup.limits;
    (limits.snapshot_commands, limits.snapshot_log_bytes) = (dice.pick(&[2, 5, 12, 1000]), dice.within(4000..20_000));
    (limits.catch_up_entries, limits.catch_up_bytes) =
        (dice.pick(&[0, 3, 10, 5000]), dice.pick(&[1500, 6000, 1 << 20]));
    (limits.first_segment_bytes, limits.segment_bytes) = (dice.pick(&[1024, 2048]), dice.pick(&[4096, 32 << 10]));
    limits.snapshot_piece_bytes = dice.pick(&[3000, 8000]);
    let is_at_an_entry = setup.members > 1 && setup.old_releases == 0;
    run_on(setup, dice, "snapshot schedule", async |dice| {
        let (leader, state_bytes_max) = (roles()?.0, dice.pick(&[2000, 12_000, 30_000]));
        let mut model = Model { is_at_an_entry, ..Model::default() };
        for _ in 0..50 {
            let padding_bytes = dice.pick(&[0, 100, 300, 900, 2500]);
            let command = Command {
                wants_snapshot: dice.percent(2),
                ..Command::new(dice.within(0..state_bytes_max), padding_bytes)
            };
            write(leader, &command).await?;
            if command.wants_snapshot || model.is_due(0) {
                model.expect_snapshot().await?;
            } else if model.is_due(2500) || dice.percent(10) {
                // Members look whether a snapshot is due at every second heartbeat.
                pause_for(2 * timing().heartbeat + ms(50)).await;
                same("the snapshots begun", control::state(leader, |state| state.times_frozen)?, model.snapshots)?;
                segments::check(leader)?;
            }
        }
        if is_at_an_entry && dice.percent(50) {
            take_one_alone(roles()?.1[0]).await
        } else {
            seal_the_wal(leader).await
        }
    })
}

fn entries(indexes: Range<u64>) -> Vec<Entry> {
    let applied = |index| journal::with(|journal| journal.consensus.applied[index as usize].0.clone());
    indexes.map(applied).collect()
}

fn batch_in(entry: &Entry) -> Batch {
    if let Some(Payload::Batch(batch)) = &entry.payload {
        Batch::decode(&batch[..]).unwrap_or_default()
    } else {
        Batch::default()
    }
}

fn bytes_of(entries: &[Entry]) -> u64 {
    entries.iter().map(|entry| entry.encoded_len() as u64).sum()
}

fn log_end() -> u64 {
    last_applied().map_or(0, |last| last.index + 1)
}

/// What every member should have on its disk.
#[derive(Default)]
struct Model {
    /// Whether the leader asks for snapshots through the log.
    is_at_an_entry: bool,
    snapshots: usize,
    snapshot_bytes: u64,
    pieces: u64,
    first_uncovered: u64,
    first_kept: u64,
}

impl Model {
    /// Whether a snapshot is due, or would be after one more command of `more_bytes`, if that is not zero.
    fn is_due(&self, more_bytes: u64) -> bool {
        let since = entries(self.first_uncovered..log_end());
        let commands = since.iter().map(|entry| batch_in(entry).commands.len() as u64).sum::<u64>() + more_bytes.min(1);
        // On average, half a sector of padding lies between two entries.
        let grown = bytes_of(&since) + (since.len() as u64 - 1) * SECTOR_BYTES as u64 / 2 + more_bytes;
        (commands >= limits().snapshot_commands && grown >= self.snapshot_bytes / 2)
            || (grown > limits().snapshot_log_bytes && grown > self.snapshot_bytes)
    }

    async fn expect_snapshot(&mut self) -> Verdict {
        let index = log_end() - 1 + u64::from(self.is_at_an_entry);
        let is_taken = || cluster::hosts().all(|host| covered(host).is_some_and(|last| last.index >= index));
        until("every member has taken the snapshot that is due", 4 * timing().heartbeat + ms(350), is_taken).await?;
        pause_for(2 * timing().heartbeat + ms(250)).await;
        same("the end of the log after a snapshot", log_end(), index + 1)?;
        same(
            "whether an entry asked for it",
            batch_in(&entries(index..index + 1)[0]).takes_snapshot,
            self.is_at_an_entry,
        )?;

        let path = snapshot::path(quorate_log::LogIndex(index));
        let pieces = Vec::from_iter(cluster::disk(0).writes_to(&path).iter().map(|piece| piece.len() as u64));
        let piece_bytes = limits().snapshot_piece_bytes as u64;
        pieces
            .iter()
            .rev()
            .skip(1)
            .try_for_each(|&bytes| ensure_in("a piece", bytes, piece_bytes..piece_bytes + BLOCK_BYTES + 50))?;
        ensure_in("the last piece", pieces.last().copied().unwrap_or(0), 1..piece_bytes + 2 * BLOCK_BYTES)?;
        (self.snapshots, self.pieces) = (self.snapshots + 1, self.pieces + pieces.len() as u64);
        (self.snapshot_bytes, self.first_uncovered) = (pieces.iter().sum(), index + 1);
        same("the pieces that are timed", meters::samples_in(engine(0)?.snapshot_write_times()), self.pieces)?;
        for host in cluster::hosts() {
            let (disk, first_kept) = (cluster::disk(host), segments::purged(host).map_or(0, |purged| purged.0 + 1));
            let snapshots =
                Vec::from_iter(disk.lengths().into_keys().filter(|path| path.starts_with(snapshot::FOLDER)));
            same(
                "the snapshot files and page releases",
                (snapshots, disk.page_releases()),
                (vec![path.clone()], self.snapshots),
            )?;
            self.check_kept(self.first_uncovered - first_kept)?;
            segments::check(host)?;
        }
        self.first_kept = segments::purged(0).map_or(0, |purged| purged.0 + 1);
        Ok(())
    }

    /// As many entries are kept as both limits allow. The limit in bytes may be missed by an eighth.
    fn check_kept(&self, kept: u64) -> Verdict {
        let earlier = entries(
            self.first_kept.max(self.first_uncovered.saturating_sub(limits().catch_up_entries))..self.first_uncovered,
        );
        let fitting =
            (0..earlier.len()).filter(|&first| bytes_of(&earlier[first..]) <= limits().catch_up_bytes).count() as u64;
        let least = if fitting == earlier.len() as u64 { fitting } else { (fitting + 1) * 7 / 8 };
        ensure_in("the entries kept behind a snapshot", kept, least..=fitting)
    }
}

/// A follower for which a snapshot is due waits three election timeouts for the leader's entry.
async fn take_one_alone(follower: Host) -> Verdict {
    write(follower, &Command::default()).await?;
    control::take_snapshot(follower).await?;
    // The leader is not to find a snapshot due any more.
    for host in cluster::hosts() {
        let (commands, bytes) = if host == follower { (1, 0) } else { (u64::MAX, u64::MAX) };
        cluster::machine(host, |machine| {
            (machine.config.limits.snapshot_commands, machine.config.limits.snapshot_log_bytes) = (commands, bytes)
        });
        control::take_down(host, CrashKind::Killed);
    }
    cluster::hosts().filter(|&host| host != follower).for_each(cluster::heal);
    if cluster::hosts().len() > 2 {
        until("the others have a leader", 10 * timing().election, || cluster::leader().is_some()).await?;
    }
    control::await_all_caught_up().await?;
    // The log may end with a request for a snapshot, which is applied again.
    pause_for(6 * timing().heartbeat).await;
    if roles()?.0 == follower {
        return Ok(());
    }
    let before = covered(follower);
    write(follower, &Command::new(0, 2 * BLOCK_BYTES)).await?;
    let waited = until("it takes a snapshot alone", 4 * timing().election, || covered(follower) > before).await?;
    ensure_in("the wait for the leader's entry", waited, timing().election..)
}

/// An empty write follows the last one after an idle election timeout, or at a clean stop, and no second one does.
async fn seal_the_wal(host: Host) -> Verdict {
    let empty_writes = || segments::writes(host).iter().rev().take_while(|write| write.is_empty()).count();
    write(host, &Command { wants_snapshot: true, ..Command::default() }).await?;
    // That is time enough for the snapshot and its purge.
    pause_for(ms(900)).await;
    same("the empty writes before an election timeout", empty_writes(), 0)?;
    pause_for(3 * timing().election).await;
    same("the empty writes of an idle member", empty_writes(), 1)?;
    if cluster::hosts().len() > 1 {
        // A successor's entries can arrive while the member stops.
        return Ok(());
    }
    write(host, &Command::default()).await?;
    cluster::stop(host, 10 * timing().election);
    until("the member has stopped", 2 * timing().election, || engine(host).is_err()).await?;
    same("the empty writes at a clean stop", empty_writes(), 1)
}
