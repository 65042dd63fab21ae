//! Fast failover: followers hold an election at once when they see that the leader's process has died.
//!
//! A follower suspects that when its connection to the leader has broken, and either a heartbeat is overdue or nothing
//! listens at the leader's address. It then asks the other voters whether they see the same. Asking changes nothing, so
//! a leader that a quorum hears stays the leader.

use std::time::Duration;

use super::{Timing, Turn};
use crate::MemberId;
use crate::proto::peer::RequestVote;
use crate::proto::raft::{LogId, Vote};

/// What a follower knows about its leader and the connection to it.
#[derive(Clone, Copy, Debug)]
pub struct LeaderLink {
    pub leader: Vote,
    pub last_contact: Duration,
    /// The connection has broken, and nothing has come from the leader since.
    pub is_cut_off: bool,
    /// Since then, the leader's host has also refused a new connection.
    pub is_refused: bool,
}

impl LeaderLink {
    /// Whether the member asks for, and agrees to, a fast failover. It stops after a while: each agreement puts off its
    /// ordinary election, which may be the only kind that the other voters can join.
    pub fn is_gone(&self, now: Duration, timing: &Timing) -> bool {
        let silence = now.saturating_sub(self.last_contact);
        let silence_min = timing.heartbeat * if self.is_refused { 1 } else { 3 } / 2;
        self.is_cut_off && (silence_min..timing.election * 2).contains(&silence)
    }

    /// Whether to keep watching a connection that broke at `lost_at`. After an election timeout the ordinary election
    /// takes over. A frame that was already in flight does not show that the leader is alive.
    pub fn is_in_doubt(&self, lost_at: Duration, now: Duration, timing: &Timing) -> bool {
        now < lost_at + timing.election && self.last_contact <= lost_at + timing.heartbeat
    }

    /// Whether to grant another follower's pre-vote for a fast failover. `own_last` is this member's last log entry.
    pub fn agrees_to(
        &self,
        vote_request: &RequestVote,
        own_last: Option<LogId>,
        now: Duration,
        timing: &Timing,
    ) -> bool {
        let rank = |id: Option<LogId>| id.map(|id| (id.term(), id.index()));
        self.is_gone(now, timing)
            && vote_request.vote.is_some_and(|vote| vote.term() == self.leader.term() + 1)
            && rank(vote_request.last) >= rank(own_last)
    }
}

/// One voter's plan for replacing a leader that has died.
#[derive(Debug, PartialEq, Eq)]
pub struct Failover {
    /// How long this voter waits for its [turn](Turn).
    pub delay: Duration,
    pub peers_to_ask: Vec<MemberId>,
    /// How many peers must agree to make a quorum together with this voter.
    pub agreements_needed: usize,
}

impl Failover {
    /// The plan for the member `own`, or `None` if it is a learner. `voters` must be sorted by id.
    pub fn plan(own: MemberId, leader: MemberId, voters: &[MemberId], timing: &Timing) -> Option<Self> {
        Some(Self {
            delay: timing.heartbeat / 2 * Turn::of(own, leader, voters)?.position,
            peers_to_ask: voters.iter().copied().filter(|&id| id != leader && id != own).collect(),
            agreements_needed: voters.len() / 2,
        })
    }
}
