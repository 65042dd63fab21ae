//! The heartbeat interval and the election timeout, and the times that follow from them.

use std::time::Duration;

/// A member's configured intervals, from which its timeouts are derived.
#[derive(Clone, Copy, Debug)]
pub struct Timing {
    pub heartbeat: Duration,
    /// The election timeout, which is at least five heartbeats.
    pub election: Duration,
    /// The pause between two passes of the scrubber, which verifies all stored data.
    pub scrub: Duration,
}

impl Default for Timing {
    fn default() -> Self {
        let (heartbeat, election) = (Duration::from_millis(100), Duration::from_secs(1));
        Self { heartbeat, election, scrub: Duration::from_secs(6 * 3600) }
    }
}

impl Timing {
    /// How long a request may take. It is the same as in etcd.
    pub fn request(&self) -> Duration {
        Duration::from_secs(5) + 2 * self.election
    }

    /// How long a member goes without a leader before it reports "no leader". Until then clients see only a pause.
    pub fn leaderless(&self) -> Duration {
        3 * self.election
    }

    /// A leader that no quorum has answered for this long steps down.
    pub fn quorum_lost(&self) -> Duration {
        self.election * 3 / 2
    }

    /// A leader whose disk has hung for this long steps down.
    /// It may be needed for a quorum, while its heartbeats keep the others from electing a new leader.
    pub fn disk_stalled(&self) -> Duration {
        4 * self.election
    }

    /// How long a joining member waits for its invitation, which is the leader's first hello message to it.
    pub fn invitation(&self) -> Duration {
        20 * self.election
    }

    /// How long a peer has to answer.
    pub fn reply(&self) -> Duration {
        2 * self.election
    }
}
