//! The rules by which a member recovers from damaged or outdated files.

mod older_copy;
mod restart_caution;
mod salvage;
mod target;

pub use self::restart_caution::RestartCaution;
pub use self::salvage::{Salvage, run_ending_with};
pub use self::target::least_safe_end;
