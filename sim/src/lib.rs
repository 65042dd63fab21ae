//! Runs Quorate's members, the code that ships, on a simulated network, disk and clock, and checks what they promise.
//!
//! A seed draws a [`Plan`], and a plan always plays out the same way. docs/simulation.md is the manual.

#[cfg(not(madsim))]
compile_error!(
    "the simulator needs `--cfg madsim`. .cargo/config.toml sets it, unless a RUSTFLAGS variable overrides that"
);

pub mod check;
pub mod cluster;
pub mod dice;
pub mod discovery;
pub mod env;
pub mod faults;
pub mod journal;
mod line;
pub mod operator;
pub mod plan;
pub mod report;
pub mod run;
pub mod scenario;
pub mod services;
pub mod sweep;
pub mod workload;
pub mod zookeeper;

pub use self::plan::Plan;
pub use self::run::{Outcome, simulate};
