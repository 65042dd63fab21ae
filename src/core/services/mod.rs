//! Services that are kept running: their specs, and the keys through which users, the scheduler and agents speak.

mod amounts;
pub mod edits;
mod file;
pub mod keys;
pub mod launch;
pub mod records;
pub mod spec;
pub mod status;

pub use self::file::read_spec;
