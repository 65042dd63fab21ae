//! Services that are kept running: their specs, and the keys through which users, the scheduler and agents speak.

pub mod edits;
mod file;
pub mod host_key;
pub mod hosts;
pub mod keys;
pub mod launch;
pub mod listeners;
pub mod outages;
pub mod records;
mod remarks;
pub mod spec;
pub mod status;
mod values;
pub mod waiting;

pub use self::file::read_spec;
