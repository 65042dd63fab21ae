//! ZooKeeper's port on real members.

mod bad_input;
mod import;
mod sessions;
mod state;
mod tools;
