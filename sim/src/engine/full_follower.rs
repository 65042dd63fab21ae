//! Lets the state outgrow a follower's disk while it is down. It stays up, and catches up once the state has shrunk.

use quorate_log::proto::peer::reply;

use super::control::{self, engine, has_caught_up, limits, ms, roles, sent_since, timing, until, write};
use super::machine::Command;
use super::snapshot_transfer::chunk_bytes_since;
use super::{Report, Verdict, ensure_in, run_on};
use crate::check::expect::same;
use crate::cluster;
use crate::dice::Dice;
use crate::env::Host;
use crate::env::network::reply_in;
use crate::env::runtime::{elapsed, pause_for};
use crate::faults::kinds::CrashKind;
use crate::journal::{self, Path};
use crate::run::plan::Setup;

const RESERVE_BYTES: u64 = 256 << 10;

pub fn run(dice: &mut Dice) -> Report {
    let mut setup = Setup::plain(3);
    (setup.limits.reserve_bytes, setup.limits.snapshot_piece_bytes) = (RESERVE_BYTES, 32 << 10);
    (setup.limits.append_bytes, setup.limits.catch_up_entries, setup.timing.election) = (32 << 10, 0, ms(500));
    // On a slow disk, several appends are admitted before the first is written.
    setup.sync_latencies = vec![ms(dice.pick(&[2, 25])); 3];
    run_on(setup, dice, "disk space", async |dice| {
        let ((leader, followers), capacity) = (roles()?, dice.within(800 << 10..1000 << 10));
        control::take_down(followers[0], CrashKind::Killed);
        cluster::disk(followers[0]).condition(|condition| condition.capacity = Some(capacity));
        if dice.percent(50) {
            outgrow_with_log(leader, followers[0], capacity, dice.pick(&[10_000, 25_000])).await
        } else {
            outgrow_with_snapshot(leader, followers[0], capacity).await
        }
    })
}

/// The follower can neither hold the log that it has missed, nor free any. The leader sends a snapshot instead.
async fn outgrow_with_log(leader: Host, follower: Host, capacity: u64, entry_bytes: u64) -> Verdict {
    for _ in 0..capacity * 5 / 4 / entry_bytes {
        write(leader, &Command::new(2 * capacity, entry_bytes)).await?;
    }
    write(leader, &Command::default()).await?;
    cluster::heal(follower);
    until("the follower has caught up", 20 * timing().election, || has_caught_up(follower)).await?;
    same("the snapshots installed", journal::reached(Path::SnapshotInstall), 1)
}

/// The follower refuses a snapshot that does not fit, and then each new offer of it at the first piece.
async fn outgrow_with_snapshot(leader: Host, follower: Host, capacity: u64) -> Verdict {
    write(leader, &Command::new(capacity, 0)).await?;
    control::take_snapshot(leader).await?;
    pause_for(timing().election).await;
    let (since, disk, mut most_received) = (elapsed(), cluster::disk(follower), 0);
    cluster::heal(follower);
    let mut least_limit = u64::MAX;
    let has_refused = || {
        let received = disk.lengths().get("snap/received.tmp").copied();
        most_received = most_received.max(received.unwrap_or(0));
        least_limit = least_limit.min(engine(follower).map_or(u64::MAX, |member| member.snapshot_bytes_max().get()));
        most_received > 0 && received.is_none()
    };
    until("the follower gives up the snapshot", 4 * timing().election, has_refused).await?;
    ensure_in("the limit while a snapshot arrives", least_limit, (capacity - RESERVE_BYTES) / 2 - (40 << 10)..)?;
    let piece_bytes = limits().snapshot_piece_bytes as u64;
    // The first piece is offered again and again while the follower starts.
    let accepted = sent_since(since, |sent| matches!(reply_in(&sent.frame), Some(reply::Kind::SnapshotLength(_))));
    ensure_in(
        "the bytes sent until then",
        piece_bytes + chunk_bytes_since(accepted.first().ok_or("no piece was accepted")?.at) as u64,
        capacity - (160 << 10)..capacity + 2 * piece_bytes,
    )?;
    let since = elapsed();
    pause_for(10 * timing().heartbeat).await;
    ensure_in("the bytes sent in ten heartbeats after that", chunk_bytes_since(since) as u64, ..=11 * piece_bytes)?;
    disk.make_unlimited();
    until("the follower has caught up", 4 * timing().election, || has_caught_up(follower)).await.map(drop)
}
