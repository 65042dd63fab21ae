//! Consensus inside a program of your own.
//!
//! A [`Replica`] replicates any [`StateMachine`], and a `Member` is the whole server. The crate's `examples/` show
//! both, and `quorate-sim` runs a state machine under simulated faults.

#![warn(missing_docs)]

mod builder;
#[cfg(feature = "member")]
mod member;
mod replica;

use quorate_engine::Unavailable;
#[doc(inline)]
pub use quorate_engine::machine::embedded::StateMachine;
/// The crates that define the types of a route's requests and responses.
pub use {bytes, http};

pub use self::builder::ReplicaBuilder;
#[cfg(feature = "member")]
pub use self::member::{Member, MemberBuilder};
pub use self::replica::{Peer, Replica};

/// An error from a replica or an embedded member.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting or a request is invalid, or the cluster's rules forbid it. Nothing took effect.
    #[error("{0}")]
    Invalid(String),
    /// Too many requests are waiting already. Nothing took effect.
    #[error("too many requests are waiting")]
    Overloaded,
    /// No quorum answered in time, or the replica stopped meanwhile. A change may or may not take effect.
    #[error("no quorum answered in time, so a change may or may not take effect")]
    OutcomeUnknown,
    /// The replica or member could not start, or has stopped. The text says why, and what to do.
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
