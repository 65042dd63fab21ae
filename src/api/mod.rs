//! Puts the layers together.

pub mod agent;
pub mod backup;
pub mod client;
pub mod discovery;
pub mod embed;
pub mod gateway;
mod network;
pub mod proxy;
pub mod save;
mod server;
mod tenant;

pub use self::network::NetworkConfig;
pub use self::server::{Server, ServerConfig, ServerError};
