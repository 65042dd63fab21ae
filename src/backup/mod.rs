//! Saving and restoring backups, on real files.

pub mod folder_files;
pub mod restore;
pub mod save;
