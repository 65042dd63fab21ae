//! Puts the layers together.

mod server;

pub use self::server::{Server, ServerConfig, ServerError};
