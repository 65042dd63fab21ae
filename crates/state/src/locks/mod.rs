//! Locks and elections, which are queues of ordinary keys.

pub mod detector;
pub mod queue;
