//! Commands for backups, and for the folders of stopped members.

pub(crate) mod inspect;
pub(crate) mod snapshot;
