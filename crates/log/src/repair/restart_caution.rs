//! Caution in elections after a restart.
//!
//! Damage that zeroes a sector of the last write looks like a torn write, or like none if that was its only sector, though
//! the write was acknowledged. A peer that has the write can make up for it, if it is not outvoted. So for a short time
//! after each restart, a member supports only a candidate whose log is as up to date as every voter's. After that it goes
//! on, since a voter may be down for long.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::MemberId;
use crate::leadership::Timing;
use crate::proto::raft::{LogEnd, LogId};

pub struct RestartCaution {
    until: Duration,
    peers_ends: BTreeMap<MemberId, LogEnd>,
}

impl RestartCaution {
    pub fn new(now: Duration, timing: &Timing) -> Self {
        Self { until: now + timing.leaderless(), peers_ends: BTreeMap::new() }
    }

    pub fn note_end(&mut self, peer: MemberId, end: LogEnd) {
        self.peers_ends.insert(peer, end);
    }

    /// Whether the member may vote for, or be, a candidate whose log ends with `last`.
    pub fn may_support(
        &self,
        last: Option<LogId>,
        mut other_voters: impl Iterator<Item = MemberId>,
        now: Duration,
    ) -> bool {
        now >= self.until || other_voters.all(|voter| self.peers_ends.get(&voter).is_some_and(|end| end.last <= last))
    }
}
