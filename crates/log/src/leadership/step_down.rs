//! When a leader steps down. A leader that sends heartbeats but cannot commit would keep others from being elected.

use std::time::Duration;

use super::Timing;

/// What a leader knows at each heartbeat.
#[derive(Clone, Copy, Debug, Default)]
pub struct LeaderFacts {
    /// The time since a quorum last answered.
    pub quorum_silence: Duration,
    /// How long the oldest unfinished write to the leader's WAL has taken.
    pub disk_stall: Duration,
    pub is_sole_voter: bool,
    /// The time since the leader first began a leadership transfer in this term, if it has.
    pub transferring_for: Option<Duration>,
}

/// Why a leader steps down.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum StepDown {
    #[error("no quorum has answered for {0:.1?}")]
    QuorumLost(Duration),
    #[error("a write to the disk has taken {0:.1?} so far")]
    DiskStalled(Duration),
    /// A leadership transfer did not finish. The leader takes no writes during one, and only a new term cancels it.
    #[error("nobody has taken over")]
    TransferFailed,
}

impl LeaderFacts {
    pub fn reason_to_step_down(&self, timing: &Timing) -> Option<StepDown> {
        if self.quorum_silence > timing.quorum_lost() {
            Some(StepDown::QuorumLost(self.quorum_silence))
        } else if self.disk_stall > timing.disk_stalled() && !self.is_sole_voter {
            Some(StepDown::DiskStalled(self.disk_stall))
        } else {
            self.transferring_for.filter(|&taken| taken > timing.leaderless()).map(|_| StepDown::TransferFailed)
        }
    }
}
