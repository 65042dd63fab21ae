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

use super::runtime::Glue;
use crate::core::proto::raft::{Entry, LogId, MemberEntry, Membership, SnapshotMeta, Vote, entry::Payload};
use crate::core::{MemberId, Term};
use crate::engine::env::Runtime;

pub type LeaderTerm = <LeaderId<Term, MemberId> as RaftLeaderId>::Committed;
pub type RaftLogId = openraft::LogId<LeaderTerm>;
pub type RaftVote = openraft::Vote<LeaderId<Term, MemberId>>;
pub type RaftEntry = openraft::Entry<LeaderTerm, EntryPayload<EncodedBatch, MemberId, RaftNode>>;
pub type RaftMembership = openraft::Membership<MemberId, RaftNode>;
pub type RaftStoredMembership = openraft::StoredMembership<LeaderTerm, MemberId, RaftNode>;
pub type RaftSnapshotMeta = openraft::SnapshotMeta<LeaderTerm, MemberId, RaftNode>;

/// What a member's entry says beside its id and whether it votes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RaftNode {
    peer_urls: Vec<String>,
    to_promote: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Types<R>(PhantomData<R>);

impl<R: Runtime> RaftTypeConfig for Types<R> {
    type D = EncodedBatch;
    type R = ();
    type NodeId = MemberId;
    type Node = RaftNode;
    type Term = Term;
    type LeaderId = LeaderId<Term, MemberId>;
    type Vote = RaftVote;
    type Payload = EntryPayload<EncodedBatch, MemberId, RaftNode>;
    type Entry = RaftEntry;
    type AsyncRuntime = Glue<R>;
    type Responder<T: Send + 'static> = OnComplete<T>;
    type Batch<T: Send + 'static> = InlineBatch<T>;
    type ErrorSource = BoxedErrorSource;
}

/// Prints as its size, so that users' data stays out of the logs.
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

pub struct OnComplete<T>(pub Box<dyn FnOnce(T) + Send>);

impl<R: Runtime, T: 'static> Responder<Types<R>, T> for OnComplete<T> {
    fn on_complete(self, result: T) {
        self.0(result);
    }
}

impl From<LogId> for RaftLogId {
    fn from(id: LogId) -> Self {
        Self::new(LeaderTerm::new(id.term), id.index)
    }
}

impl From<RaftLogId> for LogId {
    fn from(id: RaftLogId) -> Self {
        Self { term: id.leader_id.term, index: id.index }
    }
}

impl From<Vote> for RaftVote {
    fn from(vote: Vote) -> Self {
        Self { leader_id: LeaderId::new(vote.term, vote.member), committed: vote.won }
    }
}

impl From<RaftVote> for Vote {
    fn from(vote: RaftVote) -> Self {
        Self { term: vote.leader_id.term, member: vote.leader_id.voted_for, won: vote.committed }
    }
}

impl From<MemberEntry> for RaftNode {
    fn from(member_entry: MemberEntry) -> Self {
        Self { peer_urls: member_entry.peer_urls, to_promote: member_entry.to_promote }
    }
}

impl From<Membership> for RaftMembership {
    fn from(membership: Membership) -> Self {
        let voters = membership.voters().collect();
        let nodes: BTreeMap<_, RaftNode> =
            membership.member_entries.into_iter().map(|member_entry| (member_entry.id, member_entry.into())).collect();
        Self::new(vec![voters], nodes).expect("a membership is checked to have a voter where it enters")
    }
}

impl From<&RaftMembership> for Membership {
    fn from(membership: &RaftMembership) -> Self {
        assert!(membership.get_joint_config().len() <= 1, "voters change one at a time, with no joint configuration");
        let member_entry = |(&id, node): (&MemberId, &RaftNode)| MemberEntry {
            id,
            peer_urls: node.peer_urls.clone(),
            to_promote: node.to_promote,
            learner: !membership.voter_ids().any(|voter| voter == id),
        };
        Self { member_entries: membership.nodes().map(member_entry).collect() }
    }
}

impl From<Entry> for RaftEntry {
    fn from(entry: Entry) -> Self {
        let log_id = entry.id().into();
        let payload = match entry.payload {
            None => EntryPayload::Blank,
            Some(Payload::Batch(batch)) => EntryPayload::Normal(EncodedBatch(batch)),
            Some(Payload::Membership(membership)) => EntryPayload::Membership(membership.into()),
        };
        Self { log_id, payload }
    }
}

impl From<RaftEntry> for Entry {
    fn from(entry: RaftEntry) -> Self {
        let payload = match entry.payload {
            EntryPayload::Blank => None,
            EntryPayload::Normal(batch) => Some(Payload::Batch(batch.0)),
            EntryPayload::Membership(membership) => Some(Payload::Membership((&membership).into())),
        };
        Self { term: entry.log_id.leader_id.term, index: entry.log_id.index, payload }
    }
}

impl From<&SnapshotMeta> for RaftSnapshotMeta {
    fn from(meta: &SnapshotMeta) -> Self {
        let membership = meta.membership.clone().map(Into::into).unwrap_or_default();
        let last_membership = RaftStoredMembership::new(meta.membership_id.map(Into::into), membership);
        Self { last_log_id: meta.last.map(Into::into), last_membership }
    }
}
