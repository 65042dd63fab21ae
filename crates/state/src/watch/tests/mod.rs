//! Tests of watches.

mod client;
mod guarantees;
mod matcher;
mod stories;
