//! Runs Quorate's members, the code that ships, on a simulated network, disk and clock, and checks what they promise.
//!
//! [`Simulation`] does the same for a state machine of your own. A seed always plays out the same way. The crate's other
//! modules are hidden from these docs, and **carry no promise** from one release to the next.

#[cfg(not(madsim))]
compile_error!(
    "the simulator needs `--cfg madsim`: put it in `build.rustflags` of .cargo/config.toml, and in any RUSTFLAGS variable"
);

#[doc(hidden)]
pub mod check;
#[doc(hidden)]
pub mod cluster;
mod coverage;
#[doc(hidden)]
pub mod dice;
#[doc(hidden)]
pub mod discovery;
mod embed;
#[doc(hidden)]
pub mod env;
#[doc(hidden)]
pub mod faults;
#[doc(hidden)]
pub mod journal;
mod line;
#[doc(hidden)]
pub mod operator;
#[doc(hidden)]
pub mod outsider;
pub mod plan;
#[doc(hidden)]
pub mod recovery;
#[doc(hidden)]
pub mod report;
#[doc(hidden)]
pub mod run;
#[doc(hidden)]
pub mod scenario;
#[doc(hidden)]
pub mod services;
#[doc(hidden)]
pub mod sweep;
#[doc(hidden)]
pub mod workload;
#[doc(hidden)]
pub mod zookeeper;

#[doc(inline)]
pub use self::dice::Dice;
pub use self::embed::{Failure, Simulation};
#[doc(hidden)]
pub use self::plan::Plan;
#[doc(hidden)]
pub use self::run::{Outcome, simulate};
