//! Puts the layers together.

pub mod agent;
pub mod backup;
pub mod client;
pub mod discovery;
mod network;
pub mod proxy;
mod server;

pub use self::network::NetworkConfig;
pub use self::server::{Server, ServerConfig, ServerError};
