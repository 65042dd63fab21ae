//! Tells a lone follower what its peers know of its folder, and how far their own have come. It abstains on good evidence.

use std::collections::BTreeMap;

use quorate_engine::AfterStop;
use quorate_engine::fault::Fault;
use quorate_log::proto::peer::frame::Body;
use quorate_log::proto::peer::{Frame, Hello, Progress, RequestVote, request};
use quorate_log::proto::raft::{FolderState, LogEnd, LogId, Repair, RepairCause, Vote};

use super::claims::hello_from;
use super::control::{id_of, ms, sign, until};
use super::lone_follower::{LoneFollower, Pair};
use super::lone_member::{edit_record, heading};
use super::machine::Command;
use super::{Report, Verdict, run_on};
use crate::check::expect::{require, same};
use crate::dice::Dice;
use crate::env::Host;
use crate::env::disk::FileKind;
use crate::env::network::hello_in;
use crate::run::plan::Setup;
use crate::{cluster, journal};

pub fn run(dice: &mut Dice) -> Report {
    run_on(Setup::plain(3), dice, "judged claims", async |dice| {
        let pair = Pair::from_cluster().await?;
        for _ in 0..4 {
            speak_of_its_folder(pair, dice).await?;
        }
        speak_of_own_folder(pair, dice).await?;
        ask_for_votes_after_a_tear(pair, dice).await?;
        set_a_diverged_log_aside(pair).await
    })
}

/// Sends a hello from `peer`, and returns the hellos that the member answers with at once.
async fn greet(follower: &LoneFollower, peer: Host, progress: Option<Progress>, frame: Frame) -> Vec<Frame> {
    let frame = Frame { body: Some(Body::Hello(Hello { progress, ..hello_from(peer) })), ..frame };
    follower.member.take_sent();
    follower.member.receive(sign(&frame, peer, follower.pair.host)).await.ok();
    follower.member.take_sent().into_iter().filter(|sent| hello_in(sent).is_some()).collect()
}

fn progress_in(frame: &Frame) -> Option<&Progress> {
    hello_in(frame)?.progress.as_ref()
}

/// The member's next periodic hello to its leader.
async fn next_report(follower: &LoneFollower) -> Verdict<Frame> {
    let (to, mut report) = (id_of(follower.pair.leader), None);
    let has_reported = || {
        report = follower.member.take_sent().into_iter().rfind(|sent| sent.to() == to && progress_in(sent).is_some());
        report.is_some()
    };
    until("the member reports its progress", ms(600), has_reported).await?;
    Ok(report.unwrap_or_default())
}

async fn current_state(follower: &LoneFollower) -> Verdict<FolderState> {
    Ok(progress_in(&next_report(follower).await?).and_then(|progress| progress.state).ok_or("it reports no state")?)
}

/// The folder is an older copy if a peer has seen it further on, in this run or an earlier one. The member confirms
/// once that it has checked an earlier run. If it is marked as an older copy already, it follows no unconfirmed leader.
async fn speak_of_its_folder(pair: Pair, dice: &mut Dice) -> Verdict {
    let [is_marked, is_same_run, is_ahead, is_own] = [25, 40, 50, 80].map(|chance| dice.percent(chance));
    let disk = cluster::disk(pair.host).copy();
    if is_marked {
        edit_record(&disk, |record| {
            (record.repair, record.repair_cause) = (Repair::Refetch.into(), RepairCause::OlderCopy.into())
        });
    }
    let follower = pair.start_on(disk.clone()).await?;
    let current = current_state(&follower).await?;
    let earlier = disk.stored_record().unwrap_or_default().runs[0];
    let mut known = FolderState { applied: current.applied, ..if is_same_run { current } else { earlier } };
    (known.segment, known.folder_id) = (known.segment + u64::from(is_ahead), known.folder_id ^ u64::from(!is_own));
    let is_older = is_own && is_ahead && !is_marked;
    for is_first in [true, false] {
        let frame = Frame { known_state: Some(known), ..heading(pair.leader, pair.host) };
        let answers = greet(&follower, pair.leader, None, frame).await;
        let checked = Vec::from_iter(answers.iter().map(|answer| progress_in(answer)?.checked));
        let confirms = is_first && is_own && !is_same_run && !is_older;
        same(
            format!("what {current:?} confirms of {known:?}"),
            checked,
            Vec::from_iter(confirms.then_some(Some(known))),
        )?;
    }
    if !is_older {
        let reply = follower.member.ask(pair.leader, request::Kind::Append(follower.append_of(&[], false))).await?;
        same("whether it follows its former leader", reply.is_some(), !is_marked)?;
    }
    let restarts = matches!(follower.member.stop().await, AfterStop::Restart(Fault::OlderCopy(_)));
    let record = disk.stored_record().unwrap_or_default();
    same(
        format!("whether {current:?} restarts after {known:?}, and its repair"),
        (restarts, record.repair(), record.is_older_copy()),
        (is_older, if is_older || is_marked { Repair::Refetch } else { Repair::None }, is_older || is_marked),
    )
}

/// A peer's new run replaces the known one only once the peer has checked that, and is then recorded at once.
/// Otherwise the member asks for the check, unless the peer has yet to learn of the member's own run.
async fn speak_of_own_folder(pair: Pair, dice: &mut Dice) -> Verdict {
    let (follower, id) = (pair.start().await?, id_of(pair.leader).0);
    let current = current_state(&follower).await?;
    let record = || follower.disk.stored_record().unwrap_or_default();
    let (mut known, earlier) =
        (*record().peer_states.get(&id).ok_or("it knows nothing of its leader")?, record().runs[0]);
    // The member confirms an earlier run only the first time.
    greet(&follower, pair.leader, None, Frame { known_state: Some(earlier), ..heading(pair.leader, pair.host) }).await;
    for _ in 0..8 {
        let [is_new_run, has_checked, is_behind] = [50, 50, 30].map(|chance| dice.percent(chance));
        let segment = if is_behind { known.segment.saturating_sub(1) } else { known.segment + 2 };
        let state =
            FolderState { run_id: known.run_id ^ if is_new_run { dice.roll() | 1 } else { 0 }, segment, ..known };
        let progress = Progress { state: Some(state), checked: has_checked.then_some(known), ..Progress::default() };
        let known_state = dice.pick(&[None, Some(current), Some(earlier)]);
        let answers =
            greet(&follower, pair.leader, Some(progress), Frame { known_state, ..heading(pair.leader, pair.host) })
                .await;
        let asks = is_new_run && !has_checked && known_state != Some(earlier);
        same(format!("the answers to {state:?} after {known:?}"), answers.len(), usize::from(asks))?;
        if if is_new_run { has_checked } else { state.segment >= known.segment } {
            known = state;
        }
        let is_recorded = || record().peer_states.get(&id).is_some_and(|stored| stored.run_id == known.run_id);
        until("the peer's run is recorded", ms(50), is_recorded).await?;
    }
    follower.member.take_sent();
    same("what it tells its peer of its folder", next_report(&follower).await?.known_state, Some(known))?;
    follower.stop().await
}

/// What looks like a torn write may have been acknowledged. So at first the member supports only a candidate whose log
/// is as long as every other voter's, and a voter in repair does not know how long its own is.
async fn ask_for_votes_after_a_tear(pair: Pair, dice: &mut Dice) -> Verdict {
    let (mut follower, marker) = (pair.start().await?, [0x77; 16]);
    let (disk, padding) = (follower.disk.clone(), [&[1; 700][..], &marker, &[1; 700]].concat());
    follower.write(&[Command { padding, ..Command::default() }], false).await?;
    follower.stop().await?;
    disk.corrupt_at(FileKind::Wal, &marker, Some(0)).ok_or("the entry is not on the disk")?;
    let (follower, mut ends) = (pair.start_on(disk).await?, BTreeMap::new());
    let peers = Vec::from_iter(cluster::hosts().filter(|&peer| peer != pair.host));
    let draw_end = |dice: &mut Dice| LogId { index: follower.last.index + dice.within(0..2), ..follower.last };
    for _ in 0..10 {
        let (peer, end, repairing) = (dice.pick(&peers), draw_end(dice), dice.percent(25));
        let progress = Progress { end: Some(LogEnd { last: Some(end) }), ..Progress::default() };
        greet(&follower, peer, Some(progress), Frame { repairing, ..heading(peer, pair.host) }).await;
        ends.extend((!repairing).then_some((peer, end)));
        let (last, vote) = (draw_end(dice), Vote { term: follower.vote.term + 1, member: id_of(peer).0, won: false });
        let asked = RequestVote { vote: Some(vote), last: Some(last), pre_vote: true, ..RequestVote::default() };
        let reply = follower.member.ask(peer, request::Kind::RequestVote(asked)).await?;
        let may_support = ends.len() == peers.len() && ends.values().all(|&end| end <= last);
        same(format!("whether it answers a candidate with {last:?} after {ends:?}"), reply.is_some(), may_support)?;
    }
    follower.stop().await
}

/// A diverged log may hold writes that are nowhere else, so it goes to a folder that is never deleted for space.
async fn set_a_diverged_log_aside(pair: Pair) -> Verdict {
    let disk = cluster::disk(pair.host).copy();
    journal::with(|journal| journal.consensus.corrupted.insert(pair.host));
    edit_record(&disk, |record| {
        (record.repair, record.repair_cause) = (Repair::SetAside.into(), RepairCause::Divergence.into())
    });
    let follower = pair.start_on(disk.clone()).await?;
    let folders = follower.member.engine.diverged_folders().await;
    let is_kept =
        |folder: &String| disk.lengths().keys().any(|path| path.starts_with(folder) && path.ends_with(".wal"));
    require!(folders.len() == 1 && is_kept(&folders[0]), "the diverged log is in {folders:?}");
    follower.stop().await
}
