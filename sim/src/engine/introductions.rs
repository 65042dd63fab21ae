//! Introduces a peer to a lone member, with drawn evidence of who it is. The member accepts, records and answers what
//! the docs' section on peers says.

use std::time::Duration;

use prost::Message;
use quorate_engine::Rejected;
use quorate_engine::config::Config;
use quorate_engine::fault::Fault;
use quorate_log::MemberId;
use quorate_log::membership::changes::MEMBERS_MAX;
use quorate_log::proto::peer::frame::Body;
use quorate_log::proto::peer::refusal::Reason;
use quorate_log::proto::peer::{Done, Frame, Hello, Introduction, Reply};
use quorate_log::proto::raft::Vote;
use quorate_log::versions::{PROTOCOL, PROTOCOL_MIN};

use super::Verdict;
use super::control::{id_of, ms, record_of, sent_since, sign};
use super::lone_member::{LoneMember, Outgoing, config_of, founders_disk, heading, key_of, term_check};
use crate::check::expect::{require, same};
use crate::dice::Dice;
use crate::env::Host;
use crate::env::network::{hello_in, request_in};
use crate::env::runtime::pause_for;

/// The id of a member that joined while the lone member was down.
const NEWCOMER: u64 = 0xadd;
const CLAIMED_URL: &str = "http://moved:2380";
const CHALLENGE: u64 = 77;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Hello,
    Request,
    Reply,
    Refusal,
}

/// Whose folder id a hello or a refusal names.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Named {
    Nobody,
    Receiver,
    ThirdMember,
    /// The receiver's id, with a folder that is not the one it runs on.
    LostFolder,
}

fn hello_of(peer: Host, folder: Option<(u64, u64)>) -> Hello {
    let (peer_urls, peer_folders) = (vec![CLAIMED_URL.to_owned()], folder.into_iter().collect());
    Hello { membership: record_of(peer).membership, peer_urls, peer_folders, ..Hello::default() }
}

fn challenge_in(frame: &Frame) -> Option<u64> {
    frame.introduction.as_ref().map(|introduction| introduction.challenge).filter(|&challenge| challenge != 0)
}

/// A member says that it founds only to founders that it has not met. The older release has no such fields.
pub async fn greet(host: Host, peer: Host, dice: &mut Dice) -> Verdict {
    let [is_old, is_founder, was_forced] = [30, 70, 50].map(|chance| dice.percent(chance));
    let disk = founders_disk(host, |record| {
        (record.is_founder, record.was_forced) = (is_founder, was_forced);
        record.peer_folders.remove(&id_of(peer).0);
    });
    let config = Config { protocol: if is_old { PROTOCOL_MIN } else { PROTOCOL }, ..config_of(host) };
    let member = LoneMember::start(host, config, &disk).await.map_err(|fault| fault.to_string())?;
    pause_for(ms(1)).await;
    let sent = member.take_sent();
    require!(sent.iter().any(|frame| frame.to() == id_of(peer)), "a founder greets no peer");
    for (frame, hello) in sent.iter().filter_map(|frame| Some((frame, hello_in(frame)?))) {
        same(
            format!("what a member (old: {is_old}, founder: {is_founder}, forced: {was_forced}) says in {frame:?}"),
            [hello.is_founding, hello.has_older_data, frame.introduction.is_some(), !frame.proof.is_empty()],
            [is_founder && frame.to() == id_of(peer), was_forced, true, true].map(|is_said| is_said && !is_old),
        )?;
    }
    member.stop().await;
    Ok(())
}

/// Sends one frame as `peer`, or as a newcomer with its key. The member knows the folder and the key of `third`.
pub async fn introduce(host: Host, peer: Host, third: Host, dice: &mut Dice) -> Verdict {
    let [is_upgraded, is_alone, is_old] = [45, 15, 30].map(|chance| dice.percent(chance));
    // A sole member that has voted would lead at once.
    let has_voted = !is_alone && dice.percent(30);
    let is_newcomer = is_alone || dice.percent(15);
    let knows_folder = !is_newcomer && dice.percent(45);
    let knows_key = knows_folder && dice.percent(50);
    let (own, sender) = (record_of(host), if is_newcomer { MemberId(NEWCOMER) } else { id_of(peer) });
    let disk = founders_disk(host, |record| {
        record.cluster_version = if is_upgraded { PROTOCOL } else { PROTOCOL_MIN };
        record.vote = has_voted.then_some(Vote { term: 1, ..Vote::default() });
        record.peer_folders.retain(|&id, _| knows_folder || id != id_of(peer).0);
        record.peer_keys.retain(|&id, _| knows_key || id != id_of(peer).0);
        record.membership.iter_mut().for_each(|all| all.members.retain(|it| !is_alone || it.id == own.member_id));
    });
    let member = LoneMember::start_on(host, &disk).await?;
    pause_for(ms(1)).await;
    let challenge = member.take_sent().iter().filter(|sent| sent.to() == sender).find_map(challenge_in);
    same("whether a peer is challenged", challenge.is_some(), !is_newcomer && !knows_key)?;

    let kind = dice.pick(&[Kind::Hello, Kind::Hello, Kind::Hello, Kind::Request, Kind::Reply, Kind::Refusal]);
    let named = dice.pick(&[Named::Nobody, Named::Receiver, Named::ThirdMember, Named::LostFolder, Named::LostFolder]);
    let is_hello = kind == Kind::Hello;
    let is_introduced = !is_old && (is_hello || (kind == Kind::Refusal && dice.percent(50)));
    let [is_vouched_for, signs_urls, challenges, wants_voucher, gives_voucher] =
        [30, 50, 40, 40, 40].map(|chance| is_introduced && dice.percent(chance));
    let (echoes, has_mac) = (challenge.is_some() && dice.percent(50), !is_old && dice.percent(55));
    // A wrong echo is the challenge from before the member's restart.
    let earlier = sent_since(Duration::ZERO, |sent| sent.from == host && sent.to == peer && sent.frame.call == 0);
    let echo = challenge.filter(|_| echoes).or(earlier.iter().find_map(|sent| challenge_in(&sent.frame))).unwrap_or(1);
    let folder = match named {
        Named::Nobody => None,
        Named::Receiver => Some((own.member_id, own.folder_id)),
        Named::ThirdMember => Some((id_of(third).0, record_of(third).folder_id)),
        Named::LostFolder => Some((own.member_id, !own.folder_id)),
    };
    let body = match kind {
        Kind::Hello => Some(Body::Hello(hello_of(peer, folder))),
        Kind::Request => term_check(),
        Kind::Reply => Some(Body::Reply(Reply::default())),
        Kind::Refusal => Some(Reason::FolderId(folder.unwrap_or_default().1).into()),
    };
    let protocol = if is_old { PROTOCOL_MIN } else { PROTOCOL };
    let (mut frame, key) = (Frame { protocol, from: sender.0, call: echo, body, ..heading(peer, host) }, key_of(peer));
    let voucher_of_third = || key_of(third).vouch(own.cluster_id, id_of(third), sender, key.public());
    frame.introduction = is_introduced.then(|| Introduction {
        key: Some(key.public()),
        challenge: if challenges { CHALLENGE } else { 0 },
        echo,
        vouchers: is_vouched_for.then(voucher_of_third).into_iter().collect(),
        wants_voucher,
        voucher: gives_voucher.then(|| key.vouch(own.cluster_id, sender, id_of(host), key_of(host).public())),
        urls_signature: if signs_urls { key.sign_urls(&frame, &[CLAIMED_URL.to_owned()]) } else { Default::default() },
        ..Introduction::default()
    });
    let outcome = member.receive(if has_mac { sign(&frame, peer, host) } else { frame.encode_to_vec().into() }).await;

    let is_ignored = is_newcomer && !is_hello;
    let is_key_trusted = knows_key || is_vouched_for || (is_introduced && echoes);
    let is_proven = !is_ignored && has_mac && is_key_trusted;
    let shows_secret = match kind {
        Kind::Refusal if is_introduced => false,
        _ if knows_folder => true,
        Kind::Hello => matches!(named, Named::Receiver | Named::ThirdMember),
        Kind::Request => false,
        Kind::Reply => is_old && echoes,
        Kind::Refusal => named == Named::Receiver,
    };
    let is_accepted = is_proven || (!is_ignored && !is_upgraded && shows_secret);
    let are_urls_believed = is_hello && (is_accepted || (is_key_trusted && signs_urls));
    let is_wiped = match (kind, named) {
        (Kind::Hello, Named::LostFolder) => !are_urls_believed && !has_voted && (is_alone || !is_upgraded),
        (Kind::Refusal, Named::Receiver) => is_accepted,
        _ => false,
    };
    let expected = match () {
        _ if is_accepted => Ok(()),
        _ if is_ignored => Err(Rejected::UnknownSender(sender)),
        _ if is_old && is_upgraded => Err(Rejected::NoProofs(PROTOCOL_MIN)),
        _ => Err(Rejected::Unproven(sender)),
    };
    let known = (is_upgraded, has_voted, is_alone, knows_folder, knows_key);
    let case = format!("(upgraded, voted, alone, folder, key): {known:?}, MAC: {has_mac}, echo: {echoes}, {frame:?}");
    let stops = matches!(member.fault(), Some(Fault::Wiped(_)));
    same(format!("the outcome and the stop for {case}"), (outcome, stops), (expected, is_wiped))?;
    let record = disk.stored_record().unwrap_or_default();
    let has_key = knows_key || is_proven;
    same(
        format!("the folder, key and voucher recorded for {case}"),
        [
            record.peer_folders.contains_key(&sender.0),
            record.peer_keys.contains_key(&sender.0),
            record.has_voucher_from(sender),
        ],
        [knows_folder || is_accepted, has_key, is_proven && gives_voucher],
    )?;

    let sent = member.take_outgoing();
    let checks = sent.iter().filter(|sent| request_in(&sent.frame).is_some()).count();
    let is_checked = is_old && !is_upgraded && !is_accepted && !is_newcomer;
    same(format!("the calls that stand for a challenge after {case}"), checks, usize::from(is_checked))?;
    let is_newly_met = is_newcomer || (is_accepted && !knows_folder) || (is_proven && !knows_key);
    let vouches = is_hello && is_proven && wants_voucher;
    let is_owed = is_newly_met || (is_hello && is_introduced && (vouches || challenges || !has_key));
    let answer = (is_newly_met, is_hello && challenges, vouches, are_urls_believed);
    let read = |Outgoing { to, frame, .. }: &Outgoing| {
        let (hello, introduction) = hello_in(frame).zip(frame.introduction.as_ref())?;
        let is_at_claimed_url = to.peer_urls.iter().any(|url| url == CLAIMED_URL);
        Some((hello.newly_met, introduction.echo == CHALLENGE, introduction.voucher.is_some(), is_at_claimed_url))
    };
    member.stop().await;
    same(
        format!("the answers (newly met, echo, voucher, at the claimed URL) to {case}"),
        Vec::from_iter(sent.iter().filter_map(read)),
        Vec::from_iter((is_owed && (!is_newcomer || are_urls_believed)).then_some(answer)),
    )
}

/// A removed member's hello gets a refusal that it can verify, at the URLs that it claims, and no new folder id.
pub async fn return_after_removal(host: Host, peer: Host, dice: &mut Dice) -> Verdict {
    let disk = founders_disk(host, |record| record.removed.push(id_of(peer).0));
    let (member, is_hello, named) = (LoneMember::start_on(host, &disk).await?, dice.percent(70), dice.roll());
    let introduction = Introduction { key: Some(key_of(peer).public()), challenge: CHALLENGE, ..Default::default() };
    let body = if is_hello { Some(Body::Hello(hello_of(peer, Some((id_of(host).0, named))))) } else { term_check() };
    let frame = Frame { body, introduction: Some(introduction), ..heading(peer, host) };
    let outcome = member.receive(sign(&frame, peer, host)).await;
    same("a removed member's frame", outcome, Err(Rejected::UnknownSender(id_of(peer))))?;
    let mut refusals = member.take_outgoing();
    refusals.retain(|sent| sent.frame.body == Some(Reason::Removed(Done {}).into()));
    same("the refusals of a removed member", refusals.len(), usize::from(is_hello))?;
    for Outgoing { to, frame, .. } in refusals {
        let Introduction { key, echo, .. } = frame.introduction.clone().unwrap_or_default();
        same(
            "a refusal's address, folder id, key and echo",
            (to.id(), to.peer_urls, frame.folder_id, key, echo),
            (id_of(peer), vec![CLAIMED_URL.to_owned()], named, Some(key_of(host).public()), CHALLENGE),
        )?;
        require!(sign(&frame, host, peer).ends_with(&frame.proof) && !frame.proof.is_empty(), "{frame:?} has no MAC");
    }
    member.stop().await;
    Ok(())
}

/// A member keeps the URLs of a bounded number of peers. Those that it knows can still move.
pub async fn introduce_too_many(host: Host, peer: Host) -> Verdict {
    let (own, capacity) = (record_of(host), 4 * MEMBERS_MAX);
    let member = LoneMember::start_on(host, &founders_disk(host, |_| {})).await?;
    let body = Some(Body::Hello(hello_of(peer, Some((own.member_id, own.folder_id)))));
    let hello = Frame { protocol: PROTOCOL_MIN, body, ..heading(peer, host) };
    for known in own.peer_folders.len()..=capacity {
        let from = NEWCOMER + known as u64;
        let expected = if known < capacity { Ok(()) } else { Err(Rejected::UnknownSender(MemberId(from))) };
        let outcome = member.receive(Frame { from, ..hello.clone() }.encode_to_vec()).await;
        same(format!("a newcomer after {known} peers"), outcome, expected)?;
    }
    member.receive(hello.encode_to_vec()).await.map_err(|error| error.to_string())?;
    member.engine.ask(id_of(peer), Default::default(), ms(1)).await;
    let asked = member.take_outgoing().into_iter().rfind(|sent| sent.to.id() == id_of(peer));
    member.stop().await;
    let urls = [config_of(peer).peer_urls, vec![CLAIMED_URL.to_owned()]].concat();
    same("the URLs of a peer that has moved", asked.map(|sent| sent.to.peer_urls), Some(urls))
}
