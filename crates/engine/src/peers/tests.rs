use bytes::Bytes;
use quorate_log::peers::keys::SecretKey;
use quorate_log::proto::peer::{Hello, TermCheck};
use quorate_log::proto::raft::Membership;
use quorate_log::versions::PROTOCOL;

use super::*;

const OWN: MemberId = MemberId(1);
const SECOND: MemberId = MemberId(2);
const THIRD: MemberId = MemberId(3);

/// A transport that keeps the frames.
#[derive(Default)]
struct Sent(Mutex<Vec<Bytes>>);

impl Transport for Sent {
    fn send(&self, _: &MemberInfo, _: Lane, frame: Bytes) -> bool {
        self.0.lock().push(frame);
        true
    }
}

fn urls<const N: usize>(names: [&str; N]) -> Vec<String> {
    names.map(str::to_owned).into()
}

/// The first of three members, which has the second one's key.
fn first_of_three(protocol: u32, random: u64) -> (Peers, Arc<Sent>) {
    let member = |id| MemberInfo { id, peer_urls: vec![format!("logged-{id}")], ..MemberInfo::default() };
    let record = MemberRecord {
        member_id: OWN.0,
        membership: Some(Membership { members: [1, 2, 3].map(member).into() }),
        peer_keys: [(SECOND.0, SecretKey::from_random([2; 4]).public())].into(),
        ..MemberRecord::default()
    };
    let (keyring, sent) = (Keyring::new(SecretKey::from_random([1; 4]), 0, &record), Arc::<Sent>::default());
    (Peers::new(sent.clone(), &record, protocol, keyring, random), sent)
}

fn peers() -> Peers {
    first_of_three(PROTOCOL, 0).0
}

fn hello() -> Body {
    Body::Hello(Hello::default())
}

fn call(peers: &Peers, to: MemberId) -> Call {
    peers.call(to, Lane::Control, request::Kind::TermCheck(TermCheck {}))
}

fn term(term: u64) -> Reply {
    Reply { kind: Some(reply::Kind::Term(term)) }
}

fn at(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

#[test]
fn a_peer_is_tried_at_its_logged_urls_and_then_at_those_that_it_claims() {
    let peers = peers();
    peers.introduce(SECOND, &urls(["claimed", "logged-2"]));
    peers.introduce(OWN, &urls(["claimed"]));
    assert_eq!(peers.member(SECOND).unwrap().peer_urls, ["logged-2", "claimed"]);
    assert_eq!((peers.all(), peers.own_urls()), (vec![SECOND, THIRD], urls(["logged-1"])));
    peers.forget(SECOND);
    assert!(!peers.knows(SECOND) && peers.keyring.pair_key(SECOND).is_none());
}

#[test]
fn unknown_senders_cannot_grow_the_list_of_peers_without_end() {
    let peers = peers();
    (10..1000).for_each(|id| peers.introduce(MemberId(id), &[]));
    assert_eq!(peers.all().len(), 4 * MEMBERS_MAX);
    peers.introduce(SECOND, &urls(["claimed"]));
    assert_eq!(peers.member(SECOND).unwrap().peer_urls, ["logged-2", "claimed"]);
}

#[test]
fn a_peer_is_responsive_silent_or_cut_off_by_its_last_frame() {
    let peers = peers();
    assert!(!peers.is_cut_off(SECOND));
    peers.note_heard(&Frame { from: SECOND.0, eager: true, ..Frame::default() }, at(5));
    peers.note_heard(&Frame { from: THIRD.0, repairing: true, ..Frame::default() }, at(6));
    assert_eq!([peers.is_eager(SECOND), peers.is_eager(THIRD)], [true, false]);
    assert_eq!([5, 6].map(|since| peers.responsive_since(at(since))), [vec![SECOND], vec![]]);
    assert_eq!([5, 6, 7].map(|since| peers.silent_since(at(since))), [vec![], vec![SECOND], vec![SECOND, THIRD]]);

    peers.handle_link_lost(SECOND, at(8));
    assert_eq!([peers.is_cut_off(SECOND), peers.is_cut_off(THIRD)], [true, false]);
    peers.note_refused(SECOND);
    assert_eq!([peers.is_refused(SECOND), peers.is_refused(THIRD)], [true, false]);
    peers.note_heard(&Frame { from: SECOND.0, ..Frame::default() }, at(9));
    assert!(!peers.is_cut_off(SECOND) && !peers.is_refused(SECOND));
    assert_eq!([7, 8, 9].map(|since| peers.was_lost_since(SECOND, at(since))), [true, true, false]);
}

#[test]
fn frames_ask_for_prompt_commits_for_ten_heartbeats() {
    let peers = peers();
    assert!(!peers.frame(SECOND, 0, hello()).eager);
    peers.request_prompt_commits();
    for heartbeat in 0..12 {
        assert_eq!(peers.frame(SECOND, 0, hello()).eager, heartbeat < 10);
        peers.handle_heartbeat_passed();
    }
}

#[test]
fn a_frame_has_a_mac_if_the_protocol_has_one() {
    for protocol in [PROOFS_SINCE - 1, PROOFS_SINCE] {
        let (peers, sent) = first_of_three(protocol, 0);
        assert!(peers.send(SECOND, Lane::Control, 0, hello()));
        let encoded = sent.0.lock().remove(0);
        assert_eq!(peers.keyring.pair_key(SECOND).unwrap().proves(&encoded), protocol == PROOFS_SINCE);
        assert_eq!(Frame::decode(encoded).unwrap().protocol_min, PROTOCOL_MIN);
    }
}

#[test]
fn call_ids_rise_from_a_random_start_that_cannot_overflow() {
    let (peers, _) = first_of_three(PROTOCOL, u64::MAX);
    assert_eq!([call(&peers, SECOND).id, call(&peers, SECOND).id], [1 << 63, (1 << 63) + 1]);
    assert!(peers.calls.lock().open.is_empty());
}

#[test]
fn a_call_ends_with_its_peers_reply_or_with_the_link_to_that_peer() {
    let peers = peers();
    let (mut answered, lost) = (call(&peers, SECOND), call(&peers, THIRD));
    peers.handle_reply(THIRD, answered.id, term(3));
    peers.handle_link_lost(THIRD, at(1));
    assert!((&mut answered).now_or_never().is_none());
    peers.handle_reply(SECOND, answered.id, term(2));
    assert!(matches!(answered.now_or_never(), Some(Ok(reply::Kind::Term(2)))));
    assert!(matches!(lost.now_or_never(), Some(Err(NoReply))));
    assert!(matches!(call(&peers, MemberId(9)).now_or_never(), Some(Err(NoReply))));
}
