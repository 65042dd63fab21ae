//! tokio and tonic: the real clock, disk and network. They translate, and decide nothing.

pub mod bench;
pub mod bootstrap;
pub mod caller;
pub mod checks;
pub mod dial;
pub mod disk;
pub mod dns;
mod gather;
pub mod grpc;
pub mod host;
pub mod http;
pub mod jwt_keys;
pub mod listener;
pub mod memory;
pub mod peers;
pub mod processes;
pub mod runtime;
pub mod schema;
pub mod sockets;
pub mod staging;
pub mod survey;
pub mod tls;
pub mod url;
pub mod watchdog;
pub mod workers;
