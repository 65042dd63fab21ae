//! Alarms, and the quota that raises NOSPACE.

pub(crate) mod disk_quota;
pub(crate) mod quota;
