//! Tests of the `quorate` binary, with real sockets, files and signals. They need no other program.

mod alarms;
mod client;
mod cluster;
mod consul;
mod datacenters;
mod discovery;
mod embed;
mod keys;
mod leadership;
mod membership;
mod peers;
mod repair;
mod server;
mod services;
mod storage;
#[path = "../support/mod.rs"]
mod support;

mod auth;
mod backup;
mod bench;
mod bootstrap;
mod fault_injection;
mod gateway;
mod http;
mod http2;
mod layers;
mod locks;
mod memory;
mod proxy;
mod tls;
mod zookeeper;

#[track_caller]
fn assert_mentions(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is missing from {text:?}");
    }
}
