//! Commands that run or show a whole cluster.

pub(crate) mod dev;
pub(crate) mod status;
