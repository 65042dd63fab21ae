//! Gives a lone follower a drawn log and drawn free space. It frees space, and admits entries, as its files call for.
//!
//! Its disk hangs meanwhile, so that the space stays the same whatever the member does. `Usage` has a check of its own,
//! and tells here what should follow from the true sizes of the files.

use prost::Message;
use quorate_log::LogIndex;
use quorate_log::proto::peer::{Done, SnapshotChunk, reply, request};
use quorate_log::storage::space::{MIN_FREE_BYTES, Usage};
use quorate_log::storage::wal::SECTOR_BYTES;
use quorate_rt::{Disk, Volume};

use super::control::{ms, timing, until};
use super::lone_follower::{LoneFollower, Pair};
use super::machine::{Command, estimate};
use super::{Report, Verdict, ensure_in, run_on};
use crate::check::expect::{require, same};
use crate::cluster;
use crate::dice::Dice;
use crate::env::disk::SimDisk;
use crate::env::runtime::pause_for;
use crate::run::plan::Setup;

const RESERVE_BYTES: u64 = 256 << 10;
const SMALL_ENTRY_BYTES_MAX: u64 = 4 << 10;
const SECTOR: u64 = SECTOR_BYTES as u64;
const DAMAGED: &str = "damaged-1/0000000000000001.wal";

pub fn run(dice: &mut Dice) -> Report {
    let mut setup = Setup { log_volumes: dice.pick(&[0, 0, 0, u8::MAX]), ..Setup::plain(2) };
    (setup.limits.reserve_bytes, setup.limits.segment_bytes) = (RESERVE_BYTES, setup.limits.first_segment_bytes);
    setup.timing.election = ms(400);
    run_on(setup, dice, "disk space", async |dice| {
        let pair = Pair::from_cluster().await?;
        for _ in 0..3 {
            run_short(pair, dice).await?;
        }
        keep_damaged_files(pair, dice).await?;
        start_on_leftovers(pair, dice).await
    })
}

/// Leaves the member this much space on the data folder's disk, and on the WAL's if it has one.
async fn leave(disk: &SimDisk, available: u64, log_available: u64) -> Verdict {
    for volume in [Volume::Data, Volume::Log] {
        disk.reserve(volume, 0).await.map_err(|error| error.to_string())?;
    }
    disk.fill_up();
    disk.condition(|condition| {
        condition.capacity = condition.capacity.map(|used| used + available);
        condition.log_capacity = condition.log_capacity.map(|used| used + log_available);
    });
    Ok(())
}

/// The bytes of one entry with this command.
fn entry_bytes(follower: &LoneFollower, command: &Command) -> u64 {
    follower.append_of(std::slice::from_ref(command), false).entries[0].encoded_len() as u64
}

/// A follower's files. It can only estimate how much of its segments a snapshot would free, so that has bounds.
struct Files {
    least: Usage,
    most: Usage,
    /// The least estimate that is left once entries are logged that its segments do not show.
    least_later: Usage,
    unapplied: u64,
    state_bytes: u64,
}

/// Writes entries, a snapshot of them, more entries that change the state's size, and one that is not committed.
async fn fill(follower: &mut LoneFollower, dice: &mut Dice) -> Verdict<Files> {
    let state_bytes = dice.pick(&[0, 60_000, 200_000]);
    let next_bytes = dice.pick(&[state_bytes, state_bytes, 0, state_bytes + 30_000]);
    // Small entries take a sector each, and the largest leave nearly half of each segment unused.
    let (padding_bytes, disk_bytes) =
        if dice.percent(20) { (0, SECTOR) } else { dice.pick(&[(3400, 4000), (8300, 16 << 10)]) };
    let counts = [dice.pick(&[0, 8, 20]), dice.within(0..260_000) / disk_bytes.max(1600)].map(|count| count + 1);
    for _ in 0..counts[0] {
        follower.write(&[Command::new(state_bytes, padding_bytes)], true).await?;
    }
    // The member compares the state with the largest that it has measured.
    pause_for(3 * timing().heartbeat).await;
    follower.member.engine.request_snapshot();
    until("the snapshot is taken", ms(3000), || follower.member.engine.stored().0.is_some()).await?;
    pause_for(3 * timing().heartbeat).await;
    let (command, unapplied) =
        (Command::new(next_bytes, padding_bytes), Command::new(next_bytes, dice.pick(&[0, 3400, 8300])));
    for _ in 0..counts[1] {
        follower.write(std::slice::from_ref(&command), true).await?;
    }
    let (uncovered, unapplied_bytes) = (entry_bytes(follower, &command), entry_bytes(follower, &unapplied));
    follower.write(&[unapplied], false).await?;
    // The WAL's empty write may begin a segment.
    pause_for(2 * timing().election + ms(200)).await;

    let lengths = follower.disk.lengths();
    let sizes = |suffix| lengths.iter().filter(move |(path, _)| path.ends_with(suffix)).map(|(_, &bytes)| bytes);
    let (snapshot, log, next_snapshot) =
        (sizes(".snap").sum(), sizes(".wal").rev().skip(1).sum(), estimate(next_bytes));
    let with = |bytes_each: u64, less: u64| Usage {
        snapshot,
        log,
        uncovered_log: (counts[1] * bytes_each).saturating_sub(less).min(log),
        next_snapshot,
        shrinkage: snapshot.saturating_sub(next_snapshot),
        reserve: RESERVE_BYTES,
        ..Usage::default()
    };
    let is_wasteful = padding_bytes > 8000;
    Ok(Files {
        least: if is_wasteful { with(disk_bytes * 3 / 4, 16 << 10) } else { with(uncovered.max(SECTOR), SECTOR) },
        most: with((2 * uncovered).max(uncovered + SECTOR) + 8, 0),
        least_later: with(uncovered.max(SECTOR), SECTOR),
        unapplied: unapplied_bytes,
        state_bytes: next_bytes,
    })
}

async fn run_short(pair: Pair, dice: &mut Dice) -> Verdict {
    let mut follower = pair.start().await?;
    let (mut files, disk) = (fill(&mut follower, dice).await?, follower.disk.clone());
    let is_refusing = dice.percent(35);
    let room = dice.within(40 << 10..if is_refusing { 500 << 10 } else { 320 << 10 });
    let (available, log_available) = (files.least.next_snapshot + room, dice.within(70 << 10..300 << 10));
    for usage in [&mut files.least, &mut files.most, &mut files.least_later] {
        (usage.available, usage.log_available) = (available, disk.has_separate_wal_volume().then_some(log_available));
    }
    let (frozen, logged) = (follower.state(|state| state.times_frozen), logged_commands(&follower));
    leave(&disk, available, log_available).await?;
    if is_refusing && !refuse_a_snapshot(&follower, available).await? {
        return follower.stop().await;
    }
    disk.condition(|condition| condition.stalled = 1);
    pause_for(4 * timing().heartbeat + ms(150)).await;

    // While the leader's snapshot does not fit, the member takes one of its own if that frees any space to speak of.
    let needs_snapshot = |usage: &Usage| {
        let frees_some = usage.uncovered_log + usage.shrinkage > MIN_FREE_BYTES
            && usage.log + usage.snapshot > usage.next_snapshot + MIN_FREE_BYTES;
        usage.snapshot_fits() && (usage.snapshot_frees_enough() || (is_refusing && frees_some))
    };
    let what = format!("with {:?}, up to {} uncovered, refusing: {is_refusing}", files.least, files.most.uncovered_log);
    let begun = follower.state(|state| state.times_frozen) - frozen;
    let [least, most] = [files.least, files.most].map(|usage| usize::from(needs_snapshot(&usage)));
    ensure_in(&format!("the snapshots begun {what}"), begun, least..=most)?;
    let is_short = files.least.is_short() || is_refusing;
    let (kept, covered_bytes) = (logged_commands(&follower), kept_behind_snapshot(&follower));
    require!(
        if is_short { covered_bytes <= files.least.catch_up_bytes() } else { kept == logged },
        "{kept} of {logged} commands are kept, with {covered_bytes} bytes behind the snapshot, {what}"
    );

    let never_frees = !needs_snapshot(&Usage { uncovered_log: files.least.log, ..files.least });
    if needs_snapshot(&files.least_later) || never_frees {
        let verdict = admit_entries(&mut follower, &files, !never_frees, dice).await;
        verdict.map_err(|problem| format!("{problem}, {what}"))?;
    }
    follower.stop().await
}

fn logged_commands(follower: &LoneFollower) -> usize {
    follower.member.engine.logged_commands(LogIndex(0)).0.count()
}

fn kept_behind_snapshot(follower: &LoneFollower) -> u64 {
    let (commands, later) = (follower.member.engine.logged_commands(LogIndex(0)).0, follower.member.engine.stored().1);
    commands.take(logged_commands(follower) - later.len()).flatten().map(|command| command.len() as u64).sum()
}

/// Offers a piece that is a byte too large. Returns whether the member's files are still the same after its refusal.
async fn refuse_a_snapshot(follower: &LoneFollower, available: u64) -> Verdict<bool> {
    let (files, data) = (follower.disk.files(), vec![0; available.saturating_sub(2 * MIN_FREE_BYTES) as usize + 1]);
    let chunk = SnapshotChunk { transfer: 1, offset: 0, data: data.into(), vote: Some(follower.vote) };
    let reply = follower.member.ask(follower.pair.leader, request::Kind::SnapshotChunk(chunk)).await?;
    same("the reply to a piece that does not fit", reply, None)?;
    Ok(follower.disk.files() == files)
}

/// Offers entries until one is not logged. While the member frees space they must leave room for its snapshot, and the
/// rest waits. Otherwise they may fill the disk, unless they are a committed backlog, and the rest is refused.
async fn admit_entries(follower: &mut LoneFollower, files: &Files, is_freeing: bool, dice: &mut Dice) -> Verdict {
    let usage = &files.least;
    let large_bytes_max = usage.entry_bytes_beside_snapshot().saturating_sub(files.unapplied);
    let is_committed = !is_freeing && dice.percent(60);
    let bytes = match dice.below(3) {
        0 => SMALL_ENTRY_BYTES_MAX + dice.within(0..2),
        _ => dice.within(5000..20_000) + if is_committed { large_bytes_max } else { 0 },
    };
    let is_small = bytes <= SMALL_ENTRY_BYTES_MAX;
    // Entries that are within the allowance are not a backlog, and applying them renews it.
    let is_committed = is_committed && (is_small || bytes > usage.entry_bytes_beside_snapshot());
    let (mut logged_bytes, mut count) = (0, 0);
    loop {
        let padded = |padding_bytes| Command::new(files.state_bytes, padding_bytes);
        let command = padded(2 * bytes - entry_bytes(follower, &padded(bytes)));
        let bytes = entry_bytes(follower, &command);
        let fits = if is_freeing {
            let allowance =
                if is_small { usage.small_entry_bytes_beside_snapshot() } else { usage.entry_bytes_beside_snapshot() };
            files.unapplied + logged_bytes + bytes + SECTOR <= allowance
        } else {
            let backlog_bytes_max = if is_committed && !is_small { usage.backlog_bytes_max() } else { u64::MAX };
            logged_bytes + bytes + (count + 1) * SECTOR <= usage.entry_bytes_max().min(backlog_bytes_max)
        };
        let is_logged =
            follower.offer(follower.append_of(&[command], is_committed), timing().election + ms(20)).await?;
        let what = format!("whether {bytes} bytes are logged after {logged_bytes} (committed: {is_committed})");
        same(&what, is_logged, fits)?;
        if !is_logged {
            let refusal = (!is_freeing).then_some(reply::Kind::NoSpace(Done {}));
            return same("the reply to entries that have no space", follower.take_reply(), Some(refusal));
        }
        (logged_bytes, count) = (logged_bytes + bytes, count + 1);
    }
}

/// Damaged files may be the last copy of something, so they go only once a leader is heard and space is short.
async fn keep_damaged_files(pair: Pair, dice: &mut Dice) -> Verdict {
    let (disk, is_short) = (cluster::disk(pair.host).copy(), dice.percent(70));
    disk.put_file(DAMAGED, &[0; 1000]);
    leave(&disk, if is_short { RESERVE_BYTES / 2 } else { 2 * RESERVE_BYTES }, 0).await?;
    let mut follower = pair.start_on(disk.clone()).await?;
    for has_leader in [false, true] {
        if has_leader {
            follower.write(&[], false).await?;
        }
        pause_for(3 * timing().heartbeat).await;
        let what = format!("whether damaged files are deleted (short: {is_short}, leader: {has_leader})");
        same(&what, !disk.lengths().contains_key(DAMAGED), is_short && has_leader)?;
    }
    follower.stop().await
}

/// A member that has no reserve starts on a full disk, if a crash has left an unfinished file there.
async fn start_on_leftovers(pair: Pair, dice: &mut Dice) -> Verdict {
    let disk = cluster::disk(pair.host).copy();
    disk.put_file(dice.pick(&["snap/own.tmp", "snap/received.tmp"]), &[0; 100_000]);
    leave(&disk, dice.pick(&[0, 100]), 0).await?;
    pair.start_on(disk).await?.stop().await
}
