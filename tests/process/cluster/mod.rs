//! Commands and checks that span a whole cluster.

pub(crate) mod comparison;
pub(crate) mod dev;
pub(crate) mod status;
