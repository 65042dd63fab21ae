//! The order in which followers try to replace a leader. All lose it at the same moment, and would split the vote.

use crate::MemberId;

/// One follower's place among the voters that are left, by id.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Turn {
    pub position: u32,
    pub survivors: u32,
}

impl Turn {
    /// The turn of the member `own`, or `None` if it is a learner or the leader. `voters` must be sorted by id.
    pub fn of(own: MemberId, leader: MemberId, voters: &[MemberId]) -> Option<Self> {
        let survivors = || voters.iter().filter(|&&id| id != leader);
        Some(Self { position: survivors().position(|&id| id == own)? as u32, survivors: survivors().count() as u32 })
    }
}
