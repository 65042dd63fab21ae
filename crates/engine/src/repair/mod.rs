//! How a member notices that it has lost data, and starts again to fetch it.

pub(crate) mod divergence;
pub(crate) mod older_copy;
pub(crate) mod restart;
