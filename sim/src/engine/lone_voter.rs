//! Plays the peers of a lone member, and checks when it asks for votes and when it grants them.

use std::time::Duration;

use quorate_engine::config::Timing;
use quorate_log::proto::peer::{Append, Done, RequestVote, TermCheck, TransferLeader, reply, request};
use quorate_log::proto::raft::{LogId, Repair, Vote};

use super::control::{id_of, ms, record_of, timing};
use super::lone_member::{LoneMember, Outgoing, founders_disk};
use super::{Verdict, ensure_in};
use crate::check::expect::{require, same};
use crate::cluster;
use crate::dice::Dice;
use crate::env::Host;
use crate::env::network::{hello_in, reply_in, request_in};
use crate::env::runtime::{elapsed, pause_for};
use crate::env::warnings;

async fn start(host: Host, is_repairing: bool) -> Verdict<LoneMember> {
    let repair = if is_repairing { Repair::Refetch } else { Repair::None };
    LoneMember::start_on(host, &founders_disk(host, |record| record.set_repair(repair))).await
}

fn first_vote_request(sent: &[Outgoing]) -> Option<Duration> {
    sent.iter().find(|sent| matches!(request_in(&sent.frame), Some(request::Kind::RequestVote(_)))).map(|sent| sent.at)
}

/// A founder greets its peers, and campaigns only once the ones that it has not met are down, or it has waited in vain.
pub async fn await_founders(host: Host, met: Host, dice: &mut Dice) -> Verdict {
    let (Timing { heartbeat, election, .. }, has_voucher) = (timing(), dice.percent(50));
    let disk = founders_disk(host, |record| {
        record.peer_folders.retain(|&id, _| id == id_of(met).0);
        record.vouchers = if has_voucher { record_of(host).vouchers } else { Vec::new() };
    });
    let (member, started) = (LoneMember::start_on(host, &disk).await?, elapsed());
    pause_for(heartbeat / 4).await;
    member.take_sent();
    member.ask(met, request::Kind::TermCheck(TermCheck {})).await?;
    let (silent_from, watched) = (heartbeat / 4 + election / 2, election * 29 / 20);
    pause_for(started + watched - elapsed()).await;
    let early = member.take_outgoing();
    let hellos = early.iter().filter(|sent| sent.to.id() == id_of(met) && hello_in(&sent.frame).is_some()).count();
    let to_silent = (0..20).filter(|&beats| (silent_from..watched).contains(&(heartbeat * beats))).count();
    // Twice in an election timeout it reports its progress, and as often it asks for a voucher that it lacks.
    same("the hellos to a peer that falls silent", hellos, to_silent + if has_voucher { 2 } else { 4 })?;

    let are_down = dice.percent(60);
    for peer in cluster::hosts().filter(|&peer| are_down && peer != met) {
        member.engine.handle_link_lost(id_of(peer));
    }
    let earliest = started + if are_down { watched } else { 3 * election } + election / 8;
    let latest = earliest + heartbeat / 10 + election / 3 + ms(1);
    pause_for(latest - elapsed()).await;
    let first = first_vote_request(&early).or(first_vote_request(&member.take_outgoing()));
    member.stop().await;
    ensure_in("a founder's first campaign", first, Some(earliest)..)
}

/// A member warns once that it has no leader, also if the term changes afterwards, and says whether it is in repair.
pub async fn stay_leaderless(host: Host, candidate: Host, dice: &mut Dice) -> Verdict {
    let is_repairing = dice.percent(40);
    let member = start(host, is_repairing).await?;
    let vote = Some(Vote { term: 1, member: id_of(candidate).0, won: false });
    let asked = RequestVote { vote, last: Some(LogId::default()), ..RequestVote::default() };
    let (reply, logged) = warnings::during(async {
        pause_for(3 * timing().election + 2 * timing().heartbeat).await;
        let reply = member.ask(candidate, request::Kind::RequestVote(asked)).await;
        pause_for(timing().heartbeat).await;
        reply
    })
    .await;
    member.stop().await;
    same("whether a vote request is answered", reply?.is_some(), !is_repairing)?;
    let blames_itself = logged.lines().filter(|line| line.contains("no leader")).map(|line| line.contains("lost data"));
    same(format!("the warnings {logged}"), Vec::from_iter(blames_itself), vec![is_repairing])
}

/// A follower supports no candidate while it may have a leader, or is in repair. Once it has agreed to another's
/// failover, it leaves that one a heartbeat.
pub async fn follow(host: Host, leader: Host, candidate: Host, dice: &mut Dice) -> Verdict {
    let (Timing { heartbeat, election, .. }, is_repairing) = (timing(), dice.percent(25));
    let member = start(host, is_repairing).await?;
    pause_for(ms(1)).await;
    let won = Some(Vote { term: 1, member: id_of(leader).0, won: true });
    let reply = member.ask(leader, request::Kind::Append(Append { vote: won, ..Append::default() })).await?;
    same("the reply to a heartbeat", reply, Some(reply::Kind::Done(Done {})))?;

    let leader_gone = dice.percent(50);
    let silence = if leader_gone { heartbeat * 3 / 2 } else { election * dice.pick(&[8, 11]) / 10 };
    if leader_gone {
        member.engine.handle_link_lost(id_of(leader));
    }
    pause_for(silence).await;
    let (vote, last) = (Some(Vote { term: 2, member: id_of(candidate).0, won: false }), Some(LogId::default()));
    let asked = RequestVote { vote, last, pre_vote: true, is_transfer: false, leader_gone };
    let is_granted = |reply| matches!(reply, reply::Kind::RequestVoteReply(result) if result.granted);
    let granted = member.ask(candidate, request::Kind::RequestVote(asked)).await?.map(is_granted);
    let expected = (!is_repairing).then_some(leader_gone || silence > election);
    same(format!("the reply to {asked:?} after {silence:?}"), granted, expected)?;
    if is_repairing {
        let transfer = TransferLeader { leader: won, successor: id_of(host).0, last: None };
        same("a transfer during a repair", member.ask(leader, request::Kind::TransferLeader(transfer)).await?, None)?;
    }
    pause_for(4 * heartbeat).await;
    let sent = member.take_outgoing();
    member.stop().await;
    require!(sent.iter().all(|sent| sent.frame.repairing == is_repairing), "a frame is wrong about a repair");
    if is_repairing {
        same("a campaign during a repair", first_vote_request(&sent), None)?;
    } else if leader_gone {
        let agreed = sent.iter().rposition(|sent| reply_in(&sent.frame).is_some()).unwrap_or_default();
        let wait = first_vote_request(&sent[agreed..]).map(|at| at - sent[agreed].at);
        ensure_in("its own failover after it has agreed to one", wait, Some(heartbeat - ms(1))..)?;
    }
    Ok(())
}
