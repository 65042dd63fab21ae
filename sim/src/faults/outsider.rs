//! A non-member that reaches the peer ports without a member's key, and forges every kind of frame.

use bytes::Bytes;
use prost::Message;
use quorate_log::MemberId;
use quorate_log::peers::keys::SecretKey;
use quorate_log::proto::peer::frame::Body;
use quorate_log::proto::peer::refusal::Reason;
use quorate_log::proto::peer::request::Kind;
use quorate_log::proto::peer::*;
use quorate_log::proto::raft::{LogId, MemberRecord, Vote};
use quorate_log::versions::{PROOFS_SINCE, PROTOCOL, PROTOCOL_MIN};

use crate::env::Host;
use crate::{cluster, journal};

pub const URL: &str = "http://outsider:2380";
const UNKNOWN_PEER: MemberId = MemberId(0x0bad);
const GUESSED_FOLDER_ID: u64 = 0x0bad;

/// Sends the host's member every forged frame, and reports a violation if it accepts one.
pub fn forge_frames_for(host: Host) {
    let (disk, protocol) = cluster::machine(host, |machine| (machine.disk.clone(), machine.config.protocol));
    let Some((record, key)) = disk.stored_record().zip(disk.stored_key()).filter(|_| protocol >= PROOFS_SINCE) else {
        return;
    };
    cluster::spawn_in(host, |member_process| async move {
        for encoded in forgeries(record, &key) {
            if member_process.receive(encoded.clone()).await.is_ok() {
                let frame = Frame::decode(encoded).expect("it was taken");
                return journal::violate("proven frames", format!("member {host} took an outsider's {frame:?}"));
            }
        }
    });
}

/// Builds the frames of a non-member that has overheard all of the member's traffic. It lacks the folder ids only under
/// protocol 1, where they are the only secret.
fn forgeries(mut record: MemberRecord, victim: &SecretKey) -> Vec<Bytes> {
    if record.cluster_version < PROOFS_SINCE {
        record.folder_id = GUESSED_FOLDER_ID;
        record.peer_folders.clear();
    }
    let own = SecretKey::from_random([UNKNOWN_PEER.0; 4]);
    let pair_key = own.pair_with(victim.public()).expect("a member's key is sound");
    let members = record.membership.iter().flat_map(|membership| &membership.members);
    let peer = members.map(|member| member.id()).find(|&id| id != record.member_id());
    let mut forgeries = Vec::new();
    for from in peer.into_iter().chain([UNKNOWN_PEER]) {
        let heading = Frame {
            protocol: PROTOCOL,
            protocol_min: PROTOCOL_MIN,
            cluster_id: record.cluster_id,
            from: from.0,
            to: record.member_id,
            folder_id: record.peer_folders.get(&from.0).copied().unwrap_or(GUESSED_FOLDER_ID),
            call: 1,
            ..Frame::default()
        };
        let introduction = Introduction {
            key: Some(own.public()),
            challenge: 1,
            vouchers: Vec::from_iter(peer.map(|peer| own.vouch(record.cluster_id, peer, from, own.public()))),
            wants_voucher: true,
            urls_signature: own.sign_urls(&heading, &[URL.to_owned()]),
            ..Introduction::default()
        };
        for body in bodies(&record, from) {
            let bare = Frame { body: Some(body), ..heading.clone() };
            let mut introduced = Frame { introduction: Some(introduction.clone()), ..bare.clone() }.encode_to_vec();
            pair_key.append_proof(&mut introduced);
            let old = Frame { protocol: 1, ..bare.clone() };
            forgeries.extend([old.encode_to_vec(), bare.encode_to_vec(), introduced].map(Bytes::from));
        }
    }
    forgeries
}

fn bodies(record: &MemberRecord, from: MemberId) -> impl Iterator<Item = Body> + use<> {
    let term = record.vote.unwrap_or_default().term();
    let vote = |won| Some(Vote { term: term.0 + 100, member: from.0, won });
    let last = Some(LogId { term: term.0 + 99, index: 1 << 30 });
    let hello = Hello {
        membership: record.membership.clone(),
        leads: true,
        peer_folders: record.peer_folders.clone(),
        peer_urls: vec![URL.to_owned()],
        ..Hello::default()
    };
    let requests = [
        Kind::RequestVote(RequestVote { vote: vote(false), last, is_transfer: true, ..RequestVote::default() }),
        Kind::Append(Append { vote: vote(true), ..Append::default() }),
        Kind::PeerQuery(Bytes::new()),
    ];
    let others = [
        Body::Hello(hello),
        Body::Reply(Reply::default()),
        Body::Proposal(Proposal { term: term.0, ..Proposal::default() }),
        Reason::Removed(Done {}).into(),
        Reason::FolderId(record.folder_id).into(),
    ];
    others.into_iter().chain(requests.map(|kind| Body::Request(Request { kind: Some(kind) })))
}
