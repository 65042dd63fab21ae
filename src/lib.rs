//! Quorate is a consensus engine and coordination server that speaks etcd's API and ZooKeeper's protocol.
//!
//! It is run as the `quorate` binary, and Rust programs reach it through [`client`], or run it inside themselves
//! through [`embed`]. The crate's other modules are visible only so that the simulator, the tests and the benchmarks
//! can reach them: they are hidden from these docs, and **carry no promise** from one release to the next.

#[doc(hidden)]
pub mod adapters;
#[doc(hidden)]
pub mod api;
#[doc(hidden)]
pub mod cli;
#[doc(hidden)]
pub mod core;
#[doc(hidden)]
pub mod engine;
#[doc(hidden)]
pub mod node;
#[doc(hidden)]
pub mod remote;

#[doc(inline)]
pub use self::api::client;

/// Consensus inside a program of your own.
///
/// A [`Replica`](embed::Replica) replicates any [`StateMachine`](embed::StateMachine), and a [`Member`](embed::Member)
/// is the whole server. The crate's `examples/` show both, and `quorate-sim` runs a state machine under simulated faults.
pub mod embed {
    #[doc(inline)]
    pub use crate::api::embed::{Error, Peer, Replica, ReplicaBuilder, StateMachine};
    #[doc(inline)]
    pub use crate::cli::member::{Member, MemberBuilder};
    /// The types of a route's requests and responses.
    pub use {bytes, http};
}

#[cfg(doctest)]
#[doc = include_str!("../docs/discovery.md")]
struct DiscoveryManual;
