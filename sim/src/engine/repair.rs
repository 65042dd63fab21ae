//! Damages one place on an idle follower. Its scrubber finds that, and it fetches little more than the damaged piece.

use std::ops::Range;
use std::time::Duration;

use quorate_log::peers::frame::transmission_time;
use quorate_log::proto::peer::{Frame, reply, request};
use quorate_log::storage::{member_record, wal};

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
use crate::run::recovery::heal_everything;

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
    let case = dice.below(11);
    if case == 3 {
        setup.limits.unwritten_bytes = ENTRY_BYTES;
    }
    run_on(setup, dice, "piecewise repair", async |dice| {
        let (leader, followers) = roles()?;
        let host = dice.pick(&followers);
        fill(leader).await?;
        match case {
            0 => return damage_the_record(host).await,
            1 => return cut_the_snapshot_short(host, dice).await,
            2 => return damage_an_uncommitted_entry(leader).await,
            3 => return damage_more_than_fits_in_memory(host).await,
            _ => {}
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
                let next = sent_since(since, |sent| is_fetch(&sent.frame) && Some(sent.frame.to()) != silent);
                let reply_bytes = limits().snapshot_piece_bytes.max(limits().append_bytes as usize);
                let allowed = 2 * timing().election + transmission_time(reply_bytes);
                ensure_in("the wait for a silent peer", next[0].at - fetches[0].at, allowed..allowed + ms(10))?;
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
    ensure_in("the releases of a short log's pages", cluster::disk(leader).page_releases(), ..=1)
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

/// The member keeps what is left of its snapshot, and fetches only the rest.
async fn cut_the_snapshot_short(host: Host, dice: &mut Dice) -> Verdict {
    let (disk, lost_bytes) = (cluster::disk(host), dice.within(BLOCK_BYTES..BLOCKS / 2 * BLOCK_BYTES) as usize);
    control::take_down(host, CrashKind::PowerCut);
    let (path, file) =
        disk.files().into_iter().find(|(path, _)| path.ends_with(".snap")).ok_or("it has no snapshot")?;
    disk.put_file(&path, &file[..file.len() - lost_bytes]);
    restart_damaged(host, lost_bytes - 200..lost_bytes + 2500, 1).await
}

/// No copy of the entry is left, and none is needed. The member rebuilds the log that the others have instead.
async fn damage_an_uncommitted_entry(leader: Host) -> Verdict {
    let padding = vec![entry_filler(ENTRIES); ENTRY_BYTES];
    control::cut_off(leader);
    drop(control::propose(&engine(leader)?, &Command { padding: padding.clone(), ..Command::default() }));
    pause_for(timing().heartbeat).await;
    control::take_down(leader, CrashKind::PowerCut);
    cluster::disk(leader).corrupt_at(FileKind::Wal, &padding, None).ok_or("the entry is not on the disk")?;
    let have_moved_on = || cluster::hosts().all(|host| host == leader || control::has_caught_up(host));
    until("the others have a leader", 20 * timing().election, have_moved_on).await?;
    pause_for(timing().election).await;
    restart_damaged(leader, 0..ENTRY_BYTES, 0).await
}

/// The first gap uses up the budget for fetched entries, so the leader sends the rest.
async fn damage_more_than_fits_in_memory(host: Host) -> Verdict {
    control::take_down(host, CrashKind::PowerCut);
    for number in [2, 9, 16] {
        let filler = [entry_filler(number); 16];
        cluster::disk(host).corrupt_at(FileKind::Wal, &filler, None).ok_or("the entry is not on the disk")?;
    }
    journal::with(|journal| journal.consensus.corrupted.insert(host));
    let since = elapsed();
    control::await_all_caught_up().await?;
    let fetches = sent_since(since, |sent| matches!(request_in(&sent.frame), Some(request::Kind::FetchEntries(_))));
    same("the fetches and rebuilds", (fetches.len(), journal::reached(Path::FilesRebuilt)), (1, 0))
}

async fn restart_damaged(host: Host, fetched_bytes: Range<usize>, combined: u64) -> Verdict {
    journal::with(|journal| journal.consensus.corrupted.insert(host));
    let since = elapsed();
    heal_everything();
    expect_one_rebuild(host, since, ms(300), fetched_bytes, combined).await?;
    control::await_all_caught_up().await
}

async fn rebuild(host: Host, kind: FileKind, delay: Duration) -> Verdict {
    let since = await_discovery().await?;
    let wanted = if kind == FileKind::Wal { 4 * ENTRY_BYTES } else { limits().snapshot_piece_bytes.min(4096) };
    expect_one_rebuild(host, since, delay, ENTRY_BYTES..wanted + 1500, u64::from(kind == FileKind::Snapshot)).await
}

/// `combined` is how many snapshots are made of the blocks of several members.
async fn expect_one_rebuild(
    host: Host,
    since: Duration,
    delay: Duration,
    fetched_bytes: Range<usize>,
    combined: u64,
) -> Verdict {
    until("the member has rebuilt its files", REBUILD_TIME_MAX + delay, || journal::reached(Path::RepairFinished) > 0)
        .await?;
    let is_piece = |frame: &Frame| matches!(reply_in(frame), Some(reply::Kind::Entries(_) | reply::Kind::Blocks(_)));
    let pieces = sent_since(since, |sent| is_piece(&sent.frame));
    ensure_in("the bytes fetched", pieces.iter().map(|sent| sent.bytes).sum(), fetched_bytes)?;
    same("the snapshots combined", journal::reached(Path::SnapshotsCombined), combined)?;
    let largest = cluster::disk(host).writes_to(&wal::segment_path(1)).iter().map(|write| write.len() as u64).max();
    let piece_bytes = limits().append_bytes;
    ensure_in("the largest write of the rebuilt log", largest.unwrap_or(0), piece_bytes..piece_bytes + 2000)?;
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
    pause_for(2 * timing().election).await;
    same("the requests while it hears a leader", sent_since(since, |sent| is_listing(&sent.frame)).len(), 4)?;
    drop_frames(is_listing);
    until("the leader has sent everything", 6 * timing().election, || control::has_caught_up(host)).await?;
    same("the rebuilds and installs", [Path::FilesRebuilt, Path::SnapshotInstall].map(journal::reached), [0, 1])
}
