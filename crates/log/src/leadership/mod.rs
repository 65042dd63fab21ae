//! When a member calls an election, and when a leader steps down.

mod election_timer;
mod failover;
mod step_down;
mod timing;
mod turn;

#[cfg(test)]
mod tests;

pub use self::election_timer::{ElectionFacts, ElectionStep, ElectionTimer};
pub use self::failover::{Failover, LeaderLink};
pub use self::step_down::{LeaderFacts, StepDown};
pub use self::timing::Timing;
pub use self::turn::Turn;
