//! How a member notices that it has lost data, and gets it back.

pub(crate) mod divergence;
pub(crate) mod older_copy;
pub(crate) mod rebuild;
pub(crate) mod restart;
mod voting;
