//! Quorate is a consensus engine and coordination server that speaks etcd's API.
//!
//! It is used through the `quorate` binary. The modules of this crate are visible only so that the simulator, the
//! tests and the benchmarks can reach them: they are hidden from these docs, and **carry no promise** from one
//! release to the next.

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
