//! Whether a peer's frame makes sense. Raft asserts what it is given, so this comes first.

use super::proto::peer::frame::Body;
use super::proto::peer::{Append, reply, request};
use super::proto::raft::{LogId, Vote};

impl Body {
    pub fn is_well_formed(&self) -> bool {
        match self {
            Body::Request(request) => request.kind.as_ref().is_some_and(request_is_well_formed),
            Body::Reply(reply) => match &reply.kind {
                Some(reply::Kind::Vote(vote)) => is_plausible(vote),
                Some(reply::Kind::Ballot(result)) => result.vote.is_some_and(|vote| could_have(&vote, result.last)),
                _ => true,
            },
            Body::Proposal(_) | Body::Refusal(_) => true,
        }
    }
}

fn request_is_well_formed(request: &request::Kind) -> bool {
    let leads = |vote: Option<Vote>| vote.filter(|vote| vote.won && is_plausible(vote));
    match request {
        request::Kind::Append(append) => leads(append.vote).is_some_and(|vote| continues_a_log(append, &vote)),
        request::Kind::Ballot(ballot) => ballot.vote.is_some_and(|vote| !vote.won && could_have(&vote, ballot.last)),
        request::Kind::HandOver(hand_over) => {
            leads(hand_over.leader).is_some_and(|vote| could_have(&vote, hand_over.last))
        }
        request::Kind::SnapshotChunk(chunk) => leads(chunk.vote).is_some(),
        request::Kind::SnapshotInstall(install) => leads(install.vote).is_some(),
        request::Kind::ReadIndex(_) => true,
    }
}

fn is_plausible(vote: &Vote) -> bool {
    vote.term < LogId::COUNT_MAX
}

/// No member has an entry from a term after its own.
pub fn could_have(vote: &Vote, id: Option<LogId>) -> bool {
    is_plausible(vote) && id.is_none_or(|id| id.is_plausible() && id.term <= vote.term)
}

fn continues_a_log(append: &Append, vote: &Vote) -> bool {
    let mut last = append.previous;
    let mut in_order = append.entries.iter().map(|entry| (last.replace(entry.id()), entry));
    could_have(vote, append.previous)
        && could_have(vote, append.committed)
        && in_order.all(|(before, entry)| {
            entry.is_well_formed()
                && entry.term <= vote.term
                && before
                    .map_or(entry.index == 0, |before| entry.index == before.index + 1 && entry.term >= before.term)
        })
}
