//! Frames between members: how long one may take to arrive, and whether it is well formed.
//! openraft asserts on its input, so frames are checked first.

use std::time::Duration;

use crate::proto::peer::frame::Body;
use crate::proto::peer::{Append, Frame, Refusal, Request, refusal, reply, request};
use crate::proto::raft::{Entry, LogId, Vote};
use crate::{LogIndex, Term, membership};

/// The slowest link speed that the timeouts allow for.
const LINK_BYTES_PER_SECOND_MIN: u32 = 64 << 10;

/// The extra time that a frame of this size gets on every deadline.
/// A frame that times out too early is resent behind its own first copy, and then no copy ever arrives in time.
pub fn transmission_time(bytes: usize) -> Duration {
    Duration::from_secs(bytes as u64) / LINK_BYTES_PER_SECOND_MIN
}

impl Frame {
    /// Whether the body is well formed, and any vote in a request names the sender.
    /// A member leads or campaigns only for itself.
    pub fn is_well_formed(&self) -> bool {
        let vote = match &self.body {
            Some(Body::Request(Request { kind: Some(request) })) => vote_in(request),
            _ => None,
        };
        self.body.as_ref().is_some_and(Body::is_well_formed) && vote.is_none_or(|vote| vote.member() == self.from())
    }
}

fn vote_in(request: &request::Kind) -> Option<Vote> {
    match request {
        request::Kind::Append(append) => append.vote,
        request::Kind::RequestVote(vote_request) => vote_request.vote,
        request::Kind::TransferLeader(transfer) => transfer.leader,
        request::Kind::SnapshotChunk(chunk) => chunk.vote,
        request::Kind::SnapshotInstall(install) => install.vote,
        request::Kind::ReadIndex(_)
        | request::Kind::TermCheck(_)
        | request::Kind::MemberChange(_)
        | request::Kind::PeerQuery(_)
        | request::Kind::ListHoldings(_)
        | request::Kind::FetchEntries(_)
        | request::Kind::FetchBlocks(_) => None,
    }
}

impl From<refusal::Reason> for Body {
    fn from(reason: refusal::Reason) -> Self {
        Self::Refusal(Refusal { reason: Some(reason) })
    }
}

impl Body {
    pub fn is_well_formed(&self) -> bool {
        match self {
            Body::Request(request) => request.kind.as_ref().is_some_and(request_is_well_formed),
            Body::Reply(reply) => match &reply.kind {
                Some(reply::Kind::Vote(vote)) => is_plausible(vote),
                Some(reply::Kind::RequestVoteReply(result)) => {
                    result.vote.is_some_and(|vote| could_hold_entry(&vote, result.last))
                }
                Some(reply::Kind::Holdings(holdings)) => {
                    holdings.end.and_then(|end| end.last).is_none_or(|last| last.is_plausible())
                        && holdings.snapshots.iter().all(|snapshot| snapshot.index() < LogIndex(LogId::COUNT_MAX))
                }
                Some(reply::Kind::Entries(run)) => are_consecutive(run.previous, &run.entries),
                _ => true,
            },
            Body::Hello(hello) => {
                hello.membership.as_ref().is_some_and(membership::is_well_formed)
                    && hello.membership_index() < LogIndex(LogId::COUNT_MAX)
            }
            Body::Proposal(_) | Body::Refusal(_) => true,
        }
    }
}

fn request_is_well_formed(request: &request::Kind) -> bool {
    let leads = |vote: Option<Vote>| vote.filter(|vote| vote.won && is_plausible(vote));
    match request {
        request::Kind::Append(append) => leads(append.vote).is_some_and(|vote| continues_a_log(append, &vote)),
        request::Kind::RequestVote(vote_request) => {
            vote_request.vote.is_some_and(|vote| !vote.won && could_hold_entry(&vote, vote_request.last))
        }
        request::Kind::TransferLeader(transfer) => {
            leads(transfer.leader).is_some_and(|vote| could_hold_entry(&vote, transfer.last))
        }
        request::Kind::SnapshotChunk(chunk) => leads(chunk.vote).is_some(),
        request::Kind::SnapshotInstall(install) => leads(install.vote).is_some(),
        request::Kind::MemberChange(change) => change.base.is_some() && change.change.is_some(),
        request::Kind::FetchEntries(fetch) => fetch.last.is_some_and(|last| last.is_plausible()),
        request::Kind::FetchBlocks(fetch) => fetch.snapshot.is_some(),
        request::Kind::ReadIndex(_) | request::Kind::TermCheck(_) => true,
        request::Kind::PeerQuery(_) | request::Kind::ListHoldings(_) => true,
    }
}

fn is_plausible(vote: &Vote) -> bool {
    vote.term() < Term(LogId::COUNT_MAX)
}

/// Whether a member with this vote could hold the entry `id`. No member has an entry from a term after its own.
pub fn could_hold_entry(vote: &Vote, id: Option<LogId>) -> bool {
    is_plausible(vote) && id.is_none_or(|id| id.is_plausible() && id.term() <= vote.term())
}

fn continues_a_log(append: &Append, vote: &Vote) -> bool {
    could_hold_entry(vote, append.previous)
        && could_hold_entry(vote, append.committed)
        && could_hold_entry(vote, append.entries.last().map(Entry::id))
        && are_consecutive(append.previous, &append.entries)
}

/// Whether the entries are well formed, and could follow `previous` in a log.
fn are_consecutive(mut previous: Option<LogId>, entries: &[Entry]) -> bool {
    previous.is_none_or(|id| id.is_plausible())
        && entries.iter().all(|entry| entry.is_well_formed() && entry.id().may_follow(previous.replace(entry.id())))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::proto::peer::*;
    use crate::proto::raft::entry::Payload;
    use crate::proto::raft::{Entry, LogEnd, MemberInfo, Membership};

    const LEADER: Option<Vote> = Some(Vote { term: 5, member: 1, won: true });
    const CANDIDATE: Option<Vote> = Some(Vote { term: 5, member: 1, won: false });
    const ENDLESS: Vote = Vote { term: u64::MAX, member: 1, won: true };

    fn id(term: u64, index: u64) -> Option<LogId> {
        Some(LogId { term, index })
    }

    fn accepts(kind: request::Kind) -> bool {
        Body::Request(Request { kind: Some(kind) }).is_well_formed()
    }

    fn accepts_append(change: impl FnOnce(&mut Append)) -> bool {
        let entries = [(3, 8), (5, 9)].map(|(term, index)| Entry { term, index, payload: None }).into();
        let mut append =
            Append { vote: LEADER, previous: id(3, 7), committed: id(5, 20), entries, ..Append::default() };
        change(&mut append);
        accepts(request::Kind::Append(append))
    }

    #[test]
    fn an_append_comes_from_a_leader_and_continues_a_log() {
        assert!(accepts_append(|_| {}));
        assert!(accepts_append(|append| append.entries.clear()));
        assert!(accepts_append(|append| (append.previous, append.entries) = (None, vec![Entry::default()])));
        let faults: [fn(&mut Append); 12] = [
            |append| append.vote = None,
            |append| append.vote = CANDIDATE,
            |append| append.vote = Some(ENDLESS),
            |append| append.previous = None,
            |append| append.previous = id(3, 6),
            |append| append.previous = id(4, 7),
            |append| append.previous = id(3, u64::MAX),
            |append| append.committed = id(6, 1),
            |append| append.entries[1].index = 8,
            |append| append.entries[1].term = 2,
            |append| append.entries[1].term = 6,
            |append| append.entries[1].payload = Some(Payload::Membership(Membership::default())),
        ];
        for (at, fault) in faults.into_iter().enumerate() {
            assert!(!accepts_append(fault), "fault {at} passed");
        }
    }

    #[test]
    fn only_candidates_ask_for_votes_and_only_leaders_send_the_rest() {
        for vote in [None, CANDIDATE, LEADER, Some(ENDLESS), Some(Vote { won: false, ..ENDLESS })] {
            assert_eq!(
                accepts(request::Kind::RequestVote(RequestVote { vote, ..Default::default() })),
                vote == CANDIDATE
            );
            for kind in [
                request::Kind::TransferLeader(TransferLeader { leader: vote, ..Default::default() }),
                request::Kind::SnapshotChunk(SnapshotChunk { vote, ..Default::default() }),
                request::Kind::SnapshotInstall(SnapshotInstall { vote, ..Default::default() }),
            ] {
                assert_eq!(accepts(kind), vote == LEADER);
            }
        }
        assert!(!Body::Request(Request { kind: None }).is_well_formed());
    }

    /// An append whose vote named its receiver as the leader would make openraft take the lead, and fail an assertion.
    #[test]
    fn a_request_carries_its_senders_own_vote() {
        for kind in [
            request::Kind::Append(Append { vote: LEADER, ..Default::default() }),
            request::Kind::RequestVote(RequestVote { vote: CANDIDATE, ..Default::default() }),
            request::Kind::TransferLeader(TransferLeader { leader: LEADER, ..Default::default() }),
            request::Kind::SnapshotChunk(SnapshotChunk { vote: LEADER, ..Default::default() }),
            request::Kind::SnapshotInstall(SnapshotInstall { vote: LEADER, ..Default::default() }),
        ] {
            let body = Some(Body::Request(Request { kind: Some(kind) }));
            let accepted = [1, 2].map(|from| Frame { from, body: body.clone(), ..Frame::default() }.is_well_formed());
            assert_eq!(accepted, [true, false], "{body:?}");
        }
        assert!(!Frame::default().is_well_formed());
    }

    #[test]
    fn nobody_has_an_entry_from_beyond_their_term() {
        let accepts_reply = |kind| Body::Reply(Reply { kind: Some(kind) }).is_well_formed();
        for (last, possible) in [(None, true), (id(5, 9), true), (id(6, 9), false), (id(5, u64::MAX), false)] {
            let vote_request = RequestVote { vote: CANDIDATE, last, ..Default::default() };
            assert_eq!(accepts(request::Kind::RequestVote(vote_request)), possible);
            assert_eq!(
                accepts(request::Kind::TransferLeader(TransferLeader { leader: LEADER, successor: 2, last })),
                possible
            );
            let result = RequestVoteReply { vote: CANDIDATE, last, granted: true };
            assert_eq!(accepts_reply(reply::Kind::RequestVoteReply(result)), possible);
        }
        assert!(!accepts_reply(reply::Kind::Vote(ENDLESS)));
        assert!(!accepts_reply(reply::Kind::RequestVoteReply(RequestVoteReply::default())));
    }

    #[test]
    fn hellos_and_the_messages_of_a_repair_name_only_what_can_exist() {
        let member = MemberInfo { id: 1, peer_urls: vec!["http://a:2380".into()], ..MemberInfo::default() };
        let hello = |members, membership_index| {
            Body::Hello(Hello { membership: Some(Membership { members }), membership_index, ..Hello::default() })
        };
        let reply = |kind| Body::Reply(Reply { kind: Some(kind) });
        let holdings =
            |last| reply(reply::Kind::Holdings(Holdings { end: Some(LogEnd { last }), ..Default::default() }));
        let entries = vec![Entry { term: 3, index: 8, payload: None }];
        let run = |previous| reply(reply::Kind::Entries(Entries { previous, entries: entries.clone() }));
        let fetch = |last| {
            Body::Request(Request { kind: Some(request::Kind::FetchEntries(FetchEntries { last, first_index: 0 })) })
        };
        for (sound, broken) in [
            (hello(vec![member.clone()], 1), hello(Vec::new(), 1)),
            (hello(vec![member.clone()], LogId::COUNT_MAX - 1), hello(vec![member], LogId::COUNT_MAX)),
            (holdings(id(3, 7)), holdings(id(3, u64::MAX))),
            (run(id(3, 7)), run(id(3, 6))),
            (fetch(id(3, 7)), fetch(id(u64::MAX, 7))),
            (fetch(id(3, 7)), fetch(None)),
        ] {
            assert!(sound.is_well_formed() && !broken.is_well_formed(), "{broken:?}");
        }
    }
}
