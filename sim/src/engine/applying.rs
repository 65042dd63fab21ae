//! Sends a lone follower entries. It applies only sound ones, holds few that are unwritten, and keeps slow work away
//! from the engine's thread.

use std::time::Duration;

use bytes::Bytes;
use prost::Message;
use quorate_engine::fault::Fault;
use quorate_log::proto::raft::Batch;
use quorate_log::proto::raft::entry::Payload;
use quorate_log::storage::damage::{Damage, Problem};

use super::control::{limits, ms, timing, until};
use super::lone_follower::{LoneFollower, Pair};
use super::machine::Command;
use super::{Report, Verdict, run_on};
use crate::check::expect::{require, same};
use crate::dice::Dice;
use crate::env::disk::FileKind;
use crate::env::runtime::pause_for;
use crate::run::plan::Setup;

/// How much of the log is applied before its mapped pages are released.
const RELEASED_BYTES: u64 = 4 << 20;

pub fn run(dice: &mut Dice) -> Report {
    let mut setup = Setup::plain(2);
    (setup.limits.unwritten_bytes, setup.timing.election) = (dice.within(5000..20_000) as usize, ms(400));
    run_on(setup, dice, "careful applying", async |dice| {
        let pair = Pair::from_cluster().await?;
        let mut follower = pair.start().await?;
        follower.write(&[], true).await?;
        if dice.percent(25) {
            release_pages(&mut follower, dice).await?;
        }
        apply_inline(&mut follower, dice).await?;
        hold_unwritten(&mut follower, dice).await?;
        follower.stop().await?;
        find_late_damage(pair.start().await?, dice).await
    })
}

/// Only up to 256 commands of 256 KiB in all, all of them quick, are applied on the engine's own thread.
async fn apply_inline(follower: &mut LoneFollower, dice: &mut Dice) -> Verdict {
    for _ in 0..8 {
        let (entries, per_entry) = (1 + dice.below(4), dice.pick(&[1, 64, 65, 128]));
        let entry_bytes = dice.pick(&[0, 0, 4000, 60_000, 100_000]);
        let first_commands =
            Vec::from_iter((0..entries).map(|_| Command { is_slow: dice.percent(8), ..Command::new(0, entry_bytes) }));
        let (count, mut append) = (entries * per_entry, follower.append_of(&first_commands, true));
        for (entry, first) in append.entries.iter_mut().zip(&first_commands) {
            let mut commands = vec![Bytes::from(first.encode_to_vec())];
            commands.resize(per_entry, Bytes::new());
            entry.payload = Some(Payload::Batch(Batch { commands, ..Batch::default() }.encode_to_vec().into()));
        }
        let is_little = count <= 256 && entries as u64 * entry_bytes <= 256 << 10;
        let are_quick = is_little && first_commands.iter().all(|command| !command.is_slow);
        let before = follower.state(|state| state.applied_inline);
        follower.take(append).await?;
        let inline = follower.state(|state| state.applied_inline) - before;
        same("the commands on the engine's thread", inline, if are_quick { count } else { 0 })?;
    }
    Ok(())
}

/// The log's mapped pages count as the member's memory, so it releases them as it applies a long log.
async fn release_pages(follower: &mut LoneFollower, dice: &mut Dice) -> Verdict {
    let first_bytes = dice.within(RELEASED_BYTES / 2..RELEASED_BYTES * 7 / 8);
    for (bytes, releases) in [(first_bytes, 0), (RELEASED_BYTES - first_bytes, 1), (0, 1)] {
        follower.write(&[Command::new(0, bytes)], true).await?;
        pause_for(2 * timing().heartbeat + ms(150)).await;
        same("the releases of the log's pages", follower.disk.page_releases(), releases)?;
    }
    Ok(())
}

/// While one write hangs, the member takes entries only until those that wait behind it reach the limit.
async fn hold_unwritten(follower: &mut LoneFollower, dice: &mut Dice) -> Verdict {
    follower.disk.condition(|condition| condition.stalled = 1);
    let (command, mut waiting_bytes) = ([Command::new(0, dice.within(1000..4000))], 0_usize);
    follower.offer(follower.append_of(&[Command::default()], false), ms(50)).await?;
    loop {
        let append = follower.append_of(&command, false);
        let (bytes, is_logged) = (append.entries[0].encoded_len(), follower.offer(append, ms(50)).await?);
        // Each entry takes a few more bytes as a record.
        let is_near_limit = waiting_bytes.abs_diff(limits().unwritten_bytes) < 200;
        require!(
            is_near_limit || is_logged == (waiting_bytes < limits().unwritten_bytes),
            "an entry behind {waiting_bytes} unwritten bytes is logged: {is_logged}"
        );
        if !is_logged {
            return Ok(());
        }
        waiting_bytes += bytes;
    }
}

/// An entry is damaged after it was read for applying, or the state machine reports a value that it has from the entry.
/// The member applies nothing damaged, and names the segment.
async fn find_late_damage(mut follower: LoneFollower, dice: &mut Dice) -> Verdict {
    let marker = [0x77; 64];
    follower.write(&[], true).await?;
    follower.write(&[Command { is_slow: true, padding: marker.into(), ..Command::default() }], false).await?;
    let reported = dice.pick(&[None, None, Some(Problem::RecentValue), Some(Problem::Checksum)]);
    if reported.is_none() {
        follower.offer(follower.append_of(&[], true), ms(50)).await?;
        pause_for(Duration::from_micros(100)).await;
    }
    let (engine, last) = (&follower.member.engine, Some(follower.last));
    if engine.applied().last == last {
        return follower.stop().await;
    }
    follower.disk.corrupt_at(FileKind::Wal, &marker, None).ok_or("the entry is not on the disk")?;
    reported.into_iter().for_each(|problem| engine.report(Damage::new("elsewhere", 0, problem)));
    until("the member finds the damage", ms(200), || follower.member.fault().is_some()).await?;
    let names_segment =
        matches!(follower.member.fault(), Some(Fault::Damaged(damage)) if damage.file.ends_with(".wal"));
    same(
        "whether it names the segment, and has applied the entry",
        (names_segment, engine.applied().last == last),
        (reported != Some(Problem::Checksum), false),
    )
}
