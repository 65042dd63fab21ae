//! Puts the layers together.

mod network;
mod server;

pub use self::network::NetworkConfig;
pub use self::server::{Server, ServerConfig, ServerError};
