//! Counts the messages, syncs and round trips of a cluster with no fault, while it is idle and while it writes.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use quorate_engine::Unavailable;
use quorate_log::proto::peer::frame::Body;
use quorate_log::versions::{PROTOCOL, PROTOCOL_MIN};
use quorate_rt::Lane;

use super::control::{self, engine, last_applied, limits, ms, record_of, roles, sent_since, state, timing, write};
use super::latencies::{LATENCY, ROUND_TRIP_MAX, SYNC_TIME};
use super::machine::Command;
use super::{Report, Verdict, ensure_in, lost_frames, meters, reads, run_on, segments};
use crate::check::expect::{require, same};
use crate::dice::Dice;
use crate::env::Host;
use crate::env::network::{Sent, append_in, hello_in};
use crate::env::runtime::{elapsed, pause_for};
use crate::run::plan::Setup;
use crate::{cluster, journal};

const COMMIT_NOTICE_DELAY: Duration = ms(3);
/// A command of this size fills a batch and an append, and is too large to be applied on the engine's thread.
const LARGE_BYTES: u64 = 5000;
const BATCHES_IN_FLIGHT: usize = 6;
const BACKLOG_BYTES: usize = 50_000;
const WRITES: usize = 8;

pub fn run(dice: &mut Dice) -> Report {
    let mut setup = Setup::plain(dice.pick(&[2, 3, 3, 4, 5]));
    (setup.latency, setup.sync_latencies) = (LATENCY, vec![SYNC_TIME; setup.members]);
    let limits = &mut setup.limits;
    (limits.first_segment_bytes, limits.waiting_reads) = (128 << 10, reads::WAITING_MAX);
    (limits.append_bytes, limits.appends_in_flight) = (LARGE_BYTES, 2 + dice.below(3));
    (limits.proposals.batch_bytes, limits.proposals.batches_in_flight) = (LARGE_BYTES as usize, BATCHES_IN_FLIGHT);
    limits.proposals.backlog_bytes = BACKLOG_BYTES;
    run_on(setup, dice, "few messages", async |dice| {
        // By then the WAL is sealed, and the members have recorded that of each other.
        pause_for(3 * timing().election).await;
        let (leader, followers) = roles()?;
        let (follower, before) = (dice.pick(&followers), meters::Readings::take(leader).await?);
        stay_idle(leader).await?;
        write_back_to_back(leader, follower).await?;
        write_one_at_a_time(leader, follower, false).await?;
        write_many_at_once(leader, follower).await?;
        watch(leader, follower).await?;
        write_one_at_a_time(follower, follower, true).await?;
        reads::count_messages(dice.pick(&[leader, follower])).await?;
        before.compare_with_events().await?;
        lost_frames::lose_each_kind(leader, follower, dice).await?;
        overload(dice.pick(&[leader, follower])).await?;
        reads::pass_over_a_silent_voter().await
    })
}

async fn stay_idle(leader: Host) -> Verdict {
    let stored =
        || Vec::from_iter(cluster::hosts().map(|host| (segments::count_writes(host), record_of(host).generation)));
    let (since, before) = (elapsed(), stored());
    pause_for(timing().election).await;
    same("the WAL writes and record generations of an idle cluster", stored(), before)?;
    for (from, to) in cluster::hosts().flat_map(|from| cluster::hosts().map(move |to| (from, to))) {
        let frames = sent_since(since, |sent| (sent.from, sent.to) == (from, to));
        let hellos = frames.iter().filter(|sent| hello_in(&sent.frame).is_some()).count();
        ensure_in("the hellos in an election timeout", hellos, if from == to { 0..=0 } else { 1..=3 })?;
        let heartbeats = if from != to && [from, to].contains(&leader) { 9..=11 } else { 0..=0 };
        ensure_in("the other frames in ten heartbeats", frames.len() - hellos, heartbeats)?;
        frames.iter().try_for_each(|sent| check_idle_frame(sent, leader))?;
    }
    Ok(())
}

/// Checks that a frame tells the truth about its sender, and asks for nothing that the sender has.
fn check_idle_frame(Sent { from, to, lane, frame, .. }: &Sent, leader: Host) -> Verdict {
    let (record, run_id) = (record_of(*from), record_of(*to).runs.last().map(|run| run.run_id));
    same(
        "the header of an idle frame",
        (*lane, frame.protocol_min, frame.eager, frame.repairing, frame.known_state.map(|state| state.run_id)),
        (Lane::Control, PROTOCOL_MIN, false, false, run_id),
    )?;
    let Some(hello) = hello_in(frame) else { return Ok(()) };
    let (progress, introduction) = hello.progress.as_ref().zip(frame.introduction.as_ref()).ok_or("a hello is bare")?;
    let checksum = journal::with(|journal| journal.consensus.applied.last().map(|(entry, _)| entry.checksum()));
    let is_true = [
        hello.leads == (*from == leader) && hello.leads != progress.peer_states.is_empty(),
        !(hello.newly_met || hello.is_founding || hello.has_older_data),
        hello.peer_urls == engine(*from)?.config().peer_urls && hello.peer_folders == record.peer_folders,
        (progress.applied, progress.applied_checksum) == (last_applied(), checksum),
        progress.end.and_then(|end| end.last) == last_applied(),
        introduction.challenge == 0 && !introduction.wants_voucher && introduction.urls_signature.is_empty(),
        introduction.vouchers == record.vouchers && introduction.peer_keys == record.peer_keys,
        introduction.cluster_version == PROTOCOL && record.peer_keys.len() == cluster::hosts().len() - 1,
    ];
    require!(!is_true.contains(&false), "{is_true:?} for this hello: {frame:?}");
    Ok(())
}

fn appends_since(since: Duration, to: Host) -> Vec<Sent> {
    sent_since(since, |sent| sent.to == to && sent.lane == Lane::Entries && append_in(&sent.frame).is_some())
}

/// Each commit travels with the next entry.
async fn write_back_to_back(leader: Host, follower: Host) -> Verdict {
    let since = elapsed();
    for _ in 0..WRITES {
        write(leader, &Command::new(0, 10)).await?;
    }
    pause_for(4 * ROUND_TRIP_MAX).await;
    ensure_in("the appends for writes in a row", appends_since(since, follower).len(), ..=WRITES + 2)
}

/// Each write takes one sync on each member, and a round trip to the leader and one from there.
async fn write_one_at_a_time(host: Host, follower: Host, is_eager: bool) -> Verdict {
    let (leader, inline_before) = (roles()?.0, state(host, |state| state.applied_inline)?);
    let (forwards, mut notice_delay) = (u32::from(host != leader), Duration::MAX);
    for _ in 0..WRITES {
        let (since, syncs) = (elapsed(), segments::count_writes(follower));
        let time_max = (1 + forwards) * ROUND_TRIP_MAX + 4 * SYNC_TIME;
        ensure_in("the time of a write", write(host, &Command::new(0, 10)).await?, ..time_max)?;
        pause_for(3 * ROUND_TRIP_MAX).await;
        let proposals = sent_since(since, |sent| matches!(sent.frame.body, Some(Body::Proposal(_))));
        let (appends, syncs) = (appends_since(since, follower), segments::count_writes(follower) - syncs);
        same("the proposals for a write", proposals.len(), forwards as usize)?;
        ensure_in("the appends for a write and its commit", appends.len(), 1..=2)?;
        // The first write may meet the empty one that ends a pause.
        ensure_in("the syncs for a write", syncs, 1..=1 + usize::from(notice_delay == Duration::MAX))?;
        require!(control::has_caught_up(follower), "a follower has not learnt of a commit");
        let committed_at = journal::with(|journal| journal.consensus.applied.last().map_or(since, |&(_, at)| at));
        notice_delay =
            appends.iter().skip(1).map(|sent| sent.at.saturating_sub(committed_at)).fold(notice_delay, Duration::min);
    }
    let delay = COMMIT_NOTICE_DELAY - SYNC_TIME;
    ensure_in(
        "the least delay of a commit notice",
        notice_delay,
        if is_eager { Duration::ZERO..delay } else { delay..2 * delay },
    )?;
    write(host, &Command { is_slow: true, ..Command::default() }).await?;
    write(host, &Command::new(0, LARGE_BYTES)).await?;
    same("the commands on the engine's thread", state(host, |state| state.applied_inline)? - inline_before, WRITES + 1)
}

/// Small commands share an entry. Entries share a sync, and are sent without waiting for each other.
async fn write_many_at_once(leader: Host, follower: Host) -> Verdict {
    for (count, bytes, entries) in [(20, 10, 1), (BATCHES_IN_FLIGHT, LARGE_BYTES, BATCHES_IN_FLIGHT)] {
        pause_for(timing().heartbeat).await;
        let (since, first, syncs) = (elapsed(), last_applied(), segments::count_writes(leader));
        let (member, command) = (engine(leader)?, Command::new(0, bytes));
        let proposals = Vec::from_iter((0..count).map(|_| control::propose(&member, &command)));
        same("the pending proposals", member.meters().proposals_pending(), count as u64)?;
        ensure_in("the backlog", member.backlog_bytes(), count * bytes as usize..)?;
        try_join_all(proposals).await.map_err(|error| format!("one of many writes gave {error:?}"))?;
        pause_for(timing().heartbeat).await;
        let added = last_applied().unwrap_or_default().index - first.unwrap_or_default().index;
        same("the entries for many commands", added, entries as u64)?;
        ensure_in("the leader's syncs for many commands", segments::count_writes(leader) - syncs, 1..=2)?;
        let (mut unanswered, mut most) = (BTreeSet::new(), 0);
        for Sent { to, lane, frame, .. } in sent_since(since, |sent| [sent.from, sent.to].contains(&follower)) {
            if to != follower {
                unanswered.remove(&frame.call);
            } else if lane == Lane::Entries && append_in(&frame).is_some_and(|append| !append.entries.is_empty()) {
                unanswered.insert(frame.call);
            }
            most = most.max(unanswered.len());
        }
        let appends = appends_since(since, follower);
        let sent = appends.iter().filter_map(|sent| append_in(&sent.frame)).map(|append| append.entries.len());
        same("the entries that are sent", sent.sum(), entries)?;
        same("the appends in flight", most, entries.min(limits().appends_in_flight))?;
    }
    Ok(())
}

/// The commands that find the backlog full are refused as overload, and the others are applied.
async fn overload(host: Host) -> Verdict {
    let (member, command) = (engine(host)?, Command::new(0, LARGE_BYTES));
    let offer = |_| {
        let expected = if member.backlog_bytes() < BACKLOG_BYTES { Ok(()) } else { Err(Unavailable::Overloaded) };
        (control::propose(&member, &command), expected)
    };
    let (proposals, expected): (Vec<_>, _) = (0..=BACKLOG_BYTES / LARGE_BYTES as usize).map(offer).unzip();
    same("the outcomes of too many writes", join_all(proposals).await, expected)?;
    // The members may still be applying them.
    pause_for(3 * timing().heartbeat).await;
    Ok(())
}

/// A follower asks for each commit at once while it is watched, and for ten heartbeats after that.
async fn watch(leader: Host, follower: Host) -> Verdict {
    state(follower, |state| state.is_watched.store(true, Relaxed))?;
    pause_for(3 * timing().heartbeat).await;
    write_one_at_a_time(leader, follower, true).await?;
    state(follower, |state| state.is_watched.store(false, Relaxed))?;
    let since = elapsed();
    pause_for(13 * timing().heartbeat).await;
    let last = sent_since(since, |sent| sent.from == follower && sent.frame.eager).pop().map(|sent| sent.at - since);
    ensure_in("the last eager frame", last.unwrap_or_default(), 7 * timing().heartbeat..11 * timing().heartbeat)
}
