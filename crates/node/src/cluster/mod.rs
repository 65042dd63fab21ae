//! The members: changing them, their health and figures, and the comparison of their data.

pub(crate) mod comparison;
pub mod health;
pub(crate) mod maintenance;
pub(crate) mod members;
pub mod meters;
pub mod overview;
pub(crate) mod peer_queries;
pub(crate) mod suspects;
