//! Fuzzes a real member with peer frames. It must refuse malformed frames, and consensus must survive the rest.
//!
//! Raft cannot survive peers that contradict themselves, such as two leaders of one term. So a run is either one frame
//! of any content, or many frames that agree with one history, in any order and with any payloads.

#![no_main]

use std::time::Duration;

use bytes::Bytes;
use prost::Message;
use quorate_engine::AfterStop;
use quorate_engine::Rejected;
use quorate_engine::fault::Fault;
use quorate_fuzz::input::Input;
use quorate_fuzz::member::{CLUSTER_ID, MEMBER, PEERS, Paused, folder_id, founders, with_member};
use quorate_log::MemberId;
use quorate_log::proto::peer::frame::Body;
use quorate_log::proto::peer::request::Kind;
use quorate_log::proto::peer::*;
use quorate_log::proto::raft::entry::Payload;
use quorate_log::proto::raft::{Batch, Entry, LogId, MemberInfo, SnapshotMeta, Vote};
use quorate_node::Node;

fn frame(from: MemberId, body: Option<Body>) -> Bytes {
    Frame {
        protocol: 1,
        protocol_min: 1,
        cluster_id: CLUSTER_ID,
        from: from.0,
        to: MEMBER.0,
        folder_id: from.0,
        call: 1,
        body,
        ..Frame::default()
    }
    .encode_to_vec()
    .into()
}

/// Sends a hello message from each peer. They use protocol 1, where knowing the member's folder id is proof enough.
async fn meet_peers(node: &Node<Paused>) {
    let peer_folders = [(MEMBER.0, folder_id().await)].into();
    let hello = Hello { membership: Some(founders()), peer_folders, ..Hello::default() };
    for peer in PEERS {
        node.engine().receive(frame(peer, Some(Body::Hello(hello.clone())))).await.unwrap();
    }
}

fn request(kind: Kind) -> Option<Body> {
    Some(Body::Request(Request { kind: Some(kind) }))
}

fn any_request(input: &mut Input) -> Kind {
    let vote = input.maybe(|input| Vote { term: input.number(), member: input.below(5) as u64, won: input.flag() });
    let last = input.maybe(Input::log_id);
    match input.below(4) {
        0 => Kind::RequestVote(RequestVote {
            vote,
            last,
            pre_vote: input.flag(),
            is_transfer: input.flag(),
            leader_gone: input.flag(),
        }),
        1 => Kind::TransferLeader(TransferLeader { leader: vote, successor: input.number(), last }),
        2 => Kind::SnapshotChunk(SnapshotChunk { transfer: 0, offset: input.number(), data: input.bytes(9), vote }),
        _ => {
            let entries = input.list(4, |input| {
                let id = input.log_id();
                input.entry(id)
            });
            Kind::Append(Append {
                vote,
                previous: last,
                committed: input.maybe(Input::log_id),
                entries,
                ..Append::default()
            })
        }
    }
}

async fn send_anything(node: &Node<Paused>, input: &mut Input<'_>) {
    let bytes = match input.below(3) {
        0 => input.rest(),
        // In protobuf, later fields replace earlier ones, so the fuzzer can change the header but need not guess it.
        1 => [frame(PEERS[0], None), input.rest()].concat().into(),
        _ => frame(PEERS[0], request(any_request(input))),
    };
    let body = Frame::decode(bytes.clone()).ok().and_then(|frame| frame.body);
    let received = node.engine().receive(bytes).await;
    assert!(received.is_err() || body.is_some_and(|body| body.is_well_formed()));
}

/// The vote and the log of one term's leader.
#[derive(Clone)]
struct LeaderTerm {
    vote: Vote,
    log: Vec<Entry>,
    /// How many entries are committed.
    committed: usize,
}

impl LeaderTerm {
    fn successor(&self, input: &mut Input) -> Self {
        let vote = Vote { term: self.vote.term + 1, member: PEERS[input.below(2)].0, won: true };
        let kept = self.log.len().saturating_sub(input.below(4)).max(self.committed).max(1);
        let mut leader_term = Self { vote, log: self.log[..kept].to_vec(), committed: self.committed };
        leader_term.push(None);
        leader_term
    }

    fn push(&mut self, payload: Option<Payload>) {
        // A leader begins a change of membership only once the last one is committed.
        if matches!(payload, Some(Payload::Membership(_))) {
            self.committed = self.log.len();
        }
        self.log.push(Entry { term: self.vote.term, index: self.log.len() as u64, payload });
    }

    fn last_of(&self, count: usize) -> Option<LogId> {
        self.log[..count].last().map(Entry::id)
    }

    fn requests(&self, input: &mut Input) -> Vec<Kind> {
        let (vote, last) = (Some(self.vote), self.last_of(self.log.len()));
        vec![match input.below(8) {
            0 => {
                let vote = Some(Vote { won: false, ..self.vote });
                let last = self.last_of(self.log.partition_point(|entry| entry.term < self.vote.term));
                Kind::RequestVote(RequestVote {
                    vote,
                    last,
                    pre_vote: input.flag(),
                    is_transfer: input.flag(),
                    leader_gone: input.flag(),
                })
            }
            1 => Kind::TransferLeader(TransferLeader { leader: vote, successor: input.number(), last }),
            2 => Kind::ReadIndex(ReadIndex { term: input.number() }),
            3 => return self.snapshot(input),
            _ => {
                let start = input.below(self.log.len() + 1);
                let entries = self.log[start..].iter().take(input.below(9)).cloned().collect();
                Kind::Append(Append {
                    vote,
                    previous: self.last_of(start),
                    committed: self.last_of(self.committed),
                    entries,
                    previous_checksum: None,
                })
            }
        }]
    }

    fn snapshot(&self, input: &mut Input) -> Vec<Kind> {
        let covered = input.below(self.committed + 1);
        let memberships = self.log[..covered].iter().filter_map(|entry| match &entry.payload {
            Some(Payload::Membership(membership)) => Some((entry.id(), membership.clone())),
            _ => None,
        });
        let (membership_id, membership) = memberships.last().unzip();
        let meta = SnapshotMeta { last: self.last_of(covered), membership_id, membership, ..SnapshotMeta::default() };
        let mut bytes = input.forged_snapshot(meta).to_vec();
        input.maybe(|input| input.damage(&mut bytes));
        let (transfer, vote, length) = (input.number(), Some(self.vote), bytes.len() as u64);
        let chunks = bytes.chunks(200).zip((0..).step_by(200)).map(|(data, offset)| {
            Kind::SnapshotChunk(SnapshotChunk { transfer, offset, data: Bytes::copy_from_slice(data), vote })
        });
        chunks.chain([Kind::SnapshotInstall(SnapshotInstall { transfer, length, vote })]).collect()
    }
}

fn payload(input: &mut Input) -> Payload {
    match input.below(4) {
        0 => Payload::Batch(input.bytes(255)),
        1 => {
            let mut membership = founders();
            membership.members[0].learner = input.flag();
            membership.members.extend(input.maybe(|input| MemberInfo {
                id: 4,
                learner: input.flag(),
                ..MemberInfo::default()
            }));
            Payload::Membership(membership)
        }
        _ => {
            let commands = input.list(3, |input| input.command().encode_to_vec().into());
            Payload::Batch(Batch { commands, ..Batch::default() }.encode_to_vec().into())
        }
    }
}

async fn play_a_history(node: &Node<Paused>, input: &mut Input<'_>) {
    let founding = Entry { term: 0, index: 0, payload: Some(Payload::Membership(founders())) };
    let mut leader_terms =
        vec![LeaderTerm { vote: Vote::default(), log: vec![founding], committed: 0 }.successor(input)];
    while !input.is_empty() {
        let latest = leader_terms.last_mut().unwrap();
        match input.below(8) {
            0 => {
                let next = latest.successor(input);
                leader_terms.push(next);
            }
            1 | 2 => latest.push(Some(payload(input))),
            3 => latest.committed = latest.log.len(),
            4 => tokio::time::sleep(Duration::from_millis(input.byte().into())).await,
            _ => {
                let leader_term = input.one_of(&mut leader_terms).unwrap();
                for kind in leader_term.requests(input) {
                    let received = node.engine().receive(frame(MemberId(leader_term.vote.member), request(kind))).await;
                    assert!(
                        matches!(received, Ok(()) | Err(Rejected::Stopped)),
                        "a true frame was refused: {received:?}"
                    );
                }
            }
        }
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let input = &mut Input(bytes);
    with_member(async |node| {
        meet_peers(&node).await;
        match input.flag() {
            true => play_a_history(&node, input).await,
            false => send_anything(&node, input).await,
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
        node.engine().halt().request(Ok(()));
        let outcome = node.engine().finished(async {}).await;
        // A forged snapshot may turn out to be damaged later, and a peer may reject the member's folder id.
        if let AfterStop::Fail(fault) = outcome {
            assert!(
                matches!(fault, Fault::Wiped(_) | Fault::Removed | Fault::UnknownCommand | Fault::Outdated(_)),
                "{fault:?}"
            );
        }
    });
});
