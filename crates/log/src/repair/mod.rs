//! The rules by which a member recovers from damaged or outdated files.

mod older_copy;
mod salvage;
mod target;
mod torn_tail;

pub use self::salvage::{Salvage, run_ending_with};
pub use self::target::least_safe_end;
pub use self::torn_tail::TornTail;
