//! The decisions about the processes of one host.

pub mod launch;
pub mod listeners;
pub mod process_tree;
pub mod survivors;
pub mod watchdog;
