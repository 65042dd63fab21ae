//! Founding a cluster, joining one, and changing its members.

pub(crate) mod changes;
pub(crate) mod founding;
pub(crate) mod join_listener;
pub(crate) mod restored;
