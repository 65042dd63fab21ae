//! Checks that changes of members are prompt, survive a lost message, and that only a true invitation admits a member.

use std::cell::Cell;
use std::time::Duration;

use futures_util::future::join;
use prost::Message;
use quorate_engine::JoinListener;
use quorate_engine::config::{Bootstrap, Config};
use quorate_engine::fault::Fault;
use quorate_log::MemberId;
use quorate_log::membership::changes::Change;
use quorate_log::proto::peer::frame::Body;
use quorate_log::proto::peer::{ChangeRefusal, Frame, request};
use quorate_log::proto::raft::MemberInfo;
use quorate_log::versions::PROTOCOL;
use quorate_rt::task::within;

use super::control::{self, drop_frames, engine, ms, record_of, roles, sent_since, timing, until};
use super::lone_member::LoneMember;
use super::machine::Command;
use super::{Report, Verdict, ensure_in, run_on};
use crate::check::expect::{require, same};
use crate::cluster::{self, member_hosts};
use crate::dice::Dice;
use crate::env::Host;
use crate::env::disk::SimDisk;
use crate::env::network::{append_in, hello_in, request_in};
use crate::env::runtime::{Sim, elapsed, pause_for};
use crate::faults::kinds::CrashKind;
use crate::run::plan::Setup;

const SPARE: Host = 3;
const NEW_ID: u64 = 0x1234;
/// The time for a few round trips and syncs, some of which the simulator delays.
const CHANGE_TIME_MAX: Duration = ms(400);

pub fn run(dice: &mut Dice) -> Report {
    run_on(Setup { spares: 1, ..Setup::plain(SPARE + 1) }, dice, "prompt changes", async |dice| {
        pause_for(timing().election).await;
        let invitation = add(dice).await?;
        remove(dice).await?;
        cluster::hosts().for_each(|host| control::take_down(host, CrashKind::PowerCut));
        for _ in 0..8 {
            invite(invitation.clone(), dice).await?;
        }
        Ok(())
    })
}

/// Makes a change through `host`, and perhaps loses its request or the reply.
async fn change(host: Host, change: Change, expected: Result<(), ChangeRefusal>, dice: &mut Dice) -> Verdict {
    let (loses_request, loses_reply) =
        dice.pick(&[(false, false), (expected.is_ok(), false), (false, expected.is_ok())]);
    let (first_call, since) = (Cell::new(None), elapsed());
    drop_frames(move |frame| match request_in(frame) {
        Some(request::Kind::MemberChange(_)) if first_call.get().is_none() => {
            first_call.set(Some(frame.call));
            loses_request
        }
        _ => loses_reply && first_call.get() == Some(frame.call),
    });
    let outcome = engine(host)?.change_members(change.clone()).await;
    drop_frames(|_| false);
    same(format!("{change:x?}"), outcome, Ok(expected))?;
    let wait = if loses_request || loses_reply { 2 * timing().election } else { Duration::ZERO };
    ensure_in(&format!("the time of {change:x?}"), elapsed() - since, ..wait + CHANGE_TIME_MAX)
}

/// Adds a member, has it promoted, and returns the hello that invited it.
async fn add(dice: &mut Dice) -> Verdict<Frame> {
    let (host, to_promote, peer_urls) = (dice.below(SPARE), dice.percent(50), vec![member_hosts::peer_url(SPARE, 0)]);
    let member = MemberInfo { id: NEW_ID, peer_urls, learner: true, to_promote };
    control::take_down(SPARE, CrashKind::PowerCut);
    change(host, Change::Add(member.clone()), Ok(()), dice).await?;
    let twin = MemberInfo { id: NEW_ID + 1, ..member.clone() };
    change(host, Change::Add(twin), Err(ChangeRefusal::UrlTaken), dice).await?;
    change(host, Change::Remove(NEW_ID + 1), Err(ChangeRefusal::NoSuchMember), dice).await?;
    change(host, Change::Promote(NEW_ID), Err(ChangeRefusal::LearnerBehind), dice).await?;
    pause_for(3 * timing().heartbeat).await;
    let invitation =
        sent_since(Duration::ZERO, |sent| sent.to == SPARE && hello_in(&sent.frame).is_some_and(|hello| hello.leads));
    cluster::heal(SPARE);
    if dice.percent(40) {
        withhold_vouchers().await?;
    }
    until("the new member has caught up", 4 * timing().election, || control::has_caught_up(SPARE)).await?;
    require!(!record_of(SPARE).vouchers.is_empty(), "a learner has announced itself without a voucher");
    pause_for(2 * timing().heartbeat + CHANGE_TIME_MAX).await;
    let kind = (member_hosts::voters().contains(&SPARE), engine(SPARE)?.status().get().plain_learner);
    same("whether it votes, or is a plain learner", kind, (to_promote, !to_promote))?;
    if !to_promote && dice.percent(60) {
        promote_while_lagging(host, member).await?;
    } else if !to_promote {
        change(host, Change::Promote(NEW_ID), Ok(()), dice).await?;
    }
    Ok(invitation.last().ok_or("no invitation was sent")?.frame.clone())
}

/// A learner follows the log without a voucher, but does not publish its profile.
async fn withhold_vouchers() -> Verdict {
    drop_frames(|frame| frame.introduction.as_ref().is_some_and(|introduction| introduction.voucher.is_some()));
    let has_log = || control::shows(SPARE, |member| member.applied().last == control::last_applied());
    until("the learner has the log", 4 * timing().election, has_log).await?;
    pause_for(3 * timing().heartbeat).await;
    drop_frames(|_| false);
    same("the profiles while a learner has no voucher", engine(SPARE)?.applied().profiles.len(), SPARE)
}

/// A learner may lack a few commands when it is promoted, but no change of members.
async fn promote_while_lagging(host: Host, learner: MemberInfo) -> Verdict {
    for expected in [Err(ChangeRefusal::LearnerBehind), Ok(())] {
        // The learner's last reply may be in flight.
        pause_for(timing().heartbeat).await;
        drop_frames(|frame| frame.to == NEW_ID && append_in(frame).is_some_and(|append| !append.entries.is_empty()));
        control::write(host, &Command::default()).await?;
        if expected.is_err() {
            same("a move", engine(host)?.change_members(Change::Update(learner.clone())).await, Ok(Ok(())))?;
        }
        let outcome = engine(host)?.change_members(Change::Promote(NEW_ID)).await;
        same("the promotion of a learner that lags", outcome, Ok(expected))?;
        drop_frames(|_| false);
        until("the learner has caught up", 4 * timing().election, || control::has_caught_up(SPARE)).await?;
    }
    Ok(())
}

/// Removes a member, which may lead, and may be the one that is asked. It exits, and the others forget it.
async fn remove(dice: &mut Dice) -> Verdict {
    pause_for(timing().election).await;
    let (leader, followers) = roles()?;
    let (leaver, other) = (dice.pick(&[leader, followers[0]]), followers[1]);
    let (id, since) = (control::id_of(leaver).0, elapsed());
    // A new leader first lets other changes through, while the caller keeps asking.
    let (asker, is_new_leader) = (dice.pick(&[leaver, other, other]), leaver != leader && dice.percent(70));
    let wait = if is_new_leader { 5 * timing().heartbeat } else { Duration::ZERO };
    if is_new_leader {
        engine(leader)?.transfer_leadership_to(MemberId(id), timing().election).await;
    }
    same("a removal", engine(asker)?.change_members(Change::Remove(id)).await, Ok(Ok(())))?;
    if is_new_leader && asker == other {
        let asks = |frame: &Frame| matches!(request_in(frame), Some(request::Kind::MemberChange(_)));
        let requests = sent_since(since, |sent| sent.at < since + wait && asks(&sent.frame));
        ensure_in("the requests to a new leader", requests.len(), 4..=10)?;
    }
    until("the removed member exits", timing().election, || cluster::machine(leaver, |machine| machine.vacant)).await?;
    ensure_in("the time of a removal", elapsed() - since, wait..wait + 2 * CHANGE_TIME_MAX)?;
    pause_for(timing().election + CHANGE_TIME_MAX).await;
    let (record, since) = (record_of(other), elapsed());
    let known = [
        record.peer_folders.contains_key(&id),
        record.peer_keys.contains_key(&id),
        record.peer_states.contains_key(&id),
    ];
    same("what is known of a removed member", (known, record.removed), ([false; 3], vec![id]))?;
    let profiles = engine(other)?.applied().profiles;
    require!(
        profiles.len() == SPARE && profiles.iter().all(|profile| profile.id != id),
        "the profiles are {profiles:x?}"
    );
    pause_for(timing().election).await;
    same("the frames to a removed member", sent_since(since, |sent| sent.to == leaver).len(), 0)
}

/// Offers a member with an empty folder an invitation that may have a flaw.
async fn invite(mut frame: Frame, dice: &mut Dice) -> Verdict {
    let (listener, mut hello) = (JoinListener::default(), hello_in(&frame).cloned().unwrap_or_default());
    let mut others = dice.pick(&[Vec::new(), vec![member_hosts::peer_url(0, 0)]]);
    let flaw = dice.below(10);
    match flaw {
        0 => hello.leads = false,
        1 => frame.to += 1,
        2 => frame.protocol_min = PROTOCOL + 1,
        3 => hello.membership_index = u64::MAX,
        4 => others = vec![member_hosts::peer_url(dice.pick(&[SPARE, SPARE + 1]), 0)],
        5 => _ = hello.peer_folders.insert(NEW_ID, 1),
        6 => hello.machine.push('2'),
        _ => {}
    }
    frame.body = Some(Body::Hello(hello.clone()));
    let bootstrap = Bootstrap::Join { others, join_listener: listener.clone() };
    let config = Config::new("joiner".to_owned(), vec![member_hosts::peer_url(SPARE, 0)], bootstrap);
    let (disk, since) = (SimDisk::new(ms(1)), elapsed());
    let offer = within::<Sim, _>(timing().election, async {
        listener.opened().await;
        listener.offer_frame(frame.encode_to_vec().into());
    });
    match (flaw, join(LoneMember::start(SPARE, config, &disk), offer).await.0) {
        (0..=4, Err(Fault::NotInvited(_))) => {
            ensure_in("the wait for an invitation", elapsed() - since, 20 * timing().election..)?
        }
        (5, Err(Fault::Wiped(_))) | (6, Err(Fault::OtherMachine)) => {}
        (7.., Ok(member)) => {
            same(
                "the new member's ids",
                (member.engine.id(), member.engine.cluster_id()),
                (MemberId(NEW_ID), frame.cluster_id),
            )?;
            let record = disk.stored_record().unwrap_or_default();
            member.stop().await;
            let known = [record.peer_folders.len(), record.peer_keys.len(), record.peer_states.len() + 1];
            same("the peers that it knows", known, [SPARE; 3])?;
            let learnt = (record.membership, record.membership_index, record.cluster_version);
            return same("what it has learnt", learnt, (hello.membership, hello.membership_index, PROTOCOL));
        }
        (_, outcome) => return Err(format!("an invitation with flaw {flaw} gave {:?}", outcome.map(drop))),
    }
    same("the files of a member that was not admitted", disk.lengths().len(), 0)
}
