//! The agent on a real machine.

pub mod agent;
pub mod machine;
pub mod processes;
pub mod watchdog;
