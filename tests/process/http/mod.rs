//! Everything that a client port serves beside etcd's gRPC API.

mod browsers;
mod console;
mod gateway;
mod metrics;
mod probes;
mod switches;
