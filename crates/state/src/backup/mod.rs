//! Reading, checking and restoring backups, and the folders of stopped members.

pub mod etcd_file;
pub mod inspection;
pub mod restore;
pub mod seal;
