//! When followers elect at once, because the leader's process is seen to be gone.
//!
//! A follower takes it for gone when their connection has broken and a heartbeat is overdue as well. It then asks the
//! other voters whether they see the same. Asking changes nothing, so a leader that a quorum hears keeps its place.

use std::time::Duration;

use super::Timing;
use crate::MemberId;
use crate::proto::peer::RequestVote;
use crate::proto::raft::{LogId, Vote};

/// What a follower knows of its leader.
#[derive(Clone, Copy, Debug)]
pub struct LeaderLink {
    pub leader: Vote,
    pub last_contact: Duration,
    /// The connection has broken, and nothing has come from the leader since.
    pub is_cut_off: bool,
}

impl LeaderLink {
    pub fn is_gone(&self, now: Duration, timing: &Timing) -> bool {
        self.is_cut_off && self.last_contact + timing.heartbeat * 3 / 2 <= now
    }

    /// Whether to keep looking at a connection that broke at `lost_at`. After an election timeout the ordinary election
    /// takes over, and a frame that was already on its way proves nothing.
    pub fn is_in_doubt(&self, lost_at: Duration, now: Duration, timing: &Timing) -> bool {
        now < lost_at + timing.election && self.last_contact <= lost_at + timing.heartbeat
    }

    /// Whether to tell another follower that it may call the election. `own_last` ends this member's log.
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

/// One voter's part in replacing a leader that is gone.
#[derive(Debug, PartialEq, Eq)]
pub struct Failover {
    /// All see the leader go at the same moment, and would split the vote, so they take turns by id.
    pub delay: Duration,
    pub peers_to_ask: Vec<MemberId>,
    /// With its own, these make a quorum.
    pub agreements_needed: usize,
}

impl Failover {
    /// Gives nothing for a learner. `voters` are in the order of their ids.
    pub fn plan(own: MemberId, leader: MemberId, voters: &[MemberId], timing: &Timing) -> Option<Self> {
        let survivors = || voters.iter().copied().filter(|&id| id != leader);
        let turn = survivors().position(|id| id == own)?;
        Some(Self {
            delay: timing.heartbeat / 2 * turn as u32,
            peers_to_ask: survivors().filter(|&id| id != own).collect(),
            agreements_needed: voters.len() / 2,
        })
    }
}
