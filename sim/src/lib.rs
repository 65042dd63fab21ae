//! Runs Quorate's production code on a simulated network, disk and clock, injects faults, and checks its guarantees.
//!
//! [`Simulation`] does the same for a state machine of your own. The same seed always gives the same run. The crate's
//! other modules are hidden from these docs, and **may change** from one release to the next.

#[cfg(not(madsim))]
compile_error!(
    "the simulator needs `--cfg madsim`: put it in `build.rustflags` of .cargo/config.toml, and in any RUSTFLAGS variable"
);

#[doc(hidden)]
pub mod auth;
mod availability;
#[doc(hidden)]
pub mod backup;
#[doc(hidden)]
pub mod bootstrap;
#[doc(hidden)]
pub mod check;
#[doc(hidden)]
pub mod cluster;
mod comparison;
#[doc(hidden)]
pub mod consul;
#[doc(hidden)]
pub mod datacenters;
#[doc(hidden)]
pub mod dice;
#[doc(hidden)]
pub mod discovery;
mod embed;
mod engine;
#[doc(hidden)]
pub mod env;
#[doc(hidden)]
pub mod faults;
#[doc(hidden)]
pub mod journal;
#[doc(hidden)]
pub mod keys;
mod leaks;
#[doc(hidden)]
pub mod leases;
#[doc(hidden)]
pub mod locks;
mod log;
#[doc(hidden)]
pub mod probes;
mod proxy;
#[doc(hidden)]
pub mod run;
#[doc(hidden)]
pub mod services;
mod small_disks;
#[doc(hidden)]
pub mod status;
mod store;
mod timers;
#[doc(hidden)]
pub mod watch;
#[doc(hidden)]
pub mod workload;
#[doc(hidden)]
pub mod zookeeper;

#[doc(inline)]
pub use self::dice::Dice;
pub use self::embed::{Failure, Simulation};
#[doc(hidden)]
pub use self::run::plan::Plan;
#[doc(hidden)]
pub use self::run::{Outcome, simulate};

/// A revision as a client sees it. It is a plain integer, so that the checkers share no arithmetic with the members.
#[doc(hidden)]
pub type Revision = i64;
/// A lease's id as a client sees it.
#[doc(hidden)]
pub type LeaseId = i64;
