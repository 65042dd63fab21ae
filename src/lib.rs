//! Quorate is a consensus engine and coordination server that speaks etcd's API and ZooKeeper's protocol.
//!
//! It is run as the `quorate` binary, and Rust programs reach it through [`client`], or run it inside themselves
//! through [`embed`]. The crate's other modules are visible only so that the binary, the tests and the benchmarks can
//! reach them: they are hidden from these docs, and **carry no promise** from one release to the next.
//!
//! | Feature | What it adds to [`client`] and [`embed::Replica`] |
//! | --- | --- |
//! | `member` | `embed::Member`, the whole server |
//! | `cli`, the default | That, and the `quorate` binary |

pub mod client;
pub mod embed;

#[doc(hidden)]
pub mod grpc;
#[cfg_attr(not(feature = "member"), expect(dead_code, reason = "a replica uses only part of it"))]
mod server;

#[cfg(feature = "member")]
mod auth;
#[cfg(feature = "member")]
#[doc(hidden)]
pub mod bootstrap;
#[cfg(feature = "member")]
#[doc(hidden)]
pub mod consul;
#[cfg(feature = "member")]
mod datacenters;
#[cfg(feature = "member")]
#[doc(hidden)]
pub mod discovery;
#[cfg(feature = "member")]
#[doc(hidden)]
pub mod flags;
#[cfg(feature = "member")]
#[doc(hidden)]
pub mod http;
#[cfg(feature = "member")]
#[doc(hidden)]
pub mod member;
#[cfg(feature = "member")]
mod zookeeper;

#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod backup;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod bench;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod gateway;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod proxy;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod services;

#[cfg(doctest)]
#[doc = include_str!("../docs/discovery.md")]
struct DiscoveryManual;
