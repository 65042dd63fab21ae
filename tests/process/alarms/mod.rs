//! The quota and NOSPACE.

pub(crate) mod small_disks;
