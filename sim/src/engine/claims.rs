//! Sends a lone member frames with drawn flaws. It drops each for the right reason, and stops only on good evidence.

use std::collections::BTreeSet;

use bytes::Bytes;
use futures_util::FutureExt;
use prost::Message;
use quorate_engine::fault::Fault;
use quorate_engine::{AfterStop, Rejected, Unavailable};
use quorate_log::MemberId;
use quorate_log::peers::keys::SecretKey;
use quorate_log::proto::peer::frame::Body;
use quorate_log::proto::peer::{
    Append, Done, Frame, Hello, Introduction, Progress, SnapshotChunk, SnapshotInstall, reply, request,
};
use quorate_log::proto::raft::entry::Payload;
use quorate_log::proto::raft::{Entry, LogId, Repair, RepairCause, Restored, Vote};
use quorate_log::storage::damage::{Damage, Problem};
use quorate_log::versions::PROTOCOL;

use super::control::{self, id_of, ms, record_of, roles, sign, write};
use super::lone_member::{LoneMember, Outgoing, config_of, edit_record, founders_disk, heading, term_check};
use super::machine::Command;
use super::{Report, Verdict, introductions, run_on, snapshot_chunks};
use crate::check::expect::{require, same};
use crate::dice::Dice;
use crate::env::Host;
use crate::env::disk::SimDisk;
use crate::env::network::{hello_in, request_in};
use crate::env::runtime::pause_for;
use crate::faults::kinds::CrashKind;
use crate::run::plan::Setup;
use crate::{cluster, journal};

const UNKNOWN: u64 = 0xbad;

pub fn run(dice: &mut Dice) -> Report {
    run_on(Setup::plain(dice.pick(&[3, 3, 4])), dice, "judged claims", async |dice| {
        let (leader, followers) = roles()?;
        write(leader, &Command::new(5000, 0)).await?;
        pause_for(ms(600)).await;
        control::take_snapshot(followers[0]).await?;
        let snapshot = control::engine(followers[0])?.stored().0.ok_or("the member has no snapshot")?;
        let snapshot = (Bytes::copy_from_slice(snapshot.bytes()), snapshot.meta().last.unwrap_or_default());
        cluster::hosts().for_each(|host| control::take_down(host, CrashKind::PowerCut));
        let (host, other) = (followers[0], followers[1]);
        for _ in 0..4 {
            alter_headers(host, leader, dice).await?;
            append(host, leader, other, dice).await?;
            speak_of_another_cluster(host, leader, dice).await?;
            speak_of_another_restore(host, leader, dice).await?;
        }
        for _ in 0..30 {
            introductions::introduce(host, leader, other, dice).await?;
        }
        introductions::greet(host, leader, dice).await?;
        introductions::return_after_removal(host, leader, dice).await?;
        if dice.percent(25) {
            introductions::introduce_too_many(host, leader).await?;
        }
        replace_uncommitted_entries(host, leader, snapshot, dice).await?;
        report_damage(host, leader, dice).await?;
        report_differing_logs(host, dice).await?;
        snapshot_chunks::send_in_any_order(host, leader, dice).await
    })
}

pub fn hello_from(host: Host) -> Hello {
    let record = record_of(host);
    Hello {
        membership: record.membership,
        peer_folders: record.peer_folders,
        peer_urls: config_of(host).peer_urls,
        ..Hello::default()
    }
}

fn last_entry() -> Entry {
    journal::with(|journal| journal.consensus.applied.last().cloned().unwrap_or_default().0)
}

/// A frame with a wrong header is dropped. Only a sender that has been wiped is told so.
async fn alter_headers(host: Host, peer: Host, dice: &mut Dice) -> Verdict {
    let member = LoneMember::start_on(host, &cluster::disk(host).copy()).await?;
    let (own_id, peer_id, receiver) = (id_of(host), id_of(peer), member.engine.cluster_id());
    for _ in 0..4 {
        let body = dice.pick(&[term_check(), Some(Body::Hello(hello_from(peer)))]);
        let mut frame = Frame { body, ..heading(peer, host) };
        let key = Some(SecretKey::from_random([UNKNOWN; 4]).public()).filter(|_| dice.percent(50));
        let expected = match dice.below(11) {
            0 => Err(Rejected::OtherProtocol(PROTOCOL)).inspect_err(|_| frame.protocol_min = PROTOCOL + 1),
            1 => Err(Rejected::OtherCluster { sender: UNKNOWN, receiver }).inspect_err(|_| frame.cluster_id = UNKNOWN),
            2 => Err(Rejected::OtherMember(MemberId(UNKNOWN))).inspect_err(|_| frame.to = UNKNOWN),
            3 => Err(Rejected::Malformed).inspect_err(|_| frame.body = Some(Body::Hello(Hello::default()))),
            4 => Err(Rejected::UnknownSender(own_id)).inspect_err(|_| frame.from = own_id.0),
            5 => Err(Rejected::UnknownSender(MemberId(UNKNOWN)))
                .inspect_err(|_| (frame.from, frame.body) = (UNKNOWN, term_check())),
            6 if key.is_none() => Err(Rejected::OtherFolder(peer_id)).inspect_err(|_| frame.folder_id = UNKNOWN),
            6 => Err(Rejected::OtherFolder(peer_id))
                .inspect_err(|_| frame.introduction = Some(Introduction { key, ..Introduction::default() })),
            7 => Err(Rejected::NoProofs(1)).inspect_err(|_| frame.protocol = 1),
            8 => Err(Rejected::Unproven(peer_id)),
            _ => Ok(()),
        };
        let has_mac = !matches!(expected, Err(Rejected::NoProofs(_) | Rejected::Unproven(_)));
        member.take_sent();
        let outcome =
            member.receive(if has_mac { sign(&frame, peer, host) } else { frame.encode_to_vec().into() }).await;
        let sent = member.take_sent();
        let refusals = sent.iter().filter(|sent| matches!(sent.body, Some(Body::Refusal(_)))).count();
        require!(sent.iter().all(|sent| request_in(sent).is_none()), "{frame:?} was answered with {sent:?}");
        let is_wiped = matches!(expected, Err(Rejected::OtherFolder(_)));
        same(format!("{frame:?}"), (outcome, refusals), (expected, usize::from(is_wiped)))?;
    }
    same("whether the member goes on", matches!(member.stop().await, AfterStop::Exit), true)
}

/// Stops the member, and checks that it has marked its log as diverged, or else has had no fault.
async fn expect_divergence(member: LoneMember, disk: &SimDisk, is_expected: bool) -> Verdict {
    let (after, record) = (member.stop().await, disk.stored_record().unwrap_or_default());
    match (after, record.repair(), record.repair_cause()) {
        (AfterStop::Restart(Fault::Diverged(_)), Repair::SetAside, RepairCause::Divergence) if is_expected => Ok(()),
        (AfterStop::Exit, Repair::None, _) if !is_expected => Ok(()),
        outcome => Err(format!("a member that should find a divergence: {is_expected}, ends with {outcome:?}")),
    }
}

/// An append that contradicts the member's log sends it into repair, unless it is from a deposed or a rival leader.
async fn append(host: Host, leader: Host, other: Host, dice: &mut Dice) -> Verdict {
    let (disk, own_vote, last) = (cluster::disk(host).copy(), record_of(host).vote.unwrap_or_default(), last_entry());
    // With a later vote, the leader of the last entry's term can play a deposed one.
    let own_vote = Vote { term: own_vote.term + 1, ..own_vote };
    edit_record(&disk, |record| record.vote = Some(own_vote));
    let member = LoneMember::start_on(host, &disk).await?;
    let (from, term) = (dice.pick(&[leader, other]), own_vote.term - 1 + dice.within(0..3));
    let vote = Some(Vote { term, member: id_of(from).0, won: true });
    let mut append =
        Append { vote, previous: Some(last.id()), previous_checksum: Some(last.checksum()), ..Append::default() };
    let flaw = dice.below(3);
    if flaw == 1 {
        append.previous_checksum = Some(!last.checksum());
    } else if flaw == 2 {
        let previous = journal::with(|journal| journal.consensus.applied[last.index as usize - 1].0.id());
        let entries = vec![Entry { payload: Some(Payload::Batch("other".into())), ..last }];
        append = Append { vote, previous: Some(previous), entries, ..Append::default() };
    }
    let (is_deposed, is_rival) = (term < own_vote.term, term == own_vote.term && from != leader);
    let expected = match flaw {
        _ if is_deposed => Some(reply::Kind::Vote(own_vote)),
        0 if !is_rival => Some(reply::Kind::Done(Done {})),
        _ => None,
    };
    let what = format!("the reply of a member with {own_vote:?} to {append:?}");
    same(&what, member.ask(from, request::Kind::Append(append)).await?, expected)?;
    expect_divergence(member, &disk, flaw > 0 && !is_deposed && !is_rival).await
}

/// A snapshot replaces the entries of a leader that committed none, although their term is later than its own.
async fn replace_uncommitted_entries(host: Host, leader: Host, snapshot: (Bytes, LogId), dice: &mut Dice) -> Verdict {
    let (member, (data, covered)) = (LoneMember::start_on(host, &founders_disk(host, |_| {})).await?, snapshot);
    let (term, length) = (covered.term + 1, data.len() as u64);
    let won = |term| Some(Vote { term, member: id_of(leader).0, won: true });
    let entries = (1..dice.within(2..covered.index + 3)).map(|index| Entry { term, index, payload: None }).collect();
    let append = Append { vote: won(term), previous: Some(LogId::default()), entries, ..Append::default() };
    let (transfer, vote) = (1, won(term + 1));
    for (request, expected) in [
        (request::Kind::Append(append), Some(reply::Kind::Done(Done {}))),
        (
            request::Kind::SnapshotChunk(SnapshotChunk { transfer, offset: 0, data, vote }),
            Some(reply::Kind::SnapshotLength(length)),
        ),
        (request::Kind::SnapshotInstall(SnapshotInstall { transfer, length, vote }), vote.map(reply::Kind::Vote)),
    ] {
        same("a reply of a member with uncommitted entries", member.ask(leader, request).await?, expected)?;
    }
    let (applied, last) = (member.engine.applied().last, member.engine.stored().2);
    member.stop().await;
    same("its last applied and last stored entry", (applied, last), (Some(covered), Some(covered)))
}

/// A member with no leader is not ready. Damage that a read reports stops it, and only a later format needs no repair.
async fn report_damage(host: Host, peer: Host, dice: &mut Dice) -> Verdict {
    let (member, is_later) = (LoneMember::start_on(host, &cluster::disk(host).copy()).await?, dice.percent(50));
    same("whether a member with no leader is ready", member.engine.ready().now_or_never(), None)?;
    let problem = if is_later { Problem::LaterFormat(u32::MAX) } else { Problem::Checksum };
    member.engine.report(Damage::new("snap/file", 0, problem));
    let received = member.receive(sign(&Frame { body: term_check(), ..heading(peer, host) }, peer, host)).await;
    let outcomes = (received, member.engine.ready().await);
    same("a frame and a wait after the stop", outcomes, (Err(Rejected::Stopped), Err(Unavailable::Stopped)))?;
    match member.stop().await {
        AfterStop::Fail(Fault::LaterSnapshot { .. }) if is_later => Ok(()),
        AfterStop::Restart(Fault::Damaged(_)) if !is_later => Ok(()),
        after => Err(format!("reported damage (a later format: {is_later}) ends with {after:?}")),
    }
}

/// The member gives up its log once the last hellos of a majority contradict it.
async fn report_differing_logs(host: Host, dice: &mut Dice) -> Verdict {
    let (disk, last, mut differing) = (cluster::disk(host).copy(), last_entry(), BTreeSet::new());
    let (member, members) = (LoneMember::start_on(host, &disk).await?, cluster::hosts().len());
    for _ in 0..8 {
        let (peer, differs) = ((host + 1 + dice.below(members - 1)) % members, dice.percent(60));
        let applied_checksum = Some(last.checksum() ^ u32::from(differs));
        let progress = Some(Progress { applied: Some(last.id()), applied_checksum, ..Progress::default() });
        let frame = Frame { body: Some(Body::Hello(Hello { progress, ..hello_from(peer) })), ..heading(peer, host) };
        member.receive(sign(&frame, peer, host)).await.ok();
        _ = if differs { differing.insert(peer) } else { differing.remove(&peer) };
        if differing.len() > members / 2 || member.fault().is_some() {
            break;
        }
    }
    expect_divergence(member, &disk, differing.len() > members / 2).await
}

/// Anyone can send a hello that says that the member was wiped, or has founded its cluster in another's place. So only
/// a member with no data believes it, and only a member with data tells a founder so.
async fn speak_of_another_cluster(host: Host, peer: Host, dice: &mut Dice) -> Verdict {
    let [is_new, is_same_cluster, is_at_peers_url, is_founding, has_older_data, echoes, is_for_member, has_peers_id] =
        [60, 25, 60, 70, 60, 60, 70, 40].map(|chance| dice.percent(chance));
    let disk = if is_new { SimDisk::new(ms(1)) } else { cluster::disk(host).copy() };
    let member = LoneMember::start_on(host, &disk).await?;
    pause_for(ms(1)).await;
    let asked = member
        .take_sent()
        .into_iter()
        .rfind(|sent| sent.to() == id_of(peer) && hello_in(sent).is_some())
        .ok_or("a member greets no peer")?;
    same("whether it says that it founds", hello_in(&asked).map(|hello| hello.is_founding), Some(is_new))?;

    let mut frame = heading(peer, host);
    if !is_same_cluster {
        frame.cluster_id = UNKNOWN;
        frame.from += u64::from(!has_peers_id);
        frame.to += u64::from(!is_for_member);
        frame.folder_id += dice.within(0..2);
        let echo = asked.introduction.map_or(0, |asked| asked.challenge) ^ u64::from(!echoes);
        frame.introduction = Some(Introduction { echo, challenge: UNKNOWN, ..Introduction::default() });
    }
    let names_other_folder = dice.percent(50);
    let peer_urls = if is_at_peers_url { config_of(peer).peer_urls } else { vec!["http://elsewhere:2380".to_owned()] };
    let peer_folders = names_other_folder.then_some((frame.to, UNKNOWN)).into_iter().collect();
    let hello = Hello { is_founding, has_older_data, peer_urls: peer_urls.clone(), peer_folders, ..hello_from(peer) };
    frame.body = Some(Body::Hello(hello));
    member.receive(frame.encode_to_vec()).await.ok();

    let is_shown_by_founder = has_peers_id && has_older_data && echoes;
    let concerns_member = is_for_member || has_peers_id || is_at_peers_url;
    let is_believed = if is_same_cluster {
        names_other_folder
    } else {
        is_shown_by_founder || (names_other_folder && concerns_member)
    };
    let is_founder_wiped = is_founding && is_at_peers_url && frame.folder_id != record_of(peer).folder_id;
    let is_answer = |Outgoing { to, frame: sent, .. }: &Outgoing| {
        let echo = sent.introduction.as_ref().map(|introduction| introduction.echo);
        (&to.peer_urls, sent.from, sent.folder_id, echo) == (&peer_urls, frame.to, 0, Some(UNKNOWN))
            && hello_in(sent).is_some_and(|hello| hello.has_older_data)
    };
    let has_answered = member.take_outgoing().iter().any(is_answer);
    member.stop().await;
    let record = disk.stored_record().unwrap_or_default();
    let stops = is_new && is_believed;
    same(
        format!("whether a member (new: {is_new}) is wiped, is displaced and answers after {frame:?}"),
        (record.refused_by != 0, record.displaced_by != 0, has_answered),
        (stops && is_same_cluster, stops && !is_same_cluster, !is_new && is_founder_wiped),
    )
}

/// Two restores of one backup differ in their first term. A member that has none yet goes by the folder ids.
async fn speak_of_another_restore(host: Host, peer: Host, dice: &mut Dice) -> Verdict {
    let (disk, own, theirs) = (cluster::disk(host).copy(), dice.pick(&[0, 0, 1]), dice.pick(&[0, 1, 2, 2]));
    let [has_met, is_hello, knows_other_folder] = [30, 70, 50].map(|chance| dice.percent(chance));
    edit_record(&disk, |record| {
        record.restored = Some(Restored { skips: false, first_term: own });
        record.peer_folders.retain(|&id, _| has_met || MemberId(id) != id_of(peer));
    });
    let (member, mut hello) = (LoneMember::start_on(host, &disk).await?, hello_from(peer));
    let known = dice.pick(&Vec::from_iter(hello.peer_folders.keys().copied()));
    hello.peer_folders.extend(knows_other_folder.then_some((known, UNKNOWN)));
    let frame = Frame {
        first_term: theirs,
        body: if is_hello { Some(Body::Hello(hello)) } else { term_check() },
        ..heading(peer, host)
    };
    let expected = match own {
        _ if theirs == 0 || theirs == own => Ok(()),
        1.. => Err(Rejected::OtherRestore),
        0 if !has_met && !is_hello => Err(Rejected::UnknownSender(id_of(peer))),
        0 if !has_met && knows_other_folder => Err(Rejected::OtherRestore),
        0 => Ok(()),
    };
    let outcome = member.receive(sign(&frame, peer, host)).await;
    pause_for(ms(1)).await;
    same("the first term that it names", member.take_sent().first().map(|sent| sent.first_term), Some(own))?;
    member.stop().await;
    same(format!("{frame:?} to a member of first term {own} (met: {has_met})"), outcome, expected)
}
