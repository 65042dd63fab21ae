//! One member's process: its settings, its ports, its start-up and its shutdown.

pub(crate) mod bad_input;
pub(crate) mod configuration;
pub(crate) mod listeners;
pub(crate) mod shutdown;
pub(crate) mod start_up;
