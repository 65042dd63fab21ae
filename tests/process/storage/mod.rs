//! Data folders: crashes, damage, snapshots and the formats of earlier releases.

pub(crate) mod catch_up;
pub(crate) mod consul_fixture;
mod crashes;
mod damage_everywhere;
pub(crate) mod deleted_files;
pub(crate) mod disk_faults;
pub(crate) mod formats;
pub(crate) mod wal_dir;
