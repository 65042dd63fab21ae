//! Services that are kept running: their specs, and the keys through which users, the scheduler and agents speak.

pub mod edits;
#[cfg(feature = "member")]
mod file;
pub mod host_key;
pub mod hosts;
pub mod keys;
pub mod outages;
pub mod records;
mod remarks;
pub mod scheduler;
pub mod spec;
pub mod status;
pub mod supervision;
mod values;
pub mod variables;
pub mod waiting;

#[cfg(feature = "member")]
pub use self::file::read_spec;
