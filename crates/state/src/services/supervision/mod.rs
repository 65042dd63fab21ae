//! The logic for supervising the processes of one host, without any I/O.

pub mod launch;
pub mod listeners;
pub mod process_tree;
pub mod restart;
pub mod survivors;
pub mod watchdog;
