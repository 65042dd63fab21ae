//! A member's data folder: its record, its WAL and its snapshots, and the order in which they reach the disk.

mod claims;
mod file_tasks;
mod folder;
mod forced_cluster;
mod free_space;
mod identity;
pub(crate) mod maintenance;
mod mapping;
mod open;
mod pace;
mod pages;
pub(crate) mod rebuilt;
mod reserve;
mod secret_key;
mod segments;
pub(crate) mod set_aside;
mod snapshots;
pub(crate) mod space;
mod space_estimates;
#[cfg(test)]
mod tests;
mod wal;

pub use self::claims::Claim;
pub use self::folder::{Folder, OpenFile};
pub use self::free_space::{Demand, FreeSpace};
pub use self::identity::Identity;
pub use self::open::{Storage, check_may_start};
pub use self::pace::Pace;
pub use self::pages::PageReleaser;
pub use self::reserve::ReservingDisk;
pub use self::secret_key::open_secret_key;
pub use self::set_aside::{DIVERGED_PREFIX, mark_for_repair};
pub use self::snapshots::{INCOMING, OWN_SNAPSHOT_TMP, Snapshots, Staged};
pub use self::wal::Wal;
