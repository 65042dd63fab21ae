//! Checks that a start has removed the files that a crash left behind.

use crate::env::Host;
use crate::journal;

pub fn check(host: Host) {
    let mut paths = Vec::from_iter(super::disk(host).lengths().into_keys());
    paths.retain(|path| path.starts_with("snap/") || path == "wal/rebuilt.tmp");
    if paths.len() > 1 || paths.iter().any(|path| path.ends_with(".tmp")) {
        journal::violate("no leak", format!("member {host} has started, and keeps {paths:?}"));
    }
}
