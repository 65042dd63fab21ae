//! Puts the layers together.

pub mod agent;
mod application;
pub mod backup;
pub mod bootstrap;
pub mod client;
pub mod embed;
pub mod gateway;
mod network;
pub mod proxy;
pub mod save;
mod server;

pub use self::network::NetworkConfig;
pub use self::server::{Server, ServerConfig, ServerError};
