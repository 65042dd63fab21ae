//! Replicating a state machine of an embedder's own.

#![warn(missing_docs)]

mod builder;
mod replica;

pub use self::builder::ReplicaBuilder;
pub use self::replica::{Peer, Replica};
use crate::engine::Unavailable;
pub use crate::engine::embedded::StateMachine;

/// Why something was not done.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting or a request is wrong, or the cluster's rules forbid it. Nothing took effect.
    #[error("{0}")]
    Invalid(String),
    /// Too much is waiting already. Nothing took effect.
    #[error("too many requests are waiting")]
    Overloaded,
    /// No quorum answered in time, or the replica stopped meanwhile. A change may or may not take effect.
    #[error("no quorum answered in time, so a change may or may not take effect")]
    OutcomeUnknown,
    /// It could not start, or has stopped. The text says why, and what to do.
    #[error("{0}")]
    Stopped(String),
}

impl From<Unavailable> for Error {
    fn from(unavailable: Unavailable) -> Self {
        if unavailable == Unavailable::Overloaded { Self::Overloaded } else { Self::OutcomeUnknown }
    }
}

impl Error {
    pub(crate) fn stopped(cause: impl ToString) -> Self {
        Self::Stopped(cause.to_string())
    }
}
