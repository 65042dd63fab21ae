//! Damages one place on an idle follower. Its scrubber finds that, and it fetches little more than the damaged piece.

use std::time::Duration;

use quorate_log::proto::peer::{Frame, reply, request};
use quorate_log::storage::member_record;

use super::control::{
    self, covered, drop_frames, engine, id_of, limits, ms, roles, sent_since, shows, timing, until, write,
};
use super::machine::{BLOCK_BYTES, Command, block_filler};
use super::snapshot_transfer::{chunk_bytes_since, drop_first};
use super::{Report, Verdict, ensure_in, run_on};
use crate::check::expect::{require, same};
use crate::cluster;
use crate::dice::Dice;
use crate::env::Host;
use crate::env::disk::{FileKind, Harm};
use crate::env::network::{reply_in, request_in};
use crate::env::runtime::{elapsed, pause_for};
use crate::faults::kinds::CrashKind;
use crate::journal::{self, Path};
use crate::run::plan::Setup;

const BLOCKS: u64 = 24;
const ENTRIES: u8 = 20;
const ENTRY_BYTES: usize = 600;
/// The time for two passes of the scrubber, and the pause between them.
const SCRUB_TIME_MAX: Duration = ms(3500);
/// The time for two starts and a few fetches, some of which the simulator delays.
const REBUILD_TIME_MAX: Duration = ms(900);

pub fn run(dice: &mut Dice) -> Report {
    let mut setup = Setup { log_volumes: dice.pick(&[0, u8::MAX]), ..Setup::plain(3) };
    (setup.timing.election, setup.timing.scrub) = (ms(500), ms(1000));
    (setup.limits.catch_up_entries, setup.limits.append_bytes) = (0, 4000);
    setup.limits.snapshot_piece_bytes = dice.pick(&[3000, 12_000]);
    run_on(setup, dice, "piecewise repair", async |dice| {
        let (leader, followers) = roles()?;
        let host = dice.pick(&followers);
        fill(leader).await?;
        if dice.percent(10) {
            return damage_the_record(host).await;
        }
        let (disk, kind) = (cluster::disk(host), dice.pick(&[FileKind::Wal, FileKind::Snapshot]));
        let is_filled = dice.percent(30);
        if is_filled {
            // A write that is under way would fail.
            control::take_down(host, CrashKind::Killed);
            disk.fill_up();
            control::await_all_caught_up().await?;
            pause_for(2 * timing().election).await;
        }
        let byte = if kind == FileKind::Wal {
            entry_filler(dice.below(ENTRIES.into()) as u8)
        } else {
            block_filler(dice.within(0..BLOCKS))
        };
        let files = data_files(host, |path| path.starts_with("wal/") || path.starts_with("snap/"));
        journal::with(|journal| journal.consensus.corrupted.insert(host));
        disk.corrupt_at(kind, &[byte; 16], None).ok_or("the piece to damage is not on the disk")?;
        let since = elapsed();
        let is_fetch = |frame: &Frame| {
            matches!(request_in(frame), Some(request::Kind::FetchEntries(_) | request::Kind::FetchBlocks(_)))
        };
        match dice.below(5) {
            // A member can do without its snapshot while it has the whole log.
            0 | 3 if kind == FileKind::Wal => take_all_from_the_leader(host).await?,
            1 => {
                drop_first(1, is_fetch);
                rebuild(host, kind, timing().election / 2).await?;
                let fetches = sent_since(since, |sent| is_fetch(&sent.frame));
                same("the peer that is asked again", fetches[1].to, fetches[0].to)?;
                ensure_in(
                    "the wait until then",
                    fetches[1].at - fetches[0].at,
                    timing().election / 2..timing().election / 2 + ms(5),
                )?;
            }
            2 => {
                let silent = cluster::hosts().filter(|&peer| peer != host).map(id_of).min();
                drop_frames(move |frame| is_fetch(frame) && Some(frame.to()) == silent);
                rebuild(host, kind, 2 * timing().election + ms(200)).await?;
                let fetches = sent_since(since, |sent| is_fetch(&sent.frame) && Some(sent.frame.to()) == silent);
                same("the requests to a silent peer, after ever longer waits", fetches.len(), 3)?;
            }
            _ => rebuild(host, kind, Duration::ZERO).await?,
        }
        control::await_all_caught_up().await?;
        let is_left_in_place = is_filled && disk.condition(|condition| condition.has_log_volume);
        let kept =
            data_files(host, |path| path.starts_with("damaged-") || (is_left_in_place && path.ends_with(".damaged")));
        same("the files that are set aside", kept, files)?;
        same(
            "whether a segment stays on the WAL's disk",
            disk.lengths().keys().any(|path| path.ends_with(".damaged")),
            is_left_in_place,
        )?;
        pause_for(2 * timing().heartbeat).await;
        let last = sent_since(since, |sent| sent.from == host).pop();
        require!(
            last.is_some_and(|sent| !sent.frame.repairing) && engine(host)?.repair_obstacle().is_none(),
            "it still reports a repair"
        );
        Ok(())
    })
}

fn entry_filler(number: u8) -> u8 {
    0x40 + number
}

/// Gives all members equal snapshots, and entries after them.
async fn fill(leader: Host) -> Verdict {
    write(leader, &Command { wants_snapshot: true, ..Command::new(BLOCKS * BLOCK_BYTES, 0) }).await?;
    until("all have a snapshot", ms(2000), || cluster::hosts().all(|host| covered(host).is_some())).await?;
    for number in 0..ENTRIES {
        write(leader, &Command { padding: vec![entry_filler(number); ENTRY_BYTES], ..Command::default() }).await?;
    }
    pause_for(2 * timing().election).await;
    Ok(())
}

/// How many segments and snapshots there are among the paths that pass the test.
fn data_files(host: Host, test: impl Fn(&str) -> bool) -> usize {
    let is_data = |path: &str| path.contains(".wal") || path.ends_with(".snap");
    cluster::disk(host).lengths().keys().filter(|path| is_data(path) && test(path)).count()
}

async fn await_discovery() -> Verdict<Duration> {
    until("the scrubber finds the damage", SCRUB_TIME_MAX, || journal::reached(Path::DamageWhileRunning) > 0).await?;
    Ok(elapsed())
}

async fn damage_the_record(host: Host) -> Verdict {
    let disk = cluster::disk(host);
    // Once the peers' last progress is recorded, only the scrubber writes the record.
    pause_for(2 * timing().election).await;
    disk.corrupt(FileKind::MemberRecord, Harm::FlippedBit);
    let is_whole = || disk.writes_to(member_record::COPIES[0]) == disk.writes_to(member_record::COPIES[1]);
    until("the scrubber has written both copies again", SCRUB_TIME_MAX, is_whole).await.map(drop)
}

async fn rebuild(host: Host, kind: FileKind, delay: Duration) -> Verdict {
    let since = await_discovery().await?;
    until("the member has rebuilt its files", REBUILD_TIME_MAX + delay, || journal::reached(Path::RepairFinished) > 0)
        .await?;
    let is_piece = |frame: &Frame| matches!(reply_in(frame), Some(reply::Kind::Entries(_) | reply::Kind::Blocks(_)));
    let pieces = sent_since(since, |sent| is_piece(&sent.frame));
    let wanted = if kind == FileKind::Wal { 4 * ENTRY_BYTES } else { limits().snapshot_piece_bytes.min(4096) };
    ensure_in("the bytes fetched", pieces.iter().map(|sent| sent.bytes).sum(), ENTRY_BYTES..wanted + 1500)?;
    same(
        "the rebuilds, and the snapshot bytes from the leader",
        (journal::reached(Path::FilesRebuilt), chunk_bytes_since(since)),
        (1, 0),
    )?;
    let requests = sent_since(since, |sent| {
        sent.from == host && matches!(request_in(&sent.frame), Some(request::Kind::ListHoldings(_)))
    });
    require!(requests.iter().all(|sent| sent.frame.repairing), "a member in repair does not say so");
    same("the requests for the peers' holdings", requests.len(), 2)
}

/// No peer says what it has. After two attempts the member names the silent peers, and lets the leader send everything.
async fn take_all_from_the_leader(host: Host) -> Verdict {
    let is_listing = |frame: &Frame| matches!(request_in(frame), Some(request::Kind::ListHoldings(_)));
    drop_frames(move |frame| is_listing(frame) || matches!(request_in(frame), Some(request::Kind::SnapshotInstall(_))));
    let since = await_discovery().await?;
    let has_obstacle = || shows(host, |member| member.repair_obstacle().is_some());
    until("the member names an obstacle", 2 * timing().election + REBUILD_TIME_MAX, has_obstacle).await?;
    same("the requests in two attempts", sent_since(since, |sent| is_listing(&sent.frame)).len(), 4)?;
    let obstacle = engine(host)?.repair_obstacle().unwrap_or_default();
    let is_named = |peer| obstacle.contains(&format!("{:x}", id_of(peer)));
    require!(cluster::hosts().all(|peer| is_named(peer) == (peer != host)), "the obstacle is: {obstacle}");
    require!(engine(host)?.has_lost_its_files(), "the member does not say that it has lost its files");
    let leader = engine(roles()?.0)?;
    require!(!leader.successors().contains(&id_of(host)), "a member in repair counts as a successor");
    drop_frames(is_listing);
    until("the leader has sent everything", 6 * timing().election, || control::has_caught_up(host)).await?;
    same("the rebuilds and installs", [Path::FilesRebuilt, Path::SnapshotInstall].map(journal::reached), [0, 1])
}
