//! Quorate is a consensus engine and coordination server that speaks etcd's API.
//!
//! It is run as the `quorate` binary, and Rust programs reach it through [`client`]. The crate's other modules are
//! visible only so that the simulator, the tests and the benchmarks can reach them: they are hidden from these docs, and
//! **carry no promise** from one release to the next.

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

#[cfg(doctest)]
#[doc = include_str!("../docs/discovery.md")]
struct DiscoveryManual;
