//! ZooKeeper's port on real members.

mod bad_input;
mod sessions;
mod state;
