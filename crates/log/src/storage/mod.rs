//! The formats of a data folder, and the rules for recovering one.

pub mod damage;
pub mod member_record;
pub mod pace;
pub mod raft_log;
pub mod snapshot;
pub mod space;
pub mod wal;
