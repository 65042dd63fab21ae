//! Tests of the `quorate` binary, with real sockets, files and signals. They need no other program.

#[path = "../support/mod.rs"]
mod support;

mod auth;
mod backup;
mod bad_input;
mod bench;
mod bootstrap;
mod catch_up;
mod comparison;
mod configuration;
mod crashes;
mod deleted_files;
mod dev;
mod disk_faults;
mod elections;
mod embedding;
mod fleet;
mod formats;
mod gateway;
mod http;
mod http2;
mod identity;
mod inspect;
mod layers;
mod listeners;
mod locks;
mod maintenance;
mod members;
mod memory;
mod older_copies;
mod outsiders;
mod overload;
mod proxy;
mod range_stream;
mod recovery;
mod services;
mod shutdown;
mod small_disks;
mod stale_backups;
mod start_up;
mod status;
mod storm;
mod tls;
mod wal_dir;
mod zookeeper;

#[track_caller]
fn assert_mentions(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is missing from {text:?}");
    }
}
