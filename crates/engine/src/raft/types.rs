//! openraft's types, and their translation to and from the ones we store and send.

use std::collections::BTreeMap;
use std::fmt;
use std::marker::PhantomData;

use bytes::Bytes;
use openraft::impls::leader_id_std::LeaderId;
use openraft::impls::{BoxedErrorSource, InlineBatch};
use openraft::raft::responder::Responder;
use openraft::vote::RaftLeaderId;
use openraft::{EntryPayload, RaftTypeConfig};
use quorate_log::MemberId;
use quorate_log::proto::raft::entry::Payload;
use quorate_log::proto::raft::{Entry, LogId, MemberInfo, Membership, SnapshotMeta, Vote};
use quorate_rt::Runtime;

use super::runtime::RaftRuntime;

pub type LeaderTerm = <LeaderId<u64, MemberId> as RaftLeaderId>::Committed;
pub type RaftLogId = openraft::LogId<LeaderTerm>;
pub type RaftVote = openraft::Vote<LeaderId<u64, MemberId>>;
pub type RaftEntry = openraft::Entry<LeaderTerm, EntryPayload<EncodedBatch, RaftMembership>>;
pub type RaftMembership = openraft::Membership<MemberId, RaftNode>;
pub type RaftStoredMembership = openraft::StoredMembership<LeaderTerm, RaftMembership>;
pub type RaftSnapshotMeta = openraft::SnapshotMeta<LeaderTerm, RaftMembership>;

/// The fields of a membership entry that openraft does not track itself: all but the id and whether the member votes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RaftNode {
    peer_urls: Vec<String>,
    to_promote: bool,
}

/// The set of types with which openraft is instantiated.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Types<R>(PhantomData<R>);

impl<R: Runtime> RaftTypeConfig for Types<R> {
    type D = EncodedBatch;
    type R = ();
    type NodeId = MemberId;
    type Node = RaftNode;
    type Membership = RaftMembership;
    type MembershipEdit = openraft::ChangeMembers<MemberId, RaftNode>;
    type Term = u64;
    type LeaderId = LeaderId<u64, MemberId>;
    type Vote = RaftVote;
    type Payload = EntryPayload<EncodedBatch, RaftMembership>;
    type Entry = RaftEntry;
    type AsyncRuntime = RaftRuntime<R>;
    type Responder<T: Send + 'static> = OnComplete<T>;
    type Batch<T: Send + 'static> = InlineBatch<T>;
    type ErrorSource = BoxedErrorSource;
}

/// An encoded batch of commands. It prints as its size, so that users' data stays out of the logs.
#[derive(Clone)]
pub struct EncodedBatch(pub Bytes);

impl fmt::Display for EncodedBatch {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} bytes", self.0.len())
    }
}

impl fmt::Debug for EncodedBatch {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, formatter)
    }
}

/// A callback that openraft calls with the result of a write.
pub struct OnComplete<T>(pub Box<dyn FnOnce(T) + Send>);

impl<R: Runtime, T: 'static> Responder<Types<R>, T> for OnComplete<T> {
    fn on_complete(self, result: T) {
        self.0(result);
    }
}

/// Converts between one of Quorate's protobuf messages and openraft's type for the same thing.
pub trait Convert {
    type Raft;

    fn to_raft(self) -> Self::Raft;

    fn from_raft(raft: Self::Raft) -> Self;
}

impl Convert for LogId {
    type Raft = RaftLogId;

    fn to_raft(self) -> RaftLogId {
        RaftLogId::new(LeaderTerm::new(self.term), self.index)
    }

    fn from_raft(id: RaftLogId) -> Self {
        Self { term: id.leader_id.term, index: id.index }
    }
}

impl Convert for Vote {
    type Raft = RaftVote;

    fn to_raft(self) -> RaftVote {
        RaftVote { leader_id: LeaderId::new(self.term, self.member()), committed: self.won }
    }

    fn from_raft(vote: RaftVote) -> Self {
        Self { term: vote.leader_id.term, member: vote.leader_id.voted_for.0, won: vote.committed }
    }
}

impl From<MemberInfo> for RaftNode {
    fn from(member: MemberInfo) -> Self {
        Self { peer_urls: member.peer_urls, to_promote: member.to_promote }
    }
}

impl Convert for Membership {
    type Raft = RaftMembership;

    fn to_raft(self) -> RaftMembership {
        let voters = self.voters().collect();
        let nodes: BTreeMap<_, RaftNode> =
            self.members.into_iter().map(|member| (member.id(), member.into())).collect();
        RaftMembership::new(vec![voters], nodes).expect("a membership is checked to have a voter where it enters")
    }

    fn from_raft(membership: RaftMembership) -> Self {
        assert!(membership.get_joint_config().len() <= 1, "voters change one at a time, with no joint configuration");
        let member = |(&id, node): (&MemberId, &RaftNode)| MemberInfo {
            id: id.0,
            peer_urls: node.peer_urls.clone(),
            to_promote: node.to_promote,
            learner: !membership.voter_ids().any(|voter| voter == id),
        };
        Self { members: membership.nodes().map(member).collect() }
    }
}

impl Convert for Entry {
    type Raft = RaftEntry;

    fn to_raft(self) -> RaftEntry {
        let log_id = self.id().to_raft();
        let payload = match self.payload {
            None => EntryPayload::Blank,
            Some(Payload::Batch(batch)) => EntryPayload::Normal(EncodedBatch(batch)),
            Some(Payload::Membership(membership)) => EntryPayload::Membership(membership.to_raft()),
        };
        RaftEntry { log_id, payload }
    }

    fn from_raft(entry: RaftEntry) -> Self {
        let payload = match entry.payload {
            EntryPayload::Blank => None,
            EntryPayload::Normal(batch) => Some(Payload::Batch(batch.0)),
            EntryPayload::Membership(membership) => Some(Payload::Membership(Membership::from_raft(membership))),
        };
        let LogId { term, index } = LogId::from_raft(entry.log_id);
        Self { term, index, payload }
    }
}

pub fn snapshot_meta(meta: &SnapshotMeta) -> RaftSnapshotMeta {
    let membership = meta.membership.clone().map(Convert::to_raft).unwrap_or_default();
    let last_membership = RaftStoredMembership::new(meta.membership_id.map(Convert::to_raft), membership);
    RaftSnapshotMeta { last_log_id: meta.last.map(Convert::to_raft), last_membership }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_batch_prints_only_its_size() {
        let batch = EncodedBatch("secret".into());
        assert_eq!(format!("{batch}, {batch:?}"), "6 bytes, 6 bytes");
    }
}
